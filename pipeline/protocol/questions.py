"""What the server asks of a client."""

from typing import Any, Literal

from msgspec import field

from triode.pipeline.protocol.base import Request, Result, WireStruct
from triode.pipeline.protocol.items import CommandAction


class Grant(WireStruct):
    """Ours: what a yes allows beyond the sandbox. If empty, the action stays inside."""

    unconfined: bool = False
    paths: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    tool: str | None = None  # Of an MCP server.
    hidden: tuple[str, ...] = ()  # Those of the paths that become readable, and not writable.

    def __bool__(self) -> bool:
        return self.unconfined or bool(self.paths or self.hosts or self.tool)

    def __str__(self) -> str:
        if self.unconfined:
            return "run outside the sandbox, with all of your rights"
        if self.tool:
            return f"call {self.tool}, which acts outside the sandbox"
        rights = [f"read the hidden path {path}" for path in self.hidden]
        rights += [f"write to {path}" for path in self.paths if path not in self.hidden]
        rights += [f"connect to {host}" for host in self.hosts]
        return ", ".join(rights) or "go ahead with no extra rights"


class Prefix(WireStruct):
    words: tuple[str, ...] = field(name="execpolicy_amendment")


class AcceptAlways(WireStruct):
    """Saves a rule: commands with this prefix need no approval, even to leave the sandbox."""

    prefix: Prefix = field(name="acceptWithExecpolicyAmendment")


# "decline" refuses and lets the turn go on; "cancel" refuses and interrupts it.
Decision = Literal["accept", "acceptForSession", "decline", "cancel"] | AcceptAlways


class Approval(WireStruct):
    decision: Decision
    note: str | None = None  # Ours: the model reads it with a refusal.


class ServerRequest(Request[Result]):
    thread_id: str
    turn_id: str


class NetworkContext(WireStruct):
    host: str
    protocol: Literal["http", "https"]


class CommandApproval(ServerRequest[Approval]):
    """Also asked, with a network context, while a running command waits for a host."""

    method = "item/commandExecution/requestApproval"
    item_id: str
    started_at_ms: int
    reason: str
    grant: Grant
    command: str
    cwd: str
    command_actions: tuple[CommandAction, ...]
    available_decisions: tuple[Decision, ...]
    proposed_execpolicy_amendment: tuple[str, ...] | None = None
    network_approval_context: NetworkContext | None = None
    # Ours, as in the item.
    shell: str | None = None
    stdin: str | None = None


class FileChangeApproval(ServerRequest[Approval]):
    """The diff is in the item, which has started."""

    method = "item/fileChange/requestApproval"
    item_id: str
    started_at_ms: int
    reason: str
    grant: Grant


ApprovalRequest = CommandApproval | FileChangeApproval


class Option(WireStruct):
    label: str
    description: str = ""


class UserQuestion(WireStruct):
    id: str
    header: str
    question: str
    options: tuple[Option, ...] | None = None
    is_other: bool = True
    is_secret: bool = False


class Answer(WireStruct):
    answers: tuple[str, ...]


class Answers(WireStruct):
    answers: dict[str, Answer]


class UserInputRequest(ServerRequest[Answers]):
    method = "item/tool/requestUserInput"
    item_id: str
    questions: tuple[UserQuestion, ...]
    is_blocking: bool = True


class DynamicToolResult(WireStruct):
    success: bool
    content_items: tuple[dict[str, Any], ...]


class DynamicToolRequest(ServerRequest[DynamicToolResult]):
    method = "item/tool/call"
    call_id: str
    tool: str
    arguments: Any
    namespace: str | None = None
