"""One request to a model, and the events that its response is read as."""

import operator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from triode.pipeline.history import Hosted, Item, Message, Phase, Reasoning, ToolCall

FailureKind = Literal[
    "overflow", "auth", "quota", "rate", "server", "connection", "request", "refusal"
]


class ToolSpec(Struct, frozen=True):
    """A tool as the model is told of it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
    # A Lark grammar. Where the model and the wire allow, the tool then takes raw text.
    grammar: str | None = None

    def as_function(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


class ModelRequest(Struct, frozen=True, kw_only=True):
    """All that a model is sent in one step, in a form that belongs to no provider."""

    instructions: str
    tools: tuple[ToolSpec, ...]
    # The same objects from one request to the next, so a codec can encode each only once.
    items: tuple[Item, ...]
    turn_id: str
    tool_choice: Literal["auto", "none"] = "auto"
    output_schema: dict[str, Any] | None = None
    purpose: Literal["sample", "compact", "side", "warm_up"] = "sample"


class Usage(Struct, frozen=True, omit_defaults=True):
    """Token counts. `input` includes `cached` and `cache_written`; `output`, `reasoning`."""

    input: int = 0
    cached: int = 0
    cache_written: int = 0
    output: int = 0
    reasoning: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.sub, astuple(self), astuple(other)))

    @property
    def total(self) -> int:
        return self.input + self.output


class TextDelta(Struct, frozen=True):
    text: str
    phase: Phase | None = None


class ReasoningDelta(Struct, frozen=True):
    text: str
    # Which part of the summary grows; None for raw reasoning.
    summary_index: int | None = None


class CallDelta(Struct, frozen=True):
    call_id: str
    name: str
    text: str
    freeform: bool = False


class ItemDone(Struct, frozen=True):
    """A whole item, which ends the deltas of its kind. A call's arguments may be broken."""

    item: Message | Reasoning | ToolCall | Hosted
    # The output limit ended the item early, so a call must not run.
    cut_off: bool = False


class Retrying(Struct, frozen=True):
    """A wait begins. Deltas since the last whole item are void."""

    cause: str
    attempt: int
    max_attempts: int
    delay: float
    status: int | None = None


class Wasted(Struct, frozen=True):
    """What the provider counted for a response that failed."""

    usage: Usage


class Notice(Struct, frozen=True):
    """Something that the user should know, though the request goes on."""

    message: str


class Finished(Struct, frozen=True):
    """The response ended normally. This or `Failed` is the last event of a request."""

    usage: Usage = Usage()
    # "more": the model paused, or the stream broke after whole items. Sample again.
    reason: Literal["done", "more", "length"] = "done"


class Failed(Struct, frozen=True):
    """Trying the same request again would not help, or the retries are used up."""

    kind: FailureKind
    message: str
    status: int | None = None
    # The true context window, when an overflow error tells it.
    window: int | None = None


StreamEvent = (
    TextDelta
    | ReasoningDelta
    | CallDelta
    | ItemDone
    | Retrying
    | Notice
    | Wasted
    | Finished
    | Failed
)
