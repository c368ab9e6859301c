#!/usr/bin/env bash
# Builds the conda package, installs it in a fresh environment and runs it there. Needs micromamba.
#
#     conda-recipe/build_and_test.sh [FOLDER]
#
# FOLDER (build/conda by default) gets the package in channel/noarch and the environment in env.
set -euo pipefail

recipe=$(cd "$(dirname "$0")" && pwd)
output=${1:-$recipe/../build/conda}
mkdir -p "$output"
output=$(cd "$output" && pwd)
unset PYTHONPATH # It could put the checkout before the installed package.

create() { micromamba create --yes --quiet --override-channels "$@"; }

rm -rf "$output/channel" "$output/env"
create --prefix "$output/tools" --channel conda-forge rattler-build
micromamba run --prefix "$output/tools" \
    rattler-build build --experimental --recipe "$recipe" --channel conda-forge --output-dir "$output/channel"
create --prefix "$output/env" --channel "$output/channel" --channel conda-forge scatterops

elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cd "$elsewhere"
export NUMBA_CACHE_DIR=$elsewhere
micromamba run --prefix "$output/env" python -c '
import json, pathlib, sys
import numpy as np
import scatterops

prefix = pathlib.Path(sys.prefix)
assert prefix in pathlib.Path(scatterops.__file__).parents, scatterops.__file__
(record,) = prefix.glob("conda-meta/scatterops-*.json")
assert json.loads(record.read_text())["version"] == scatterops.__version__, record
sums = scatterops.scatter_sum(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
assert sums.tolist() == [2, 5], sums
print(record.stem, "gives", sums)
'
micromamba run --prefix "$output/env" python -m scatterops
