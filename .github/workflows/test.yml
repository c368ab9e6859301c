name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.platform.name }}
    runs-on: ${{ matrix.platform.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Not here: macOS on x86-64, which torch has dropped, and Windows on aarch64.
        platform:
          - { name: Linux x86-64, runner: ubuntu-24.04 }
          - { name: Linux aarch64, runner: ubuntu-24.04-arm }
          - { name: macOS aarch64, runner: macos-15 }
          - { name: Windows x86-64, runner: windows-2025 }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          activate-environment: true
      - name: Install, with torch's CPU build
        run: uv pip install --torch-backend cpu --editable ".[dev]"
      - run: python -m scatterops
      - run: python -m pytest
