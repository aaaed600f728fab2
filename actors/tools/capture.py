"""Collects output of any size, and gives the part of it that the model should read."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from triode.actors.system import fs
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

    Output over the limit is also saved in a spill file, up to `MAX_SPILL_BYTES`. With no
    `spill_folder` it is not, as for a model whose commands run on another machine.
    """

    def __init__(self, limit: int, spill_folder: Callable[[], Path] | None) -> None:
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
        return self._take(limit, redactor, final, folds=True)

    def close(self) -> None:
        spill, self._spill, self._spilled = self._spill, None, 0
        if spill:
            spill.close()

    def _take(self, limit: int, redactor: Redactor | None, final: bool, folds: bool) -> Log:
        limit, before, held = min(limit, self._limit), self._before, b""
        if redactor:
            held = self._hold_back(redactor, final)
        folded = _folded(self._whole(), limit, redactor) if folds and redactor else None
        hint = ""
        with suppress(OSError):
            if self._output.whole and (folded or self.size > limit):
                self._write(b"")
            hint = self._finish_spill()
        output, self._output = self._output, self._empty()
        self._output.add(held)
        self.close()
        if redactor is None:
            return Log(text := output.text(limit, hint), text)
        text = output.text(limit, hint, redactor.redact)
        # Nothing is folded away unless a file holds it.
        folded = f"{folded}\n[{hint}]" if folded and hint else None
        if before:
            text, folded = redactor.redact(text, before), folded and redactor.redact(folded, before)
        return Log(text, folded or text)

    def _hold_back(self, redactor: Redactor, final: bool) -> bytes:
        """Takes from the output's end what may be the start of a secret, unless it is `final`."""
        before, self._before = self._before, ""
        if final:
            return b""
        end = self._output.kept()[-LONGEST_SECRET:].decode(errors="surrogateescape")
        ready = len(end) - redactor.unfinished(end, before)
        self._before = (before + end[:ready])[-LONGEST_SECRET:]
        return self._output.take_back(len(end[ready:].encode(errors="surrogateescape")))

    def _whole(self) -> bytes:
        """Empty if it is too long to fold, or was not all saved."""
        if self._output.whole:
            return self._output.kept()
        with suppress(OSError):
            if self._spill and self.size <= min(self._spill.tell(), _MAX_FOLDED_BYTES):
                return Path(self._spill.name).read_bytes()[: self.size]
        return b""

    def _empty(self) -> HeadAndTail:
        return HeadAndTail(self._limit + 2 * LONGEST_SECRET)

    def _write(self, data: bytes) -> None:
        if self._spill is None:
            if not (self._output.whole and self._spill_folder):
                return
            draft = self._spill_folder() / f"writing-{os.urandom(6).hex()}"
            opener = partial(fs.open, mode=0o666)  # It is renamed while it is open.
            self._spill = open(draft, "xb", buffering=0, opener=opener)  # noqa: SIM115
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


def _folded(log: bytes, limit: int, redactor: Redactor) -> str | None:
    text, numbers = fold(log.decode(errors="replace"))
    (kept := HeadAndTail(limit + 2 * LONGEST_SECRET)).add(text.encode())
    if len(log) - kept.size < LEAST_FOLDED_BYTES:
        return None
    return kept.text(limit, "", redactor.redact, numbers).removesuffix("\n")
