"""Codex's sessions become ordinary transcripts, under the ids that they had."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar, get_args

import msgspec
from msgspec import Struct

from triode.actors.importing.steps import (
    KEPT,
    ImportJob,
    ImportStep,
    PlanEntry,
    left_out_on_error,
)
from triode.actors.storage.store import ThreadStore
from triode.actors.system.files import private_folder, replace_file
from triode.actors.system.trees import files_under
from triode.pipeline.errors import TriodeError
from triode.pipeline.importing.rollout import FirstLine, RolloutLine, SessionMeta, transcript_of
from triode.pipeline.json_text import encode_lines
from triode.pipeline.protocol.threads import Source
from triode.pipeline.transcript import records
from triode.version import __version__

Kind = TypeVar("Kind")
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# After a revert, the thread goes on in a file that has a second id.
_FILE = re.compile(rf"rollout-.*?({_UUID})(?:_({_UUID}))?\.jsonl(\.zst)?")
_ARCHIVE = "archived_sessions"


def plan_sessions(job: ImportJob) -> Iterator[PlanEntry]:
    sessions = _Sessions(job)
    for thread_id in sorted(sessions.current):
        yield from left_out_on_error(f"session {thread_id}", sessions.plan(thread_id))


class _Name(Struct):
    id: str
    thread_name: str


class _Sessions:
    """An index of Codex's session files, which plans and converts one thread at a time."""

    def __init__(self, job: ImportJob) -> None:
        self._codex = job.source
        self._store = ThreadStore(job.caller.home)
        self._by_last_id: dict[str, Path] = {}
        self.current: dict[str, Path] = {}
        files = (f for top in ("sessions", _ARCHIVE) for f in files_under(job.source / top))
        named = ((found, file) for file in files if (found := _FILE.fullmatch(file.name)))
        # A later id is a later file, and a plain file wins over a compressed one.
        for found, file in sorted(named, key=lambda pair: (pair[0][2] or "", not pair[0][3])):
            self._by_last_id[found[2] or found[1]] = self.current[found[1]] = file
        index = job.source / "session_index.jsonl"
        names = _decoded(index, _Name) if index.is_file() else ()
        self._names = {entry.id: entry.thread_name for entry in names if entry}

    def plan(self, thread_id: str) -> Iterator[PlanEntry]:
        if self._is_imported(thread_id):
            return
        meta = _meta_of(self.current[thread_id])
        if not isinstance(meta.source, dict):
            run = partial(self._convert, thread_id, meta, self._chain(self.current[thread_id]))
            yield ImportStep("sessions", thread_id, run)

    def _is_imported(self, thread_id: str) -> bool:
        return any(self._store.path(thread_id, archived).exists() for archived in (False, True))

    def _chain(self, file: Path) -> dict[Path, int | None]:
        """The files that hold a thread's history, oldest first, and where each part ends."""
        chain: dict[Path, int | None] = {file: None}
        while base := _meta_of(file).history_base:
            earlier = self._by_last_id.get(base.thread_id)
            if earlier is None or earlier in chain:
                raise TriodeError(f"it goes on from {base.thread_id}, whose file is gone")
            file, chain[earlier] = earlier, base.end_byte_offset
        return dict(reversed(chain.items()))

    def _convert(self, thread_id: str, meta: SessionMeta, chain: dict[Path, int | None]) -> str:
        source: Source = meta.source if meta.source in get_args(Source) else "unknown"
        began = meta.timestamp.timestamp()
        header = records.HeaderRecord(
            records.FORMAT, thread_id, began, meta.cwd, source, __version__, meta.forked_from_id
        )
        lines = [line for file, end in chain.items() for line in _decoded(file, RolloutLine, end)]
        readable = list(filter(None, lines))
        converted = transcript_of(header, readable)
        if name := self._names.get(thread_id):
            converted.append(records.NameRecord(name))
        self._write(thread_id, converted, readable[-1].timestamp.timestamp() if readable else began)
        damaged = len(lines) - len(readable)
        return f"damaged lines passed over: {damaged}" if damaged else ""

    def _write(self, thread_id: str, converted: list[records.Record], changed: float) -> None:
        archived = self.current[thread_id].is_relative_to(self._codex / _ARCHIVE)
        target = self._store.path(thread_id, archived)
        private_folder(target.parent)
        data = self._store.blobs.extract(encode_lines(converted))
        if self._is_imported(thread_id):
            raise TriodeError(KEPT)
        replace_file(target, data)
        os.utime(target, (changed, changed))  # Lists of threads are in this order.


def _meta_of(file: Path) -> SessionMeta:
    if file.suffix == ".zst":
        raise TriodeError(f"{file} is compressed; `zstd -dk` puts a plain copy beside it")
    if not file.is_file() or not (first := next(_decoded(file, FirstLine, 1), None)):
        raise TriodeError(f"{file} does not begin as a session of Codex's does")
    return first.payload


def _decoded(file: Path, kind: type[Kind], end: int | None = None) -> Iterator[Kind | None]:
    """The lines that begin before `end`. None stands for a damaged one; the last may be torn."""
    decoder, offset = msgspec.json.Decoder(kind), 0
    with file.open("rb") as lines:
        for line in lines:
            if end is not None and offset >= end:
                return
            offset += len(line)
            try:
                yield decoder.decode(line.strip(b"\0\xef\xbb\xbf"))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if line.strip() and line.endswith(b"\n"):
                    yield None
