"""Editable text: a plain field, and the draft of a message."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import urwid
from urwid.command_map import Command

from triode.pipeline.config.settings import Caller
from triode.ui import humanize
from triode.ui.chat.message import Image, TypedMessage, is_command, mention
from triode.ui.chat.notes import ACCENT, FAINT, PLAIN, Row
from triode.ui.terminal.device.keys import Key, Paste
from triode.ui.terminal.render.rows import CARET, clip, prefixed, sliced, text_of, width_of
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

CHIP_CHARACTERS, CHIP_LINES = 1000, 10
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_CHIP = re.compile(r"(\[image \d+\]|\[paste \d+: [\d,]+ characters?\])")


class Field:
    """urwid's editor with readline's keys, drawn as rows."""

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
        """Returns whether the field used the key."""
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
        return prefixed([_trimmed(row) for row in rows], lead)[top : top + height]


class Draft(Field):
    """A field in which a large paste or an image is a *chip*: a short label, such as [image 1].

    A chip is edited as one character, and `message` replaces it with what it stands for.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._chips: dict[str, str | Image] = {}
        super().__init__(colours=self._colours)

    @property
    def message(self) -> TypedMessage:
        def expanded(chip: re.Match[str]) -> str:
            content = self._chips.get(chip[0])
            return content if isinstance(content, str) else chip[0]

        contents = (self._chips[chip[0]] for chip in self._chips_in(self.text))
        images = tuple(dict.fromkeys(each for each in contents if not isinstance(each, str)))
        return TypedMessage(_CHIP.sub(expanded, self.text), images, is_command(self.text))

    def load(self, message: TypedMessage) -> None:
        self.set("")
        self._chips.clear()
        labels = [self._image_chip(image) for image in message.images]
        long = len(message.text) > 5 * CHIP_CHARACTERS
        self.set(self._paste_chip(message.text) if long else message.editable)
        for label in labels:
            if label not in self.text:
                self.insert(f" {label}")

    def insert_path(self, path: str) -> None:
        if image := self._image_at(path):
            self.attach(image)
        else:
            self.insert(mention(path))

    def attach(self, image: Image) -> None:
        self.insert(f"{self._image_chip(image)} ")

    def is_chip(self, text: str) -> bool:
        return text in self._chips

    def units(self) -> list[str]:
        """The text as what the caret steps over: chips, and what is drawn as one character."""
        parts = _CHIP.split(self.text)
        return [unit for p in parts for unit in ([p] if self.is_chip(p) else _graphemes(p))]

    def press(self, key: Key) -> bool:
        if isinstance(key, Paste):
            self._paste(key.text)
            return True
        text, position = self.text, self.position
        handled = super().press(key)
        self._keep_chips_whole(text, position)
        return handled

    def _paste(self, text: str) -> None:
        if len(text) > CHIP_CHARACTERS or text.count("\n") >= CHIP_LINES or typable(text) != text:
            self.insert(self._paste_chip(text))
        elif image := self._image_at(text.strip()):
            self.attach(image)
        else:
            self.insert(text)

    def _keep_chips_whole(self, before: str, position: int) -> None:
        """The caret steps over a chip, and deleting a part of one deletes all of it."""
        start = self.position
        end = start + len(before) - len(self.text)
        if end < start or before[:start] + before[end:] != self.text:
            return
        for chip in self._chips_in(before):
            if start == end and chip.start() < start < chip.end():
                self.move_to(chip.end() if start > position else chip.start())
            elif start < chip.end() and chip.start() < end:
                start, end = min(start, chip.start()), max(end, chip.end())
                self.set(before[:start] + before[end:])
                self.move_to(start)

    def _image_at(self, text: str) -> Path | None:
        """A dropped file arrives quoted, escaped or as an address, depending on the terminal."""
        names = [text, unquote(text.removeprefix("file://"))]
        with suppress(ValueError):
            (word,) = shlex.split(text)
            names.append(word)
        paths = map(self._caller.locate, names)
        images = (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)
        return next(filter(os.path.isfile, images), None)

    def _image_chip(self, image: Image) -> str:
        label = f"[image {sum(not isinstance(each, str) for each in self._chips.values()) + 1}]"
        self._chips[label] = image
        return label

    def _paste_chip(self, text: str) -> str:
        number = sum(isinstance(each, str) for each in self._chips.values()) + 1
        label = f"[paste {number}: {humanize.count(len(text), 'character')}]"
        self._chips[label] = text
        return label

    def _chips_in(self, text: str) -> Iterator[re.Match[str]]:
        return (chip for chip in _CHIP.finditer(text) if chip[0] in self._chips)

    def _colours(self, text: str) -> Row:
        return [(ACCENT if part in self._chips else PLAIN, part) for part in _CHIP.split(text)]


class _Edit(urwid.Edit):
    _command_map = urwid.command_map.copy()
    _command_map.update({key: action for action, keys in _READLINE.items() for key in keys})


def _graphemes(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        yield text[start : (start := urwid.move_next_char(text, start, len(text)))]


def _with_caret(row: Row, column: int) -> Row:
    text = text_of(row)
    at, _ = urwid.calc_text_pos(text, 0, len(text), column)
    return [*sliced(row, 0, at), CARET, *sliced(row, at, len(text))]


def _trimmed(row: Row) -> Row:
    return [*row[:-1], (row[-1][0], row[-1][1].rstrip(" "))]
