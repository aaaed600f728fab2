"""What a client asks of the server about threads and turns."""

from typing import Any, Generic, Literal, TypeVar, get_args

from msgspec import UNSET, UnsetType

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.schema import Mode, Personality, Summary
from triode.pipeline.protocol.base import Empty, Request, Result, WireStruct
from triode.pipeline.protocol.items import Input, ThreadItem
from triode.pipeline.protocol.questions import Right
from triode.pipeline.protocol.threads import (
    BackgroundJob,
    GoalTerms,
    ProfileName,
    SandboxPolicy,
    Source,
    Thread,
    ThreadSettings,
    TokenCounts,
    Turn,
)

Row = TypeVar("Row")


class Page(WireStruct, Generic[Row]):
    data: tuple[Row, ...]
    next_cursor: str | None = None


class ThreadResult(WireStruct):
    thread: Thread


class ThreadOpened(ThreadSettings):
    thread: Thread
    active_permission_profile: ProfileName | None = None
    initial_turns_page: Page[Turn] | None = None


ItemsView = Literal["notLoaded", "summary", "full"]
SortDirection = Literal["asc", "desc"]


class FirstTurns(WireStruct):
    items_view: ItemsView = "summary"
    sort_direction: SortDirection = "desc"
    limit: int = 25


class ChosenEnvironment(WireStruct):
    environment_id: str
    cwd: str | None = None
    runtime_workspace_roots: tuple[str, ...] = ()


class ThreadOpening(Request[Result], kw_only=True):
    cwd: str | None = None
    model: str | None = None
    model_provider: str | None = None
    approval_policy: str | dict[str, Any] | None = None
    approvals_reviewer: str | None = None
    sandbox: SandboxMode | None = None
    permissions: str | None = None
    base_instructions: str | None = None
    developer_instructions: str | None = None
    personality: Personality | None = None
    service_tier: str | UnsetType | None = UNSET  # None goes back to the configured one.
    runtime_workspace_roots: tuple[str, ...] | None = None
    config: dict[str, Any] = {}


class ThreadStart(ThreadOpening[ThreadOpened], kw_only=True):
    method = "thread/start"
    session_start_source: Literal["startup", "clear"] = "startup"  # What SessionStart hooks match.
    ephemeral: bool = False
    dynamic_tools: tuple[dict[str, Any], ...] = ()
    # One at most. With an empty list it may run and change nothing.
    environments: tuple[ChosenEnvironment, ...] | None = None


class ThreadResume(ThreadOpening[ThreadOpened], kw_only=True):
    method = "thread/resume"
    thread_id: str
    exclude_turns: bool = False
    initial_turns_page: FirstTurns | None = None


class ThreadFork(ThreadOpening[ThreadOpened], kw_only=True):
    method = "thread/fork"
    thread_id: str
    last_turn_id: str | None = None
    before_turn_id: str | None = None
    ephemeral: bool = False
    exclude_turns: bool = False


class ThreadList(Request[Page[Thread]]):
    """The search covers names, prompts and answers."""

    method = "thread/list"
    cwd: str | tuple[str, ...] = ()
    search_term: str = ""
    archived: bool = False
    source_kinds: tuple[str, ...] = ()  # Empty: all but `exec`.
    model_providers: tuple[str, ...] = ()
    section_id: str | UnsetType | None = UNSET  # None: those that are in no section.
    included_thread_ids: tuple[str, ...] | None = None
    excluded_thread_ids: tuple[str, ...] = ()
    # No listed thread has any of these, so each matches nothing.
    parent_thread_id: str | None = None
    ancestor_thread_id: str | None = None
    attached_to_thread_id: str | None = None
    project_id: str | None = None
    or_above: bool = False  # Ours: also the folders above each `cwd`, within its project.
    or_in_worktrees: bool = False  # Ours: also each `cwd` in the worktrees copied from it.
    or_renamed: bool = False  # Ours: also the paths that each `cwd` is known to have had.
    not_below: str = ""  # Ours: leaves out the threads of all folders below this one.
    sort_key: Literal["created_at", "updated_at", "recency_at", "section_position"] = "created_at"
    sort_direction: SortDirection | None = (
        None  # By default the newest first, or a section's first.
    )
    cursor: str | None = None
    limit: int = 25

    @property
    def folders(self) -> tuple[str, ...]:
        return (self.cwd,) if isinstance(self.cwd, str) else self.cwd


ALL_SOURCES: tuple[Source, ...] = get_args(Source)


class ThreadLoadedList(Request[Page[str]]):
    method = "thread/loaded/list"


class ThreadRequest(Request[Result]):
    thread_id: str


class ThreadRead(ThreadRequest[ThreadResult]):
    method = "thread/read"
    include_turns: bool = False


class ThreadTurnsList(ThreadRequest[Page[Turn]]):
    method = "thread/turns/list"
    items_view: ItemsView = "summary"
    sort_direction: SortDirection = "desc"
    cursor: str | None = None
    limit: int = 25


class ItemOfTurn(WireStruct):
    turn_id: str
    item: ThreadItem


