"""The transcript writer. All of a session's output passes through it.

Records go to the file first and events go on afterwards, so whatever a user was shown as
complete is there after a crash. It lives outside every turn's scope. A task beside it syncs the
file, so that no step waits for the disk.
"""

import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.storage.store import TranscriptFile
from triode.actors.system.channels import Reply, batches
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item, Message, Text
from triode.pipeline.prompt.context import TOPICS
from triode.pipeline.protocol import notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.items import ThreadItem
from triode.pipeline.protocol.notifications import ThreadWarning
from triode.pipeline.protocol.questions import ServerRequest
from triode.pipeline.redaction import Redactor
from triode.pipeline.transcript.records import (
    HistoryRecord,
    InputRecord,
    ItemRecord,
    Record,
    TranscriptLine,
    TurnBegan,
)
from triode.pipeline.transcript.state import ThreadState


# MERGED actors/question: A request from a session to its clients, which travels with the notifications.
class Question(Struct, frozen=True):
    """Answer with `reply.send`. `QuestionResolved` names the id once no answer is needed."""

    id: int
    request: ServerRequest[Any]
    reply: Reply[Any]


Event = Notification | Question


# MERGED actors/transcript_writer: The transcript writer. All of a session's output passes through it.
#
# Records go to the file first and events go on afterwards, so whatever a user was shown as
# complete is there after a crash. It lives outside every turn's scope. A task beside it syncs the
# file, so that no step waits for the disk.
_log = logging.getLogger(__name__)
_RETRY_DELAYS = (0.05, 0.25, 1.0)
# All that is written within this time shares one sync.
_BETWEEN_SYNCS = 0.25
_syncs = trio.lowlevel.RunVar["_Syncs | None"]("syncs", None)


class Flush(Struct, frozen=True):
    """Answered once all that came before it is in the file."""

    reply: Reply[None]


class Erase(Struct, frozen=True):
    """Input that a hook blocked may hold a secret, so it does not stay in the file."""

    received: InputRecord


JournalEntry = Record | Event | Flush | Erase
Publish = Callable[[list[Event]], Awaitable[None]]


async def write_transcript(
    thread_id: str,
    file: TranscriptFile | None,
    entries: trio.MemoryReceiveChannel[tuple[JournalEntry, ...]],
    publish: Publish,
) -> None:
    """An ephemeral thread has no `file`."""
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
    with entries:
        async for groups in batches(entries):
            batch = [entry for group in groups for entry in group]
            records = [entry for entry in batch if isinstance(entry, TranscriptLine)]
            flushes = [entry for entry in batch if isinstance(entry, Flush)]
            outgoing = [entry for entry in batch if isinstance(entry, Notification | Question)]
            worth_keeping = worth_keeping or any(isinstance(r, TurnBegan) for r in records)
            if file:
                file.add(records)
                file.erase(entry.received for entry in batch if isinstance(entry, Erase))
            if file and worth_keeping and (records or flushes):
                was_failing, failure = failure, _write(file)
                if failure and not was_failing:
                    await publish([ThreadWarning(thread_id, f"{failure}; retrying")])
                    failure = await _retry(file)
                if records or was_failing:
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
                await publish([ThreadWarning(thread_id, f"{failure}; its end is not saved")])
            _ask_for_sync(written)


def _write(file: TranscriptFile) -> TriodeError | None:
    try:
        file.write()
    except Exception as error:  # Whatever it is, those who wait for the write must hear of it.
        _log.error("cannot write %s: %s", file.path, error)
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
    with suppress(trio.WouldBlock):  # The sync that is asked for already will cover this too.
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


# MERGED actors/journal: The one way in which a session changes its thread and tells of it.
_question_ids = itertools.count()


def now_ms() -> int:
    return time.time_ns() // 10**6


class Journal:
    """The sending end of the transcript writer's channel, and the state that it has sent.

    Notes, items and warnings are redacted here, and the results of calls in the tool pool.
    """

    def __init__(
        self,
        state: ThreadState,
        out: trio.MemorySendChannel[tuple[JournalEntry, ...]],
        secrets: Secrets,
    ) -> None:
        self.state = state
        self.thread_id = state.header.id
        self._out = out
        self._secrets = secrets
        self._behind = False

    @property
    def ids(self) -> tuple[str, str]:
        """The thread and the turn, with which most events begin."""
        return self.thread_id, self.state.last_turn_id

    @property
    def redactor(self) -> Redactor:
        return self._secrets.redactor

    async def record(self, *entries: JournalEntry) -> None:
        """Cannot be cancelled, so the state and the file never part ways.

        It waits only while a sole client is not reading, and that ends when the client leaves.
        """
        entries = tuple(map(self._redacted, entries))
        for entry in entries:
            if isinstance(entry, TranscriptLine):
                self.state.apply(entry)
        try:
            self._out.send_nowait(entries)
        except trio.WouldBlock:
            with trio.CancelScope(shield=True):
                await self._out.send(entries)

    async def stream(self, *events: Event) -> None:
        """For deltas, which an interrupt may drop."""
        await self._out.send(events)

    async def flush(self) -> None:
        """Returns once the file holds everything so far, and raises if it cannot."""
        written: Reply[None] = Reply()
        await self.record(Flush(written))
        try:
            await written.wait()
        except TriodeError:
            self._behind = True
            raise
        self._behind = False

    async def catch_up(self) -> None:
        """Raises while the file cannot be written, since no further call could run."""
        if self._behind:
            await self.flush()

    async def add_history(self, *items: Item) -> None:
        if items:
            await self.record(*map(HistoryRecord, items))

    async def warn(self, *messages: str) -> None:
        if messages:
            await self.record(*(notifications.ThreadWarning(self.thread_id, m) for m in messages))

    async def start(self, item: ThreadItem) -> None:
        await self.record(
            notifications.ItemStarted(*self.ids, self.redactor.redact_item(item), now_ms())
        )

    async def complete(self, item: ThreadItem, *with_it: JournalEntry) -> None:
        item = self.redactor.redact_item(item)
        completed = notifications.ItemCompleted(*self.ids, item, now_ms())
        await self.record(*with_it, ItemRecord(item), completed)

    async def emit_item(self, item: ThreadItem, *with_it: JournalEntry) -> None:
        await self.start(item)
        await self.complete(item, *with_it)

    async def ask(self, request: ServerRequest[Any]) -> Any:
        """Waits for as long as the user takes."""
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
            # what was said, so a change here would have them said again and again.
            case HistoryRecord(Message(topic=str(topic)) as note) if topic not in TOPICS:
                parts = (Text(redact(p.text)) if isinstance(p, Text) else p for p in note.content)
                return replace(entry, item=replace(note, content=tuple(parts)))
            case notifications.ThreadWarning():
                return replace(entry, message=redact(entry.message))
        return entry
