"""Sub-agents as a tree."""

from collections.abc import Iterable, Iterator

from triode.pipeline.protocol.agents import ROOT, AgentStatus, AgentSummary
from triode.ui.terminal.look import words
from triode.ui.terminal.look.cells import Note
from triode.ui.terminal.look.rows import (
    ACCENT,
    BAD,
    BOLD,
    FAINT,
    GOOD,
    PLAIN,
    WARN,
    Row,
    Span,
    clip,
)
from triode.ui.text import one_line
from triode.ui.wording import agent_name

_MARKS: dict[AgentStatus, Span] = {
    "running": (ACCENT, "○ "),
    "completed": (GOOD, "✓ "),
    "errored": (BAD, "✗ "),
    "interrupted": (WARN, "✗ "),
}
_MOST_ROWS = 10
_GIST = 160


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


def tree_rows(agents: list[AgentSummary], width: int) -> list[Row]:
    """In a crowd, those that have finished give way."""
    if len(agents) > _MOST_ROWS:
        agents = [agent for agent in agents if agent.status == "running"]
    return [clip(_branch(lines, agent), width) for lines, agent in branches(agents)]


def ended_note(agent: AgentSummary) -> Note:
    said = f" {agent.status}  {one_line(agent.message, _GIST)}".rstrip()
    return Note([(BOLD, agent_name(agent.path)), (FAINT, said)], _MARKS[agent.status])


def facts(agent: AgentSummary) -> str:
    spent = f"{words.tokens(agent.tokens)} tokens"
    return f"{agent.role} · worktree · {spent}" if agent.worktree else f"{agent.role} · {spent}"


def _branch(lines: str, agent: AgentSummary) -> Row:
    doing = (agent.message or agent.task) if agent.status == "running" else agent.status
    return [
        (FAINT, f"  {lines}"),
        _MARKS[agent.status],
        (PLAIN, agent.path.rpartition("/")[2]),
        (FAINT, f"  {facts(agent)} · {one_line(doing, _GIST)}"),
    ]
