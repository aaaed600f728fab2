"""What a front end says and offers by itself, as styled text that either of them can draw."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import ROOT, AgentStatus, AgentSummary
from triode.pipeline.protocol.items import agent_name
from triode.pipeline.protocol.notifications import PlanUpdated
from triode.pipeline.protocol.threads import Goal, GoalStatus, Turn
from triode.ui import humanize
from triode.ui.text import one_line

# A style is an urwid foreground. The terminal's own colours suit its background, dark or light.
PLAIN = ""
BOLD = "bold"
FAINT = "faint"
ITALIC = "italics"
FOUND = "standout"
ACCENT = "dark cyan"
GOOD = "dark green"
BAD = "dark red"
WARN = "brown"
KEYWORD = "dark magenta"

Span = tuple[str, str]  # A style and its text.
Row = list[Span]

AGENT_MARKS: dict[AgentStatus, Span] = {
    "running": (ACCENT, "○ "),
    "completed": (GOOD, "✓ "),
    "errored": (BAD, "✗ "),
    "interrupted": (WARN, "✗ "),
}
PREVIEW_LENGTH = 160

# What each status is called, and how to go on from it.
GOAL_STATES: dict[GoalStatus, tuple[str, str]] = {
    "active": ("goal", ""),
    "paused": ("goal paused", "/goal resume goes on"),
    "blocked": ("goal blocked", "your next message goes on"),
    "usageLimited": ("goal out of quota", "/goal resume goes on"),
    "budgetLimited": ("goal out of budget", "/goal budget TOKENS raises it"),
    "complete": ("goal met", ""),
}


Value = TypeVar("Value", covariant=True)


@dataclass(frozen=True)
class Choice(Generic[Value]):
    label: str
    value: Value
    detail: str = ""
    key: str = ""  # A letter that chooses it.
    number: int = 0  # What a menu calls it, if not its place.


class Note(Struct, frozen=True):
    """Something that the front end itself says, perhaps with a table."""

    text: Row
    mark: Span = (FAINT, "· ")
    records: Sequence[Sequence[Row]] = ()
    aligns: Sequence[str] = ()
    in_columns: bool = False  # Records go side by side, as far as the width allows.


class TurnEnd(Struct, frozen=True):
    """The summary that follows a turn."""

    turn: Turn
    diff: str = ""
    tokens: int = 0
    last_exit_code: int | None = None
    files: int = 0  # How many changed. The diff may leave some out.


Entry = items.ThreadItem | PlanUpdated | Note | TurnEnd


def notice(text: str) -> Note:
    return Note([(FAINT, text)])


def warning(text: str) -> Note:
    return Note([(PLAIN, text)], (WARN, "! "))


def failure(text: str) -> Note:
    return Note([(PLAIN, text)], (BAD, "✗ "))


def goal_note(goal: Goal) -> Note:
    label, advice = GOAL_STATES[goal.status]
    check = goal.check and f"until {one_line(goal.check, 60)} passes"
    details = (one_line(goal.objective, 200), check, f"{goal_tokens(goal)} tokens", advice)
    return Note([(BOLD, label.capitalize()), (FAINT, "  " + " · ".join(filter(None, details)))])


def goal_tokens(goal: Goal) -> str:
    counts = [goal.tokens_used, *([goal.token_budget] if goal.token_budget else [])]
    return "/".join(map(humanize.tokens, counts))


def branches(agents: Iterable[AgentSummary]) -> Iterator[tuple[str, AgentSummary]]:
    """Each agent below its parent, with the lines that lead to it."""
    children: dict[str, list[AgentSummary]] = {}
    for agent in agents:
        children.setdefault(agent.path.rpartition("/")[0], []).append(agent)

    def below(path: str, lines: str) -> list[tuple[str, bool, AgentSummary]]:
        siblings = children.pop(path, [])
        return [(lines, agent is siblings[-1], agent) for agent in reversed(siblings)]

    waiting = below(ROOT, "")
    while waiting:
        lines, last, agent = waiting.pop()
        yield lines + ("└ " if last else "├ "), agent
        waiting += below(agent.path, lines + ("  " if last else "│ "))


def ended_note(agent: AgentSummary) -> Note:
    outcome = f" {agent.status}  {one_line(agent.message, PREVIEW_LENGTH)}".rstrip()
    return Note([(BOLD, agent_name(agent.path)), (FAINT, outcome)], AGENT_MARKS[agent.status])


def agent_details(agent: AgentSummary) -> str:
    spent = f"{humanize.tokens(agent.tokens)} tokens"
    return f"{agent.role} · worktree · {spent}" if agent.worktree else f"{agent.role} · {spent}"
