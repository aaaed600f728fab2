"""Messages as JSON-RPC, the same on every transport and for both of its ends."""

import json
import re
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import msgspec
from msgspec import Struct, inspect

from triode.pipeline.errors import InternalError, TriodeError, explained
from triode.pipeline.json_text import (
    OverLimit,
    check_depth,
    check_numbers,
    check_size,
    encode_json,
    too_deep,
)
from triode.pipeline.protocol.base import Notification, ProtocolError, Request

MAX_MESSAGE_BYTES = 64 * 2**20

Id = int | str

_LEADING_ID = re.compile(rb'\s*\{[^{}\[\]]{0,999}?"id"\s*:\s*(0|-?[1-9]\d{0,17}\b|"[\w:. -]*")')
_type_info = cache(inspect.type_info)


class Failure(Struct, frozen=True, omit_defaults=True):
    code: int
    message: str
    data: Any = None

    def as_error(self) -> ProtocolError:
        return ProtocolError(self.message, self.code, self.data)


class Envelope(Struct, frozen=True):
    """A request has an id and a method, a notification only a method, a response only an id."""

    id: Id | None = None
    method: str | None = None
    params: Any = None
    result: Any = None
    error: Any = None

    def outcome(self, result_type: Any, *, is_ours: bool = False) -> Any:
        if self.error is not None:
            raise typed(self.error, Failure).as_error()
        return typed(self.result, result_type, is_ours=is_ours)


class Unreadable(ProtocolError):
    """Carries the id of the message, if that much could be made out."""

    def __init__(self, data: bytes, reason: str, code: int = ProtocolError.INVALID) -> None:
        super().__init__(reason, code)
        found = _LEADING_ID.match(data)
        self.id: Id | None = json.loads(found[1]) if found else None


def parse(data: bytes) -> Envelope:
    """What a client sent, within the limits."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise Unreadable(data, f"a message may hold {MAX_MESSAGE_BYTES >> 20} MiB at most")
    try:
        check_size(data)
        value = _decoded(data)
        check_depth(value)
        return msgspec.convert(value, Envelope)
    except RecursionError:
        raise Unreadable(data, str(too_deep())) from None
    except OverLimit as error:
        raise Unreadable(data, str(error)) from None
    except msgspec.ValidationError as error:
        raise Unreadable(data, f"not a JSON-RPC message: {error}") from None
    except ValueError as error:
        raise Unreadable(data, f"not JSON: {error}", ProtocolError.PARSE) from None


def parse_unbounded(data: bytes) -> Envelope:
    """What the server sent, without limits, since a long thread makes a long answer."""
    return msgspec.json.decode(data, type=Envelope)


def typed(value: Any, kind: Any, *, is_ours: bool = False) -> Any:
    """Converts decoded JSON to `kind`. A field that is null counts as not given.

    Only a field whose default is `UNSET` tells the two apart. Finding those takes milliseconds for
    each new kind, so it is skipped for what `is_ours`: triode's server encodes these very structs.
    """
    given = {} if value is None else value
    try:
        if not is_ours and _holds_null(given):
            given = _without_nulls(given, _type_info(kind))
        check_numbers(converted := msgspec.convert(given, kind))
    except (msgspec.ValidationError, OverLimit) as error:
        raise ProtocolError(f"Invalid request: {error}") from None
    return converted


def request(id: Id, params: Request[Any]) -> bytes:
    return encode_json({"id": id, "method": params.method, "params": params})


def notification(params: Notification) -> bytes:
    return encode_json({"method": params.method, "params": params})


def response(id: Id, result: Callable[[], object]) -> bytes:
    """The reply with what `result` returns, or with the error that it raises."""
    try:
        return encode_json({"id": id, "result": result()})
    except Exception as error:
        return failure(id, explained(error))


def failure(id: Id | None, error: TriodeError) -> bytes:
    if isinstance(error, ProtocolError):
        return encode_json({"id": id, "error": Failure(error.code, str(error), error.data)})
    code = ProtocolError.INTERNAL if isinstance(error, InternalError) else ProtocolError.INVALID
    return encode_json({"id": id, "error": Failure(code, str(error))})


def _decoded(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:  # Perhaps only half an emoji, as JavaScript's `slice` leaves it.
        return msgspec.json.decode(encode_json(json.loads(data)))


def _holds_null(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_null, value.values() if isinstance(value, dict) else value))
    return value is None


def _without_nulls(value: Any, kind: inspect.Type) -> Any:
    """Goes by the type, since a null in a schema or in a tool's arguments is data."""
    match kind, value:
        case inspect.StructType(tag=str(tag)), {"type": other} if other != tag:
            return value  # It is another member of the union.
        case inspect.StructType(fields=fields), dict():
            known = {field.encode_name: field for field in fields}
            return {
                key: _without_nulls(inner, known[key].type) if key in known else inner
                for key, inner in value.items()
                if inner is not None or (key in known and _has_no_default(known[key]))
            }
        case inspect.VarTupleType(item_type=item_type), list():
            return [_without_nulls(item, item_type) for item in value]
        case inspect.UnionType(types=members), dict() | list():
            return reduce(_without_nulls, members, value)
    return value


def _has_no_default(field: inspect.Field) -> bool:
    """msgspec reports `UNSET` as no default."""
    return field.default is field.default_factory is msgspec.NODEFAULT
