"""What the front ends say about the attempts of a best of N."""

from triode.actors.server.client import Event
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.best_of import Attempt, BestOf, Closed
from triode.ui import humanize
from triode.ui.text import one_line
from triode.ui.wording import command_text
from triode.ui.worktrees import lines_text

_SHOWN_LINE = 120


def attempt_of(best_of: BestOf, event: Event) -> Attempt | None:
    """The attempt from whose thread the event comes."""
    thread_id = getattr(getattr(event, "request", event), "thread_id", "")
    return next((each for each in best_of.attempts if each.thread_id == thread_id), None)


def activity(attempt: Attempt, event: Event) -> str:
    """One line, if the event says what the attempt is doing."""
    cwd, line = attempt.worktree.cwd, ""
    match event:
        case notifications.ItemStarted(item=items.CommandExecution() as command):
            line = command_text(command, cwd)
        case notifications.ItemCompleted(item=items.FileChange(status="completed") as patch):
            paths = (change.final_path.removeprefix(f"{cwd}/") for change in patch.changes)
            line = f"edited {', '.join(paths)}"
    return one_line(line, _SHOWN_LINE)


def result_text(best_of: BestOf, attempt: Attempt) -> str:
    if attempt.status == "completed":
        how = "and added to" if attempt.extends_tests else "but changed"
        tests = f", {how} {', '.join(attempt.changed_tests)}" * bool(attempt.changed_tests)
        return f"passed{tests}" if best_of.check else "completed"
    return one_line(f"failed: {attempt.error}" if attempt.error else "interrupted", _SHOWN_LINE)


def change_text(attempt: Attempt) -> str:
    return lines_text(attempt.files, attempt.added, attempt.removed)


def spent_text(attempt: Attempt) -> str:
    if attempt.cost is None:
        return f"{humanize.tokens(attempt.tokens)} tokens"
    return humanize.dollars(attempt.cost)


def closed_text(ended: BestOf, closed: Closed) -> str:
    removed = humanize.count(len(ended.attempts) - len(closed.kept), "worktree")
    return f"Removed {removed}." + f" Still in use: {', '.join(closed.kept)}." * bool(closed.kept)
