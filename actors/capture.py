"""Output that the model has not read yet: head and tail in memory, the rest in a capped file."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from triode.pipeline.output import HeadAndTail
from triode.pipeline.redaction import Redactor
from triode.pipeline.secrets import LONGEST_SECRET

MAX_SPILL_BYTES = 16 * 2**20
_MAX_SPILL_FILES = 32


class Capture:
    def __init__(self, limit: int, spill_folder: Callable[[], Path]) -> None:
        self._limit = limit
        self._spill_folder = spill_folder
        self._output = self._empty()
        self._before = ""  # The end of what was last taken, if more was to come.
        self._spill: BinaryIO | None = None
        self._spilled = 0

    @property
    def size(self) -> int:
        return self._output.size

    def kept(self) -> str:
        return self._output.kept().decode(errors="replace")

    def add(self, data: bytes) -> None:
        if self._output.size + len(data) > self._limit and self._spilled < MAX_SPILL_BYTES:
            with suppress(OSError):  # A full disk costs the file, not the command.
                self._write(data)
        self._output.add(data)

    def take(self, limit: int, redactor: Redactor | None = None, final: bool = True) -> str:
        """All since the last `take`, in about `limit` bytes.

        A secret that a cut would split is redacted here, while both sides are at hand.
        """
        hint, limit = "", min(limit, self._limit)
        with suppress(OSError):
            if self._output.size > limit and self._output.whole:
                self._write(b"")
            hint = self._finish_spill()
        output, self._output = self._output, self._empty()
        self.close()
        if redactor is None:
            return output.text(limit, hint)
        before, self._before = self._before, ""
        if not final:
            end = output.kept()[-LONGEST_SECRET:].decode(errors="surrogateescape")
            ready = len(end) - redactor.unfinished(end, before)
            self._output.add(output.take_back(len(end[ready:].encode(errors="surrogateescape"))))
            self._before = (before + end[:ready])[-LONGEST_SECRET:]
        text = output.text(limit, hint, redactor.redact)
        return redactor.redact(text, before) if before else text

    def close(self) -> None:
        spill, self._spill, self._spilled = self._spill, None, 0
        if spill:
            spill.close()

    def _empty(self) -> HeadAndTail:
        return HeadAndTail(self._limit + 2 * LONGEST_SECRET)

    def _write(self, data: bytes) -> None:
        if self._spill is None:
            if not self._output.whole:
                return
            draft = self._spill_folder() / f"writing-{os.urandom(6).hex()}"
            self._spill = draft.open("xb", buffering=0)
            data = self._output.kept() + data
        room, self._spilled = MAX_SPILL_BYTES - self._spilled, self._spilled + len(data)
        self._spill.write(data[:room])

    def _finish_spill(self) -> str:
        if self._spill is None:
            return ""
        # Named by content, so that the same output gives the same result.
        draft = Path(self._spill.name)
        name = f"{zlib.crc32(self._output.kept()):08x}-{self._output.size}.log"
        path = draft.replace(draft.with_name(name))
        finished = sorted(path.parent.glob("*.log"), key=os.path.getmtime)
        for old in finished[:-_MAX_SPILL_FILES]:
            old.unlink()
        saved = self._spill.tell()
        extent = "the full output is" if saved == self._output.size else f"the first {saved} are"
        return f"{extent} in {path}"
