"""Makes docs/terminal.png: the real command, sandbox and tests, with scripted replies."""

import tempfile
from pathlib import Path

from tests.support.harness import Harness
from tests.support.model import ScriptedModel, delay, say, think, usage
from tests.support.model.calls import run
from tests.support.screenshot import screenshot
from tests.support.terminal_user import TerminalUser, fix

TESTS = """\
from cart import total


def test_total():
    assert total([5, 20]) == 25


def test_empty():
    assert total([]) == 0
"""
PYTEST = "pytest -q --tb=no"
ANSWER = "`total` sliced off the **first price**. It now sums them all, and both tests pass."


def script(model):
    def step(number, *parts):
        return [delay(0.5), *parts, usage(1900 + 300 * number, 90, 1792 * bool(number))]

    model.script(
        step(0, think("Reading the code, and running its tests"), run("cat cart.py"), run(PYTEST)),
        step(1, fix()),
        step(2, run(PYTEST)),
        step(3, say(ANSWER)),
    )


def main(target):
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        ScriptedModel() as model,
        TerminalUser(Harness(Path(folder), model)) as terminal_user,
    ):
        (terminal_user.project / "test_cart.py").write_text(TESTS)
        (terminal_user.project / "pytest.ini").write_text(
            "[pytest]\nconsole_output_style = classic\n"
        )
        (terminal_user.project / ".gitignore").write_text("__pycache__\n")
        terminal_user.configure("models.scripted.price = { input = 2, output = 10, cached = 0.2 }")
        script(model)
        terminal = terminal_user.open(columns=86, lines=40)
        terminal.turn("The cart total is too low. Find out why and fix it.")
        terminal.watch(0.3)
        assert "✓ $ pytest" in terminal.text, terminal.text
        assert folder not in terminal.text
        screenshot(terminal.emulator).quantize(128).save(target, optimize=True)


if __name__ == "__main__":
    main(Path(__file__).parents[3] / "docs" / "terminal.png")
