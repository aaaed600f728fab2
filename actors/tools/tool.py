"""What a tool is, and what it is given for one call."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox.folder import locate
from triode.actors.tools.approvals import Approvals, Declined
from triode.actors.tools.capture import Log
from triode.actors.transcript_writer import Journal
from triode.actors.undo.recorder import TurnRecorder
from triode.pipeline.errors import InternalError, TriodeError, explained
from triode.pipeline.history import Image, Message, ToolCall
from triode.pipeline.output import HeadAndTail
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.notes import NOT_FINISHED, NOT_STARTED
from triode.pipeline.protocol.items import (
    CollabAgentToolCall,
    CommandExecution,
    DynamicToolCall,
    FileChange,
    McpError,
    McpToolCall,
    ThreadItem,
)
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.tools import schema_of
from triode.pipeline.turn_config import TurnConfig

if TYPE_CHECKING:
    from triode.pipeline.patch.unseen import Rewrite

# "shared" calls overlap with each other. An "exclusive" call runs alone, in call order.
# An "independent" call, which changes no files, neither waits nor makes others wait.
Concurrency = Literal["shared", "exclusive", "independent"]
# A script may parse or search what a command printed, so it gets more than the model could read.
SCRIPT_OUTPUT_BYTES = 2**20
_OpenItem = CommandExecution | FileChange | DynamicToolCall | McpToolCall | CollabAgentToolCall


class ToolOutput(Struct, frozen=True):
    """A call's result: `text` and `images` for the model, and `item` for the user."""

    text: str
    failed: bool = False
    item: ThreadItem | None = None  # The final state of the item that the call started.
    images: tuple[Image, ...] = ()
    # For a call from a script: the JSON that it gets in place of `text`, and what the model must
    # read even if the script prints nothing.
    value: object = None
    notice: str = ""
    # For a command from a script: its output, and the folded form for when the script prints that.
    log: Log | None = None


class Tool(Struct, frozen=True):
    """A tool that the model can call. What `run` needs of the session is bound into it."""

    name: str
    description: str
    # The struct that gives the schema and checks each call, or a schema from outside.
    arguments: type[Struct] | dict[str, Any]
    run: Callable[["Call", Any], Awaitable[ToolOutput]]
    concurrency: Concurrency = "shared"
    grammar: str | None = None  # For models that can write the input as plain text.
    unlisted: tuple[str, ...] = ()  # Optional arguments that are accepted, but not offered.

    def spec(self) -> ToolSpec:
        schema = self.arguments if isinstance(self.arguments, dict) else schema_of(self.arguments)
        if self.unlisted:
            listed = {k: v for k, v in schema["properties"].items() if k not in self.unlisted}
            schema = schema | {"properties": listed}
        return ToolSpec(self.name, self.description, schema, self.grammar)


class TurnInbox(Protocol):
    """What a tool may do with the input that waits for the turn's next step."""

    def add_note(self, note: Message) -> None: ...

    def holds(self, topic: str) -> bool: ...

    releases: int

    async def wait_for_input(self) -> None: ...

    async def wait_for_user(self, steers: bool) -> None: ...


class CallContext(Struct, frozen=True):
    """What every call of one step may use of its turn."""

    config: TurnConfig
    journal: Journal
    approvals: Approvals
    recorder: TurnRecorder
    inbox: TurnInbox
    output_limit: int  # The most bytes that one result may take.
    in_script: bool = False  # The calls are those of a cell.
    read_by_script: HeadAndTail | None = None  # That cell's results, which are in no history.
    may_escalate: bool = True  # Something could say yes to a request for more rights.
    # Gives `refusal_of` these, if the conversation is on another machine.
    check_elsewhere: Callable[[list["Rewrite"]], Awaitable[str]] | None = None


