"""Each thing that the transcript holds, as rows."""

import json
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import ROOT, AgentStatus, AgentSummary
from triode.pipeline.protocol.notifications import PlanUpdated
from triode.pipeline.protocol.threads import Turn
from triode.ui.terminal.render import humanize
from triode.ui.terminal.render.calls import (
    MARKS,
    FileDiff,
    command_rows,
    file_diffs,
    mcp_call_rows,
    patch_rows,
)
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.rows import (
    ACCENT,
    BAD,
    BOLD,
    FAINT,
    GOOD,
    INDENT,
    PLAIN,
    WARN,
    Look,
    Row,
    Span,
    clip,
    folded,
    led,
    more,
    restyled,
    table,
    wrap,
)
from triode.ui.text import one_line
from triode.ui.wording import agent_action, agent_name

# MERGED ui/terminal/look/cells: Each thing that the transcript holds, as rows.
BULLET: Row = [(PLAIN, "• ")]
PROMPT: Row = [(f"{ACCENT},{BOLD}", "› ")]


class Note(Struct, frozen=True):
    """Something that the terminal itself says, perhaps with a table."""

    text: Row
    mark: Span = (FAINT, "· ")
    records: Sequence[Sequence[Row]] = ()
    aligns: Sequence[str] = ()


class TurnEnd(Struct, frozen=True):
    turn: Turn
    diff: str = ""
    tokens: int = 0
    last_exit_code: int | None = None


Cell = items.ThreadItem | PlanUpdated | FileDiff | Note | TurnEnd


def notice(text: str) -> Note:
    return Note([(FAINT, text)])


def warning(text: str) -> Note:
    return Note([(PLAIN, text)], (WARN, "! "))


def failure(text: str) -> Note:
    return Note([(PLAIN, text)], MARKS["failed"])


def cell_rows(cell: Cell, look: Look) -> list[Row]:
    return or_plain(lambda: _rows(cell, look), cell, look.width)


def _rows(cell: Cell, look: Look) -> list[Row]:
    match cell:
        case items.UserMessage():
            return _prompt(cell, look)
        case items.AgentMessage():
            return led(_markdown(cell.text, look), BULLET) + cut_mark(cell)
        case items.Reasoning():
            return _reasoning(cell, look)
        case items.CommandExecution():
            return command_rows(cell, look)
        case items.FileChange():
            return patch_rows(cell, look)
        case items.McpToolCall():
            return mcp_call_rows(cell, look)
        case items.EnteredReviewMode() | items.ExitedReviewMode():
            return []  # The prompt before them and the answer after them say it all.
        case items.CollabAgentToolCall(tool="wait" | "listAgents") if not look.full:
            return []  # The tree shows who is at work.
        case PlanUpdated():
            return _plan(cell, look)
        case FileDiff():
            title = wrap([(BOLD, cell.name), *cell.counts()], look.width, INDENT)
            return title + cell.rows(look.width)
        case TurnEnd():
            return _turn_end(cell, look)
        case Note():
            details = table(cell.records, look.width - 2, cell.aligns)
            return wrap(cell.text, look.width, [cell.mark]) + led(details, INDENT)
    verb, subject, status = _action(cell, look)
    row = [MARKS[status], (BOLD, verb), (PLAIN, f" {subject}")]
    return wrap(row[1:], look.width, row[:1]) if look.full else [clip(row, look.width)]


def cut_mark(message: items.AgentMessage) -> list[Row]:
    return [[(FAINT, "  … cut short")]] if message.cut and message.text else []


def _markdown(text: str, look: Look) -> list[Row]:
    from triode.ui.terminal.render.markdown import markdown_rows

    return markdown_rows(text, look.width - 2)


