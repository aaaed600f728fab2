"""One struct for each kind of line in a transcript. Times are Unix seconds.

A line's `type` is its struct's tag. Note that the tag "checkpoint" is a `StateRecord`, and that
undo's `CheckpointRecord` has the tag "snapshot".
"""

from collections.abc import Sequence
from typing import Annotated, Any, dataclass_transform

from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.pipeline.history import Item, Message, ToolResult
from triode.pipeline.prompt.context import Layers
from triode.pipeline.protocol.items import CommandExecution, ThreadItem, UserMessage
from triode.pipeline.protocol.questions import Right
from triode.pipeline.protocol.threads import Goal, PlanStep, Source, TurnError, TurnStatus
from triode.pipeline.sampling import ToolSpec, Usage

FORMAT = 1
# A time that no calendar can show marks its line as damaged.
Time = Annotated[float, Meta(ge=0, le=10**11)]


@dataclass_transform(frozen_default=True)
class TranscriptLine(Struct, frozen=True, omit_defaults=True):
    """The base of all records. Tags and field names are stored, and so can never change."""


_MAX_FILES = 60


class HeaderRecord(TranscriptLine, tag="thread"):
    """The first line of a transcript."""

    format: int
    id: str
    at: Time
    cwd: str
    source: Source
    version: str
    forked_from: str | None = None
    dynamic_tools: tuple[dict[str, Any], ...] = ()
    follows_clear: bool = False  # A client began it in place of a conversation that it cleared.


class NameRecord(TranscriptLine, tag="name"):
    name: str | None


class SettingsRecord(TranscriptLine, tag="settings"):
    """What a resumed thread restores, by config key."""

    cwd: str
    values: dict[str, Any]


class InstructionsRecord(TranscriptLine, tag="instructions"):
    """What stands before the history in every request."""

    text: str
    model: str
    tools: tuple[ToolSpec, ...] = ()  # Those of extensions; the rest are triode's own.


class TurnStartRecord(TranscriptLine, tag="turn_began"):
    turn_id: str
    at: Time


class TurnEndRecord(TranscriptLine, tag="turn_ended"):
    turn_id: str
    at: Time
    status: TurnStatus
    error: TurnError | None = None
    # By a monotonic clock. If it is missing, the difference of the two `at` times is used.
    seconds: Time | None = None


class InputRecord(TranscriptLine, tag="input"):
    """The user's input, written before it is acknowledged. See `state.py` for its life."""

    message: Message
    typed: UserMessage
    # Its turn ended before the model read it, and clients were shown it as part of that turn.
    shown: bool = False
    context: Layers | None = None  # What the client attached, if it said anything about that.
    is_command: bool = False  # Only in the queue: a front end's command, which starts no turn.

    def erasures(self) -> "list[tuple[Record, Record]]":
        """Each form in which it may have been written, and the empty one that replaces it."""
        empty = InputRecord(Message("user", ()), UserMessage(self.typed.id, ()))
        forms = (replace(self, shown=shown) for shown in (False, True))
        return [
            *((form, empty) for form in forms),
            (ItemRecord(self.typed), ItemRecord(empty.typed)),
        ]


class DroppedInputRecord(TranscriptLine, tag="input_dropped"):
    """A waiting input will never join the history, as when a hook blocks it."""

    input_id: str


class QueuedRecord(TranscriptLine, tag="queued"):
    """Input joins the queue, or replaces the one with its id. An `InputRecord` takes it out."""

    received: InputRecord


class QueueOrderRecord(TranscriptLine, tag="queue_order"):
    """Only these inputs stay in the queue, in this order."""

    input_ids: tuple[str, ...]


class GoalRecord(TranscriptLine, tag="goal"):
    goal: Goal | None


class GoalTestsRecord(TranscriptLine, tag="goal_tests"):
    """A fingerprint of each test of a check, from before the work on its goal."""

    check: str
    files: dict[str, str]


class HistoryRecord(TranscriptLine, tag="history"):
    """An item joins the history, which is what the model sees."""

    item: Item
    # Set if the item is an input, which then stops waiting.
    input_id: str | None = None


class ResultRecord(TranscriptLine, tag="result"):
    """Written as its call ends. It joins the history, in call order, when the step does."""

    result: ToolResult


