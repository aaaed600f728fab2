import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["root", "commands.interactive"])
def test_the_early_composer_waits_for_no_library_but_click(module):
    code = f"import sys, triode.ui.cli.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"msgspec", "trio", "urwid", "logging"}.isdisjoint(loaded)
