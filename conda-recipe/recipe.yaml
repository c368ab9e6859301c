# Built by build_and_test.sh. `load_from_file` needs rattler-build's --experimental.
context:
  version: ${{ load_from_file("../scatterops/__init__.py") | split('__version__ = "') | last | split('"') | first }}

package:
  name: scatterops
  version: ${{ version }}

source:
  path: ..
  filter:
    - scatterops/**
    - LICENSE
    - README.md
    - pyproject.toml
    - setup.cfg

build:
  noarch: python
  script: python -m pip install . --no-deps --no-build-isolation

requirements:
  host:
    - python >=3.14
    - pip
    - setuptools >=64
  run:
    - python >=3.14
    - numba >=0.65
    - numpy >=2.3.2
  run_constraints:
    - numba-cuda >=0.30
    - pytorch >=2.11

about:
  summary: Scatter and segment reductions for graph neural networks, on the CPU and on CUDA, in pure Python
  license: MIT
  license_file: LICENSE
