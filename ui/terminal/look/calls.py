"""Commands, MCP calls and patches, with their output, as rows."""

from triode.pipeline.protocol import items
from triode.pipeline.text import spelled_out
from triode.ui.terminal.look import words
from triode.ui.terminal.look.diffs import FileDiff
from triode.ui.terminal.look.folding import Look, folded, more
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
    last_written,
    wrap,
)
from triode.ui.text import printable_output
from triode.ui.wording import call_line, outcome_text

_TO_DO = {"add": "Add", "delete": "Delete", "update": "Edit"}
_DONE = {"add": "Added", "delete": "Deleted", "update": "Edited"}
_DIFF_LINES = 24
_BAR: Row = [(FAINT, "  │ ")]
MARKS: dict[items.Status, Span] = {
    "inProgress": (ACCENT, "○ "),
    "completed": (GOOD, "✓ "),
    "failed": (BAD, "✗ "),
    "declined": (WARN, "✗ "),
}


def command_rows(command: items.CommandExecution, look: Look) -> list[Row]:
    def draw(script: str) -> list[Row]:
        sign = "! " if command.source == "userShell" else "$ "
        spans = [(PLAIN, spelled_out(script)), *_outcome(command)]
        return wrap(spans, look.width, [mark, (FAINT, sign)])

    running = command.process_id and command.exit_code is None and command.status == "completed"
    mark = MARKS["inProgress" if running else "failed" if command.exit_code else command.status]
    shown = 20 if command.source == "userShell" else 8 if command.exit_code else 3
    ran = command.status != "declined"
    output = _output(command.aggregated_output or "", shown, look) if ran else []
    return folded(command.script.strip(" \n"), 4, look, draw) + output


def mcp_call_rows(call: items.McpToolCall, look: Look) -> list[Row]:
    def draw(line: str) -> list[Row]:
        return wrap([(PLAIN, line)], look.width, [MARKS[call.status]])

    return folded(call_line(call), 2, look, draw) + _output(outcome_text(call), 3, look)


def patch_rows(patch: items.FileChange, look: Look) -> list[Row]:
    applied = patch.status == "completed"
    rows = []
    for change in patch.changes:
        diff = FileDiff.of(change, look.cwd)
        verb = (_DONE if applied else _TO_DO)[change.kind.type]
        title = [(BOLD, f"{verb} "), (PLAIN, diff.name), *diff.counts()]
        if patch.status in ("declined", "failed"):
            title.append((WARN, "  refused" if patch.status == "declined" else "  failed"))
            title.append((WARN, ", not applied"))
        rows += wrap(title, look.width, [MARKS[patch.status]])
        if look.full or (applied and change.kind.type != "delete"):
            rows += diff.rows(look.width, look.limit(_DIFF_LINES))
            rows += [] if look.full else more(len(diff.lines) - _DIFF_LINES, "line", look)
    if patch.error and not rows:
        rows = wrap([(BOLD, "Patch"), (WARN, "  not applied")], look.width, [MARKS["failed"]])
    return rows + (_output(patch.error or "", 4, look) if patch.status == "failed" else [])


def _outcome(command: items.CommandExecution) -> Row:
    if command.status == "inProgress":
        return []
    if command.status == "declined":
        return [(WARN, "  refused, not run")]
    if command.exit_code is None:
        goes_on = command.process_id and command.status == "completed"
        return [(FAINT, f"  goes on as job {command.process_id}" if goes_on else "  stopped")]
    slow = (command.duration_ms or 0) >= 100
    code = [(BAD, f"  exit {command.exit_code}")] if command.exit_code else []
    return code + ([(FAINT, f"  {words.took(command.duration_ms or 0)}")] if slow else [])


def _output(output: str, shown: int, look: Look) -> list[Row]:
    """The end of the output, where a command gives its verdict."""
    if "\r" in output and not look.full:
        output = "\n".join(map(last_written, output.split("\n")))
    if not (text := printable_output(output).rstrip().lstrip("\n")):
        return []
    lines = text.split("\n")
    if look.full:
        return [row for line in lines for row in wrap([(PLAIN, line)], look.width, _BAR, _BAR)]
    hidden = len(lines) - shown if len(lines) > shown + 1 else 0
    earlier = [f"… {words.count(hidden, 'earlier line')} (ctrl+t)"] if hidden else []
    tail = earlier + [line[: look.width * 2] for line in lines[hidden:]]
    return [clip([*_BAR, (FAINT, line)], look.width) for line in tail]
