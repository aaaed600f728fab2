"""A full-screen view to scroll and search. It lays out only the cells that are visible."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from triode.pipeline.text import spelled_out
from triode.ui.chat.notes import BOLD, FAINT, FOUND, WARN, Row
from triode.ui.terminal.device.keys import Key, Paste
from triode.ui.terminal.input.draft import Field
from triode.ui.terminal.render.cells import Cell, cell_rows
from triode.ui.terminal.render.fallback import text_in
from triode.ui.terminal.render.rows import Layout, clip, overlaid, spaced, text_of

Place = tuple[int, int]  # The index of a cell, and of a row within it.


def _spaced_rows(cell: Cell, layout: Layout) -> list[Row]:
    return spaced([cell_rows(cell, layout)])


class Pager:
    """Shows cells on the alternate screen, for the transcript, /diff and /agents.

    The view owns it, and drops it once it is `closed`.
    """

    hint = "↑↓ pgup pgdn scroll · / search · n N next, previous · q close"

    def __init__(
        self,
        title: str,
        cells: Sequence[object],
        layout: Layout,
        at_end: bool = False,
        draw: Callable[[Any, Layout], list[Row]] = _spaced_rows,
    ) -> None:
        self.closed = False
        self._title = title
        self._cells = cells
        self._layout = layout
        self._draw = draw
        self._laid_out: dict[int, list[Row]] = {}
        self._top: Place = (len(cells), 0) if at_end else (0, 0)
        self._height = 1
        self._backwards = at_end  # A search leads away from where the view began.
        self._entry: Field | None = None
        self._query = ""
        self._found: Place | None = None
        self._missing = False

    @property
    def top_cell(self) -> int:
        return min(self._top[0], len(self._cells) - 1)

    def load(self, cells: Sequence[object]) -> None:
        self._cells, self._laid_out = cells, {}
        self.go_to(0)

    def follow(self, cells: Sequence[object], unchanged: int) -> None:
        """Takes new cells after the first `unchanged`. A view of the end stays at the end."""
        below = islice(self._places(self._top, backwards=False), self._height, None)
        at_end = next(below, None) is None
        self._cells = cells
        self._laid_out = {cell: rows for cell, rows in self._laid_out.items() if cell < unchanged}
        if at_end:
            self.go_to(len(cells))

    def go_to(self, cell: int) -> None:
        self._top, self._found = (cell, 0), None

    def press_own(self, key: Key) -> bool:
        """For a subclass with keys of its own. Returns whether it used this one."""
        return False

    def press(self, key: Key) -> None:
        self._missing = False
        if self._entry:
            self._press_search(self._entry, key)
        elif isinstance(key, Paste):  # Keys that arrive together are decoded as a paste.
            for character in key.text[:200]:
                self.press(character)
        elif self.press_own(key):
            pass
        elif key in ("q", "esc", "ctrl c", "ctrl t"):
            self.closed = True
        elif key in ("/", "ctrl f"):
            self._entry = Field()
        elif key in ("n", "N") and self._query:
            self._find(self._backwards == (key == "n"))
        elif key in ("home", "g", "end", "G"):
            self._top = (0 if key in ("home", "g") else len(self._cells), 0)
        else:
            lines = {"up": -1, "k": -1, "down": 1, "j": 1, "enter": 1}
            pages = {"page up": -1, "b": -1, "page down": 1, " ": 1}
            self._scroll(lines.get(key, 0) + pages.get(key, 0) * self._height)

    def rows(self, width: int, height: int, alert: str = "") -> list[Row]:
        return [*self.body(width, height - 2), [(FAINT, "─" * width)], self.status(width, alert)]

    def body(self, width: int, height: int) -> list[Row]:
        if width != self._layout.width:
            self._layout, self._laid_out = Layout(width, self._layout.cwd, self._layout.full), {}
            self._top, self._found = (self._top[0], 0), None
        self._height = max(height, 1)
        self._scroll(len(self._visible()) - self._height)
        body = [self._highlighted(self._rows_of(cell)[row]) for cell, row in self._visible()]
        return body + [[]] * (self._height - len(body))

    def status(self, width: int, alert: str) -> Row:
        if self._entry:
            return self._entry.rows(width, 1, [(BOLD, "/")])[0]
        problem = f"No more matches for “{self._query}”" if self._missing else alert
        title = (BOLD, self._title and f"{self._title}  ")
        return clip([title, (WARN, problem) if problem else (FAINT, self.hint)], width)

    def _press_search(self, entry: Field, key: Key) -> None:
        if key in ("enter", "esc", "ctrl c"):
            self._entry, self._found = None, None
            self._query = entry.text.strip() if key == "enter" else ""
            if self._query:
                self._find(self._backwards)
        else:
            entry.press(key)

    def _find(self, backwards: bool) -> None:
        visible = self._visible() or [self._top]
        start = self._found or (visible[-1] if backwards else visible[0])
        places = self._places(start, backwards, re.findall(r"\w+", self._query.lower()))
        for cell, row in places:
            if (cell, row) != self._found and self._matches(self._rows_of(cell)[row]):
                self._found = self._top = cell, row
                self._scroll(-self._height // 3)
                return
        self._missing = True

    def _matches(self, row: Row) -> list[re.Match[str]]:
        pattern = re.escape(self._query)
        return list(re.finditer(pattern, text_of(row), re.IGNORECASE)) if pattern else []

    def _highlighted(self, row: Row) -> Row:
        return overlaid(row, (match.span() for match in self._matches(row)), FOUND)

    def _visible(self) -> list[Place]:
        return list(islice(self._places(self._top, backwards=False), self._height))

    def _scroll(self, rows: int) -> None:
        others = (place for place in self._places(self._top, rows < 0) if place != self._top)
        self._top = [self._top, *islice(others, abs(rows))][-1]

    def _places(self, start: Place, backwards: bool, words: Sequence[str] = ()) -> Iterator[Place]:
        """The rows from `start` on. A cell that lacks one of `words` is skipped unrendered."""
        last = len(self._cells) - 1
        for cell in range(min(start[0], last), -1, -1) if backwards else range(start[0], last + 1):
            if words and not _mentions(self._cells[cell], words):
                continue
            rows = range(len(self._rows_of(cell)))
            if cell == start[0]:
                rows = rows[: start[1] + 1] if backwards else rows[start[1] :]
            yield from ((cell, row) for row in (reversed(rows) if backwards else rows))

    def _rows_of(self, cell: int) -> list[Row]:
        if cell not in self._laid_out:
            self._laid_out[cell] = self._draw(self._cells[cell], self._layout)
        return self._laid_out[cell]


def _mentions(cell: object, words: Sequence[str]) -> bool:
    fields = spelled_out(f"{type(cell).__name__} {text_in(cell)}").lower()
    return all(word in fields for word in words)
