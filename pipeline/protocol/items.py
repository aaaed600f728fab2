"""What a user puts into a turn, and the items that a turn is shown as."""

from typing import Any, Literal

from msgspec import field

from triode.pipeline.history import Phase
from triode.pipeline.protocol.base import WireStruct

Status = Literal["inProgress", "completed", "failed", "declined"]


class TextInput(WireStruct, tag="text"):
    text: str


class ImageInput(WireStruct, tag="image"):
    url: str


class LocalImageInput(WireStruct, tag="localImage"):
    path: str


class SkillInput(WireStruct, tag="skill"):
    name: str
    path: str


class MentionInput(WireStruct, tag="mention"):
    name: str
    path: str


Input = TextInput | ImageInput | LocalImageInput | SkillInput | MentionInput


class UserMessage(WireStruct, tag="userMessage"):
    id: str
    content: tuple[Input, ...]
    client_id: str | None = None
    is_label: bool = False  # Ours: nobody typed it. It names a turn that reverts a file.

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextInput))


class AgentMessage(WireStruct, tag="agentMessage"):
    """Completes with no text when a retry made its deltas void."""

    id: str
    text: str = ""
    phase: Phase | None = None
    cut: bool = False  # Ours: an interrupt ended it.


class Plan(WireStruct, tag="plan"):
    """An answer in plan mode, as Codex's clients expect it. It is not stored."""

    id: str
    text: str


class Reasoning(WireStruct, tag="reasoning"):
    id: str
    summary: tuple[str, ...] = ()
    content: tuple[str, ...] = ()


class CommandAction(WireStruct, tag="unknown"):
    command: str


def agent_name(path: str) -> str:
    """What the user sees of a sub-agent's path."""
    return path.removeprefix("/root/")


class CommandExecution(WireStruct, tag="commandExecution"):
    """With a `process_id` and no `exit_code`, the command goes on as a background job."""

    id: str
    command: str  # The shell and its script, quoted as one line.
    cwd: str
    command_actions: tuple[CommandAction, ...]
    status: Status = "inProgress"
    source: Literal["agent", "userShell", "unifiedExecInteraction"] = "agent"
    aggregated_output: str | None = None
    exit_code: int | None = None
    duration_ms: int | None = None
    process_id: str | None = None
    shell: str | None = None  # Ours: the interpreter, unless it is the user's own shell.
    stdin: str | None = None  # Ours: what was typed into the job. It is empty for a wait.
    is_check: bool = False  # Ours: triode ran it, to see whether the work is done.
    stopped: bool = False  # Ours: it ended because it was told to, so its exit code is no failure.
    agent_path: str | None = None  # Ours: the sub-agent that ran it, in the user's thread.

    @property
    def script(self) -> str:
        return self.command_actions[0].command


class ChangeKind(WireStruct):
    type: Literal["add", "delete", "update"]
    move_path: str | None = field(default=None, name="move_path")


class Change(WireStruct):
    path: str
    kind: ChangeKind
    diff: str  # Unified hunks, or the whole content of an added or deleted file.

    @property
    def final_path(self) -> str:
        return self.kind.move_path or self.path


class FileChange(WireStruct, tag="fileChange"):
    id: str
    changes: tuple[Change, ...]
    status: Status = "inProgress"
    error: str | None = None  # Ours
    agent_path: str | None = None  # Ours: the sub-agent that made it, in the user's thread.


class DynamicToolCall(WireStruct, tag="dynamicToolCall"):
    id: str
    tool: str
    arguments: Any
    namespace: str | None = None
    status: Status = "inProgress"
    content_items: tuple[dict[str, Any], ...] | None = None
    success: bool | None = None


class McpResult(WireStruct):
    content: tuple[Any, ...]
    structured_content: Any = None


class McpError(WireStruct):
    message: str


class McpToolCall(WireStruct, tag="mcpToolCall"):
    id: str
    server: str
    tool: str
    arguments: Any
    status: Status = "inProgress"
    result: McpResult | None = None
    error: McpError | None = None
    duration_ms: int | None = None


class AgentState(WireStruct):
    status: str
    message: str | None = None


class CollabAgentToolCall(WireStruct, tag="collabAgentToolCall"):
    id: str
    tool: str
    sender_thread_id: str
    receiver_thread_ids: tuple[str, ...] = ()
    agents_states: dict[str, AgentState] = {}
    prompt: str | None = None
    status: Status = "inProgress"
    agent_path: str | None = None  # Ours: the receiver's place in the tree.


class Finding(WireStruct):
    priority: Literal[0, 1, 2, 3]
    title: str
    file: str
    line: int
    body: str
    path: str = ""  # The file again, but from the repository's root. Empty if there is none.
    # How much of the place exists in what was reviewed.
    found: Literal["line", "file", "nothing"] = "line"


class EnteredReviewMode(WireStruct, tag="enteredReviewMode"):
    id: str
    review: str  # What is being reviewed.


class ExitedReviewMode(WireStruct, tag="exitedReviewMode"):
    id: str
    review: str  # The report, which follows as a message too.
    findings: tuple[Finding, ...] | None = None  # Ours. Unset if the review did not finish.
    summary: str = ""  # Ours: the reviewer's verdict.
    unread: tuple[str, ...] = ()  # Ours: changed files that the sandbox hid from the reviewer.


class ImageView(WireStruct, tag="imageView"):
    id: str
    path: str


class WebSearch(WireStruct, tag="webSearch"):
    id: str
    query: str


class ImageGeneration(WireStruct, tag="imageGeneration"):
    id: str
    saved_path: str | None
    revised_prompt: str
    status: Status = "completed"
    result: str = ""


class ContextCompaction(WireStruct, tag="contextCompaction"):
    id: str
    # Ours. Unset while it runs, and if it was interrupted.
    tokens_before: int | None = None
    tokens_after: int | None = None


ThreadItem = (
    UserMessage
    | AgentMessage
    | Plan
    | Reasoning
    | CommandExecution
    | FileChange
    | DynamicToolCall
    | McpToolCall
    | CollabAgentToolCall
    | EnteredReviewMode
    | ExitedReviewMode
    | ImageView
    | WebSearch
    | ImageGeneration
    | ContextCompaction
)
