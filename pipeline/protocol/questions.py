"""What the server asks of a client."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec import field
from msgspec.structs import replace

from triode.pipeline.protocol.base import Request, Result, WireStruct
from triode.pipeline.protocol.items import CommandAction

RightKind = Literal["read", "write", "commit", "host", "port", "socket", "action"]
_RIGHTS: dict[RightKind, str] = {
    "read": "read the hidden path {}",
    "write": "write to {}",
    "commit": "commit, branch and stash in {}",
    "host": "connect to {}",
    "port": "connect to localhost:{} on this machine",
    "socket": "connect to the socket {}",
    "action": "{}",
}


class Right(WireStruct):
    """Ours: one part of a grant, which is kept and revoked by itself.

    An `action` is one exact thing that needs no second approval, such as a command that leaves the
    sandbox. Every other kind widens the permissions of all commands.
    """

    kind: RightKind
    target: str

    def __post_init__(self) -> None:
        if self.kind == "port" and not (self.target.isdecimal() and 0 < int(self.target) < 2**16):
            raise ValueError(f"{self.target!r} is not a port")

    def __str__(self) -> str:
        return _RIGHTS[self.kind].format(self.target)


class Grant(WireStruct):
    """Ours: what a yes allows beyond the sandbox. If empty, the action stays inside."""

    unconfined: bool = False
    paths: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    tool: str | None = None  # Of an MCP server.
    hidden: tuple[str, ...] = ()  # Those of the paths that become readable, and not writable.
    # Those of the paths that are git folders. Their hooks and risky settings stay protected.
    repositories: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()  # On the loopback of the user's machine.
    sockets: tuple[str, ...] = ()  # The paths of unix sockets.
    in_image: bool = False  # With `unconfined`: no command leaves its image.

    @classmethod
    def of(cls, rights: Sequence[Right]) -> Self:
        def targets(*kinds: RightKind) -> tuple[str, ...]:
            return tuple(right.target for right in rights if right.kind in kinds)

        return cls(
            paths=tuple(dict.fromkeys(targets("read", "write", "commit"))),
            hosts=targets("host"),
            hidden=tuple(path for path in targets("read") if path not in targets("write")),
            repositories=targets("commit"),
            ports=tuple(map(int, targets("port"))),
            sockets=targets("socket"),
        )

    @property
    def rights(self) -> tuple[Right, ...]:
        """What it allows a command that stays in the sandbox."""
        special = {*self.hidden, *self.repositories}
        targets: dict[RightKind, Sequence[str | int]] = {
            "read": self.hidden,
            "write": [path for path in self.paths if path not in special],
            "commit": self.repositories,
            "host": self.hosts,
            "port": self.ports,
            "socket": self.sockets,
        }
        return tuple(Right(kind, str(each)) for kind in targets for each in targets[kind])

    def __bool__(self) -> bool:
        return self.unconfined or bool(self.tool or self.rights)

    def __str__(self) -> str:
        if self.unconfined and self.in_image:
            return "reach any host and write to all of the workspace, .git too, from the image"
        if self.unconfined:
            return "run outside the sandbox, with all of your rights"
        if self.tool:
            return f"call {self.tool}, which acts outside the sandbox"
        # A question about the registries has a dozen hosts, which share one verb.
        rights = replace(self, hosts=(", ".join(self.hosts),) if self.hosts else ()).rights
        return ", ".join(map(str, rights)) or "go ahead with no extra rights"


class Prefix(WireStruct):
    words: tuple[str, ...] = field(name="execpolicy_amendment")


class AcceptAlways(WireStruct):
    """Saves a rule: commands with this prefix need no approval, even to leave the sandbox."""

    prefix: Prefix = field(name="acceptWithExecpolicyAmendment")


# "decline" refuses and lets the turn go on; "cancel" refuses and interrupts it.
# "acceptForProject" is ours, and keeps the grant for every thread in the project.
Decision = (
    Literal["accept", "acceptForSession", "acceptForProject", "decline", "cancel"] | AcceptAlways
)


class Approval(WireStruct):
    decision: Decision
    note: str | None = None  # Ours: the model reads it with a refusal.
    unattended: bool = False  # Ours: it is declined only because nobody is there to ask.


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
    # Ours: "acceptForProject" is available too. Codex's clients refuse it in the list above.
    for_project: bool = False


class FileChangeApproval(ServerRequest[Approval]):
    """The diff is in the item, which has started."""

    method = "item/fileChange/requestApproval"
    item_id: str
    started_at_ms: int
    reason: str
    grant: Grant
    for_project: bool = False


ApprovalRequest = CommandApproval | FileChangeApproval


def decisions_for(request: ApprovalRequest) -> tuple[Decision, ...]:
    """All the answers that a client can offer, in order."""
    usual: tuple[Decision, ...] = ("accept", "acceptForSession", "decline", "cancel")
    listed = request.available_decisions if isinstance(request, CommandApproval) else usual
    return (*listed[:2], "acceptForProject", *listed[2:]) if request.for_project else listed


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
