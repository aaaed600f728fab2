"""What a tool is, and what it is given for one call."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.files import located
from triode.pipeline.errors import InternalError, TriodeError, explained
from triode.pipeline.history import BYTES_PER_TOKEN, Image, ToolCall
from triode.pipeline.prompt.notes import NOT_STARTED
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

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn


# MERGED actors/tools/tool: What a tool is, and what it is given for one call.
# Shared calls overlap. One that needs to be alone runs in call order. One that only waits, none.
Gate = Literal["shared", "alone", "none"]
Unfinished = CommandExecution | FileChange | DynamicToolCall | McpToolCall | CollabAgentToolCall


class Declined(TriodeError):
    """A rule, the policy or the user said no."""


class ToolOutput(Struct, frozen=True):
    text: str
    failed: bool = False
    item: ThreadItem | None = None  # The final state of the item that the call started.
    images: tuple[Image, ...] = ()


class Tool(Struct, frozen=True):
    name: str
    description: str
    # The struct that gives the schema and checks each call, or a schema from outside.
    arguments: type[Struct] | dict[str, Any]
    run: Callable[["Call", Any], Awaitable[ToolOutput]]
    gate: Gate = "shared"
    grammar: str | None = None

    def spec(self) -> ToolSpec:
        schema = self.arguments if isinstance(self.arguments, dict) else schema_of(self.arguments)
        return ToolSpec(self.name, self.description, schema, self.grammar)


class Call:
    def __init__(self, turn: "Turn", requested: ToolCall, slots: trio.CapacityLimiter) -> None:
        self.id = requested.call_id
        self.freeform = requested.freeform
        self.turn = turn
        self.journal = turn.journal
        self.cwd = turn.setup.settings.caller.cwd
        self.permissions = turn.setup.permissions
        # No one result may crowd a small window.
        tokens = min(turn.config.tool_output_token_limit, turn.around.room.window(turn).usable // 5)
        self.output_limit = tokens * BYTES_PER_TOKEN
        # Set by a tool that has something to show for an interrupted call.
        self.so_far: Callable[[], ToolOutput] | None = None
        self._slots = slots
        self._item: Unfinished | None = None

    def locate(self, path: str) -> Path:
        return located(path, self.cwd, self.permissions.user_home)

    async def start(self, item: Unfinished) -> None:
        self._item = item
        await self.journal.start(item)

    @asynccontextmanager
    async def acting(self, may_write: bool) -> AsyncIterator[None]:
        """Entered after approval, so that a call which waits for the user holds no slot."""
        if may_write:
            await self.turn.snapshots.before_write()
        async with self._slots:
            with self.turn.snapshots.working() if may_write else nullcontext():
                yield

    def failure(self, error: TriodeError) -> ToolOutput:
        return self._ended(str(error), "declined" if isinstance(error, Declined) else "failed")

    async def failure_from(self, raised: Exception) -> ToolOutput:
        """The model reads any failure. Of a fault in triode, the user is warned too."""
        if isinstance(error := explained(raised), InternalError):
            await self.journal.warn(f"A tool call failed: {error}")
        return self.failure(error)

    def interruption(self) -> ToolOutput | None:
        if self.so_far:
            return self.so_far()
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


# MERGED actors/tools/shown: Lets the user see a call of a tool that has no kind of item to itself.
async def run_shown(
    call: Call, name: str, arguments: object, run: Callable[[], Awaitable[str]]
) -> ToolOutput:
    item = DynamicToolCall(call.id, name, msgspec.to_builtins(arguments))
    await call.start(item)
    return ToolOutput(await run(), item=replace(item, status="completed", success=True))
