"""A long task whose user keeps interrupting it."""

from tests.support.extensions import Recorder, write_hooks
from tests.support.model import stall
from tests.support.model.calls import run
from tests.support.terminal import ESC
from tests.support.terminal_user import FIXED, SOURCE, fix


def stop(terminal):
    stopped = terminal.text.count("─ Interrupted")
    terminal.press(ESC)
    terminal.until(lambda: terminal.text.count("─ Interrupted") > stopped, "the interruption")


def test_steering_outlasts_a_stop_an_undo_a_compaction_a_fork_and_a_restart(terminal_user, model):
    harness, recorder = terminal_user.harness, Recorder(terminal_user.harness)
    write_hooks(harness.home, UserPromptSubmit=recorder.hook)
    replies = "Minded.", "SUMMARY", "In the fork.", "In the original."
    model.script([fix(), run("seq 3000")], stall(), *replies)
    terminal = terminal_user.open("Fix the total")
    model.wait_for_requests(2)
    terminal.enter("Mind the pears")
    terminal.see("steering: Mind the pears")
    terminal.press(ESC)
    terminal.see("Minded.")
    terminal.see("─ Done")
    assert (terminal_user.project / "cart.py").read_text() == FIXED
    terminal.enter("/undo")
    terminal.until(lambda: (terminal_user.project / "cart.py").read_text() == SOURCE)
    terminal.enter("/compact")
    terminal.see("Compacted")
    terminal.quit()

    thread = harness.transcripts()[0].stem
    assert thread in harness.run("threads", "search", "pears").stdout
    harness.run("exec", "fork", thread, "Go on there")
    harness.run("exec", "resume", thread, "Go on here")
    for request in model.requests[-2:]:
        assert request.text.count("SUMMARY") == 1
    assert harness.run("threads", "export", thread).stdout.count("Mind the pears") == 1
    prompts = [each["prompt"] for each in recorder.inputs()]
    assert prompts == ["Fix the total", "Mind the pears", "Go on there", "Go on here"]
    harness.run("redo", thread)
    assert (terminal_user.project / "cart.py").read_text() == FIXED
