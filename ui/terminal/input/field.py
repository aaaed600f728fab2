"""urwid's editor with readline's keys, drawn as rows."""

from collections.abc import Callable

import urwid
from urwid.command_map import Command

from triode.ui.terminal.device.keys import Key, Paste
from triode.ui.terminal.look.rows import (
    CARET,
    FAINT,
    PLAIN,
    Row,
    clip,
    led,
    sliced,
    text_of,
    width_of,
)
from triode.ui.text import typable

_READLINE = {
    Command.LINE_START: ("ctrl a", "home"),
    Command.LINE_END: ("ctrl e", "end"),
    Command.LEFT: ("ctrl b",),
    Command.RIGHT: ("ctrl f",),
    Command.UP: ("ctrl p",),
    Command.DOWN: ("ctrl n",),
    Command.WORD_LEFT: ("meta b", "ctrl left", "meta left"),
    Command.WORD_RIGHT: ("meta f", "ctrl right", "meta right"),
    Command.DELETE_RIGHT: ("ctrl d",),
    Command.DELETE_SPACE_WORD_LEFT: ("ctrl w",),
    Command.DELETE_WORD_LEFT: ("meta backspace", "ctrl backspace"),
    Command.DELETE_WORD_RIGHT: ("meta d", "ctrl delete"),
    Command.DELETE_TO_LINE_START: ("ctrl u",),
    Command.DELETE_TO_LINE_END: ("ctrl k",),
    Command.YANK: ("ctrl y",),
    Command.UNDO: ("ctrl _", "ctrl -"),
}


class _Edit(urwid.Edit):
    _command_map = urwid.command_map.copy()
    _command_map.update({key: action for action, keys in _READLINE.items() for key in keys})


class Field:
    def __init__(
        self,
        placeholder: str = "",
        secret: bool = False,
        colours: Callable[[str], Row] | None = None,
    ) -> None:
        self.placeholder = placeholder
        self._edit = _Edit(mask="•" if secret else None, undo_limit=100, kill_buffer=[])
        if colours:
            self._edit.highlighter = lambda text: [span for span in colours(text) if span[1]] or ""
        self._width = 78

    @property
    def text(self) -> str:
        return self._edit.get_edit_text()

    @property
    def position(self) -> int:
        return int(self._edit.edit_pos)

    def move_to(self, position: int) -> None:
        self._edit.set_edit_pos(position)

    def replace(self, start: int, end: int, text: str) -> None:
        text = typable(text)
        with self._edit.editing():
            whole = self.text[:start] + text + self.text[end:]
            self._edit.set_edit_text(whole, edit_pos=start + len(text))

    def set(self, text: str) -> None:
        self.replace(0, len(self.text), text)

    def insert(self, text: str) -> None:
        self.replace(self.position, self.position, text)

    def press(self, key: Key) -> bool:
        """Whether the key meant anything here."""
        if isinstance(key, Paste) or (len(key) == 1 and not key.isprintable()):
            self.insert(key.text if isinstance(key, Paste) else key)
            return True
        return self._edit.keypress((self._width,), key) is None

    def rows(self, width: int, height: int, lead: Row, focused: bool = True) -> list[Row]:
        """At most `height` rows, those around the caret."""
        self._width = max(width - width_of(lead) - 1, 2)
        if not self.text:
            caret = [CARET] if focused else []
            return [[*lead, *caret, *clip([(FAINT, self.placeholder)], self._width)]]
        canvas = self._edit.render((self._width,), focus=True)
        rows = [[(str(a or PLAIN), run.decode()) for a, _, run in row] for row in canvas.content()]
        x, y = canvas.cursor or (0, 0)
        if focused:
            rows[y] = _with_caret(rows[y], x)
        top = max(0, y + 1 - height)
        return led([_trimmed(row) for row in rows], lead)[top : top + height]


def _with_caret(row: Row, column: int) -> Row:
    text = text_of(row)
    at, _ = urwid.calc_text_pos(text, 0, len(text), column)
    return [*sliced(row, 0, at), CARET, *sliced(row, at, len(text))]


def _trimmed(row: Row) -> Row:
    return [*row[:-1], (row[-1][0], row[-1][1].rstrip(" "))]
