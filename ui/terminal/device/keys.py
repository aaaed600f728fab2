"""Tells typing from pasting in the bytes that a terminal sends."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
# Seconds of silence after which no more is expected.
BURST_WAIT = 0.008
ESCAPE_WAIT = 0.03
SEQUENCE_WAIT = 0.5
PASTE_WAIT = 5.0

_CONTROL = re.compile(r"(\x1b(?:\[[0-?]*[ -/]*[@-~]|O.|[^\x1b])?|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f])")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]*[ -/]*|O)?\Z")
_WHITESPACE_KEYS = {"\r": "enter", "\n": "ctrl j", "\t": "tab"}


class Paste(NamedTuple):
    """Text that came all at once. It is never taken as keys."""

    text: str


class Burst(Paste):
    """Characters that came together with no mark of a paste, as quick typing does over SSH."""


Key = str | Paste  # A string is a character, or urwid's name for a key.


def is_text(key: Key) -> bool:
    return isinstance(key, Paste) or len(key) == 1


class KeyDecoder:
    """Turns bytes into keys and pastes.

    Call `feed` for as long as more bytes come within `timeout`, then `take` the keys.
    """

    def __init__(self, name_keys: Callable[[str], list[str]]) -> None:
        self._name_keys = name_keys
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._keys: list[Key] = []
        self._text = ""
        self._pasted: list[str] | None = None

    def feed(self, data: bytes) -> None:
        self._text += self._decode(data)
        while (marker := PASTE_START if self._pasted is None else PASTE_END) in self._text:
            self._text, _, rest = self._text.partition(marker)
            self._end_part()
            self._text, self._pasted = rest, [] if marker == PASTE_START else None
        if self._pasted is not None:
            # Only what could be the start of the end marker is searched again.
            self._pasted.append(self._text[: -len(PASTE_END)])
            self._text = self._text[-len(PASTE_END) :]

    @property
    def timeout(self) -> float:
        if self._pasted is not None:
            return PASTE_WAIT
        if unfinished := _UNFINISHED.search(self._text[-32:]):
            return SEQUENCE_WAIT if unfinished[1] else ESCAPE_WAIT
        return BURST_WAIT if len(self._text) > 16 or "\r" in self._text or "\n" in self._text else 0

    def take(self) -> list[Key]:
        self._end_part()
        keys, self._keys, self._text, self._pasted = self._keys, [], "", None
        return keys

    def _end_part(self) -> None:
        if self._pasted is not None:
            self._keys.append(_paste("".join(self._pasted) + self._text))
            return
        for index, piece in enumerate(_CONTROL.split(self._text)):
            self._keys += self._name_keys(piece) if index % 2 else _unmarked_keys(piece)


def _unmarked_keys(text: str) -> Iterator[Key]:
    """Nobody types a line break and more within milliseconds: that is a paste without markers."""
    if text.strip("\r") and re.search(r"[\r\n].", text, re.DOTALL):
        yield _paste(text)
        return
    for piece in filter(None, re.split(r"([\r\n\t])", text)):
        yield _WHITESPACE_KEYS.get(piece) or (piece if len(text) == 1 else Burst(piece))


def _paste(text: str) -> Paste:
    return Paste(re.sub(r"\r\n?", "\n", text))
