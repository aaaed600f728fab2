"""A thread's queue. It is part of the thread's state, so it outlasts its client and a crash."""

from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.transcript_writer import Journal
from triode.actors.turn.inbox import read_context, read_input
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import queue
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.queue import QueueChanged, QueuedSubmission
from triode.pipeline.transcript.records import InputRecord, QueuedRecord, QueueOrderRecord

MAX_QUEUED = 100


class Queue:
    """Changes the queue for clients. The turn controller starts the turns."""

    def __init__(self, journal: Journal, secrets: Secrets) -> None:
        self._journal = journal
        self._secrets = secrets

    @property
    def _inputs(self) -> dict[str, InputRecord]:
        return self._journal.state.queue

    @property
    def has_turn(self) -> bool:
        """Whether a message is first. A command holds up the rest until a client takes it."""
        return bool(self._inputs) and not self.find(None).is_command

    def listing(self) -> tuple[QueuedSubmission, ...]:
        return tuple(map(_submission, self._inputs.values()))

    def update(self, started: InputRecord | None = None) -> QueueChanged:
        """The event for clients. `started` is about to leave the queue."""
        left = _submission(started) if started else None
        rest = tuple(each for each in self.listing() if each != left)
        return QueueChanged(self._journal.thread_id, rest, left)

    def find(self, submission_id: str | None) -> InputRecord:
        """The first one, if none is named."""
        if submission_id is None and not self._inputs:
            raise TriodeError("the queue is empty")
        key = next(iter(self._inputs)) if submission_id is None else submission_id
        if key not in self._inputs:
            raise TriodeError(f"the queue has no submission {key}")
        return self._inputs[key]

    async def prepare(
        self, request: queue.QueueEdit, cwd: Path
    ) -> tuple[QueuedRecord | QueueOrderRecord, object]:
        """The record that makes the change, and the result for the client."""
        match request:
            case queue.QueueAdd():
                if len(self._inputs) >= MAX_QUEUED:
                    raise TriodeError(f"the queue is full: it holds {MAX_QUEUED} messages")
                received = await read_input(request.input, cwd, request.client_user_message_id)
                received = replace(received, is_command=request.is_command)
                if (entries := request.additional_context) is not None:
                    received = replace(received, context=await read_context(entries, self._secrets))
            case queue.QueueUpdate():
                old = self.find(request.queued_submission_id)
                received = await read_input(request.input, cwd, old.typed.client_id)
                typed = replace(received.typed, id=old.typed.id)
                received = replace(
                    received, typed=typed, is_command=old.is_command, context=old.context
                )
            case queue.QueueDelete():
                rest = tuple(key for key in self._inputs if key != request.queued_submission_id)
                return QueueOrderRecord(rest), queue.QueueDeleted(len(rest) < len(self._inputs))
            case queue.QueueReorder():
                if sorted(request.queued_submission_ids) != sorted(self._inputs):
                    raise TriodeError("a new order must name each queued submission once")
                return QueueOrderRecord(request.queued_submission_ids), Empty()
        return QueuedRecord(received), queue.Queued(_submission(received))


def _submission(received: InputRecord) -> QueuedSubmission:
    typed = received.typed
    return QueuedSubmission(typed.id, typed.client_id or "", typed.content, received.is_command)
