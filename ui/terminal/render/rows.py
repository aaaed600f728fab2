"""Rows of styled text, and their layout by cell width: wrapping, clipping, tables and folding.

`wrap` and `clip` spell out control characters, so untrusted text must pass through one of them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Any, Literal

import urwid
from msgspec import Struct

from triode.ui import humanize
from triode.ui.chat.notes import FAINT, PLAIN, Row, Span
from triode.ui.text import printable

urwid.set_encoding("utf-8")


CARET: Span = ("caret", "")  # Where the real cursor goes.
INDENT: Row = [(PLAIN, "  ")]

COLUMN_GAP = 2
MIN_COLUMN_WIDTH = 8
MAX_HEADER_WIDTH = 80


class Layout(Struct, frozen=True):
    """How to lay out a cell: the width, the folder that paths are relative to, and any folding."""

    width: int
    cwd: str = ""
    full: bool = False  # Nothing is folded.

    def limit(self, rows: int) -> int | None:
        return None if self.full else rows


def text_of(row: Iterable[Span]) -> str:
    return "".join(text for _, text in row)


def width_of(row: Iterable[Span]) -> int:
    text = text_of(row)
    return len(text) if text.isascii() else urwid.calc_width(text, 0, len(text))


def wrap(
    spans: Iterable[Span],
    width: int,
    first: Row = [],  # noqa: B006
    rest: Row | None = None,
    at: Literal["space", "any"] = "space",
) -> list[Row]:
    """Rows of at most `width` cells. `first` starts the first, and `rest` or blanks the others."""
    space = max(width - width_of(first), 2)
    row = _escaped(spans)
    text = text_of(row)
    if len(text) <= space and text.isascii() and "\n" not in text:
        return [first + row]
    starts = list(accumulate((len(text) for _, text in row), initial=0))

    def between(start: int, end: int) -> Row:
        if start == end:
            return []
        low, high = bisect_right(starts, start) - 1, bisect_left(starts, end)
        return sliced(row[low:high], start - starts[low], end - starts[low])

    return prefixed([between(*extent) for extent in _extents(text, space, at)], first, rest)


def clip(spans: Iterable[Span], width: int) -> Row:
    """One row of at most `width` cells."""
    row = [(style, text.replace("\n", "↵")) for style, text in _escaped(spans)]
    if width_of(row) <= width:
        return row
    text = text_of(row)
    end, _ = urwid.calc_text_pos(text, 0, len(text), max(width - 1, 0))
    return [*sliced(row, 0, end), (FAINT, "…")]


def table(
    records: Sequence[Sequence[Row]], width: int, aligns: Sequence[str] = (), header: bool = False
) -> list[Row]:
    """Wide columns wrap. With too many for `width`, each record is listed field by field."""
    natural = [max(1, *map(width_of, column)) for column in zip(*records, strict=True)]
    space = width - COLUMN_GAP * (len(natural) - 1)
    if header and len(records) > 1 and sum(min(each, MIN_COLUMN_WIDTH) for each in natural) > space:
        return _records_as_lists(records[0], records[1:], width)
    widths = _column_widths(natural, space)
    blocks = [_record_rows(record, widths, aligns) for record in records]
    if header:
        blocks.insert(1, [[(FAINT, (" " * COLUMN_GAP).join("─" * each for each in widths))]])
    return [row for block in blocks for row in block]


def side_by_side(records: Sequence[Sequence[Row]], width: int) -> Sequence[Sequence[Row]]:
    """Joins records into the fewest that `table` can lay out without wrapping, column by column."""
    for height in range(1, len(records)):
        blocks = [records[top : top + height] for top in range(0, len(records), height)]
        lines = zip_longest(*blocks, fillvalue=[[]] * len(records[0]))
        joined = [[cell for record in line for cell in record] for line in lines]
        widths = (max(map(width_of, column)) + COLUMN_GAP for column in zip(*joined, strict=True))
        if sum(widths) <= width + COLUMN_GAP:
            return joined
    return records


def folded(text: str, limit: int, layout: Layout, draw: Callable[[str], list[Row]]) -> list[Row]:
    """At most `limit` rows of what `draw` makes of the text, and a count of the rest."""
    if layout.full:
        return draw(text)
    rows = draw(text[: (limit + 1) * layout.width * 2])
    if len(rows) <= limit:
        return rows
    return rows[:limit] + more_row(max(text.count("\n") + 1, len(rows)) - limit, "line", layout)


def more_row(hidden: int, noun: str, layout: Layout) -> list[Row]:
    """The row that says how much was folded away, if anything was."""
    text = f"  … {humanize.count(hidden, f'more {noun}')} (ctrl+t)"
    return [clip([(FAINT, text)], layout.width)] if hidden > 0 else []


def last_written(line: str) -> str:
    """The text after the last carriage return, with which a progress bar overwrites itself."""
    return line.rstrip("\r").rpartition("\r")[2]


def restyled(row: Row, style: str) -> Row:
    return [(style, text) for _, text in row]


def sliced(row: Row, start: int, end: int) -> Row:
    """The characters from `start` to `end`, with their styles."""
    starts = accumulate((len(text) for _, text in row), initial=0)
    return [
        (style, text[max(start - at, 0) : end - at])
        for (style, text), at in zip(row, starts, strict=False)
        if at < end and at + len(text) > start
    ]


def overlaid(row: Row, extents: Iterable[tuple[int, int]], style: str) -> Row:
    """Gives this style to the characters from each start to its end."""
    text = text_of(row)
    for start, end in extents:
        row = [*sliced(row, 0, start), (style, text[start:end]), *sliced(row, end, len(text))]
    return row


def prefixed(rows: Sequence[Row], first: Row, rest: Row | None = None) -> list[Row]:
    """Puts `first` before the first row, and `rest` or as many blanks before the others."""
    if rest is None:
        rest = [(PLAIN, " " * width_of(first))]
    return [(rest if index else first) + row for index, row in enumerate(rows)]


def padded(row: Row, width: int) -> Row:
    return [*row, (PLAIN, " " * (width - width_of(row)))]


def spaced(blocks: Iterable[list[Row]]) -> list[Row]:
    """Each block that has rows, after a blank row."""
    return [row for block in blocks if block for row in ([], *block)]


def _extents(text: str, space: int, at: Literal["space", "any"]) -> Iterator[tuple[int, int]]:
    """Where each row starts and ends. urwid gets a part at a time, as its cost is quadratic."""
    offset, size = 0, 16 * space
    while True:
        part = text[offset : offset + size]
        # Looking for a space is slow, and here it would find none.
        mode = "any" if " " not in part and part.isascii() else at
        lines: list[list[Any]] = urwid.default_layout.layout(part, space, "left", mode)
        is_last = offset + size >= len(text)
        # The last two rows may change with what follows, so the next part starts with them.
        for line in lines if is_last else lines[:-2]:
            shown = [piece for piece in line if len(piece) == 3]
            yield (offset + shown[0][1], offset + shown[-1][2]) if shown else (offset, offset)
        if is_last:
            return
        if len(lines) > 2:
            offset, size = offset + lines[-2][0][1], 16 * space
        else:
            size *= 2


def _escaped(spans: Iterable[Span]) -> Row:
    return [(style, printable(text).expandtabs(4)) for style, text in spans]


def _column_widths(natural: list[int], space: int) -> list[int]:
    """Narrow columns get all they need, and the others equal parts of the rest."""
    widths = natural.copy()
    for served, column in enumerate(sorted(range(len(natural)), key=natural.__getitem__)):
        widths[column] = min(natural[column], max(space // (len(natural) - served), 2))
        space -= widths[column]
    return widths


def _record_rows(cells: Sequence[Row], widths: list[int], aligns: Sequence[str]) -> list[Row]:
    wrapped = [wrap(cell, width) for cell, width in zip(cells, widths, strict=True)]
    rows = []
    for parts in zip_longest(*wrapped):
        row: Row = []
        for column, (part, width) in enumerate(zip(parts, widths, strict=True)):
            spare = width - width_of(part or [])
            align = aligns[column] if aligns else "left"
            before = {"right": spare, "center": spare // 2}.get(align, 0)
            row = padded(row, sum(widths[:column]) + COLUMN_GAP * column + before) + (part or [])
        rows.append(row)
    return rows


def _records_as_lists(
    names: Sequence[Row], records: Sequence[Sequence[Row]], width: int
) -> list[Row]:
    names = [clip(name, MAX_HEADER_WIDTH) for name in names]  # Each is repeated for every record.
    rows: list[Row] = []
    for record in records:
        for name, cell in zip(names, record, strict=True):
            rows += wrap([*name, (PLAIN, ": "), *cell], width)
        rows.append([])
    return rows[:-1]
