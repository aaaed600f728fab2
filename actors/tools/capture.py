"""Collects output of any size, and gives the part of it that the model should read."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from triode.pipeline.folding import fold
from triode.pipeline.output import HeadAndTail
from triode.pipeline.redaction import Redactor
from triode.pipeline.secrets import LONGEST_SECRET

MAX_SPILL_BYTES = 16 * 2**20
_MAX_SPILL_FILES = 32
_MAX_FOLDED_BYTES = 4 * 2**20
# Less would not pay for the note that says where the full output is.
LEAST_FOLDED_BYTES = 400


class Log(NamedTuple):
    """Output that may have noise in it, each form cut to the limit."""

    text: str
    folded: str


class Capture:
    """A command's unread output. Only its head and tail stay in memory.

    Output over the limit is also saved in a spill file, up to `MAX_SPILL_BYTES`.
    """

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
            with suppress(OSError):  # On a full disk, the command goes on without the file.
                self._write(data)
        self._output.add(data)

    def take(self, limit: int, redactor: Redactor | None = None, final: bool = True) -> str:
        """Returns the output since the last `take`, cut to about `limit` bytes.

        A secret that a cut would split is redacted here, while both sides are at hand.
        """
        return self._take(limit, redactor, final, folds=False).text

    def take_log(self, limit: int, redactor: Redactor, final: bool = True) -> Log:
        """Like `take`. The noise is folded before the cut, so a failure in the middle is seen."""
        if self._output.whole:  # It needs a spill file only if something is folded.
            folds = bool(_folded(self._output.kept(), limit, "", redactor))
        else:
            folds = self.size <= _MAX_FOLDED_BYTES
        return self._take(limit, redactor, final, folds)

    def close(self) -> None:
        spill, self._spill, self._spilled = self._spill, None, 0
        if spill:
            spill.close()

    def _take(self, limit: int, redactor: Redactor | None, final: bool, folds: bool) -> Log:
        hint, limit, whole = "", min(limit, self._limit), b""
        with suppress(OSError):
            if self._output.whole and (folds or self.size > limit):
                self._write(b"")
            if folds and self._spill and self._spill.tell() == self.size:
                whole = Path(self._spill.name).read_bytes()
            hint = self._finish_spill()
        output, self._output = self._output, self._empty()
        self.close()
        if redactor is None:
            return Log(text := output.text(limit, hint), text)
        before, self._before = self._before, ""
        if not final:
            end = output.kept()[-LONGEST_SECRET:].decode(errors="surrogateescape")
            ready = len(end) - redactor.unfinished(end, before)
            self._output.add(output.take_back(len(end[ready:].encode(errors="surrogateescape"))))
            self._before = (before + end[:ready])[-LONGEST_SECRET:]
        text = output.text(limit, hint, redactor.redact)
        folded = _folded(whole[: output.size], limit, hint, redactor) if whole and hint else None
        if before:
            text, folded = redactor.redact(text, before), folded and redactor.redact(folded, before)
        return Log(text, folded or text)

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
        if saved < self._output.size:
            return f"the first {saved} bytes are in {path}"
        return f"the full output is in {path}"


def _folded(log: bytes, limit: int, hint: str, redactor: Redactor) -> str | None:
    text, numbers = fold(log.decode(errors="replace"))
    (kept := HeadAndTail(limit + 2 * LONGEST_SECRET)).add(text.encode())
    if len(log) - kept.size < LEAST_FOLDED_BYTES:
        return None
    return kept.text(limit, "", redactor.redact, numbers).removesuffix("\n") + f"\n[{hint}]"
