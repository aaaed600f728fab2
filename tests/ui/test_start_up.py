import subprocess
import sys
from pkgutil import iter_modules

import pytest

from triode.ui.cli import commands


@pytest.mark.parametrize("module", ["root", "commands.interactive"])
def test_the_early_composer_waits_for_no_library_but_click(module):
    code = f"import sys, triode.ui.cli.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"msgspec", "trio", "urwid", "logging"}.isdisjoint(loaded)


def _command_modules_after(*arguments):
    code = (
        "import sys; from triode.ui.cli.root import triode; "
        "triode(standalone_mode=False); print(*sys.modules, file=sys.stderr)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    names = (name.rpartition(".") for name in ran.stderr.split())
    return {module for package, _, module in names if package == commands.__name__}


def test_a_command_loads_only_its_own_module():
    assert _command_modules_after("redo", "--help") == {"undo"}


def test_the_table_of_commands_leaves_no_module_out():
    assert _command_modules_after("--help") == {m.name for m in iter_modules(commands.__path__)}
