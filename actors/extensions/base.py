"""The points at which an extension can take part in a session. Each does nothing by default."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.config.settings import Settings
from triode.pipeline.history import Message
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.questions import Approval, ServerRequest
from triode.pipeline.protocol.threads import TurnStatus
from triode.pipeline.sampling import ToolSpec

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn


class PromptContribution(Struct, frozen=True):
    # Standing context by topic (see `prompt.context.TOPICS`), said again only when it changes.
    layers: dict[str, str] = {}
    warnings: tuple[str, ...] = ()


class Extension:
    async def offer(self, settings: Settings, permissions: Permissions) -> PromptContribution:
        """When a thread opens, and before each turn. Raising keeps the turn from starting."""
        return PromptContribution()

    def catalogue(self, room: int) -> dict[str, str]:
        """Layers that can be cut to the bytes that the offers have left."""
        return {}

    def listed(self, room: int) -> Sequence[ToolSpec]:
        """The tools to put in every request of a new thread. The rest are behind the search."""
        return ()

    def tools(self) -> Iterable[Tool]:
        """Those that can be called right now."""
        return ()

    async def settle(self) -> None:
        """Waits for tools that are still starting, before a search or an unknown call."""

    async def before_step(self, turn: "Turn") -> Sequence[Message]:
        """Context for the next request, ahead of any mail."""
        return ()

    async def on_input(self, turn: "Turn", typed: UserMessage) -> Sequence[Message]:
        """Context to follow the user's message. Raising `Declined` drops the message."""
        return ()

    async def before_call(self, call: Call, tool: Tool, arguments: object) -> object:
        """The arguments to go on with. Raising blocks the call."""
        return arguments

    async def on_approval(self, turn: "Turn", request: ServerRequest[Approval]) -> Approval | None:
        """An answer in the user's place."""
        return None

    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        return output

    async def on_compaction(
        self, turn: "Turn", stage: Literal["before", "after"], trigger: Literal["manual", "auto"]
    ) -> None:
        pass

    async def before_stop(self, turn: "Turn") -> None:
        """The model has answered. Mail that `wakes` keeps the turn going."""

    async def turn_ended(self, turn: "Turn", status: TurnStatus) -> None:
        """Before the end is reported. It cannot be cancelled, so it must be brief."""

    async def close(self) -> None:
        """As the session ends. It cannot be cancelled, so it must be brief."""
