"""What a session and its executor say to each other, as JSON-RPC. Both are the same version."""

from typing import Annotated, Any

from msgspec import Meta

from triode.actors.tools.tool import ToolOutput
from triode.pipeline.config.settings import Requirements
from triode.pipeline.patch.unseen import Rewrite
from triode.pipeline.policy.rules import Rules
from triode.pipeline.protocol import notifications, requests
from triode.pipeline.protocol.base import Empty, Notification, Request, WireStruct
from triode.pipeline.protocol.diffs import DiffPart
from triode.pipeline.protocol.environments import FolderRequest
from triode.pipeline.protocol.goals import CheckResult
from triode.pipeline.protocol.questions import Approval, CommandApproval, FileChangeApproval
from triode.pipeline.transcript import records
from triode.pipeline.undo.stack import TurnChanges

# The executor's first line, before its version. A login script may print other lines first.
GREETING = b"triode executor "


class Brief(WireStruct):
    """All of the session's settings that the executor gets. None of them is a secret."""

    cwd: str
    overrides: dict[str, Any]
    rules: Rules
    requirements: Requirements
    read_only_reason: str | None
    is_small_model: bool
    is_untrusted: bool  # The user has marked the local folder so, which counts for this one.


class Description(WireStruct):
    cwd: str
    shown_cwd: str
    project: str
    user_home: str
    shell: str
    sandbox: str  # As the model is told of it.
    documents: tuple[tuple[str, str], ...]  # The path and text of each AGENTS.md.
    warnings: tuple[str, ...]


class Note(WireStruct):
    """For the model. The executor cannot choose the role, nor a topic of the standing context."""

    topic: Annotated[
        str, Meta(pattern=r"^(project|background_job|withheld_variables|folder_instructions .*)$")
    ]
    text: str


# To the executor


class Describe(Request[Description]):
    """It changes nothing, so it may come while a turn runs."""

    method = "describe"
    brief: Brief


class Use(Notification):
    """The settings for the requests that follow, other than those of a turn."""

    method = "use"
    brief: Brief


class Begun(WireStruct):
    workspace: str
    notes: tuple[Note, ...]


class BeginTurn(Request[Begun]):
    method = "begin"
    brief: Brief
    turn_id: str
    is_stored: bool  # Without a transcript there is no undo.
    wants_facts: bool
    tells_output: bool  # See `Jobs.tell_output`.


class EndTurn(Request[Empty]):
    method = "end"
    is_interrupted: bool


class CallTerms(WireStruct):
    output_limit: int
    in_script: bool
    may_escalate: bool


class RunCall(Request[Empty]):
    """It sends `Output` before its answer, also if it fails or is cancelled once it has begun."""

    method = "call"
    key: str  # Names its `Output`. A model may use a call's id twice.
    call_id: str
    terms: CallTerms
    tool: str
    kind: str  # The name of the struct that holds the arguments.
    arguments: dict[str, Any]


class RunForUser(Request[Empty]):
    """A command that the user typed. It sends `Output` too."""

    method = "runForUser"
    key: str
    terms: CallTerms
    script: str
    seconds: float | None


class RunCheck(Request[CheckResult]):
    method = "check"
    terms: CallTerms
    script: str


class Fingerprints(WireStruct):
    files: dict[str, str]


class ReadFingerprints(Request[Fingerprints]):
    method = "fingerprints"
    check: str


class TakeNotes(Request[requests.Page[Note]]):
    method = "notes"


class ListJournals(Request[requests.Page[str]]):
    """Which of these undo journals exist."""

    method = "journals"
    names: tuple[str, ...]


class Reverse(Request[requests.FilesReverted]):
    method = "reverse"
    turns: tuple[TurnChanges, ...]
    undoing: bool
    options: requests.UndoOptions


class TurnsDiff(WireStruct):
    diff: str
    left_out: int
    missing: str | None = None


class ReadDiff(Request[TurnsDiff]):
    method = "diff"
    turn: TurnChanges


class ReadDiffPart(Request[DiffPart]):
    method = "diffPart"
    turn_id: str
    part: int


# From the executor


class Ask(Request[Approval]):
    method = "ask"
    action: str
    command: CommandApproval | None = None
    patch: FileChangeApproval | None = None


class WaitForInput(Request[Empty]):
    method = "waitForInput"


class WaitForUser(Request[Empty]):
    method = "waitForUser"
    steers: bool


class CheckRewrites(Request[str]):
    """Only the session has the conversation. The answer is the refusal, if there is one."""

    method = "checkRewrites"
    rewrites: list[Rewrite]


class StoreUndo(Request[Empty]):
    """It is answered once the record is in the transcript."""

    method = "storeUndo"
    record: records.UndoRecord


class Recorded(Notification):
    method = "recorded"
    record: records.ApprovalRecord | records.ConnectionRecord | records.ChangesRecord


class Noted(Notification):
    method = "noted"
    note: Note


class Output(Notification):
    method = "output"
    key: str
    output: ToolOutput
    raised: bool = False  # The tool failed before it had a result, so no hook sees one.


Event = (
    notifications.ItemStarted
    | notifications.ItemCompleted
    | notifications.CommandOutputDelta
    | notifications.TerminalInteraction
    | notifications.DiffUpdated
    | notifications.TurnWaiting
    | notifications.JobsUpdated
    | notifications.JobListening
    | notifications.ThreadWarning
)
ToExecutor = (
    (Describe | BeginTurn | EndTurn | RunCall | RunForUser | RunCheck | ReadFingerprints)
    | (Use | TakeNotes | ListJournals | Reverse | ReadDiff | ReadDiffPart)
    | (requests.JobsRequest | requests.GrantsRequest | FolderRequest)
)
FromExecutor = (Ask | WaitForInput | WaitForUser | CheckRewrites | StoreUndo) | (
    Recorded | Noted | Output | Event
)
