name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build and install
        run: python -m pip install . numpy
      - run: ferrum info
      - name: Check the CPU kernels
        run: ferrum check --device cpu
      - name: Check the Metal kernels
        if: ${{ !cancelled() }}
        run: ferrum check --device mps --candidates
