"""The queue: input that waits for the end of a turn, and then gets a turn of its own."""

from triode.pipeline.protocol.base import Empty, WireStruct
from triode.pipeline.protocol.items import Input
from triode.pipeline.protocol.notifications import ThreadEvent
from triode.pipeline.protocol.requests import ClientContext, Page, SessionRequest, TurnResult


class QueuedSubmission(WireStruct):
    id: str
    client_user_message_id: str
    input: tuple[Input, ...]
    is_command: bool = False  # Ours: it is for a front end to run, and never goes to the model.


class Queued(WireStruct):
    queued_submission: QueuedSubmission


class QueueAdd(SessionRequest[Queued]):
    method = "thread/queue/add"
    client_user_message_id: str
    input: tuple[Input, ...]
    is_command: bool = False  # Ours
    additional_context: ClientContext | None = None  # Ours: as in `TurnStart`, for its turn.


class QueueList(SessionRequest[Page[QueuedSubmission]]):
    """The whole queue is one page."""

    method = "thread/queue/list"


class QueueUpdate(SessionRequest[Queued]):
    method = "thread/queue/update"
    queued_submission_id: str
    input: tuple[Input, ...]


class QueueDeleted(WireStruct):
    deleted: bool


class QueueDelete(SessionRequest[QueueDeleted]):
    method = "thread/queue/delete"
    queued_submission_id: str


class QueueReorder(SessionRequest[Empty]):
    method = "thread/queue/reorder"
    queued_submission_ids: tuple[str, ...]


class QueueStart(SessionRequest[TurnResult]):
    """Starts a turn for the first submission, or for the one that is named."""

    method = "thread/queue/start"
    queued_submission_id: str | None = None


QueueEdit = QueueAdd | QueueUpdate | QueueDelete | QueueReorder


class QueueChanged(ThreadEvent):
    method = "thread/queue/changed"
    data: tuple[QueuedSubmission, ...]  # Ours: the queue as it is now.
    started: QueuedSubmission | None = None  # Ours: this one has left it, for the next turn.
