"""A package whose import failed half way can be imported again."""

import subprocess
import sys

import pytest

# Fails the first import of one submodule, as a lack of descriptors does, within `app-server`.
SCRIPT = """
import errno, sys
from triode.actors.server import serving
from triode.ui.cli.commands.app_server import command

package, failing, check = sys.argv[1:]

class FailsOnce:
    def find_spec(name, *_):
        if name == failing:
            sys.meta_path.remove(FailsOnce)
            raise OSError(errno.EMFILE, "Too many open files")

async def serve(caller):
    sys.meta_path.insert(0, FailsOnce)
    try:
        __import__(package)
    except OSError:
        print(eval(check, {package: __import__(package)}))

serving.serve_standard_streams = serve
command([])
"""


@pytest.mark.parametrize(
    ("package", "failing", "check"),
    [
        ("asyncio", "asyncio.streams", "asyncio.run(asyncio.sleep(0, 'works'))"),
        ("mcp", "asyncio.streams", "mcp.ClientSession and mcp.client.session and 'works'"),
        ("shop", "shop.late", "shop.early.read()"),
    ],
)
def test_the_second_import_gives_a_whole_package(tmp_path, package, failing, check):
    (shop := tmp_path / "shop").mkdir()
    (shop / "__init__.py").write_text("from . import early, late\nWORD = 'works'")
    (shop / "early.py").write_text("import shop\ndef read(): return shop.WORD")
    (shop / "late.py").touch()
    command = [sys.executable, "-c", SCRIPT, package, failing, check]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "works\n", done.stderr