class Call:
    """One call of a tool, from its start to its result.

    A tool shows the call to the user with `start`, gets it approved through `approvals`, and does
    its work inside `acting`. If it raises or is cancelled, the tool pool completes its item.
    """

    def __init__(
        self, context: CallContext, requested: ToolCall, slots: trio.CapacityLimiter
    ) -> None:
        self.id = requested.call_id
        self.freeform = requested.freeform
        self.config = context.config
        self.settings = context.config.settings
        self.cwd = context.config.cwd
        self.journal = context.journal
        self.approvals = context.approvals
        self.recorder = context.recorder
        self.inbox = context.inbox
        self.output_limit = context.output_limit
        self.in_script = context.in_script
        self.read_by_script = context.read_by_script
        self.may_escalate = context.may_escalate
        self.check_elsewhere = context.check_elsewhere
        # A tool sets this once an interrupted call would have something to report.
        self.if_interrupted: Callable[[], ToolOutput] | None = None
        self._slots = slots
        self._item: _OpenItem | None = None
        self._releases = context.inbox.releases

    @property
    def permissions(self) -> Permissions:
        """Those of the turn, with all that the user has granted up to now."""
        return self.approvals.permissions

    @property
    def result_limit(self) -> int:
        """The most bytes that the caller takes, which for a script are more than `output_limit`."""
        return max(self.output_limit, SCRIPT_OUTPUT_BYTES) if self.in_script else self.output_limit

    @property
    def is_released(self) -> bool:
        """Whether the user has asked not to wait, as they can before the call's wait begins."""
        return self.inbox.releases > self._releases

    def locate(self, path: str) -> Path:
        return locate(path, self.cwd, self.permissions)

    async def start(self, item: _OpenItem) -> None:
        self._item, self._releases = item, self.inbox.releases
        await self.journal.start(item)

    @asynccontextmanager
    async def acting(self, may_write: bool) -> AsyncIterator[None]:
        """Waits for a `max_parallel_tools` slot, and first for a checkpoint if the call may write.

        Commands and patches need none, since they tell the `recorder` of their writes.
        Enter it after approval, so that a call does not hold a slot while it waits for the user.
        """
        if may_write:
            await self.recorder.before_unjournalled()
        async with self._slots:
            yield

    def failure(self, error: TriodeError) -> ToolOutput:
        return self._ended(str(error), "declined" if isinstance(error, Declined) else "failed")

    async def failure_from(self, raised: Exception) -> ToolOutput:
        """The model reads any failure. If it is a bug in triode, the user is warned too."""
        if isinstance(error := explained(raised), InternalError):
            await self.journal.warn(f"A tool call failed: {error}")
        return self.failure(error)

    def note_begun(self) -> None:
        """From here on, an interrupt does not tell the model that nothing was run."""
        self.if_interrupted = lambda: self._ended(NOT_FINISHED, "failed")

    def interruption(self) -> ToolOutput | None:
        """The result of a call that was cancelled. None if it had not begun."""
        if self.if_interrupted:
            return self.if_interrupted()
        if self._item is None:
            return None
        return self._ended(NOT_STARTED, "declined")

    def _ended(self, text: str, status: Literal["declined", "failed"]) -> ToolOutput:
        item = self._item
        match item:
            case CommandExecution():
                item = replace(item, status=status, aggregated_output=text)
            case FileChange():
                item = replace(item, status=status, error=text)
            case DynamicToolCall():
                item = replace(item, status="failed", success=False)
            case McpToolCall():
                item = replace(item, status="failed", error=McpError(text))
            case CollabAgentToolCall():
                item = replace(item, status="failed")
        return ToolOutput(text, failed=True, item=item)


async def run_shown(
    call: Call, name: str, arguments: object, run: Callable[[], Awaitable[str]]
) -> ToolOutput:
    """Runs a tool that has no kind of item of its own, and shows it as a generic call."""
    item = DynamicToolCall(call.id, name, msgspec.to_builtins(arguments))
    await call.start(item)
    call.note_begun()
    return ToolOutput(await run(), item=replace(item, status="completed", success=True))
