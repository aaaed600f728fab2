"""Adapts history, tool names and schemas to the model at hand.

The history may come from any provider. The same input always gives the same output, so that the
provider's prompt cache stays valid.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

from msgspec.structs import replace

from triode.pipeline.history import (
    Hosted,
    Image,
    Item,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    from_model,
)
from triode.pipeline.models.facts import Target
from triode.pipeline.sampling import ModelRequest
from triode.pipeline.wire.payload import Json, encode, is_object

# Adjacent items from one side: the model's, or ours.
Run = list[Item]

_NO_IMAGE = Text("[An image was left out here: this model cannot read it.]")
_OLD_IMAGE = Text("[An image was left out here, to make the request smaller.]")
_LOST_SUMMARY = "[Earlier work was summarised by another provider, and cannot be read here.]"


# xAI refuses a request that declares or calls a function with the name of this tool of its own.
_RESERVED_NAMES = ("tool_search",)
_CHOICES = ("allOf", "anyOf", "oneOf")
# One tool with any of these at the top of its schema makes a provider refuse the whole request.
_NOT_AT_THE_TOP = frozenset({*_CHOICES, "enum", "const", "not"})


def runs_of(items: Iterable[Item], target: Target) -> list[Run]:
    """Runs that alternate between the sides. Reasoning that led to nothing is left out."""
    runs: list[Run] = []
    for side, group in groupby(filter(None, (_fit(item, target) for item in items)), by_model):
        run = list(group)
        if all(isinstance(item, Reasoning) for item in run):
            continue
        if runs and by_model(runs[-1][0]) == side:
            runs[-1] += run
        else:
            runs.append(run)
    return runs


def by_model(item: Item) -> bool:
    """A compaction is the provider's work, but it is sent back on our side."""
    return item.kind != "compaction" if isinstance(item, Hosted) else from_model(item)


def digest(text: str) -> str:
    from hashlib import sha256

    return sha256(text.encode(errors="replace")).hexdigest()[:16]


def safe_name(text: str, limit: int) -> str:
    """The text if it fits `[A-Za-z0-9_-]` and the limit, else a stable and distinct substitute."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", text)
    if safe == text and 0 < len(text) <= limit:
        return text
    return f"{safe[: limit - 17]}_{digest(text)}"


def short_id(text: str, limit: int) -> str:
    """As `safe_name`, but any characters will do. Some models read meaning into their own ids."""
    return text if 0 < len(text) <= limit else safe_name(text, limit)


@lru_cache(1024)
def wire_name(name: str) -> str:
    return f"{name}_" if name in _RESERVED_NAMES else safe_name(name, 64)


def without_trailing_reasoning(run: Run) -> Run:
    last = max(index for index, item in enumerate(run) if not isinstance(item, Reasoning))
    return run[: last + 1]


def without_native(item: Item) -> Item | None:
    """What is left of an item for a server that cannot read its issuer's state."""
    match item:
        case Message() | ToolCall() if item.native:
            return replace(item, native=None)
        case Hosted(kind="compaction"):
            return Message("user", (Text(item.description or _LOST_SUMMARY),))
        case Hosted(kind="image_generation"):
            return Message("assistant", (Text(f"[Generated an image: {item.description}]"),))
        case Reasoning() | Hosted():
            return None
    return item


def without_images(item: Item) -> Item:
    if isinstance(item, Message | ToolResult) and Image in map(type, item.content):
        parts = (_NO_IMAGE if isinstance(part, Image) else part for part in item.content)
        return replace(item, content=tuple(parts))
    return item


def images_in(item: Item | None) -> list[Image]:
    if isinstance(item, Message | ToolResult):
        return [part for part in item.content if isinstance(part, Image)]
    return [item.image] if isinstance(item, Hosted) and item.image else []


def without_these_images(images: list[Image], item: Item) -> Item | None:
    """Images are told apart by identity, since the same one may have been viewed again later."""
    ids = set(map(id, images))
    if ids.isdisjoint(map(id, images_in(item))):
        return item
    if not isinstance(item, Message | ToolResult):
        return without_native(item)
    return replace(item, content=tuple(_OLD_IMAGE if id(p) in ids else p for p in item.content))


def as_one_object(parameters: Json) -> Json:
    """The properties of all alternatives side by side. The tool itself checks how they combine."""
    if _NOT_AT_THE_TOP.isdisjoint(parameters):
        return parameters
    choices = (parameters[key] for key in _CHOICES if isinstance(parameters.get(key), list))
    properties: Json = {}
    for schema in (*chain.from_iterable(choices), parameters):
        match schema:
            case {"properties": dict(more)}:
                properties |= more
    kept = {key: value for key, value in parameters.items() if key not in _NOT_AT_THE_TOP}
    return kept | {"type": "object", "properties": properties}


def with_usable_schema(request: ModelRequest, target: Target) -> ModelRequest:
    """The schema is also put in the instructions, since some servers silently ignore it."""
    schema = request.output_schema
    if schema is None:
        return request
    rule = f"Your final answer must be only JSON that fits this schema: {encode(schema).decode()}"
    return replace(
        request,
        instructions=f"{request.instructions}\n\n{rule}",
        output_schema=schema if _can_enforce(request, target) else None,
    )


def is_strict(schema: Any) -> bool:
    """Strict modes take only objects that are closed and require all their properties."""
    if isinstance(schema, list):
        return all(map(is_strict, schema))
    if not isinstance(schema, dict):
        return True
    properties = schema.get("properties", {})
    if (properties or schema.get("type") == "object") and (
        schema.get("additionalProperties") is not False
        or set(properties) != set(schema.get("required", ()))
    ):
        return False
    nested = [schema.get(key) for key in ("items", *_CHOICES)]
    for key in ("properties", "$defs", "definitions"):
        nested += schema.get(key, {}).values()
    return is_strict(nested)


def _fit(item: Item, target: Target) -> Item | None:
    if not target.facts.images:
        item = without_images(item)
    match item:
        case ToolResult():
            return item if target.facts.freeform_tools else replace(item, freeform=False)
        case ToolCall():
            item = _fit_call(item, target)
        case Message():
            parts = (p for p in item.content if isinstance(p, Image) or p.text.strip())
            item = replace(item, content=tuple(parts))
            if not item.content:
                return None
    return item if item.native and item.native.issuer == target.issuer else without_native(item)


def _fit_call(call: ToolCall, target: Target) -> ToolCall:
    call = replace(call, name=wire_name(call.name))
    if not call.freeform:
        return call if is_object(call.arguments) else replace(call, arguments="{}")
    if target.facts.freeform_tools:
        return call
    arguments = encode({"input": call.arguments}).decode()
    return replace(call, arguments=arguments, freeform=False, native=None)


def _can_enforce(request: ModelRequest, target: Target) -> bool:
    if not target.facts.structured_output:
        return False
    if target.wire == "chat" and target.facts.chat_dialect != "openai":
        # Such a server holds every token to the schema, so the model could never call a tool.
        return not request.tools or request.tool_choice == "none"
    return target.wire != "anthropic" or is_strict(request.output_schema)
