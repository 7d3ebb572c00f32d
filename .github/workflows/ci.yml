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
          - { python: "3.11", env: alone }
          - { python: "3.11", env: torch }
          - { python: "3.11", env: "lint,types,dist" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the compilers
        run: |
          sudo apt-get update
          sudo apt-get install -y clang libclang-rt-dev gcc-aarch64-linux-gnu qemu-user
      - run: pip install tox
      - run: tox -e ${{ matrix.env }} --skip-missing-interpreters false
