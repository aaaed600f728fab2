"""The points at which an extension can take part in a session."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.actors.undo.recorder import TurnRecorder
from triode.pipeline.history import Message
from triode.pipeline.prompt.context import Layers
from triode.pipeline.protocol.goals import CheckResult
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.questions import Approval, ApprovalRequest
from triode.pipeline.protocol.threads import TurnStatus
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.turn_config import TurnConfig


class PromptContribution(Struct, frozen=True):
    """What an extension adds to a turn: context for the model, and warnings for the user."""

    # Standing context by topic. Each layer is sent again only when it changes.
    layers: Layers = {}
    warnings: tuple[str, ...] = ()
    may_approve: bool = False  # It may answer in the user's place, in a headless run too.
    checks_output: bool = False  # It must see a command's output before the model does.


class ActiveTurn(Struct, frozen=True):
    """What an extension may use of the turn that is running."""

    id: str
    config: TurnConfig
    interrupt: Callable[[], None]
    has_code_mode: bool
    run_check: Callable[[str], Awaitable[CheckResult]]
    recorder: TurnRecorder  # It is told of what may write files, so that undo covers that.
    # Set on another machine: it gives the fingerprints of a check's tests there.
    remote_fingerprints: Callable[[str], Awaitable[dict[str, str]]] | None = None


class Extension:
    """One optional feature of one session. Each method does nothing unless it is overridden.

    They are listed in the order in which a turn calls them.
    """

    async def configure(self, config: TurnConfig) -> PromptContribution:
        """Called when a thread opens and before each turn, but never during one.

        Raising keeps the turn from starting.
        """
        return PromptContribution()

    def optional_layers(self, spare_bytes: int) -> Layers:
        """Layers that can be cut to fit the bytes that the first request has to spare."""
        return {}

    def listed_tools(self, spare_bytes: int) -> Sequence[ToolSpec]:
        """The tools to list in every request of a new thread. The model searches for the rest."""
        return ()

    def tools(self) -> Iterable[Tool]:
        """All of its tools that can be called right now."""
        return ()

    async def wait_for_tools(self) -> None:
        """Waits for tools that are still starting, before a search or a call of an unknown one."""

    def begin_turn(self, turn: ActiveTurn) -> None:
        pass

    async def before_step(self) -> Sequence[Message]:
        """Context for the next request. It goes ahead of any input that is waiting."""
        return ()

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        """Context to follow the user's message. Raising `Declined` drops the message."""
        return ()

    async def screen(self, turn: ActiveTurn, prompt: str) -> None:
        """For the user's words that are no message, such as a side question. It may be called at
        any time, with a `turn` that never runs. Raising `Declined` refuses the request.
        """

    async def on_compaction(
        self, stage: Literal["before", "after"], trigger: Literal["manual", "auto"]
    ) -> None:
        pass

    async def before_call(self, call: Call, tool: Tool, arguments: object) -> object:
        """The arguments to go on with. Raising blocks the call."""
        return arguments

    async def on_approval(self, request: ApprovalRequest) -> Approval | None:
        """An answer in the user's place, or None to let the user decide."""
        return None

    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        return output

    async def before_stop(self, answer: str | None) -> Message | None:
        """The model has answered. Returning a message makes it go on."""
        return None

    async def end_turn(self, status: TurnStatus, answer: str | None) -> None:
        """Called before the turn's end is reported. It cannot be cancelled, so it must be brief."""

    async def close(self) -> None:
        """Called as the session ends. It cannot be cancelled, so it must be brief."""
