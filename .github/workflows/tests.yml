name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install triode
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --editable '.[test]'
      - name: Try the promises as Ubuntu comes, under Landlock
        env:
          TRIODE_TEST_NO_SKIPS: "1"
        run: .venv/bin/pytest tests/systems/test_promises.py
      - name: Install bubblewrap
        run: |
          sudo apt-get update
          sudo apt-get install -y bubblewrap libseccomp2 tmux zsh
          # The tests also make user namespaces themselves, to stage other machines.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Try the promises under bubblewrap
        run: .venv/bin/python -m tests.actors.sandbox.test_guarantees bubblewrap
      - name: Run the linters and all tests
        run: scripts/test

  macos:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install triode
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --editable '.[test]'
      - name: Try the promises under Seatbelt
        env:
          TRIODE_TEST_NO_SKIPS: "1"
        run: .venv/bin/pytest tests/systems/test_promises.py tests/systems/test_seatbelt_profile.py
      - name: Run the tests that do not need Linux
        if: ${{ !cancelled() }}
        # pytest's usual folder is too long for a socket's address.
        run: >-
          .venv/bin/pytest --numprocesses auto --basetemp /private/tmp/t
          --ignore tests/pipeline/sandbox/test_seccomp.py
          tests/pipeline tests/e2e/test_exec_tasks.py tests/e2e/test_providers.py

  windows:
    runs-on: windows-2025
    timeout-minutes: 60
    steps:
      - name: Have git keep the links that make up the package, and the line endings
        run: |
          git config --global core.symlinks true
          git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install triode
        run: |
          python -m venv .venv
          .venv/Scripts/python -m pip install --constraint constraints.txt . \
            hypothesis psutil pyte pytest pytest-timeout pytest-trio wsproto
      - name: Try the promises under a restricted token
        shell: pwsh
        env:
          TRIODE_TEST_NO_SKIPS: "1"
        run: .venv/Scripts/python -X utf8 -m pytest tests/windows/test_promises.py
      - name: Run the tests for Windows
        if: ${{ !cancelled() }}
        shell: pwsh
        run: .venv/Scripts/python -X utf8 -m pytest tests/windows
