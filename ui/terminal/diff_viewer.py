"""The full-screen view of /diff: what is compared, the list of files, and their changes."""

from collections.abc import Callable
from functools import cached_property

from triode.pipeline.protocol.diffs import Diff
from triode.ui import humanize
from triode.ui.chat.notes import ACCENT, BOLD, FAINT, PLAIN, WARN, Row
from triode.ui.terminal.device.keys import Key
from triode.ui.terminal.pager import Pager
from triode.ui.terminal.render.calls import line_counts
from triode.ui.terminal.render.diff import ReviewedFile, part_rows
from triode.ui.terminal.render.rows import Layout, clip, padded, text_of, width_of
from triode.ui.text import one_line

_SIDE_BY_SIDE = 110  # From this width on, the list is beside the changes and not above them.
_MOST_LIST_WIDTH = 40
_HINT = "↑↓ scroll · ← → file · {}/ search · q close"
_SELECTED = f"{ACCENT},{BOLD}"


class Comparison:
    """A diff that the viewer can show. It is read when it is first shown."""

    def __init__(
        self, read: Callable[[], Diff], prompt: str = "", number: int | None = None
    ) -> None:
        self.prompt = prompt  # That of its turn, if it is one turn's.
        self.number = number  # The turn's, unless a rewind has hidden it.
        self._read = read

    @cached_property
    def diff(self) -> Diff:
        return self._read()

    @cached_property
    def files(self) -> list[ReviewedFile]:
        return [ReviewedFile(each) for each in self.diff.files]

    @cached_property
    def totals(self) -> Row:
        counts = line_counts([line for file in self.files for line in file.lines])
        left_out = f"  {self.diff.left_out:,} left out" * bool(self.diff.left_out)
        paths = {file.path for file in self.diff.files}  # One may be listed for several turns.
        return [(FAINT, humanize.count(len(paths), "file")), *counts, (WARN, left_out)]


class DiffViewer(Pager):
    """Opens on the working tree. The thread and its turns can be added while it is open."""

    hint = _HINT.format("")

    def __init__(self, first: Comparison, title: str = "Working tree") -> None:
        super().__init__("", (), Layout(0), draw=part_rows)
        self._scopes = {title: first}
        self._turns: list[Comparison] = []
        self._turn = 0
        # The last files may never reach the top of the screen, so an arrow's choice is kept.
        self._chosen: int | None = None
        self._show(title)

    def add_thread(self, thread: Comparison, turns: list[Comparison]) -> None:
        if turns:
            self._turns, self._turn = turns, len(turns) - 1
            self._scopes |= {"Thread": thread, "Turn": turns[-1]}
            self.hint = _HINT.format("tab switch · [ ] turn · ")
            if not self._shown.files:
                self._show("Thread")

    def press_own(self, key: Key) -> bool:
        if key in ("tab", "shift tab"):
            names = list(self._scopes)
            self._show(names[(names.index(self._scope) + (1 if key == "tab" else -1)) % len(names)])
        elif key in ("[", "]") and self._turns:
            step = (1 if key == "]" else -1) * (self._scope == "Turn")
            self._turn = max(0, min(self._turn + step, len(self._turns) - 1))
            self._scopes["Turn"] = self._turns[self._turn]
            self._show("Turn")
        elif key in ("left", "h", "right", "l") and self._starts:
            step = 1 if key in ("right", "l") else -1
            self._chosen = max(0, min(self._current() + step, len(self._starts) - 1))
            self.go_to([*self._starts.values()][self._chosen])
            return True
        else:
            self._chosen = None
            return False
        return True

    def rows(self, width: int, height: int, alert: str = "") -> list[Row]:
        files, rule = self._shown.files, [(FAINT, "─" * width)]
        top = [self._tabs(width), rule]
        if self._shown.prompt:
            top.insert(1, clip([(FAINT, f"› {one_line(self._shown.prompt, width)}")], width))
        space = max(height - len(top) - 2, 1)
        if not files:
            body = [[], clip([(FAINT, "No changes.")], width), *[[]] * space][:space]
        elif len(files) > 1 and width >= _SIDE_BY_SIDE:
            longest = max(len(file.diff.name) + len(text_of(file.counts)) for file in files)
            side = min(longest + 4, _MOST_LIST_WIDTH)
            code = self.body(width - side - 2, space)
            names = [*self._list(side - 1, space), *[[]] * space]
            body = [
                [*padded(n, side), (FAINT, "│ "), *c] for n, c in zip(names, code, strict=False)
            ]
        elif listed := min(len(files), space // 5) * (len(files) > 1):
            code = self.body(width, space - listed - 1)
            body = [*self._list(width, listed), rule, *code]
        else:
            body = self.body(width, space)
        return [*top, *body, rule, self.status(width, alert)][-height:]

    def _show(self, scope: str) -> None:
        self._scope, self._shown = scope, self._scopes[scope]
        self._parts = [part for file in self._shown.files for part in file.parts()]
        self._starts = {part.file: at for at, part in enumerate(self._parts) if part.start is None}
        self._chosen = None
        self.load(self._parts)

    def _current(self) -> int:
        if self._chosen is not None:
            return self._chosen
        return self._shown.files.index(self._parts[self.top_cell].file)

    def _tabs(self, width: int) -> Row:
        row: Row = []
        for name in self._scopes:
            label = self._turn_label() if name == "Turn" else name
            row += [(_SELECTED if name == self._scope else FAINT, label), (PLAIN, "   ")]
        totals = self._shown.totals
        return clip([*padded(row, width - width_of(totals)), *totals], width)

    def _turn_label(self) -> str:
        """With the number that undo uses, and an arrow on each side that has more turns."""
        number = self._turns[self._turn].number
        earlier, later = "‹ " * (self._turn > 0), " ›" * (self._turn < len(self._turns) - 1)
        return earlier + (f"Turn {number}" if number else "Rewound turn") + later

    def _list(self, width: int, height: int) -> list[Row]:
        """The files around the current one. A long path loses its start."""
        files, current = self._shown.files, self._current()
        first = max(0, min(current - height // 2, len(files) - height))
        rows = []
        for at, file in enumerate(files[first : first + height], first):
            space, name = max(width - 2 - width_of(file.counts), 2), file.diff.name
            name = name if len(name) <= space else f"…{name[1 - space :]}"
            label = (_SELECTED, f"› {name}") if at == current else (PLAIN, f"  {name}")
            rows.append(clip([label, *file.counts], width))
        return rows