class UsageRecord(TranscriptLine, tag="usage"):
    at: Time
    model: str
    usage: Usage
    cost: float | None = None
    # False for summaries and reviews, which say nothing about the size of the history.
    step: bool = True


class StepEndRecord(TranscriptLine, tag="step_ended"):
    pass


class PlanRecord(TranscriptLine, tag="plan"):
    plan: tuple[PlanStep, ...]


class ItemRecord(TranscriptLine, tag="item"):
    """A completed item, which is what clients see."""

    item: ThreadItem


class CommandStartRecord(TranscriptLine, tag="command_began"):
    """Lets clients see a command that a crash kept from becoming an `ItemRecord`."""

    item: CommandExecution


class ApprovalRecord(TranscriptLine, tag="approval"):
    call_id: str
    grant: str
    decision: str
    by: str
    note: str | None = None


class GrantsRecord(TranscriptLine, tag="grants"):
    """All that the user has approved for the session. It replaces the record before it."""

    project: str  # The rights hold only there.
    rights: tuple[Right, ...]
    # They were given in a read-only sandbox, so the rights to write hold in one.
    read_only: bool = False


class ConnectionRecord(TranscriptLine, tag="connection"):
    """A command tried to reach a host through the sandbox's proxy."""

    call_id: str
    host: str
    port: int
    allowed: bool


class ChangesRecord(TranscriptLine, tag="changes"):
    """The turn changed files. Its journal is named for it."""

    turn_id: str
    workspace: str
    unrecorded: str | None = None  # Why some of its changes may be in no journal.
    only_jobs: bool = False  # It has changed nothing yet, but has left jobs that may.
    files: tuple[str, ...] = ()  # Some of those that changed, for a later summary.


class CheckpointRecord(TranscriptLine, tag="snapshot"):
    """From the first release: the workspace before a turn's first write, or after its last."""

    turn_id: str
    workspace: str
    tree: str
    after: bool = False
    uncovered: tuple[str, ...] = ()


class UndoRecord(TranscriptLine, tag="undo"):
    """An undo, or if not `undone` a redo. It is recorded when it begins, and when it is `whole`."""

    turn_id: str
    undone: bool
    journal: str | None = None  # Empty if it changed nothing, and None from the first release.
    whole: bool = True


class RewindRecord(TranscriptLine, tag="rewind"):
    """Hides this turn and those after it. A state record follows."""

    before_turn_id: str


class Conversation(TranscriptLine):
    """The part of a thread's state that compaction and rewind replace."""

    history: tuple[Item, ...] = ()
    # The user's requests from this position on have not been finished.
    live_from: int = 0
    plan: tuple[PlanStep, ...] = ()
    files_read: tuple[str, ...] = ()
    files_changed: tuple[str, ...] = ()
    waiting: tuple[InputRecord, ...] = ()


class StateRecord(TranscriptLine, tag="checkpoint"):
    """The whole state, so that resuming reads nothing before it."""

    conversation: Conversation
    usage: Usage
    cost: float | None
    name: str | None
    preview: str
    configured: SettingsRecord | None
    instructed: InstructionsRecord | None
    open_turn: TurnStartRecord | None
    grants: GrantsRecord | None = None
    goal: Goal | None = None
    goal_tests: GoalTestsRecord | None = None
    queue: tuple[InputRecord, ...] = ()


Record = (
    HeaderRecord
    | NameRecord
    | SettingsRecord
    | InstructionsRecord
    | TurnStartRecord
    | TurnEndRecord
    | InputRecord
    | DroppedInputRecord
    | QueuedRecord
    | QueueOrderRecord
    | GoalRecord
    | GoalTestsRecord
    | HistoryRecord
    | ResultRecord
    | UsageRecord
    | StepEndRecord
    | PlanRecord
    | ItemRecord
    | CommandStartRecord
    | ApprovalRecord
    | GrantsRecord
    | ConnectionRecord
    | ChangesRecord
    | CheckpointRecord
    | UndoRecord
    | RewindRecord
    | StateRecord
)


def latest_files(*lists: Sequence[str]) -> tuple[str, ...]:
    """For a `Conversation`: the last of these paths, each once."""
    paths = [path for each in lists for path in each]
    return tuple(dict.fromkeys(reversed(paths)))[:_MAX_FILES][::-1]
