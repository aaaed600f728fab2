"""One struct gives a tool both the schema that the model reads and the check of its calls."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect
from msgspec.structs import fields, replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.json_text import OverLimit, check_depth, check_numbers, check_size, too_deep
from triode.pipeline.sampling import ToolSpec

# MERGED pipeline/tool_schema: One struct gives a tool both the schema that the model reads and the check of its calls.
_log = logging.getLogger(__name__)
Arguments = TypeVar("Arguments", bound=msgspec.Struct)
_SCALARS = {inspect.StrType: "string", inspect.IntType: "integer", inspect.BoolType: "boolean"}


@cache
def schema_of(arguments: type[Any]) -> dict[str, Any]:
    """Terser than `msgspec.json.schema`, whose references and nulls many servers reject."""
    return _schema(inspect.type_info(arguments))


def _schema(kind: inspect.Type) -> dict[str, Any]:
    match kind:
        case inspect.Metadata():
            return _schema(kind.type) | (kind.extra_json_schema or {})
        case inspect.UnionType():
            return _schema(kind.types[0])
        case inspect.LiteralType():
            return {"type": "string", "enum": list(kind.values)}
        case inspect.DictType():
            return {"type": "object"}
        case inspect.VarTupleType():
            return {"type": "array", "items": _schema(kind.item_type)}
        case inspect.StructType():
            return {
                "type": "object",
                "properties": {field.encode_name: _schema(field.type) for field in kind.fields},
                "required": [field.encode_name for field in kind.fields if field.required],
            }
    return {"type": _SCALARS[type(kind)]}


def parse_object(text: str) -> dict[str, Any]:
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
    """The call as history may hold it, since servers parse what they are sent back."""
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
    """Lenient, as models are: null means unset, and "5" is 5."""
    given = {name: value for name, value in values.items() if value is not None}
    try:
        check_numbers(checked := msgspec.convert(given, arguments, strict=False))
        return checked
    except (msgspec.ValidationError, OverLimit) as error:
        names = ", ".join(field.encode_name for field in fields(arguments))
        raise TriodeError(f"Invalid arguments: {error}. The parameters are: {names}.") from None


# MERGED pipeline/tool_search: Ranks tools against a query, so that rarely used ones need not be in every request.
_NAME_WEIGHT = 3


def _words(text: str) -> set[str]:
    """Split at case changes too, and cut short, which stems well enough."""
    return {word.lower().rstrip("s")[:6] for word in re.findall(r"[A-Z]?[a-z]+|[^\W_a-z]+", text)}


def search_tools(specs: Sequence[ToolSpec], query: str, limit: int) -> list[ToolSpec]:
    """A rare word counts for more than a common one, and one in the name most."""
    asked = _words(query)
    matches = [(_words(spec.name) & asked, _words(spec.description) & asked) for spec in specs]
    spread = Counter(word for named, described in matches for word in named | described)

    def score(position: int) -> float:
        named, described = matches[position]
        return (specs[position].name in query.split()) * 1000 + sum(
            math.log(1 + len(specs) / spread[word]) * (_NAME_WEIGHT if word in named else 1)
            for word in named | described
        )

    ranked = sorted(range(len(specs)), key=score, reverse=True)
    return [specs[position] for position in ranked[:limit] if score(position)]
