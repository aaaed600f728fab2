"""JSON to and from a provider. A lone surrogate is replaced, and is never an error."""

import json
from typing import Any

import msgspec

from triode.pipeline.json_text import check_depth, check_size

Json = dict[str, Any]


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(whole_characters(value))


def decode_leniently(data: bytes | str) -> Any:
    """Slow, but accepts bad bytes and keeps lone surrogates, whose other half may follow."""
    check_size(data if isinstance(data, bytes) else data.encode(errors="replace"))
    text = data if isinstance(data, str) else data.decode(errors="replace")
    check_depth(value := json.loads(text, strict=False))
    return value


def whole_characters(value: Any) -> Any:
    """The value with each pair of surrogates joined and each lone one replaced."""
    match value:
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case list() | tuple():
            return type(value)(map(whole_characters, value))
        case dict():
            return dict(map(whole_characters, value.items()))
        case msgspec.Struct():
            return msgspec.structs.replace(value, **whole_characters(msgspec.structs.asdict(value)))
    return value


def is_object(text: str) -> bool:
    try:
        check_size(text.encode())
        return isinstance(msgspec.json.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def present(**fields: Any) -> Json:
    """The fields that have a value. Servers differ on whether null means absent."""
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}