def _prompt(message: items.UserMessage, look: Look) -> list[Row]:
    rows = folded(message.text, 8, look, lambda text: wrap([(BOLD, text)], look.width, PROMPT))
    for part in message.content:
        if isinstance(part, items.LocalImageInput | items.ImageInput):
            name = humanize.short_path(getattr(part, "path", ""), look.cwd)
            rows.append(clip([(FAINT, f"  + image {name}")], look.width))
    return rows


def _reasoning(thought: items.Reasoning, look: Look) -> list[Row]:
    def draw(text: str) -> list[Row]:
        rows = [row for row in _markdown(text, look) if row or look.full]
        return led([restyled(row, "faint,italics") for row in rows], [(FAINT, "• ")])

    return folded("\n\n".join(thought.summary or thought.content), 3, look, draw)


def _plan(plan: PlanUpdated, look: Look) -> list[Row]:
    marks = {
        "completed": (GOOD, "  ✓ "),
        "inProgress": (ACCENT, "  ▸ "),
        "pending": (FAINT, "  ○ "),
    }
    styles = {"completed": FAINT, "inProgress": BOLD, "pending": PLAIN}
    rows = wrap([(BOLD, "Plan"), (FAINT, f"  {plan.explanation or ''}")], look.width, BULLET)
    for step in plan.plan:
        rows += wrap([(styles[step.status], step.step)], look.width, [marks[step.status]])
    return rows


def _turn_end(end: TurnEnd, look: Look) -> list[Row]:
    turn, diffs = end.turn, file_diffs(end.diff)
    ending = {"interrupted": (WARN, "Interrupted"), "failed": (BAD, "Failed")}
    facts = [] if turn.duration_ms is None else [humanize.took(turn.duration_ms)]
    facts += [f"{humanize.tokens(end.tokens)} tokens"] if end.tokens else []
    facts += [f"{humanize.count(len(diffs), 'file')} changed"] if diffs else []
    line = [ending.get(turn.status, (FAINT, "Done")), *((FAINT, f" · {fact}") for fact in facts)]
    if end.last_exit_code:
        line += [(FAINT, " · "), (BAD, f"last command failed (exit {end.last_exit_code})")]
    rows = cell_rows(failure(turn.error.message), look) if turn.error else []
    rows += wrap(line, look.width, [(FAINT, "─ ")])
    shown = diffs[: look.limit(10)]
    for diff in shown:
        rows += wrap([(PLAIN, diff.name), *diff.counts()], look.width, INDENT)
    return rows + more(len(diffs) - len(shown), "file", look)


def _action(item: items.ThreadItem, look: Look) -> tuple[str, str, items.Status]:
    """An item that takes one line."""
    match item:
        case items.DynamicToolCall():
            return item.tool, json.dumps(item.arguments, ensure_ascii=False), item.status
        case items.CollabAgentToolCall():
            return *agent_action(item), item.status
        case items.ImageView():
            return "Viewed", humanize.short_path(item.path, look.cwd), "completed"
        case items.WebSearch():
            return "Searched", item.query, "completed"
        case items.ImageGeneration():
            return "Drew", humanize.short_path(item.saved_path or "", look.cwd), item.status
        case items.ContextCompaction(tokens_before=int(before), tokens_after=int(after)):
            change = f"{humanize.tokens(before)} → {humanize.tokens(after)} tokens"
            return "Compacted", f"the conversation: {change}", "completed"
    return "Compacting", "the conversation", "inProgress"


# MERGED ui/terminal/look/agents: Sub-agents as a tree.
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
    spent = f"{humanize.tokens(agent.tokens)} tokens"
    return f"{agent.role} · worktree · {spent}" if agent.worktree else f"{agent.role} · {spent}"


def _branch(lines: str, agent: AgentSummary) -> Row:
    doing = (agent.message or agent.task) if agent.status == "running" else agent.status
    return [
        (FAINT, f"  {lines}"),
        _MARKS[agent.status],
        (PLAIN, agent.path.rpartition("/")[2]),
        (FAINT, f"  {facts(agent)} · {one_line(doing, _GIST)}"),
    ]
