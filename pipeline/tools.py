"""Tools as data: the schema that the model reads, the checks of its calls, and tool search.

One struct gives a tool both its schema and the check of its arguments, so the two cannot differ.
"""

import logging
import re
from functools import cache
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import fields, replace

from triode.pipeline.config.schema import EditTool
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.json_text import OverLimit, check_depth, check_numbers, check_size, too_deep

Schema = dict[str, Any]
SchemaForm = Literal["terse", "full", "strict"]
_log = logging.getLogger(__name__)
_DEFINITIONS = "#/$defs/"
_NULL, _OBJECT, _STRING = {"type": "null"}, {"type": "object"}, {"type": "string"}
# The keywords that a terse schema leaves out. `check_arguments` enforces them all the same.
_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "propertyNames"),
}
Arguments = TypeVar("Arguments", bound=msgspec.Struct)


def usual_edit_tool(model: str) -> EditTool:
    """OpenAI's models were trained on patches, and nearly all others on replacing a string."""
    return "patch" if re.search(r"(?i)\b(gpt-|codex|o\d\b)", model) else "replace"


def knows_code_mode(model: str) -> bool:
    """Whether it was trained to call its tools from a script."""
    return bool(re.search(r"(?i)\bgpt-(6|5\.6|daybreak)", model))


def identifier(name: str) -> str:
    """A tool's name as a script writes it."""
    return re.sub(r"\W", "_", name)


def schema_of(kind: type, form: SchemaForm = "terse") -> Schema:
    """The JSON Schema of a type with named fields, or a `TriodeError` if it can have none.

    References are written out, since many model servers reject them. Only a type that contains
    itself keeps one. There are three forms:

    - `full` says all that msgspec knows of the type.
    - `strict` also closes every object and requires all its fields, so that servers enforce it.
    - `terse` is for the built-in tools, which are in every request. It leaves out defaults,
      bounds, class docstrings, that a mapping's values are strings, and null for a field that may
      be omitted instead. The result is shared, and must not be changed.
    """
    return _terse_schema(kind) if form == "terse" else _build_schema(kind, form)


def parse_object(text: str) -> dict[str, Any]:
    """Decodes a call's arguments. The error is worded for the model."""
    try:
        check_size(data := text.strip().encode() or b"{}")
        check_depth(values := msgspec.json.decode(data, type=dict[str, Any]))
        return values
    except (ValueError, RecursionError) as raised:
        error = too_deep() if isinstance(raised, RecursionError) else raised
        raise TriodeError(
            f"The arguments are not a valid JSON object ({error}). Nothing was run; "
            "send the call again."
        ) from None


def admitted(call: ToolCall, cut_off: bool) -> tuple[ToolCall, TriodeError | None]:
    """Returns the call as it may be kept in history, and the reason why it cannot run, if any.

    Broken arguments are replaced with empty ones, because servers parse the calls that are sent
    back to them, and would reject every later request.
    """
    try:
        if cut_off:
            raise TriodeError(
                "The output limit cut this call off, so it was not run. Send it in smaller pieces."
            )
        if not call.freeform:
            parse_object(call.arguments)
    except TriodeError as problem:
        _log.warning("broken %s call: %r", call.name, call.arguments[:2000])
        return replace(call, arguments="" if call.freeform else "{}"), problem
    return call if call.freeform or call.arguments.strip() else replace(call, arguments="{}"), None


def check_arguments(values: dict[str, Any], arguments: type[Arguments]) -> Arguments:
    """Converts leniently: "5" is 5, and null means unset unless the schema offers it."""
    properties = schema_of(arguments)["properties"]
    given = {
        name: value
        for name, value in values.items()
        if value is not None or _NULL in properties.get(name, {}).get("anyOf", ())
    }
    try:
        check_numbers(checked := msgspec.convert(given, arguments, strict=False))
        return checked
    except (msgspec.ValidationError, OverLimit) as error:
        names = ", ".join(field.encode_name for field in fields(arguments))
        raise TriodeError(f"Invalid arguments: {error}. The parameters are: {names}.") from None


@cache
def _terse_schema(kind: type) -> Schema:
    return _build_schema(kind, "terse")


def _build_schema(kind: type, form: SchemaForm) -> Schema:
    type_name = getattr(kind, "__name__", kind)
    try:
        schema = msgspec.json.schema(kind)
    except (TypeError, NameError) as error:
        raise TriodeError(
            f"{type_name} cannot be described as JSON; use plain types, dataclasses or "
            f"msgspec.Struct ({str(error).splitlines()[-1]})"
        ) from error
    return in_form(schema, type_name, form)


def in_form(schema: Schema, type_name: object, form: SchemaForm) -> Schema:
    """Rewrites what msgspec or Pydantic says of a type, as `schema_of` describes."""
    definitions = schema.pop("$defs", {})
    if form == "terse":
        for definition in definitions.values():
            definition.pop("description", None)
    recursive: list[str] = []

    def inline(node: Schema, inside: tuple[str, ...]) -> Schema:
        if name := node.get("$ref", "").removeprefix(_DEFINITIONS):
            if name in inside:
                recursive.extend({name} - set(recursive))
                return {"$ref": node["$ref"]}
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return inline(definitions[name] | beside, (*inside, name))
        node = {key: value for key, value in node.items() if key not in ("title", "discriminator")}
        if "oneOf" in node:  # Servers refuse it. For a tagged union, `anyOf` is the same.
            node["anyOf"] = node.pop("oneOf")
        for key in ("items", "additionalProperties", "propertyNames"):
            if isinstance(node.get(key), dict):
                node[key] = inline(node[key], inside)
        for key in node.keys() & {"anyOf", "prefixItems"}:
            node[key] = [inline(member, inside) for member in node[key]]
        for key in node.keys() & {"properties", "patternProperties"}:
            node[key] = {name: inline(value, inside) for name, value in node[key].items()}
        if all(isinstance(choice, str) for choice in node.get("enum", [None])):
            node["type"] = "string"
        if form == "full":
            return node
        return _strict(node) if form == "strict" else _terse(node)

    root = inline(schema, ())
    if "properties" not in root:
        raise TriodeError(
            f"{type_name} has no named fields; use a msgspec.Struct or a Pydantic model"
        )
    for name in recursive:  # Writing one out may add another to this list.
        root.setdefault("$defs", {})[name] = inline(definitions[name], (name,))
    return root


def _strict(node: Schema) -> Schema:
    node.pop("default", None)
    if "properties" not in node:
        return node
    return node | {"required": list(node["properties"]), "additionalProperties": False}


def _terse(node: Schema) -> Schema:
    # A string beside a free-form object is only for models that send the object as JSON text.
    if node.get("anyOf") == [_OBJECT, _STRING]:
        node = _without_member(node, _STRING)
    if node.get("additionalProperties") == _STRING:
        del node["additionalProperties"]
    for name, field in node.get("properties", {}).items():
        if name not in node.get("required", ()) and _NULL in field.get("anyOf", ()):
            node["properties"][name] = _without_member(field, _NULL)
    # The length of a fixed tuple is part of its type.
    dropped = {"default"} if "prefixItems" in node else {"default", *_BOUNDS}
    # The order is fixed, because providers cache a request's prefix by its bytes.
    keys = sorted(node, key=lambda key: (key != "type", key == "description"))
    return {key: node[key] for key in keys if key not in dropped}


def _without_member(union: Schema, member: Schema) -> Schema:
    others = [each for each in union.pop("anyOf") if each != member]
    return (others[0] if len(others) == 1 else {"anyOf": others}) | union
