"""What the model is told about its goal, and when its rounds make no progress."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.threads import Goal

MAX_OBJECTIVE_CHARACTERS = 4000
_IDLE_ROUNDS, _REPEATED_FAILURES = 3, 5
_MAX_NAMED_TESTS = 20
# What differs between two runs of the same thing: durations, times, addresses, temporary names.
_INCIDENTAL = re.compile(
    r"\b\d[\d.]{0,20} ?([mµun]?s|secs?|seconds)\b|\b\d\d?:\d\d(:\d\d)?([.,]\d+)?|\b0x[0-9a-fA-F]+"
    r"|\btmp[\w.]{6,}|\bpytest-\d+|(duration_ms|[Ss]eed|pid)\W{1,3}[\d.]+"
)

BUDGET_SPENT = note(
    "goal_progress",
    "The goal's token budget is spent. Call no more tools. Say what is done and what remains.",
)


def check_terms(objective: str | None, check: str | None, token_budget: int | None) -> None:
    """Raises if one that is given cannot be used."""
    if objective is not None and not 0 < len(objective.strip()) <= MAX_OBJECTIVE_CHARACTERS:
        raise TriodeError(f"a goal's objective needs 1 to {MAX_OBJECTIVE_CHARACTERS:,} characters")
    if check is not None and (not check.strip() or "\0" in check):
        raise TriodeError("a check must be a command, such as `pytest -q`")
    if token_budget is not None and token_budget < 1:
        raise TriodeError("a goal's token budget must be at least 1")


def goal_layer(goal: Goal, in_code_mode: bool) -> str:
    """It holds no running totals, so that it is sent only once."""
    update = 'tools.update_goal({status: "%s"})'
    if not in_code_mode:
        update = 'call_tool(name="update_goal", arguments={"status": "%s"})'
    if goal.check:
        ending = (
            f"Whenever you stop, this check runs, and the goal is met once it passes: {goal.check}"
            "\nFix the cause and do not weaken the tests; the user is told of each change to them."
        )
    else:
        ending = (
            "You will be asked to go on until you have verified every part of it, and said so with "
            f"{update % 'complete'}."
        )
    blocked = f"If only the user can remove what is in the way, use {update % 'blocked'}."
    budget = f"\nIts budget is {goal.token_budget:,} tokens." if goal.token_budget else ""
    return f"The user's goal:\n{goal.objective}\n\n{ending}\n{blocked}{budget}"


def tokens_left(goal: Goal) -> int | None:
    return goal.token_budget and max(goal.token_budget - goal.tokens_used, 0)


def after_rewind(then: Goal | None, now: Goal | None) -> Goal | None:
    """The goal once the turns since `then` are gone, and with them a goal that they set or ended.

    Tokens stay spent, and a goal that the user has since paused or cleared does not start again.
    """
    if not (then and now):
        return None
    if (then.objective, then.created_at) != (now.objective, now.created_at):
        return then
    if now.status in ("complete", "blocked"):
        return replace(now, status=then.status, changed_tests=then.changed_tests)
    return now


def progress_note(goal: Goal, *lines: str) -> Message:
    """The lines that are not empty, and what is left of the budget."""
    left = tokens_left(goal)
    budget = "" if left is None else f"{left:,} of the goal's {goal.token_budget:,} tokens remain."
    return note("goal_progress", "\n".join(filter(None, [*lines, budget])))


def go_on_note(goal: Goal) -> Message:
    ending = "" if goal.check else " If it is met, give the evidence and mark it complete."
    return progress_note(goal, f"Go on with the goal.{ending}")


def changed_tests_text(changes: Mapping[str, str]) -> str:
    """`changes` says of each path whether it was added, changed or deleted."""
    if not changes:
        return ""
    paths = sorted(changes, key=lambda path: (changes[path] == "added", path))
    named = ", ".join(f"{path} ({changes[path]})" for path in paths[:_MAX_NAMED_TESTS])
    more = f" and {len(paths) - _MAX_NAMED_TESTS:,} more" * (len(paths) > _MAX_NAMED_TESTS)
    return f"The check's tests differ from when the goal began: {named}{more}."


class Progress:
    """Follows a goal's rounds. A round ends when the model stops.

    It makes no progress if the model tries nothing new, or the check fails in a way that it has
    failed before. The second is allowed for longer, since some checks say nothing until they pass.
    """

    def __init__(self) -> None:
        self.rounds = 0
        self._calls: set[int] = set()
        self._failures: set[int] = set()
        self._known_calls = 0
        self._idle = self._repeated = 0

    def count_call(self, call_and_result: str) -> None:
        self._calls.add(_fingerprint(call_and_result))

    def end_round(self, failure: str | None) -> None:
        """`failure` is the output of the check, if the goal has one."""
        self.rounds += 1
        self._idle = 0 if len(self._calls) > self._known_calls else self._idle + 1
        self._known_calls = len(self._calls)
        if failure is not None:
            key = _fingerprint(failure)
            self._repeated = self._repeated + 1 if key in self._failures else 0
            self._failures.add(key)

    @property
    def warning(self) -> str:
        same = "It has failed in just this way before. Find out why, and try something else."
        return same if self._repeated else ""

    @property
    def stalled(self) -> str | None:
        """Why another round would be of no use, if so."""
        if self._idle >= _IDLE_ROUNDS:
            return f"no progress, as the model tried nothing new in {self._idle} rounds"
        if self._repeated >= _REPEATED_FAILURES:
            return f"no progress, as the check failed as before in {self._repeated} more rounds"
        return None


def _fingerprint(text: str) -> int:
    """Parallel tests end in any order, so that of the lines does not count."""
    return hash(tuple(sorted(_INCIDENTAL.sub("", text).splitlines())))


def only_adds_tests(hunks: str) -> bool:
    """Whether a test file lost no line, and gained none with a word that may switch a test off."""
    switches_off = r"skip|xfail|ignore|disabled|pending|\.only|\b(exit|return)\b"
    return bool(hunks) and not re.search(rf"(?im)^-|^\+.*({switches_off})", hunks)
