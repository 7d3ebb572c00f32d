# The matrix of tox.ini. Tests that need ../shared are skipped here, with that reason.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", env: py311 }
          - { python: "3.12", env: py312 }
          - { python: "3.13", env: py313 }
          - { python: "3.14", env: py314 }
          - { python: "3.14", env: alone }
          - { python: "3.11", env: installs }
          - { python: "3.11", env: torch }
          - { python: "3.11", env: "lint,types,dist" }
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # some tests read an earlier release from the history
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the compilers
        run: |
          sudo apt-get update
          sudo apt-get install -y clang libclang-rt-dev gcc-aarch64-linux-gnu qemu-user
      - name: Ask for PyTorch's CPU build, as its usual one brings gigabytes of CUDA
        if: matrix.env == 'torch'
        run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      - run: pip install tox
      - run: tox -e ${{ matrix.env }} --skip-missing-interpreters false

  macos:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-latest, macos-15-intel]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install --upgrade pip && pip install . --group pytest
      - run: uop doctor
      - run: uop train
      - name: Hold the generated C to the interpreter
        run: >
          pytest -q -n auto -m "not slow and not torch"
          packages/uop-render-c/tests/test_c_{elementwise,fast_math,loops}.py
          packages/uop-tensor/tests/test_tensor_ops.py
          tests/test_random_programs.py tests/test_tuned_schedules.py
