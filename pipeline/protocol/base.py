"""The base classes of all messages, the error of a request, and the transport interface."""

from typing import Any, ClassVar, Generic, Protocol, TypeVar, dataclass_transform, get_args

from msgspec import Struct

from triode.pipeline.errors import TriodeError

Result = TypeVar("Result")


@dataclass_transform(frozen_default=True)
class WireStruct(Struct, frozen=True, rename="camel"):
    """A frozen struct whose fields are camelCase in JSON."""


class Empty(WireStruct):
    pass


class Notification(WireStruct):
    """A message that gets no reply."""

    method: ClassVar[str]


class Request(WireStruct, Generic[Result]):
    """Asks the other side for a `Result`."""

    method: ClassVar[str]

    @classmethod
    def result_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class ProtocolError(TriodeError):
    """A failed request, with its JSON-RPC error code."""

    PARSE = -32700
    INVALID = -32600
    BAD_PARAMS = -32602
    INTERNAL = -32603
    OVERLOADED = -32001

    def __init__(self, message: str, code: int = INVALID, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


class Transport(Protocol):
    """Carries whole messages between two ends."""

    async def receive(self) -> list[bytes]:
        """All that has arrived whole; nothing once the other end has finished."""

    async def send(self, messages: list[bytes]) -> None:
        """Raises `trio.BrokenResourceError` if the other end is gone."""
