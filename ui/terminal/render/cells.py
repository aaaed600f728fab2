"""Renders cells. A cell is one entry of the transcript, such as a message, a call or a note."""

import json

from triode.pipeline.diffs import changed_files
from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import AgentSummary
from triode.pipeline.protocol.notifications import PlanUpdated
from triode.pipeline.text import spelled_line
from triode.ui import humanize
from triode.ui.chat.notes import (
    ACCENT,
    AGENT_MARKS,
    BAD,
    BOLD,
    FAINT,
    GOOD,
    PLAIN,
    PREVIEW_LENGTH,
    WARN,
    Entry,
    Note,
    Row,
    TurnEnd,
    agent_details,
    branches,
    failure,
)
from triode.ui.terminal.render.calls import (
    MARKS,
    FileDiff,
    command_rows,
    mcp_call_rows,
    patch_rows,
    reason_rows,
)
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.reads import Reads, reads_row
from triode.ui.terminal.render.rows import (
    INDENT,
    Layout,
    clip,
    folded,
    more_row,
    prefixed,
    restyled,
    side_by_side,
    table,
    wrap,
)
from triode.ui.text import one_line, printable_prose
from triode.ui.wording import agent_action

BULLET: Row = [(PLAIN, "• ")]
PROMPT: Row = [(f"{ACCENT},{BOLD}", "› ")]

_MAX_TREE_ROWS = 10

Cell = Entry | Reads


def cell_rows(cell: Cell, layout: Layout) -> list[Row]:
    return or_plain(lambda: _rows(cell, layout), cell, layout.width)


def cut_mark(message: items.AgentMessage) -> list[Row]:
    return [[(FAINT, "  … cut short")]] if message.cut and message.text else []


def tree_rows(agents: list[AgentSummary], width: int) -> list[Row]:
    """The sub-agents as a tree. If there are many, only those that are running are shown."""
    if len(agents) > _MAX_TREE_ROWS:
        agents = [agent for agent in agents if agent.status == "running"]
    return [clip(_branch(lines, agent), width) for lines, agent in branches(agents)]


def _rows(cell: Cell, layout: Layout) -> list[Row]:
    match cell:
        case items.UserMessage():
            return _prompt(cell, layout)
        case items.AgentMessage():
            return prefixed(_markdown(cell.text, layout), BULLET) + cut_mark(cell)
        case items.Reasoning():
            return _reasoning(cell, layout)
        case items.CommandExecution():
            return command_rows(cell, layout)
        case Reads():
            return [reads_row(cell, layout)]
        case items.FileChange():
            return patch_rows(cell, layout)
        case items.McpToolCall():
            return mcp_call_rows(cell, layout)
        case items.EnteredReviewMode() | items.ExitedReviewMode():
            return []  # The review's prompt and answer are shown instead.
        case items.CollabAgentToolCall(tool="wait" | "listAgents") if not layout.full:
            return []  # The tree of sub-agents already shows this.
        case PlanUpdated():
            return _plan(cell, layout)
        case TurnEnd():
            return _turn_end(cell, layout)
        case Note():
            space = layout.width - 2
            records = side_by_side(cell.records, space) if cell.in_columns else cell.records
            details = table(records, space, cell.aligns)
            return wrap(cell.text, layout.width, [cell.mark]) + prefixed(details, INDENT)
    verb, subject, status = _action(cell, layout)
    row = [MARKS[status], (BOLD, verb), (PLAIN, f" {subject}")]
    rows = wrap(row[1:], layout.width, row[:1]) if layout.full else [clip(row, layout.width)]
    if isinstance(cell, items.DynamicToolCall) and status == "failed":
        texts = [str(part["text"]) for part in cell.content_items or () if "text" in part]
        rows += reason_rows("\n".join(texts), layout) if texts else []
    return rows


def _markdown(text: str, layout: Layout) -> list[Row]:
    from triode.ui.terminal.render.markdown import markdown_rows

    return markdown_rows(text, layout.width - 2)


