name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04]
        job: [lint, tests, slow, trainers, oldest_mlx, install]
        include:
          - { os: ubuntu-24.04, job: newest_python, python: "3.14" }
          - { os: macos-15, job: tests }
          - { os: macos-15, job: install }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python || '3.11' }}
      - run: ci/${{ matrix.job }}.sh

  series:
    strategy:
      fail-fast: false
      matrix:
        mlx: [base, v0.32.5]
        jit: ["on", "off"]
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/macos.sh ${{ matrix.jit }} ${{ matrix.mlx != 'base' && format('--onto {0}', matrix.mlx) || '' }}
      - uses: actions/upload-artifact@v4
        with:
          name: patches-${{ matrix.mlx }}-jit-${{ matrix.jit }}
          path: build/exported
          if-no-files-found: error
