"""`python -m scatterops` describes and checks this installation. `python -m scatterops warmup` fills the cache."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from ._diagnostics import report, self_check, warmup
from ._kernels.formats import FLOATS, FP8_LARGEST


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m scatterops",
        description="Without a command: describes this installation, and checks each array library on each device.",
    )
    command = parser.add_subparsers(dest="command").add_parser(
        "warmup",
        help="compile kernels ahead of their first use",
        description="Compiles kernels into the disk cache, for this machine's processors. With torch, backward too.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = command.add_argument
    add("--widths", nargs="+", type=_positive, default=[1, 32, 64, 128, 256], metavar="N", help="features in a row")
    types = sorted(FLOATS - FP8_LARGEST.keys())
    add("--types", nargs="+", choices=types, default=["float32"], help="types of the features")
    add("--index-types", nargs="+", choices=["int32", "int64"], default=["int64"], help="types of the indices")
    add("--functions", nargs="+", choices=warmup.FAMILIES, default=list(warmup.FAMILIES), help="families of functions")
    add("--devices", nargs="+", default=["all"], metavar="DEVICE", help="cpu, cuda, cuda:N or all")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command is None:
        report.describe()
        return 0 if self_check.run() else 1
    try:
        warmup.run(options.devices, options.functions, options.types, options.index_types, options.widths)
    except warmup.WarmupError as error:
        print(f"warmup failed: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of each GPU's memory.
    sys.exit(main())