class ThreadItemsList(ThreadRequest[Page[ItemOfTurn]]):
    method = "thread/items/list"
    turn_id: str | None = None
    sort_direction: SortDirection = "asc"
    cursor: str | None = None
    limit: int = 100


class ThreadArchive(ThreadRequest[Empty]):
    method = "thread/archive"


class ThreadUnarchive(ThreadRequest[ThreadResult]):
    method = "thread/unarchive"


class Deleted(WireStruct, omit_defaults=True):
    kept: tuple[str, ...] = ()  # Ours. The paths of sub-agents' work that the project lacks.


class ThreadDelete(ThreadRequest[Deleted]):
    method = "thread/delete"


class ThreadNameSet(ThreadRequest[Empty]):
    method = "thread/name/set"
    name: str


class Unsubscribed(WireStruct):
    status: Literal["unsubscribed", "notSubscribed", "notLoaded"]


class ThreadUnsubscribe(ThreadRequest[Unsubscribed]):
    method = "thread/unsubscribe"


class FileOutcome(WireStruct):
    """What an undo or a redo did with one path, or why it left it."""

    action: Literal["deleted", "restored", "moved", "conflict", "unknown", "unsaved", "failed"]
    path: str  # Relative if it is in the workspace. A folder's ends in a slash.
    source: str | None = None  # Where it was moved from.
    reason: str | None = None  # Set if it was left.
    kept: str | None = None  # For a conflict, the file with the content that was to come back.
    count: int = 1  # How many paths it stands for, as one does for a folder of dependencies.


class RevertedTurn(WireStruct):
    id: str
    number: int | None  # None if a rewind has hidden it.
    prompt: str


class FilesReverted(WireStruct):
    turn_ids: tuple[str, ...]
    # These four sort the paths of `files`: those that were changed, and those that were left.
    restored: tuple[str, ...]
    conflicts: tuple[str, ...]  # Edited since, or impossible to write.
    uncovered: tuple[str, ...]  # Never saved, or no longer kept.
    shared: tuple[str, ...] = ()  # Perhaps changed by somebody else.
    files: tuple[FileOutcome, ...] = ()
    turns: tuple[RevertedTurn, ...] = ()
    problems: tuple[str, ...] = ()  # Why a turn may have made changes that are not known.
    head_moved: str | None = None
    applied: bool = True  # Otherwise this is only a plan: it was a dry run, or HEAD has moved.
    whole: bool = True  # Nothing was left.
    skipped: bool = False  # What was left will not be tried again.
    worktree: str | None = None  # The name of the worktree that relative paths are in, if any.


class UndoOptions(WireStruct, kw_only=True):
    """Ours: how to reverse changes to files."""

    dry_run: bool = False
    all: bool = False  # Also take the changes whose author is not known.
    force: bool = False  # Go on although HEAD has moved.
    skip: bool = False  # Count the turn as finished, whatever is left.
    cwd: str | None = None  # Where to look for a renamed project. The default is the client's.


class ThreadUndo(ThreadRequest[FilesReverted]):
    """Ours: takes back the file changes of the last turn that made any, or of `turn_id`."""

    method = "thread/undo"
    turn_id: str | None = None
    options: UndoOptions = UndoOptions()


class ThreadRedo(ThreadRequest[FilesReverted]):
    method = "thread/redo"
    turn_id: str | None = None
    options: UndoOptions = UndoOptions()


class RevertResult(ThreadResult):
    files: FilesReverted | None = None


class ThreadRevert(ThreadRequest[RevertResult]):
    method = "thread/revert"
    before_turn_id: str
    scope: Literal["conversation", "files", "both"] = "conversation"  # Ours
    options: UndoOptions = UndoOptions()


class TurnDiff(WireStruct):
    turn_id: str
    prompt: str
    diff: str
    missing: str | None = None  # Why the diff is empty, if it can no longer be had.
    number: int | None = None  # None if a rewind has hidden the turn.


class ThreadDiffsList(ThreadRequest[Page[TurnDiff]]):
    """Ours: a git diff for each turn whose file changes still stand, oldest first."""

    method = "thread/diffs/list"


class UsageRow(WireStruct):
    day: str
    thread_id: str
    title: str
    requests: int
    tokens: TokenCounts
    cost: float | None
    unreported: int  # How many of the requests came with no counts, and so are in neither sum.


class CostlyResult(WireStruct):
    thread_id: str
    call: str
    tokens: int
    requests: int  # How many requests carried it.


class UsageReport(WireStruct):
    rows: tuple[UsageRow, ...]
    costly_results: tuple[CostlyResult, ...]


class UsageRead(Request[UsageReport]):
    """Ours."""

    method = "usage/read"
    thread_id: str | None = None
    days: int = 30


class SessionRequest(ThreadRequest[Result]):
    """Goes straight to the turn controller of a loaded thread."""


class ModeSettings(WireStruct, rename=None):
    model: str | None = None
    reasoning_effort: str | None = None
    developer_instructions: str | None = None


class CollaborationMode(WireStruct):
    mode: Mode
    settings: ModeSettings = ModeSettings()


