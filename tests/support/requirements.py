"""What a test needs from the machine. Without it, the test skips."""

import functools
import os
import shutil
from pathlib import Path

import pytest

# A real model that is small enough for tests. It lives in the user's Hugging Face cache.
GRANITE = "ibm-granite/granite-4.0-350m"


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def is_wine():
    """For a test on Windows. Wine makes a restricted token, but does not enforce it."""
    import ctypes

    return hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def codex_program():
    return os.getenv("TRIODE_TEST_CODEX") or pytest.skip("needs Codex in TRIODE_TEST_CODEX")


def node_script(package):
    """The entry point of an npm package."""
    need("node")
    return node_file(f"{package}/dist/index.js")


def node_file(name):
    modules = os.getenv("TRIODE_TEST_NODE_MODULES")
    if not (modules and (file := Path(modules, name)).exists()):
        pytest.skip(f"needs {name} in TRIODE_TEST_NODE_MODULES")
    return file


@functools.cache
def granite_gguf():
    """The converted file. The first call on a machine downloads 700 MB, under a lock."""
    pytest.importorskip("xllamacpp", reason="needs the `local` extra")
    from triode.actors.providers.local.hub import HubError, fetch

    try:
        return fetch(GRANITE)
    except HubError as error:
        pytest.skip(f"cannot download {GRANITE}: {error}")


def hub_env():
    """The variables that let a triode with another HOME find the same cache."""
    from huggingface_hub.constants import HF_HOME

    kept = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}
    return kept | {"HF_HOME": HF_HOME}
