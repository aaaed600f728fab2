"""What a test needs from the machine. Without it, the test skips."""

import os
import shutil
from pathlib import Path

import pytest


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def codex_program():
    return os.getenv("TRIODE_TEST_CODEX") or pytest.skip("needs Codex in TRIODE_TEST_CODEX")


def node_script(package):
    """The entry point of an npm package."""
    need("node")
    modules = os.getenv("TRIODE_TEST_NODE_MODULES")
    if not (modules and (script := Path(modules, package, "dist/index.js")).exists()):
        pytest.skip(f"needs {package} in TRIODE_TEST_NODE_MODULES")
    return script