class SettingsChange(SessionRequest[Result], kw_only=True):
    """What is set here lasts for later turns too."""

    cwd: str | None = None
    model: str | None = None
    model_provider: str | None = None  # Ours
    effort: str | None = None
    summary: Summary | None = None
    approval_policy: str | dict[str, Any] | None = None
    approvals_reviewer: str | None = None
    sandbox_policy: SandboxPolicy | None = None
    permissions: str | None = None
    personality: Personality | None = None
    collaboration_mode: CollaborationMode | None = None
    service_tier: str | UnsetType | None = UNSET
    runtime_workspace_roots: tuple[str, ...] | None = None
    disabled_plugin_ids: tuple[str, ...] | None = None
    environments: tuple[ChosenEnvironment, ...] | None = None


class ThreadSettingsUpdate(SettingsChange[ThreadSettings], kw_only=True):
    method = "thread/settings/update"


class TurnResult(WireStruct):
    turn: Turn


class ContextEntry(WireStruct):
    """What a client knows besides the user's words, such as an editor's selection."""

    kind: Literal["untrusted", "application"]  # Data to read, or the client's own instructions.
    value: str
    name: str | None = None


# By source. It replaces the thread's earlier context when the model gets the input.
ClientContext = dict[str, ContextEntry]


class TurnStart(SettingsChange[TurnResult], kw_only=True):
    """Steers the running turn, if there is one."""

    method = "turn/start"
    input: tuple[Input, ...]
    output_schema: dict[str, Any] | None = None
    client_user_message_id: str | None = None
    additional_context: ClientContext | None = None
    service_tier_for_turn: str | None = None
    goal: GoalTerms | None = None  # Ours: the input becomes the thread's goal.


class Steered(WireStruct):
    turn_id: str


class TurnSteer(SessionRequest[Steered]):
    """Input that just misses the turn's end starts a new turn, whose id is the result."""

    method = "turn/steer"
    expected_turn_id: str
    input: tuple[Input, ...]
    client_user_message_id: str | None = None
    additional_context: ClientContext | None = None


class ThreadInjectItems(SessionRequest[Empty]):
    """Adds messages, in the Responses API's form, to the history. It starts no turn."""

    method = "thread/inject_items"
    items: tuple[dict[str, Any], ...]


class TurnInterrupt(SessionRequest[Empty]):
    """Answered once the turn's commands are dead."""

    method = "turn/interrupt"
    turn_id: str
    send_steers: bool = False  # Ours: steering input that is still unread starts the next turn.


class TurnBackground(SessionRequest[Empty]):
    """Ours: the commands that the turn is waiting for go on as background jobs."""

    method = "turn/background"


class SideAnswer(WireStruct):
    answer: str


class ThreadSideAsk(SessionRequest[SideAnswer]):
    """Ours: asks the model about the thread, without adding to it or disturbing its turn."""

    method = "thread/side/ask"
    question: str
    question_id: str | None = None  # The client's own name for it, by which it can cancel it.


class ThreadSideCancel(SessionRequest[Empty]):
    """Ours: stops the model's answer, so that `thread/side/ask` fails."""

    method = "thread/side/cancel"
    question_id: str


class ThreadCompactStart(SessionRequest[Empty]):
    method = "thread/compact/start"
    focus: str | None = None  # Ours


class ThreadShellCommand(SessionRequest[Empty]):
    """The user's own command, outside the sandbox: in the running turn, or as a turn."""

    method = "thread/shellCommand"
    command: str
    timeout_ms: int | None = None


class JobsList(SessionRequest[Page[BackgroundJob]]):
    method = "thread/backgroundTerminals/list"


class Terminated(WireStruct):
    terminated: bool


class JobTerminate(SessionRequest[Terminated]):
    method = "thread/backgroundTerminals/terminate"
    process_id: str


class JobsClean(SessionRequest[Empty]):
    method = "thread/backgroundTerminals/clean"


JobsRequest = JobsList | JobTerminate | JobsClean
GrantScope = Literal["session", "project"]


class KeptRight(WireStruct):
    right: Right
    scope: GrantScope
    in_force: bool  # A read-only sandbox, for one, suspends the rights to write.


class GrantsList(SessionRequest[Page[KeptRight]]):
    """Ours: what the user has approved for this session, and always in this project."""

    method = "thread/grants/list"


class GrantsAdd(SessionRequest[Page[KeptRight]]):
    """Ours: grants these paths, as an approval would. The result is the new list."""

    method = "thread/grants/add"
    paths: tuple[str, ...]
    scope: GrantScope = "session"


class GrantsRevoke(SessionRequest[Page[KeptRight]]):
    """Ours: takes a right back from every command that has yet to start."""

    method = "thread/grants/revoke"
    right: Right


GrantsRequest = GrantsList | GrantsAdd | GrantsRevoke


class ContextShare(WireStruct):
    name: str
    tokens: int


class ThreadContextRead(SessionRequest[Page[ContextShare]]):
    """Ours: what fills the window, by estimate, largest first."""

    method = "thread/context/read"
