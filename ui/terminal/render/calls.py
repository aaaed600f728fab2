"""Commands, MCP calls and patches, with their output, as rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from triode.pipeline.diffs import HUNK
from triode.pipeline.protocol import items
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.items import Change
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui import humanize
from triode.ui.chat.notes import ACCENT, BAD, BOLD, FAINT, GOOD, PLAIN, WARN, Row, Span
from triode.ui.terminal.render.rows import INDENT, Layout, clip, folded, more_row, wrap
from triode.ui.text import printable_output
from triode.ui.wording import call_line, command_parts, diff_lines, hunk_lines, outcome_text

_PENDING_VERBS = {"add": "Add", "delete": "Delete", "update": "Edit"}
_APPLIED_VERBS = {"add": "Added", "delete": "Deleted", "update": "Edited"}
_DIFF_LINES = 24
_BAR: Row = [(FAINT, "  │ ")]
MARKS: dict[items.Status, Span] = {
    "inProgress": (ACCENT, "○ "),
    "completed": (GOOD, "✓ "),
    "failed": (BAD, "✗ "),
    "declined": (WARN, "✗ "),
}


class FileDiff(NamedTuple):
    """The changes to one file, drawn as coloured and numbered lines."""

    name: str
    lines: list[str]  # Those of its unified hunks.

    @classmethod
    def of(cls, change: Change, cwd: str) -> "FileDiff":
        name = humanize.short_path(change.path, cwd)
        if change.kind.move_path:
            name += f" → {humanize.short_path(change.kind.move_path, cwd)}"
        return cls(name, diff_lines(change))

    @classmethod
    def of_file(cls, file: ChangedFile) -> "FileDiff":
        return cls(spelled_line(file.path), hunk_lines(file.hunks))

    def counts(self) -> Row:
        return line_counts(self.lines)

    def rows(self, width: int, limit: int | None = None) -> list[Row]:
        lines = list(numbered(self.lines[:limit]))
        digits = max((len(number) for number, _ in lines), default=0)
        rows = []
        for number, line in lines:
            sign = line[0] if line.startswith(("+", "-")) else " "
            style = {"+": GOOD, "-": BAD}.get(sign, PLAIN)
            gutter = [*INDENT, (FAINT, f"{number:>{digits}} "), (style, f"{sign} ")]
            text = spelled_out(line.removeprefix(sign))
            rows += wrap([(style, text)], width, gutter, at="any")
        return rows


def line_counts(lines: Sequence[str]) -> Row:
    signs = [line[:1] for line in lines]
    totals = ((GOOD, "+", signs.count("+")), (BAD, "-", signs.count("-")))
    return [(style, f" {sign}{total}") for style, sign, total in totals if total]


def command_rows(command: items.CommandExecution, layout: Layout) -> list[Row]:
    def draw(text: str) -> list[Row]:
        spans = [(PLAIN, text), *_outcome(command)]
        if label:
            return wrap([(ACCENT, f"{label} "), (FAINT, sign), *spans], layout.width, [mark])
        return wrap(spans, layout.width, [mark, (FAINT, sign)])

    label, text = command_parts(command, layout.cwd or command.cwd)
    sign = {"agent": "$ ", "userShell": "! "}.get(command.source, "")
    running = command.process_id and command.exit_code is None and command.status == "completed"
    mark = MARKS["inProgress" if running else "failed" if command.exit_code else command.status]
    mark = (FAINT, "■ ") if command.stopped else mark
    failed = command.exit_code and not command.stopped
    shown = 20 if command.source == "userShell" else 8 if failed else 3
    ran = command.status != "declined"
    output = _output(command.aggregated_output or "", shown, layout) if ran else []
    return folded(text.strip(" \n"), 4, layout, draw) + output


def mcp_call_rows(call: items.McpToolCall, layout: Layout) -> list[Row]:
    def draw(line: str) -> list[Row]:
        return wrap([(PLAIN, line)], layout.width, [MARKS[call.status]])

    return folded(call_line(call), 2, layout, draw) + _output(outcome_text(call), 3, layout)


def patch_rows(patch: items.FileChange, layout: Layout) -> list[Row]:
    applied = patch.status == "completed"
    rows = []
    for change in patch.changes:
        diff = FileDiff.of(change, layout.cwd)
        verb = (_APPLIED_VERBS if applied else _PENDING_VERBS)[change.kind.type]
        title = [(BOLD, f"{verb} "), (PLAIN, diff.name), *diff.counts()]
        if patch.status in ("declined", "failed"):
            title.append((WARN, "  refused" if patch.status == "declined" else "  failed"))
            title.append((WARN, ", not applied"))
        rows += wrap(title, layout.width, [MARKS[patch.status]])
        if layout.full or (applied and change.kind.type != "delete"):
            rows += diff.rows(layout.width, layout.limit(_DIFF_LINES))
            rows += [] if layout.full else more_row(len(diff.lines) - _DIFF_LINES, "line", layout)
    if patch.error and not rows:
        rows = wrap([(BOLD, "Patch"), (WARN, "  not applied")], layout.width, [MARKS["failed"]])
    return rows + (
        reason_rows(patch.error, layout) if patch.error and patch.status == "failed" else []
    )


def reason_rows(error: str, layout: Layout) -> list[Row]:
    """An error begins with its reason. What follows helps the model to try again."""
    lines = printable_output(error).strip().split("\n")
    shown = lines[: layout.limit(2 if lines[0].endswith(":") else 1)]
    rows = wrap([(PLAIN, "\n".join(shown))], layout.width, _BAR, _BAR)
    return rows[: layout.limit(6)] + more_row(len(lines) - len(shown), "line", layout)


def numbered(lines: list[str]) -> Iterator[tuple[str, str]]:
    """Each line of some hunks with its number. An empty one stands between two hunks."""
    old = new = 1
    for index, line in enumerate(lines):
        if hunk := HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[3])
            if index:
                yield "⋮", ""
        elif not line.startswith("\\"):
            yield str(old if line.startswith("-") else new), line
            old += not line.startswith("+")
            new += not line.startswith("-")


def _outcome(command: items.CommandExecution) -> Row:
    if command.status == "inProgress":
        return []
    if command.status == "declined":
        return [(WARN, "  refused, not run")]
    if command.exit_code is None:
        in_background = command.process_id and command.status == "completed"
        if in_background and command.source == "unifiedExecInteraction":
            return []  # Its label names the job.
        return [(FAINT, f"  goes on as job {command.process_id}" if in_background else "  stopped")]
    if command.stopped:
        return [(FAINT, "  stopped")]
    slow = (command.duration_ms or 0) >= 100
    code = [(BAD, f"  exit {command.exit_code}")] if command.exit_code else []
    return code + ([(FAINT, f"  {humanize.took(command.duration_ms or 0)}")] if slow else [])


def _output(output: str, shown: int, layout: Layout) -> list[Row]:
    """The end of the output, where a command usually reports its result."""
    if not (text := printable_output(output, every_frame=layout.full).rstrip().lstrip("\n")):
        return []
    lines = text.split("\n")
    if layout.full:
        return [row for line in lines for row in wrap([(PLAIN, line)], layout.width, _BAR, _BAR)]
    hidden = len(lines) - shown if len(lines) > shown + 1 else 0
    earlier = [f"… {humanize.count(hidden, 'earlier line')} (ctrl+t)"] if hidden else []
    tail = earlier + [line[: layout.width * 2] for line in lines[hidden:]]
    return [clip([*_BAR, (FAINT, line)], layout.width) for line in tail]
