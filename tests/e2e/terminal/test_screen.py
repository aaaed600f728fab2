"""The terminal stays whole: through resizes, hostile text and every way of leaving."""

import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.harness import TRIODE
from tests.support.model import Gate, say, stall
from tests.support.model.calls import escalated, patch, run
from tests.support.model.parts import Raw
from tests.support.terminal import (
    ALTERNATE_SCREEN,
    BRACKETED_PASTE,
    ENTER,
    ESC,
    FOCUS_REPORTS,
    ctrl,
)
from tests.support.terminal_user import ARMED, READY, fix
from tests.support.tiny_model import hub_server, tiny_repository

HOSTILE = "<\x1b[2J\x1b]0;owned\x07\r\x07\x9b2J>"
NUMBERED = [f"line {number:03} " + "pad " * 12 + "\n" for number in range(200)]


def assert_restored(terminal):
    emulator = terminal.emulator
    assert terminal.modes == terminal.modes_at_start
    assert not any(map(emulator.has_mode, (ALTERNATE_SCREEN, BRACKETED_PASTE, FOCUS_REPORTS)))
    assert not emulator.cursor.hidden
    assert terminal.output.count(b"\x1b[>1u") == terminal.output.count(b"\x1b[<u")


def assert_each_line_once(text):
    assert re.findall(r"line (\d+)", text) == [f"{number:03}" for number in range(200)]
    assert text.count(READY) == 1


def numbered_lines(gates):
    """One message that pauses at each gate, after another 70 lines."""
    message = {"type": "message", "id": "m", "role": "assistant", "content": []}
    deltas = [
        {"type": "response.output_text.delta", "item_id": "m", "delta": line} for line in NUMBERED
    ]
    whole = message | {"content": [{"type": "output_text", "text": "".join(NUMBERED)}]}
    added = {"type": "response.output_item.added", "item": message}
    done = {"type": "response.output_item.done", "item": whole}
    parts = [Raw((added, *deltas[:70])), gates[0], Raw(tuple(deltas[70:140])), gates[1]]
    return [*parts, Raw((*deltas[140:], done)), say("The end.")]


def test_resizing_leaves_each_line_once_also_on_resume(terminal_user, model):
    gates = Gate(), Gate()
    model.script(numbered_lines(gates))
    terminal = terminal_user.open("Count")
    for gate, last, columns in zip(gates, ("line 069", "line 139"), (40, 120), strict=True):
        terminal.see(last)
        terminal.resize(columns, 30)
        gate.open()
    terminal.see("─ Done", READY)
    assert_each_line_once(terminal.text)
    terminal.quit()

    resumed = terminal_user.start("resume", "--last")
    for columns in (40, 120):
        resumed.see("triode")
        resumed.resize(columns, 30)
        resumed.watch(0.1)
    resumed.see("The end.", READY)
    assert_each_line_once(resumed.text)


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_resizing_a_terminal_that_rewraps_leaves_each_line_once(terminal_user, model):
    def tmux(*arguments):
        return subprocess.check_output([*server, *arguments], cwd=terminal_user.user, text=True)

    def see(wanted):
        outer.until(lambda: wanted in tmux("capture-pane", "-p", "-S", "-"), wanted)

    gates = Gate(), Gate()
    model.script(numbered_lines(gates))
    server = ["tmux", "-u", "-f", "/dev/null", "-S", "tmux.socket"]
    session = f"cd .. && exec {shlex.join(server)} new-session -c shop {TRIODE} Count"
    outer = terminal_user.start(program=["sh", "-c", session])
    outer.see(READY)
    terminal_user.callback(tmux, "kill-server")
    for gate, last, columns in zip(gates, ("line 069", "line 139"), (40, 120), strict=True):
        see(last)
        tmux("resize-window", "-x", str(columns))
        see("\n\n" + "─" * columns + "\n›")
        gate.open()
    see("─ Done")
    history = tmux("capture-pane", "-p", "-J", "-S", "-")
    assert_each_line_once(history)
    assert "Working" not in history


def test_escape_sequences_never_reach_the_terminal(terminal_user, model):
    printing = r"printf 'out<\033[2'; sleep 0.1; printf 'J\033]0;owned\007\007>'"
    name = HOSTILE.replace("\r", "")
    model.script(
        [
            say("said<\x1b", "[2J&#27;[2J", HOSTILE),
            run(printing),
            patch(f"*** Add File: {name}\n+{name}"),
        ],
        escalated(f"echo '{HOSTILE}'"),
    )
    terminal_user.configure("tui.notifications = false")
    terminal = terminal_user.open("Begin", lines=50)
    terminal.see(
        ARMED,
        r"said<\x1b[2J",
        r"out<\x1b]0;owned\x07\x07>",
        r"Added <\x1b[2J",
        r"echo '<\x1b[2J\x1b]0;owned\x07\r",
    )
    terminal.press(ESC)
    terminal.see("─ Interrupted")
    terminal.press(ctrl("t"), "q", "@owned")
    terminal.see(r"› <\x1b[2J")
    untitled = re.sub(r"\x1b\]2;[\w ·]*shop · triode\x07".encode(), b"", terminal.output)
    assert not re.search(rb"\x1b\[2J|\x1b\]0|\x07|\xc2\x9b", untitled)
    assert "› Begin" in terminal.text


