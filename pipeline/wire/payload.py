"""JSON to and from a provider. A lone surrogate is replaced, and is never an error."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.config.schema import Effort, Wire
from triode.pipeline.json_text import check_depth, check_size
from triode.pipeline.models.facts import UNKNOWN, ModelFacts

Json = dict[str, Any]


class Target(Struct, frozen=True, kw_only=True):
    """The model that a request is for, and the options that go with every request to it."""

    wire: Wire
    model: str
    # Whose ids, signatures and encrypted items the server can read.
    issuer: str
    thread_id: str
    facts: ModelFacts = UNKNOWN
    effort: Effort | None = None
    summary: str | None = None
    verbosity: str | None = None
    service_tier: str | None = None
    # For a gateway that caches only when it is asked to.
    cache_control: dict[str, str] | None = None
    web_search: str = "disabled"
    image_generation: bool = False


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
