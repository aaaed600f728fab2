"""The transcript writer, and the `Journal` through which a session reaches it.

Everything that a session produces takes one route:

    any task --> Journal --> channel --> writer --> transcript file
                    |                       |
              thread's state                +--> clients (`publish`), after the file

The journal applies each record to the thread's state and sends it on in the same step, so the
state in memory always equals a replay of the file. The writer publishes an event only after the
records before it are written, so whatever a user saw as complete is there after a crash. It runs
outside every turn's cancel scope, and so also records what an interrupt cut short.

A write that fails is retried until it succeeds, and `Journal.flush` raises meanwhile. A second
task syncs the file to the disk, so that no step waits for that.
"""

import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.storage.store import TranscriptFile
from triode.actors.storage.unsaved import RETRY_SECONDS
from triode.actors.system.channels import Event, Question, Reply, batches
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item, Message, Text
from triode.pipeline.prompt.context import TOPICS
from triode.pipeline.protocol import notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.items import CommandExecution, ThreadItem
from triode.pipeline.protocol.notifications import ThreadWarning
from triode.pipeline.protocol.questions import ServerRequest
from triode.pipeline.redaction import Redactor
from triode.pipeline.transcript.records import (
    CommandStartRecord,
    HistoryRecord,
    InputRecord,
    ItemRecord,
    Record,
    TranscriptLine,
    TurnStartRecord,
)
from triode.pipeline.transcript.state import ThreadState

_log = logging.getLogger(__name__)
_RETRY_DELAYS = (0.05, 0.25, 1.0)
# All that is written within this time shares one sync.
_BETWEEN_SYNCS = 0.25
_syncs = trio.lowlevel.RunVar["_Syncs | None"]("syncs", None)
_question_ids = itertools.count()


class Flush(Struct, frozen=True):
    """The writer answers this once all that came before it is in the file."""

    reply: Reply[None]


class Erase(Struct, frozen=True):
    """Overwrites input that a hook blocked, since it may hold a secret."""

    received: InputRecord


JournalEntry = Record | Event | Flush | Erase
Publish = Callable[[list[Event]], Awaitable[None]]


class Journal:
    """The only way in which a session changes its thread or tells clients about it.

    All of the session's tasks share it. It redacts notes, items and warnings; the tool pool
    redacts the results of calls. It is unrelated to the sandbox's journal of file writes.
    """

    def __init__(
        self,
        state: ThreadState,
        to_writer: trio.MemorySendChannel[tuple[JournalEntry, ...]],
        secrets: Secrets,
        path: Path | None = None,
        root: "Journal | None" = None,
    ) -> None:
        self.state = state
        self.thread_id = state.header.id
        self.path = path  # The transcript file. An ephemeral thread has none.
        self._root = root
        self._to_writer = to_writer
        self._secrets = secrets
        self._write_failed = False
        self._warned: set[str] = set()

    @property
    def root(self) -> "Journal":
        """The journal of the user's own thread: this one, unless it is a sub-agent's."""
        return self._root or self

    @property
    def ids(self) -> tuple[str, str]:
        """The ids of the thread and the turn, which are the first fields of most events."""
        return self.thread_id, self.state.last_turn_id

    @property
    def redactor(self) -> Redactor:
        return self._secrets.redactor

    async def record(self, *entries: JournalEntry) -> None:
        """Cannot be cancelled, so the state and the file always agree.

        It waits only while the thread's one client is not reading, or until that client leaves.
        """
        entries = tuple(map(self._redacted, entries))
        for entry in entries:
            if isinstance(entry, TranscriptLine):
                self.state.apply(entry)
        try:
            self._to_writer.send_nowait(entries)
        except trio.WouldBlock:
            with trio.CancelScope(shield=True):
                await self._to_writer.send(entries)

    async def stream(self, *events: Event) -> None:
        """Sends deltas. Unlike `record`, this can be cancelled, since deltas are not stored."""
        await self._to_writer.send(events)

    async def flush(self) -> None:
        """Returns once the file holds everything so far, and raises if it cannot."""
        written: Reply[None] = Reply()
        await self.record(Flush(written))
        try:
            await written.wait()
        except TriodeError:
            self._write_failed = True
            raise
        self._write_failed = False

    async def require_writable(self) -> None:
        """Raises if the last write failed and a new try fails too."""
        if self._write_failed:
            await self.flush()

    async def add_history(self, *items: Item) -> None:
        if items:
            await self.record(*map(HistoryRecord, items))

    async def warn(self, *messages: str) -> None:
        if messages:
            await self.record(*(notifications.ThreadWarning(self.thread_id, m) for m in messages))

    async def warn_once(self, *messages: str) -> None:
        """Skips warnings that this thread or one of its sub-agents has given before."""
        fresh = [message for message in messages if message not in self.root._warned]
        self.root._warned.update(fresh)
        await self.warn(*fresh)

    async def start(self, item: ThreadItem) -> None:
        item = self.redactor.redact_item(item)
        stored = [CommandStartRecord(item)] if isinstance(item, CommandExecution) else []
        await self.record(*stored, notifications.ItemStarted(*self.ids, item, now_ms()))

    async def complete(self, item: ThreadItem, *with_it: JournalEntry) -> None:
        """Records the finished item and `with_it` in one write."""
        item = self.redactor.redact_item(item)
        completed = notifications.ItemCompleted(*self.ids, item, now_ms())
        await self.record(*with_it, ItemRecord(item), completed)

    async def emit_item(self, item: ThreadItem, *with_it: JournalEntry) -> None:
        await self.start(item)
        await self.complete(item, *with_it)

    async def ask(self, request: ServerRequest[Any]) -> Any:
        """Puts a question to the clients, and waits for as long as the user takes."""
        question = Question(next(_question_ids), request, Reply())
        await self.record(question)
        try:
            return await question.reply.wait()
        finally:
            await self.record(notifications.QuestionResolved(self.thread_id, question.id))

    def _redacted(self, entry: JournalEntry) -> JournalEntry:
        redact = self.redactor.redact
        match entry:
            # The prompt's layers are redacted when they are made. Each step compares them with
            # the history, so changing one here would have it appended again at every step.
            case HistoryRecord(Message(topic=str(topic)) as note) if topic not in TOPICS:
                parts = (Text(redact(p.text)) if isinstance(p, Text) else p for p in note.content)
                return replace(entry, item=replace(note, content=tuple(parts)))
            case notifications.ThreadWarning():
                return replace(entry, message=redact(entry.message))
        return entry


