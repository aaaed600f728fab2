"""What the user has typed in the terminal before, kept across runs."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from triode.actors.system import fs
from triode.actors.system.files import open_private, private_folder
from triode.pipeline.json_text import valid_unicode

REMEMBERED_BYTES = 2**21
_log = logging.getLogger(__name__)


class PromptEntry(msgspec.Struct, omit_defaults=True):
    version: int
    text: str
    thread: str = ""  # The id of the thread that was open, if any.


class History:
    """The history file, to which several terminals may append at once."""

    def __init__(self, home: Path) -> None:
        self._path = home / "history.jsonl"

    @cached_property
    def entries(self) -> list[str]:
        """Newest first, each once."""
        texts = []
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - REMEMBERED_BYTES))
            texts = [entry.text for entry in map(_decoded, file) if entry]
        return list(dict.fromkeys(reversed(texts)))

    def add(self, text: str, thread_id: str = "") -> None:
        self.entries = list(dict.fromkeys([text, *self.entries]))
        line = msgspec.json.encode(PromptEntry(1, valid_unicode(text), thread_id)) + b"\n"
        try:
            private_folder(self._path.parent)
            with open_private(self._path, "ab") as file:
                file.write(line)
        except OSError as error:
            _log.warning("Cannot save the prompt history: %s", error)

    def erase_text(self, text: str) -> None:
        vars(self).pop("entries", None)  # They are read again when next needed.
        try:
            self.erase(lambda entry: entry.text.strip() == valid_unicode(text).strip())
        except OSError as error:
            _log.warning("Cannot erase from the prompt history: %s", error)

    def erase(self, unwanted: Callable[[PromptEntry], bool]) -> None:
        """Torn lines go too, since nobody can tell whose they are.

        Lines are overwritten with spaces, which takes no free space and loses nothing that
        another terminal appends meanwhile.
        """
        with suppress(FileNotFoundError), self._path.open("r+b") as file:
            offset = 0
            for line in file:
                text = line.removesuffix(b"\n")
                if text.strip() and ((entry := _decoded(line)) is None or unwanted(entry)):
                    fs.pwrite(file.fileno(), b" " * len(text), offset)
                offset += len(line)


def _decoded(line: bytes) -> PromptEntry | None:
    try:
        return msgspec.json.decode(line, type=PromptEntry)
    except ValueError:  # The line was cut, torn by a crash or erased.
        return None
