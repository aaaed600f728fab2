"""Keeps the records that a full disk refused until their session ended, and writes them later."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from triode.actors.storage.store import TranscriptFile

_log = logging.getLogger(__name__)
RETRY_SECONDS = 1


class Unsaved:
    """The transcripts that are behind and have no session. Each stays locked until it is whole."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._files: dict[Path, TranscriptFile] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._files)

    def keep(self, file: TranscriptFile) -> None:
        """Takes the file over if it is behind. Its owner closes it as usual."""
        if file.is_behind:
            self._files[file.path] = file.hand_over()
            self._nursery.start_soon(self._retry, file.path)

    def save(self, path: Path) -> None:
        """Writes what is kept for that file and unlocks it, or raises."""
        if file := self._files.get(path):
            file.write()
            try:
                file.sync()
            finally:
                self._files.pop(path).close()

    def discard(self, thread_id: str) -> None:
        """For a thread that is being deleted, and for its sub-agents."""
        for path in self.paths:
            if thread_id == path.stem or thread_id in path.parts:
                self._files.pop(path).close()

    def close(self) -> None:
        for path in self.paths:
            try:
                self.save(path)
            except Exception as error:
                _log.error("the end of %s is lost: %s", path, error)
                self.discard(path.stem)

    async def _retry(self, path: Path) -> None:
        while path in self._files:
            await trio.sleep(RETRY_SECONDS)
            with suppress(Exception):  # The writer has reported it.
                self.save(path)


@asynccontextmanager
async def open_unsaved() -> AsyncIterator[Unsaved]:
    async with trio.open_nursery() as nursery:
        unsaved = Unsaved(nursery)
        try:
            yield unsaved
        finally:
            nursery.cancel_scope.cancel()
            unsaved.close()
