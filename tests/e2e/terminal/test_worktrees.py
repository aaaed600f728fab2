"""`--worktree` and /worktree, in a real terminal."""

from tests.support.terminal import DOWN
from tests.support.terminal_user import FIXED, SOURCE, fix


def test_work_in_a_worktree_comes_back_past_a_conflict_and_is_undone(terminal_user, model):
    cart = terminal_user.project / "cart.py"
    model.script(fix(), "Fixed.")
    session = terminal_user.start("--worktree", "Fix the total")
    session.see("─ Done", "triode/fix-the-total")
    assert cart.read_text() == SOURCE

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
    session.enter("/worktree second")
    session.see("Now in the worktree second")
    session.quit()