def _prompt(message: items.UserMessage, layout: Layout) -> list[Row]:
    def draw(text: str) -> list[Row]:
        return wrap([(BOLD, printable_prose(text))], layout.width, PROMPT)

    rows = folded(message.text, 8, layout, draw)
    for part in message.content:
        if isinstance(part, items.LocalImageInput | items.ImageInput):
            name = humanize.short_path(getattr(part, "path", ""), layout.cwd)
            rows.append(clip([(FAINT, f"  + image {name}")], layout.width))
    return rows


def _reasoning(reasoning: items.Reasoning, layout: Layout) -> list[Row]:
    def draw(text: str) -> list[Row]:
        rows = [row for row in _markdown(text, layout) if row or layout.full]
        return prefixed([restyled(row, "faint,italics") for row in rows], [(FAINT, "• ")])

    return folded("\n\n".join(reasoning.summary or reasoning.content), 3, layout, draw)


def _plan(plan: PlanUpdated, layout: Layout) -> list[Row]:
    marks = {
        "completed": (GOOD, "  ✓ "),
        "inProgress": (ACCENT, "  ▸ "),
        "pending": (FAINT, "  ○ "),
    }
    styles = {"completed": FAINT, "inProgress": BOLD, "pending": PLAIN}
    rows = wrap([(BOLD, "Plan"), (FAINT, f"  {plan.explanation or ''}")], layout.width, BULLET)
    for step in plan.plan:
        text = printable_prose(step.step)
        rows += wrap([(styles[step.status], text)], layout.width, [marks[step.status]])
    return rows


def _turn_end(end: TurnEnd, layout: Layout) -> list[Row]:
    turn, diffs = end.turn, changed_files(end.diff)
    files = max(end.files, len(diffs))
    ending = {"interrupted": (WARN, "Interrupted"), "failed": (BAD, "Failed")}
    facts = [] if turn.duration_ms is None else [humanize.took(turn.duration_ms)]
    facts += [f"{humanize.tokens(end.tokens)} tokens"] if end.tokens else []
    facts += [f"{humanize.count(files, 'file')} changed"] if files else []
    line = [ending.get(turn.status, (FAINT, "Done")), *((FAINT, f" · {fact}") for fact in facts)]
    if end.last_exit_code:
        line += [(FAINT, " · "), (BAD, f"last command failed (exit {end.last_exit_code})")]
    rows = cell_rows(failure(turn.error.message), layout) if turn.error else []
    rows += wrap(line, layout.width, [(FAINT, "─ ")])
    shown = diffs[: layout.limit(10)]
    for file in shown:
        diff = FileDiff.of_file(file)
        moved = f"{spelled_line(file.old_path)} → " if file.old_path else ""
        deleted = [(FAINT, "  deleted")] if file.kind == "delete" else []
        rows += wrap([(PLAIN, moved + diff.name), *diff.counts(), *deleted], layout.width, INDENT)
    return rows + more_row(files - len(shown), "file", layout)


def _action(item: items.ThreadItem, layout: Layout) -> tuple[str, str, items.Status]:
    """The verb, subject and status of an item that takes one line."""
    match item:
        case items.DynamicToolCall(tool="read_file", arguments={"file_path": str(path)}):
            return "Read", humanize.short_path(path, layout.cwd), item.status
        case items.DynamicToolCall():
            return item.tool, json.dumps(item.arguments, ensure_ascii=False), item.status
        case items.CollabAgentToolCall():
            return *agent_action(item), item.status
        case items.ImageView():
            return "Viewed", humanize.short_path(item.path, layout.cwd), "completed"
        case items.WebSearch():
            return "Searched", item.query, "completed"
        case items.ImageGeneration():
            return "Drew", humanize.short_path(item.saved_path or "", layout.cwd), item.status
        case items.ContextCompaction(tokens_before=int(before), tokens_after=int(after)):
            change = f"{humanize.tokens(before)} → {humanize.tokens(after)} tokens"
            return "Compacted", f"the conversation: {change}", "completed"
    return "Compacting", "the conversation", "inProgress"


def _branch(lines: str, agent: AgentSummary) -> Row:
    activity = (agent.message or agent.task) if agent.status == "running" else agent.status
    return [
        (FAINT, f"  {lines}"),
        AGENT_MARKS[agent.status],
        (PLAIN, agent.path.rpartition("/")[2]),
        (FAINT, f"  {agent_details(agent)} · {one_line(activity, PREVIEW_LENGTH)}"),
    ]
