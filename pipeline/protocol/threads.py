"""Threads, turns and what is reported about them."""

from typing import Any, Literal

from triode.pipeline.config.choices import ApprovalPolicy
from triode.pipeline.config.schema import Effort, Mode, Reviewer
from triode.pipeline.errors import Reason
from triode.pipeline.protocol.base import WireStruct
from triode.pipeline.protocol.items import AgentMessage, ThreadItem

Source = Literal["cli", "vscode", "exec", "appServer", "unknown"]
TurnStatus = Literal["inProgress", "completed", "interrupted", "failed"]
LIMIT_REACHED = "sessionBudgetExceeded"


class TurnError(WireStruct):
    message: str
    codex_error_info: str | dict[str, Any] = "other"
    additional_details: str | None = None
    reason: Reason = "error"  # Ours


class Turn(WireStruct):
    id: str
    status: TurnStatus = "inProgress"
    items: tuple[ThreadItem, ...] = ()
    items_view: Literal["notLoaded", "summary", "full"] = "summary"
    error: TurnError | None = None
    started_at: int | None = None
    completed_at: int | None = None
    duration_ms: int | None = None

    @property
    def answer(self) -> str | None:
        """The model's last message."""
        said = (item.text for item in reversed(self.items) if isinstance(item, AgentMessage))
        return next(said, None)


class ThreadStatus(WireStruct):
    type: Literal["notLoaded", "idle", "active", "systemError"] = "notLoaded"
    active_flags: tuple[Literal["waitingOnApproval", "waitingOnUserInput"], ...] = ()


class Appearance(WireStruct):
    color: str | None = None
    icon: str | None = None


class Section(WireStruct):
    """A named, ordered group of threads. A thread is in one at most."""

    id: str
    name: str
    appearance: Appearance | None = None


class GitInfo(WireStruct):
    sha: str | None = None
    branch: str | None = None
    origin_url: str | None = None


class Thread(WireStruct):
    id: str
    session_id: str
    cwd: str
    source: Source
    cli_version: str
    created_at: int
    updated_at: int
    preview: str = ""
    name: str | None = None
    model: str | None = None
    model_provider: str = ""
    ephemeral: bool = False
    path: str | None = None
    forked_from_id: str | None = None
    status: ThreadStatus = ThreadStatus()
    turns: tuple[Turn, ...] = ()
    project_id: None = None
    history_mode: Literal["paginated"] = "paginated"
    section: Section | None = None
    git_info: GitInfo | None = None  # Only what a client has set.

    @property
    def title(self) -> str:
        return self.name or self.preview


class SandboxPolicy(WireStruct):
    type: Literal["readOnly", "workspaceWrite", "dangerFullAccess", "externalSandbox"]
    network_access: bool | Literal["restricted", "enabled"] = False  # A word, if external.
    writable_roots: tuple[str, ...] = ()


class ProfileName(WireStruct):
    id: str


class ThreadEnvironment(WireStruct):
    """Ours: where a thread's commands and edits run, if not plainly on the server's machine."""

    environment_id: str
    host: str | None  # Set if that is another machine. The thread's own `cwd` is then not used.
    cwd: str


class ThreadSettings(WireStruct):
    model: str
    model_provider: str
    cwd: str
    approval_policy: ApprovalPolicy
    approvals_reviewer: Reviewer
    sandbox: SandboxPolicy
    reasoning_effort: Effort | None
    instruction_sources: tuple[str, ...]
    model_context_window: int  # Ours
    mode: Mode  # Ours
    environment: ThreadEnvironment | None  # Ours

    @property
    def host(self) -> str | None:
        return self.environment.host if self.environment else None

    @property
    def files_cwd(self) -> str:
        """The folder that the paths in the thread's items are in, which may be on `host`."""
        return self.environment.cwd if self.environment and self.host else self.cwd


class TokenCounts(WireStruct):
    total_tokens: int = 0
    input_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0


class TokenUsage(WireStruct):
    total: TokenCounts
    last: TokenCounts
    model_context_window: int | None
    context_tokens: int  # Ours: how much of the window is in use.
    cost: float | None  # Ours: the thread's total in dollars, where the price is known.


class PlanStep(WireStruct):
    step: str
    status: Literal["pending", "inProgress", "completed"]


GoalStatus = Literal["active", "paused", "blocked", "usageLimited", "budgetLimited", "complete"]


class GoalTerms(WireStruct):
    check: str | None = None
    token_budget: int | None = None


class Goal(WireStruct):
    thread_id: str
    objective: str
    created_at: int
    updated_at: int
    check: str | None = None  # Ours: the goal is met once this command passes.
    token_budget: int | None = None
    status: GoalStatus = "active"
    tokens_used: int = 0  # Without the input that came from the provider's cache.
    time_used_seconds: int = 0
    # Ours: each of the check's tests that was "added", "changed" or "deleted", by path.
    changed_tests: dict[str, str] = {}


class BackgroundJob(WireStruct):
    process_id: str
    item_id: str
    command: str
    cwd: str
    tail: str  # Ours: the end of its output.
    urls: tuple[str, ...] = ()  # Ours: where the user reaches its servers.
