"""The three kinds of message, and the errors that a request can meet."""

from typing import Any, ClassVar, Generic, Protocol, TypeVar, dataclass_transform, get_args

from msgspec import Struct

from triode.pipeline.errors import TriodeError

# MERGED pipeline/protocol/base: The three kinds of message, and the errors that a request can meet.
Result = TypeVar("Result")


@dataclass_transform(frozen_default=True)
class WireStruct(Struct, frozen=True, rename="camel"):
    pass


class Empty(WireStruct):
    pass


class Notification(WireStruct):
    method: ClassVar[str]


class Request(WireStruct, Generic[Result]):
    """Asks the other side for a `Result`."""

    method: ClassVar[str]

    @classmethod
    def result_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]


class ProtocolError(TriodeError):
    PARSE = -32700
    INVALID = -32600
    BAD_PARAMS = -32602
    INTERNAL = -32603
    OVERLOADED = -32001

    def __init__(self, message: str, code: int = INVALID, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


# MERGED pipeline/protocol/transport: What carries whole messages between two ends.
class Transport(Protocol):
    async def receive(self) -> list[bytes]:
        """All that has arrived whole; nothing once the other end has finished."""

    async def send(self, messages: list[bytes]) -> None:
        """Raises `trio.BrokenResourceError` if the other end is gone."""
