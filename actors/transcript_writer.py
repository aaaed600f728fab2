"""The transcript writer. All of a session's output passes through it.

Records go to the file first and events go on afterwards, so whatever a user was shown as
complete is there after a crash. It lives outside every turn's scope. A task beside it syncs the
file, so that no step waits for the disk.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from msgspec import Struct

from triode.actors.channels import batches
from triode.actors.question import Event, Question
from triode.actors.reply import Reply
from triode.actors.storage.transcript_file import TranscriptFile
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.notifications import ThreadWarning
from triode.pipeline.transcript.records import Received, Record, TranscriptLine, TurnBegan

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

    received: Received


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
