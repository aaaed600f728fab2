"""Two terminals on one thread of a daemon, and what ends when a terminal leaves a thread."""

import pytest

from tests.support.model import stall
from tests.support.model.calls import escalated, run
from tests.support.terminal import ESC, TAB

ENDED = "Leaving the last thread ended its job: sleep 300"


@pytest.fixture
def windows(terminal_user, model):
    model.script("Hello.")
    terminal_user.harness.run("daemon", "start")
    terminal_user.callback(terminal_user.harness.run, "daemon", "stop")
    first = terminal_user.open()
    first.turn("Begin")
    second = terminal_user.open("resume", "--last")
    second.see("Hello.")
    return first, second


def test_a_stopped_turn_returns_each_queued_message_to_its_own_window(windows, model):
    first, second = windows
    model.script(stall())
    first.enter("Work")
    for window, text in [(first, "one"), (second, "two"), (first, "three"), (second, "four")]:
        window.see("esc to stop")
        window.press(text, TAB)
        first.see(f"queued: {text}")
        second.see(f"queued: {text}")
    first.press(ESC)
    first.see("› one", "  three")
    second.see("› two", "  four")
    first.until(lambda: "queued" not in first.screen)
    assert "two" not in first.screen and "four" not in first.screen


def test_a_half_written_refusal_outlasts_the_other_windows_answer(windows, model):
    first, second = windows
    model.script(escalated("echo made"), stall())
    first.enter("Work")
    second.see("Run this command?")
    [last] = [row for row in second.screen.splitlines() if "say what to do instead" in row]
    second.answer("Run this command?", last.strip()[0])
    second.see("What should it do instead?")
    second.press("use the other folder")
    second.see("use the other folder")
    first.answer("Run this command?")
    second.see("answered elsewhere", "✓ $ echo made")
    assert "What should it do" not in second.screen
    assert "› use the other folder" in second.screen
    first.see("✓ $ echo made")
    assert "answered elsewhere" not in first.text


def test_a_rewind_is_shown_in_the_other_window(windows, model):
    first, second = windows
    first.enter("/rewind")
    first.answer("Rewind to before")
    first.answer("Rewind what?", "2")
    second.see("Another client has rewound this thread to before “Begin”.")
    model.script("Again.")
    first.see("Rewound to")
    first.turn(" anew")
    assert "Another client" not in first.text


def test_a_job_goes_on_until_the_last_window_leaves_its_thread(windows, terminal_user, model):
    first, second = windows
    model.script(run("sleep 300", yield_time_ms=250), "It runs.")
    first.turn("Serve")
    first.enter("/fork")
    first.see("Forked")
    first.enter("/ps")
    first.see("No background job")
    assert ENDED not in first.text and terminal_user.harness.processes("sleep")
    second.see("1 job")
    second.enter("/new")
    second.see(ENDED)
    assert not terminal_user.harness.processes("sleep")
