"""Styled text, laid out by cell width. Foreign text becomes harmless in `wrap` and `clip`."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal

import urwid

from triode.ui.text import printable

urwid.set_encoding("utf-8")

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

CARET: Span = ("caret", "")  # Where the real cursor goes.
INDENT: Row = [(PLAIN, "  ")]


def text_of(row: Iterable[Span]) -> str:
    return "".join(text for _, text in row)


def width_of(row: Iterable[Span]) -> int:
    text = text_of(row)
    return len(text) if text.isascii() else urwid.calc_width(text, 0, len(text))


def last_written(line: str) -> str:
    """A progress bar overwrites itself after each carriage return."""
    return line.rstrip("\r").rpartition("\r")[2]


def restyled(row: Row, style: str) -> Row:
    return [(style, text) for _, text in row]


def sliced(row: Row, start: int, end: int) -> Row:
    starts = accumulate((len(text) for _, text in row), initial=0)
    return [
        (style, text[max(start - at, 0) : end - at])
        for (style, text), at in zip(row, starts, strict=False)
        if at < end and at + len(text) > start
    ]


def wrap(
    spans: Iterable[Span],
    width: int,
    first: Row = [],  # noqa: B006
    rest: Row | None = None,
    at: Literal["space", "any"] = "space",
) -> list[Row]:
    """Rows of at most `width` cells: one led by `first`, the others by `rest` or by blanks."""
    room = max(width - width_of(first), 2)
    row = _harmless(spans)
    text = text_of(row)
    if len(text) <= room and text.isascii() and "\n" not in text:
        return [first + row]
    starts = list(accumulate((len(text) for _, text in row), initial=0))

    def between(start: int, end: int) -> Row:
        if start == end:
            return []
        low, high = bisect_right(starts, start) - 1, bisect_left(starts, end)
        return sliced(row[low:high], start - starts[low], end - starts[low])

    return led([between(*extent) for extent in _extents(text, room, at)], first, rest)


def _extents(text: str, room: int, at: Literal["space", "any"]) -> Iterator[tuple[int, int]]:
    """Where each row starts and ends. urwid gets a part at a time, as its cost is quadratic."""
    offset, size = 0, 16 * room
    while True:
        part = text[offset : offset + size]
        # Looking for a space is slow, and here it would find none.
        mode = "any" if " " not in part and part.isascii() else at
        lines: list[list[Any]] = urwid.default_layout.layout(part, room, "left", mode)
        is_last = offset + size >= len(text)
        # The last two rows may change with what follows, so the next part starts with them.
        for line in lines if is_last else lines[:-2]:
            shown = [piece for piece in line if len(piece) == 3]
            yield (offset + shown[0][1], offset + shown[-1][2]) if shown else (offset, offset)
        if is_last:
            return
        if len(lines) > 2:
            offset, size = offset + lines[-2][0][1], 16 * room
        else:
            size *= 2


def clip(spans: Iterable[Span], width: int) -> Row:
    """One row of at most `width` cells."""
    row = [(style, text.replace("\n", "↵")) for style, text in _harmless(spans)]
    if width_of(row) <= width:
        return row
    text = text_of(row)
    end, _ = urwid.calc_text_pos(text, 0, len(text), max(width - 1, 0))
    return [*sliced(row, 0, end), (FAINT, "…")]


def led(rows: Sequence[Row], first: Row, rest: Row | None = None) -> list[Row]:
    if rest is None:
        rest = [(PLAIN, " " * width_of(first))]
    return [(rest if index else first) + row for index, row in enumerate(rows)]


def padded(row: Row, width: int) -> Row:
    return [*row, (PLAIN, " " * (width - width_of(row)))]


def spaced(blocks: Iterable[list[Row]]) -> list[Row]:
    """Each block that has rows, after a blank row."""
    return [row for block in blocks if block for row in ([], *block)]


def _harmless(spans: Iterable[Span]) -> Row:
    return [(style, printable(text).expandtabs(4)) for style, text in spans]
