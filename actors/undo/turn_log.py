"""When a turn was able to write, kept where other processes, and a later one, can read it."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from triode.actors.undo.survey import ctimes
from triode.actors.undo.workspace import Workspace
from triode.pipeline.authorship import AFTER_LAST_PULSE, Deed, Patched, work_mark

_encode = msgspec.json.Encoder().encode_lines


class TurnLog:
    """A log that cannot be written stops no work. Without one, every change is the turn's."""

    def __init__(self, workspace: Workspace, path: Path, opening: list[Deed]) -> None:
        self._working = False
        self._workspace = workspace
        self._path = path
        self._descriptor: int | None = None
        with suppress(OSError):
            path.parent.mkdir(0o700, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._append(opening)

    def mark(self, working: bool) -> None:
        if working or self._working:
            self._append([work_mark(working, time.time_ns())])
        self._working = working

    @contextmanager
    def patching(self, paths: Iterable[Path]) -> Iterator[None]:
        root = os.fsencode(self._workspace.root) + b"/"
        names = [path[len(root) :] for path in map(os.fsencode, paths) if path.startswith(root)]
        before = ctimes(self._workspace, names)
        yield
        now, after = time.time_ns(), ctimes(self._workspace, names)
        self._append([Patched(now, *each) for each in zip(names, before, after, strict=True)])

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _append(self, deeds: list[Deed]) -> None:
        if self._descriptor is not None:
            try:
                os.write(self._descriptor, _encode(deeds))
            except OSError:
                self.close()
                with suppress(OSError):
                    self._path.unlink()


def read_log(path: Path, since: int = 0) -> list[Deed]:
    """Empty if it is gone or damaged, or if its turn was over by `since`."""
    with suppress(OSError, msgspec.DecodeError):
        if path.stat().st_mtime_ns + AFTER_LAST_PULSE >= since:
            whole_lines = path.read_bytes().rpartition(b"\n")[0]
            return msgspec.json.Decoder(Deed).decode_lines(whole_lines)
    return []
