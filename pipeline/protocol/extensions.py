"""The messages of features beyond the turn loop, from skills to sub-agents and reviews."""

from typing import Any, Literal

from msgspec import field

from triode.pipeline.config.schema import Mode
from triode.pipeline.protocol.base import Empty, Notification, Request, WireStruct
from triode.pipeline.protocol.items import Input, McpResult, Plan, ThreadItem
from triode.pipeline.protocol.notifications import (
    ItemCompleted,
    ItemStarted,
    ThreadEvent,
    TurnCompleted,
    TurnEvent,
)
from triode.pipeline.protocol.questions import ServerRequest
from triode.pipeline.protocol.requests import Page, SessionRequest, ThreadRequest, TurnResult
from triode.pipeline.protocol.threads import Thread

# Skills, custom prompts, plugins and memory


class ListedSkill(WireStruct):
    name: str
    description: str
    path: str
    scope: Literal["repo", "user", "admin"]
    enabled: bool
    plugin_id: str | None
    argument_hint: str  # Ours


class SkillError(WireStruct):
    path: str
    message: str


class FolderSkills(WireStruct):
    cwd: str
    skills: tuple[ListedSkill, ...]
    errors: tuple[SkillError, ...]


class SkillLists(WireStruct):
    data: tuple[FolderSkills, ...]


class SkillsList(Request[SkillLists]):
    """Always read afresh."""

    method = "skills/list"
    cwds: tuple[str, ...] = ()


class SkillSwitched(WireStruct):
    effective_enabled: bool


class SkillSwitchWrite(Request[SkillSwitched]):
    method = "skills/config/write"
    enabled: bool
    name: str | None = None
    path: str | None = None


class SkillRootsSet(Request[Empty]):
    """For this client's turns, until it leaves."""

    method = "skills/extraRoots/set"
    extra_roots: tuple[str, ...]


class PromptsList(Request[FolderSkills]):
    """Ours. A turn whose text is `/NAME ARGUMENTS` runs one."""

    method = "prompts/list"
    cwd: str | None = None


class ListedPlugin(WireStruct):
    name: str
    version: str
    description: str
    state: str


class PluginsList(Request[Page[ListedPlugin]]):
    """Ours."""

    method = "plugins/list"
    cwd: str | None = None


class Notes(WireStruct):
    path: str
    text: str
    enabled: bool


class MemoryRead(Request[Notes]):
    """Ours."""

    method = "memory/read"
    cwd: str | None = None
    thread_id: str | None = None  # If it is on another machine, its project there is meant.


class MemoryWrite(Request[Notes]):
    """Ours: adds `note`, and removes the one note that holds `replaces`."""

    method = "memory/write"
    note: str = ""
    replaces: str = ""
    cwd: str | None = None
    thread_id: str | None = None  # If it is on another machine, its project there is meant.


class Remembered(WireStruct):
    text: str  # As the model would get it.


class MemorySearch(Request[Remembered]):
    """Ours."""

    method = "memory/search"
    query: str
    cwd: str | None = None
    thread_id: str | None = None  # If it is on another machine, its project there is meant.


# Hooks

RunStatus = Literal["running", "completed", "failed", "blocked", "stopped"]
TrustStatus = Literal["managed", "trusted", "untrusted", "modified"]


class ListedHook(WireStruct):
    key: str
    event_name: str
    matcher: str | None
    command: str
    timeout_sec: int
    status_message: str | None
    source: Literal["system", "user", "project"]
    source_path: str
    display_order: int
    current_hash: str
    trust_status: TrustStatus
    is_managed: bool
    enabled: bool
    in_background: bool = field(name="async")
    handler_type: Literal["command"] = "command"


class HookError(WireStruct):
    path: str
    message: str


class FolderHooks(WireStruct):
    cwd: str
    hooks: tuple[ListedHook, ...] = ()
    warnings: tuple[str, ...] = ()
    errors: tuple[HookError, ...] = ()


class HooksList(Request[Page[FolderHooks]]):
    method = "hooks/list"
    cwds: tuple[str, ...] = ()
    thread_id: str | None = None


class HookEntry(WireStruct):
    kind: Literal["warning", "stop", "feedback", "context", "error"]
    text: str


class HookRun(WireStruct):
    id: str
    event_name: str
    source_path: str
    status_message: str | None
    display_order: int
    execution_mode: Literal["sync", "async"]
    scope: Literal["thread", "turn"]
    started_at: int
    status: RunStatus = "running"
    entries: tuple[HookEntry, ...] = ()
    completed_at: int | None = None
    duration_ms: int | None = None
    handler_type: Literal["command"] = "command"


class HookStarted(TurnEvent):
    method = "hook/started"
    run: HookRun


class HookCompleted(TurnEvent):
    method = "hook/completed"
    run: HookRun


# MCP servers

StartupState = Literal["starting", "ready", "failed"]
RuntimeStatus = Literal["starting", "connected", "authenticationRequired", "failed", "disabled"]
AuthStatus = Literal["unknown", "unsupported", "notLoggedIn", "bearerToken", "oAuth"]


class McpServerStatus(WireStruct):
    """Tools, resources and prompts are in MCP's own shapes."""

    name: str
    runtime_status: RuntimeStatus
    auth_status: AuthStatus = "unknown"
    tools: dict[str, dict[str, Any]] = {}
    tools_error: str | None = None
    resources: tuple[dict[str, Any], ...] = ()
    resource_templates: tuple[dict[str, Any], ...] = ()
    prompts: tuple[dict[str, Any], ...] = ()  # Ours