async def write_transcript(
    thread_id: str,
    file: TranscriptFile | None,
    entries: trio.MemoryReceiveChannel[tuple[JournalEntry, ...]],
    publish: Publish,
) -> None:
    """The actor. It runs until `entries` is closed. An ephemeral thread has no `file`."""
    written, to_sync = trio.open_memory_channel[None](1)
    closed = trio.Event()
    async with trio.open_nursery() as nursery, written:
        if file:
            nursery.start_soon(_keep_synced, file, to_sync, closed)
        await _record(thread_id, file, entries, publish, written)
        closed.set()


async def _record(
    thread_id: str,
    file: TranscriptFile | None,
    entries: trio.MemoryReceiveChannel[tuple[JournalEntry, ...]],
    publish: Publish,
    written: trio.MemorySendChannel[None],
) -> None:
    # A thread that never takes a turn leaves nothing behind.
    worth_keeping = bool(file and file.is_open)
    failure: TriodeError | None = None
    incoming = batches(entries)
    with entries:
        while (groups := await _next_or_retry(incoming, failure)) is not None:
            batch = [entry for group in groups for entry in group]
            records = [entry for entry in batch if isinstance(entry, TranscriptLine)]
            flushes = [entry for entry in batch if isinstance(entry, Flush)]
            outgoing = [entry for entry in batch if isinstance(entry, Notification | Question)]
            worth_keeping = worth_keeping or any(isinstance(r, TurnStartRecord) for r in records)
            if file:
                file.add(records)
                file.erase(entry.received for entry in batch if isinstance(entry, Erase))
            if file and worth_keeping and (records or flushes or failure):
                was_failing, failure = failure, _write(file)
                if failure and not was_failing:
                    _log.error("%s", failure)
                    await publish([ThreadWarning(thread_id, f"{failure}; retrying")])
                    failure = await _retry(file)
                if records or (was_failing and not failure):
                    _ask_for_sync(written)
            for flush in flushes:
                if failure:
                    flush.reply.fail(failure)
                else:
                    flush.reply.send(None)
            if outgoing:
                await publish(outgoing)
        if file and failure:
            if failure := _write(file):
                lost = f"{failure}; its end is lost unless that changes while triode runs"
                await publish([ThreadWarning(thread_id, lost)])
            _ask_for_sync(written)


async def _next_or_retry(
    incoming: batches[tuple[JournalEntry, ...]], failure: TriodeError | None
) -> list[tuple[JournalEntry, ...]] | None:
    """The next batch, an empty one when a failed write is due again, or None at the end."""
    with trio.move_on_after(RETRY_SECONDS) if failure else nullcontext():
        return await anext(incoming, None)
    return []


def _write(file: TranscriptFile) -> TriodeError | None:
    try:
        file.write()
    except Exception as error:  # Any error must reach the tasks that wait for this write.
        cause = getattr(error, "strerror", error)
        return TriodeError(f"cannot write the transcript {file.path}: {cause}")
    return None


async def _retry(file: TranscriptFile) -> TriodeError | None:
    for delay in _RETRY_DELAYS:
        await trio.sleep(delay)
        if (failure := _write(file)) is None:
            break
    return failure


def _ask_for_sync(written: trio.MemorySendChannel[None]) -> None:
    with suppress(trio.WouldBlock):  # A sync is already due, and will cover this too.
        written.send_nowait(None)


async def _keep_synced(
    file: TranscriptFile, to_sync: trio.MemoryReceiveChannel[None], closed: trio.Event
) -> None:
    if (syncs := _syncs.get()) is None:
        _syncs.set(syncs := _Syncs())
    async for _ in to_sync:
        await syncs.sync(file)
        with trio.move_on_after(_BETWEEN_SYNCS):
            await closed.wait()


class _Syncs:
    """One thread syncs all the files that wait, so many sessions cost little more than one."""

    def __init__(self) -> None:
        self._waiting: set[TranscriptFile] = set()
        self._busy = trio.Lock()

    async def sync(self, file: TranscriptFile) -> None:
        """Cannot be cancelled, since the file must stay open while another task syncs it."""
        self._waiting.add(file)
        with trio.CancelScope(shield=True):
            async with self._busy:
                if file in self._waiting:
                    files, self._waiting = self._waiting, set()
                    await trio.to_thread.run_sync(_sync_all, files)


def _sync_all(files: set[TranscriptFile]) -> None:
    for file in files:
        try:
            file.sync()
        except OSError as error:
            _log.error("cannot sync %s: %s", file.path, error)


def now_ms() -> int:
    return time.time_ns() // 10**6
