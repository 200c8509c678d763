name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # PyTorch's CPU build, in place of several gigabytes of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        # macos-latest is Apple silicon. tests/support/platforms.py says what each system skips.
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        packages: [--group dev]
        tests: [tests]
        include:
          # PyTorch and ONNX Runtime no longer build for Intel Macs.
          - os: macos-15-intel
            packages: pytest pytest-xdist hypothesis psutil
            tests: tests/base tests/jit tests/export tests/net/test_stream.py tests/train/test_tape.py
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "pip>=25.1"
      - run: python -m pip install --editable . ${{ matrix.packages }}
      - run: recurra info
      - run: python -m pytest -n auto -m "not slow and not platforms" ${{ matrix.tests }}