class McpServerStatusList(Request[Page[McpServerStatus]]):
    """Without a thread, it starts the servers and waits for them."""

    method = "mcpServerStatus/list"
    thread_id: str | None = None
    server_name: str | None = None
    detail: Literal["full", "toolsAndAuthOnly"] = "full"


class McpReload(Request[Empty]):
    """It only checks the settings, since every turn starts the servers that they name then."""

    method = "config/mcpServer/reload"


class McpResource(WireStruct):
    contents: tuple[dict[str, Any], ...]


class McpResourceRead(Request[McpResource]):
    method = "mcpServer/resource/read"
    server: str
    uri: str
    thread_id: str | None = None


class McpToolResult(McpResult):
    is_error: bool = False


class McpToolCallRequest(Request[McpToolResult]):
    """The user's own call. It needs no approval, and the model does not learn of it."""

    method = "mcpServer/tool/call"
    thread_id: str
    server: str
    tool: str
    arguments: dict[str, Any] = {}


class McpLoginStarted(WireStruct):
    authorization_url: str
    login_id: str


class McpLogin(Request[McpLoginStarted]):
    """The browser must be on the server's machine, where the sign-in ends."""

    method = "mcpServer/oauth/login"
    name: str
    thread_id: str | None = None
    scopes: tuple[str, ...] | None = None
    timeout_secs: int = 300
    client_registration: Literal["auto"] = "auto"


class McpLoginCompleted(Notification):
    method = "mcpServer/oauthLogin/completed"
    name: str
    login_id: str
    thread_id: str | None
    success: bool
    error: str | None = None


class McpPrompt(WireStruct):
    text: str


class McpPromptGet(Request[McpPrompt]):
    """Ours."""

    method = "mcpServer/prompt/get"
    server: str
    name: str
    arguments: dict[str, str] = {}
    thread_id: str | None = None


class McpStartupUpdated(ThreadEvent):
    method = "mcpServer/startupStatus/updated"
    name: str
    status: StartupState
    error: str | None = None


class McpToolCallProgress(TurnEvent):
    method = "item/mcpToolCall/progress"
    item_id: str
    message: str


class Elicited(WireStruct):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None


class Elicitation(ServerRequest[Elicited]):
    """A server wants a form filled in, or a page visited."""

    method = "mcpServer/elicitation/request"
    server_name: str
    mode: Literal["form", "url"]
    message: str
    requested_schema: dict[str, Any] | None = None
    url: str | None = None
    elicitation_id: str | None = None


# Sub-agents (ours)

ROOT = "/root"
AgentStatus = Literal["running", "completed", "errored", "interrupted"]


class AgentSummary(WireStruct):
    path: str
    thread_id: str
    role: str
    status: AgentStatus = "running"
    task: str = ""
    # While it runs, what it is doing. Afterwards, its answer or its error.
    message: str = ""
    tokens: int = 0
    worktree: bool = False


class AgentUpdated(ThreadEvent):
    method = "thread/agents/updated"
    agent: AgentSummary


class AgentsList(SessionRequest[Page[AgentSummary]]):
    """Each parent comes before its children."""

    method = "thread/agents/list"


class AgentItems(WireStruct):
    agent: AgentSummary
    completed: tuple[ThreadItem, ...]
    running: tuple[ThreadItem, ...]  # With the end of what they have streamed.
    revision: int
    cwd: str | None = None  # Where it works, once it has had a task in this session.


class AgentRead(SessionRequest[AgentItems]):
    """With the `revision` of the last result, the answer waits some seconds for a change."""

    method = "thread/agents/read"
    path: str
    skip: int = 0  # How many completed items the client has already.
    revision: int | None = None


class WholeThread(WireStruct):
    thread: Thread
    agents: dict[str, Thread] = {}  # The threads of its sub-agents, by id.


class ThreadExport(ThreadRequest[WholeThread]):
    """Unlike `thread/read`, it has an item for every call, even a rejected one."""

    method = "thread/export"


class AgentSteer(SessionRequest[Empty]):
    method = "thread/agents/steer"
    path: str
    input: tuple[Input, ...]


class AgentInterrupt(SessionRequest[Empty]):
    """Answered once its commands are dead. Its parent is told, and goes on."""

    method = "thread/agents/interrupt"
    path: str


# Reviews and modes


class UncommittedChanges(WireStruct, tag="uncommittedChanges"):
    pass


class BaseBranch(WireStruct, tag="baseBranch"):
    branch: str


class Commit(WireStruct, tag="commit"):
    sha: str
    title: str | None = None


class Custom(WireStruct, tag="custom"):
    instructions: str


ReviewTarget = UncommittedChanges | BaseBranch | Commit | Custom


class ReviewStarted(TurnResult):
    review_thread_id: str


class ReviewStart(SessionRequest[ReviewStarted]):
    """A turn of this thread, in which a read-only sub-agent does the reviewing."""

    method = "review/start"
    target: ReviewTarget
    delivery: Literal["inline"] = "inline"


class OfferedMode(WireStruct):
    name: str
    mode: Mode


class CollaborationModeList(Request[Page[OfferedMode]]):
    method = "collaborationMode/list"


def plan_events(ended: TurnCompleted) -> tuple[ItemStarted, ItemCompleted]:
    """Codex's terminal offers to implement a plan only after an item of that kind."""
    turn = ended.turn
    plan, at_ms = Plan(f"{turn.id}-plan", turn.answer or ""), (turn.completed_at or 0) * 1000
    fields = (ended.thread_id, turn.id, plan, at_ms)
    return ItemStarted(*fields), ItemCompleted(*fields)
