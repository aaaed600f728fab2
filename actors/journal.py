"""The one way in which a session changes its thread and tells of it."""

import itertools
import time
from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.question import Event, Question
from triode.actors.reply import Reply
from triode.actors.secrets import Secrets
from triode.actors.transcript_writer import Flush, JournalEntry
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item, Message, Text
from triode.pipeline.prompt.context import TOPICS
from triode.pipeline.protocol import notifications
from triode.pipeline.protocol.items import ThreadItem
from triode.pipeline.protocol.questions import ServerRequest
from triode.pipeline.redaction import Redactor
from triode.pipeline.transcript.records import Said, Shown, TranscriptLine
from triode.pipeline.transcript.state import ThreadState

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

    async def say(self, *items: Item) -> None:
        if items:
            await self.record(*map(Said, items))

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
        await self.record(*with_it, Shown(item), completed)

    async def show(self, item: ThreadItem, *with_it: JournalEntry) -> None:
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
            case Said(Message(topic=str(topic)) as note) if topic not in TOPICS:
                parts = (Text(redact(p.text)) if isinstance(p, Text) else p for p in note.content)
                return replace(entry, item=replace(note, content=tuple(parts)))
            case notifications.ThreadWarning():
                return replace(entry, message=redact(entry.message))
        return entry
