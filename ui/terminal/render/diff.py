"""A file's diff for review, with syntax colours and marks on the words that changed.

It is cut into parts that are drawn only when they come into view, so its length does not matter.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from msgspec import Struct

from triode.pipeline.diffs import Extent, changed_words, partners
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.chat.notes import BAD, BOLD, FAINT, FOUND, GOOD, PLAIN, Row
from triode.ui.syntax import language_of
from triode.ui.terminal.render.calls import FileDiff, numbered
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.highlight import highlight
from triode.ui.terminal.render.rows import Layout, clip, overlaid, wrap

_PART_LINES, _MOST_PART_LINES = 80, 240
_COLOURS = {"+": GOOD, "-": BAD}
_ENDINGS = {"-": "final line end added", "+": "final line end removed"}
_KINDS = {"add": "new", "delete": "deleted"}


class ReviewedFile:
    """One file of a diff, and what its parts share."""

    def __init__(self, change: ChangedFile) -> None:
        self.change = change
        self.diff = FileDiff.of_file(change)
        self.counts = self.diff.counts()
        lines = list(numbered(self.diff.lines))
        self.numbers, self.lines = [number for number, _ in lines], [line for _, line in lines]
        self.digits = max(map(len, self.numbers), default=0)

    @cached_property
    def partners(self) -> dict[int, int]:
        return partners(self.lines)

    def parts(self) -> Iterator["Part"]:
        """A lexer starts afresh in each, so they end with a hunk or before an unindented line."""
        yield Part(self, None, (self.diff.name,))
        start = 0
        for at, line in enumerate(self.lines):
            is_at_top = line[1:2].strip() and not self.lines[at - 1][1:].strip()
            if not line or at - start >= (_PART_LINES if is_at_top else _MOST_PART_LINES):
                yield Part(self, start, self.lines[start:at])
                start = at
        yield Part(self, start, self.lines[start:])


class Part(Struct, frozen=True):
    """A file's heading, or some of its lines."""

    file: ReviewedFile
    start: int | None  # The index of its first line. A heading has none.
    lines: Sequence[str]


def part_rows(part: Part, layout: Layout) -> list[Row]:
    def draw() -> list[Row]:
        if part.start is None:
            return _heading(part.file, layout.width)
        return _code(part.file, part.start, part.lines, layout.width)

    return or_plain(draw, part, layout.width)


def _heading(file: ReviewedFile, width: int) -> list[Row]:
    change = file.change
    moved = change.old_path and f"moved from {spelled_line(change.old_path)}"
    unended = {line[:1] for line, mark in pairwise(file.diff.lines) if mark.startswith("\\")}
    ending = _ENDINGS.get("".join(unended)) if change.kind == "update" else None
    facts = (_KINDS.get(change.kind), moved, change.note, ending)
    details = "  " + " · ".join(filter(None, facts))
    return [[], *wrap([(BOLD, file.diff.name), *file.counts, (FAINT, details.rstrip())], width)]


def _code(file: ReviewedFile, start: int, lines: Sequence[str], width: int) -> list[Row]:
    """Removed lines are red. The others have the new file's syntax colours, faint if unchanged."""
    kept = "".join(f"{_text(line)}\n" for line in lines if not line.startswith("-"))
    coloured = iter(highlight(kept, language_of(file.change.path)))
    rows, is_prose = [], file.change.path.endswith((".md", ".rst", ".txt"))
    for at, line in enumerate(lines, start):
        sign, colour = line[:1], _COLOURS.get(line[:1], PLAIN)
        spans = [(PLAIN, _text(line))] if sign == "-" else next(coloured)
        spans = [((style or colour) if colour else _faint(style), text) for style, text in spans]
        spans = overlaid(spans, _marks(file, at), f"{colour},{FOUND}")
        number = (colour or FAINT, f"{file.numbers[at]:>{file.digits}} {sign:1} ")
        rows += wrap(spans, width, [number], at="space" if is_prose else "any")
    return [clip(row, width) for row in rows] if width < 2 * file.digits + 6 else rows


def _marks(file: ReviewedFile, at: int) -> list[Extent]:
    if not file.lines[at].startswith(("+", "-")) or (other := file.partners.get(at)) is None:
        return []
    old, new = (_text(file.lines[each]) for each in sorted((at, other)))
    return changed_words(old, new)[at > other]


def _faint(style: str) -> str:
    return FAINT if style in (PLAIN, FAINT, BOLD) else f"{style},{FAINT}"


def _text(line: str) -> str:
    return spelled_out(line[1:]).expandtabs(4)