def test_it_fits_forty_columns_without_colour(terminal_user, model):
    terminal_user.env["NO_COLOR"] = "1"
    model.script(fix(), "```python\nreturn 1\n```")
    terminal = terminal_user.open("Fix it", columns=40)
    terminal.see("─ Done", "workspace-write", READY, "0% cached", "+     return sum(prices)")
    assert not re.search(rb"\x1b\[(\d+;)*(3[0-8]|9[0-7])(;\d+)*m", terminal.output)


def test_the_alternate_screen_can_be_asked_for(terminal_user, model):
    terminal_user.configure('tui.alternate_screen = "always"')
    model.script("Hello.")
    terminal = terminal_user.open("Hi")
    terminal.see("─ Done", "• Hello.")
    assert terminal.emulator.has_mode(ALTERNATE_SCREEN)
    terminal.quit()
    assert "• Hello." in terminal.screen
    assert_restored(terminal)


def test_one_ctrl_c_does_not_quit_and_two_do(terminal_user):
    terminal = terminal_user.open()
    terminal.press(ctrl("c"))
    terminal.see("ctrl+c again to quit")
    terminal.press(ctrl("c"))
    assert terminal.exit_code() == 0
    assert_restored(terminal)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_mid_turn_restores_the_terminal(terminal_user, model, number):
    model.script([say("Begun."), stall()])
    terminal = terminal_user.open("Begin")
    terminal.see("Begun.")
    terminal.press(ctrl("t"))
    terminal.see("Transcript")
    terminal.process.send_signal(number)
    assert terminal.exit_code() == 128 + number
    assert "triode resume" in terminal.screen
    assert_restored(terminal)


def test_a_hang_up_ends_it_and_its_command_and_keeps_the_draft(terminal_user, model):
    model.script(run("sleep 300"), "Back.")
    terminal = terminal_user.open("Wait")
    terminal.until(lambda: terminal_user.harness.processes("sleep"), "the command")
    terminal.press("unsent words")
    terminal.see("› unsent words")
    terminal.hang_up()
    assert terminal.process.wait(30) in (0, 128 + signal.SIGHUP)
    assert "unsent words" in (terminal_user.config.parent / "history.jsonl").read_text()
    assert not terminal_user.harness.processes("sleep")
    assert terminal_user.harness.exec("resume", "--last", "Go on").stdout == "Back.\n"
    assert "interrupted" in model.requests[-1].outputs[0]


def test_a_crash_restores_the_terminal(terminal_user):
    broken = "from triode.ui.terminal.pager import Pager\nPager.rows = lambda *_: 1 / 0"
    program = [sys.executable, "-c", f"{broken}\nfrom triode.__main__ import main\nmain()"]
    terminal = terminal_user.open(program=program)
    terminal.press(ctrl("t"))
    assert terminal.exit_code() == 1
    assert "division by zero" in terminal.text
    (terminal_user.harness.home / "log" / "triode.log").unlink()  # This traceback is expected.
    assert_restored(terminal)


def test_a_models_download_leaves_the_screen_whole(terminal_user):
    pytest.importorskip("xllamacpp", reason="needs the `local` extra")
    with hub_server("test/tiny", tiny_repository()) as hub:
        terminal_user.env["HF_ENDPOINT"] = hub.origin
        terminal = terminal_user.start("--local-provider", "embedded", "-m", "test/tiny")
        terminal.press("typed meanwhile")
        terminal.see("· Downloading test/tiny", "100%|", "Converting", READY)
    assert terminal.text.count("─" * 100) == 2
    assert " 0%|" not in terminal.text
    assert terminal.caret_row == "› typed meanwhile"


def test_suspending_gives_the_terminal_back_until_it_is_in_front_again(terminal_user):
    terminal_user.env["PS1"] = "shell> "
    terminal = terminal_user.start(program=["bash", "--norc", "--noediting", "-i"])
    terminal.press(TRIODE, ENTER)
    terminal.see(READY)
    terminal.press("my draft", ctrl("z"))
    terminal.see("Stopped")
    assert_restored(terminal)
    terminal.press("bg; wait %1; echo still-$((1 + 1))", ENTER)
    terminal.see("still-2")
    assert_restored(terminal)
    terminal.press("fg", ENTER)
    terminal.see("› my draft")
    terminal.press("!")
    terminal.see("› my draft!")
    assert terminal.modes != terminal.modes_at_start


def test_without_a_terminal_it_points_to_exec(terminal_user):
    ran = subprocess.run([TRIODE], env=terminal_user.env, input="", capture_output=True, text=True)
    assert ran.returncode
    assert "triode exec" in ran.stderr
