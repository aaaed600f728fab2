"""`--worktree`, /worktree and /best-of, in a real terminal."""

from tests.support.model import Gate, say
from tests.support.model.calls import patch, run
from tests.support.terminal import DOWN, ENTER, ESC, TAB
from tests.support.terminal_user import FIXED, SOURCE, fix
from tests.support.trees import write_tree


def test_work_in_a_worktree_comes_back_past_a_conflict_and_is_undone(terminal_user, model):
    cart = terminal_user.project / "cart.py"
    model.script(fix(), "Fixed.")
    session = terminal_user.start("--worktree", "Fix the total")
    session.see("─ Done", "triode/fix-the-total")
    assert cart.read_text() == SOURCE

    session.quit()
    session.see("triode worktree merge fix-the-total")
    session = terminal_user.start("resume")
    session.see("· in fix-the-total")
    session.press(ESC)
    session.exit_code()
    session = terminal_user.open("resume", "--last")
    session.see(f"…/{terminal_user.project.name} (triode/fix-the-total)")

    cart.write_text(mine := SOURCE.replace("1:", "2:"))
    session.enter("/worktree merge")
    session.see("conflict  cart.py", "<<<<<<< yours")
    session.answer("Merge anyway?", DOWN)
    session.see("Merged fix-the-total")
    assert ">>>>>>> worktree" in cart.read_text()
    session.enter("/undo")
    session.until(lambda: cart.read_text() == mine, "the undo")

    cart.write_text(SOURCE)
    session.enter("/worktree")
    session.answer("Worktrees", DOWN)
    session.answer("Worktree fix-the-total", DOWN)
    session.until(lambda: cart.read_text() == FIXED, "the merge")
    session.enter("/worktree remove fix-the-total")
    session.see("Removed fix-the-total.")
    session.enter("/worktree mrege")
    session.see("There is no worktree named mrege. Did you mean merge?")
    session.enter("/worktree new second")
    session.see("Now in the worktree second")
    (copy,) = terminal_user.harness.home.glob("worktrees/*/second/*/cart.py")
    write_tree(copy.parent, {".gitignore": "*.log\n", "run.log": "An hour's work"})
    session.enter("/worktree remove")
    session.see("not merged: .gitignore", "no merge takes: run.log")
    session.answer("Remove second?", DOWN)
    session.see("Removed second.")
    session.quit()


def test_the_diff_can_be_read_during_a_turn(terminal_user, model):
    model.script(fix(), [gate := Gate(), say("Fixed.")])
    session = terminal_user.start("--worktree", "Fix the total")
    session.until(lambda: len(model.requests) == 2, "the edit")
    session.enter("/worktree diff")
    session.see("Worktree fix-the-total", "cart.py")
    gate.open()


def test_attempts_are_stopped_compared_and_chosen(terminal_user, model):
    work = {
        "fixer": fix(),
        "writer": patch("*** Add File: notes\n+one\n+two\n+three"),
        "slow": run("sleep 300", yield_time_ms=300_000),
    }

    def reply(request):
        name = request.body["model"]
        return f"Said by {name}." if request.outputs else work[name]

    model.always(reply)
    session = terminal_user.open()
    session.enter("/best-of 2 -m slow Wait for python -m server")
    session.until(lambda: len(terminal_user.harness.processes("sleep")) == 2, "both commands")
    session.enter("never sent")
    session.see("queued: never sent", "$ sleep 300")
    session.press(ESC)
    session.answer("Which attempt?", DOWN)
    session.answer("Discard every attempt")
    session.see("Removed 2 worktrees.", "› never sent")
    assert not terminal_user.harness.processes("sleep")

    session.press("\x15")
    session.enter("/best-of -m writer -m fixer Fix it")
    session.see("1. fix-it-2  fixer · 1 file (+1 -1)", "Said by writer.", "Which attempt?")
    session.process.kill()
    session.exit_code()
    session = terminal_user.open()
    session.enter("/best-of")
    session.answer("Which attempt?")
    session.see("return sum(prices)")
    session.press(TAB)
    session.see("three")
    session.press(ENTER)
    session.answer("Discard the attempts")
    session.see("Going on from fix-it", "Removed 2 worktrees.")
    assert (terminal_user.project / "notes").exists()
    assert (terminal_user.project / "cart.py").read_text() == SOURCE
    session.enter("/undo")
    session.until(lambda: not (terminal_user.project / "notes").exists(), "the undo")
