"""Code mode as data: what the model is told, what a script's calls give, and the engine's messages.

The names and shapes are those that OpenAI's models were trained on in Codex.
"""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import CommandExecution
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.tools import Schema, identifier

GRAMMAR = r"start: /[\s\S]+/"
WAIT = "Wait for a running cell, and get its new output."
_EXEC = """\
Run raw JavaScript with top-level await, and no files, network or imports of its own. You see \
only what you pass to text(v) or image(v), so do several steps in one cell and print just what \
you need. Promise.all overlaps calls. A failed call throws; a command only sets exit_code, \
which text(result) shows. store(k,v) and load(k) keep JSON between cells. A cell that outlasts \
30 s goes on until your turn ends; a first line such as `// @exec: \
{"yield_time_ms":60000,"max_output_tokens":2000}` sets the wait and the size. ALL_TOOLS lists all \
{name, description}. Call these as `await tools.NAME(argument)`:"""
_RESULTS = dict.fromkeys(("exec_command", "write_stdin"), ": {output, exit_code?, session_id?}")
_PRAGMA = r"\s*//\s*@exec:(.*)"
# What a command's result says in words, and a script is given as fields.
_STATUS = r"(?:\A|(?<=\n))\[(?:exit code|exited with code) -?\d+\]\Z|\AThe command succeeded\.\Z"
_Positive = Annotated[int, Meta(gt=0, lt=2**53)]
_Milliseconds = Annotated[int, Meta(ge=0, lt=2**53)]


class Exec(Struct, frozen=True):
    input: str


class ExecOptions(Struct, frozen=True, forbid_unknown_fields=True):
    yield_time_ms: _Milliseconds = 30_000
    max_output_tokens: _Positive | None = None


class Wait(Struct, frozen=True):
    cell_id: str
    # The wait ends with the cell or at the user's next message, so a long one only saves requests.
    yield_time_ms: _Milliseconds = 300_000
    max_tokens: _Positive | None = None
    terminate: bool = False


class _FromEngine(Struct, frozen=True, array_like=True):
    """One line from the engine. prelude.js writes these."""


class Printed(_FromEngine, frozen=True, tag="text"):
    text: str


class Pictured(_FromEngine, frozen=True, tag="image"):
    url: str


class Notified(_FromEngine, frozen=True, tag="notify"):
    text: str


class Called(_FromEngine, frozen=True, tag="call"):
    number: int
    name: str
    arguments: str
    freeform: bool


class Stored(_FromEngine, frozen=True, tag="store"):
    key: str
    json: str | None


class Yielded(_FromEngine, frozen=True, tag="yield"):
    pass


class Ended(_FromEngine, frozen=True, tag="end"):
    error: str | None


EngineMessage = Printed | Pictured | Notified | Called | Stored | Yielded | Ended


def exec_description(nested: Iterable[ToolSpec]) -> str:
    return "\n".join([_EXEC, *(f"{signature(spec)} // {spec.description}" for spec in nested)])


def catalog_entry(spec: ToolSpec) -> dict[str, str]:
    """A member of `ALL_TOOLS`."""
    return {"name": identifier(spec.name), "description": f"{spec.description}\n{signature(spec)}"}


def signature(spec: ToolSpec) -> str:
    argument = "string" if spec.grammar else _type_of(spec.parameters)
    return f"{identifier(spec.name)}({argument}){_RESULTS.get(spec.name, '')}"


def options_of(source: str) -> ExecOptions:
    if not (pragma := re.match(_PRAGMA, source)):
        return ExecOptions()
    try:
        return msgspec.json.decode(pragma[1], type=ExecOptions, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TriodeError(
            f"The @exec line is not valid ({error}). It takes a JSON object with yield_time_ms "
            "and max_output_tokens. Nothing was run."
        ) from None


def with_folded(printed: str, logs: Iterable[tuple[str, str]]) -> str:
    """Folds each log that a script has printed whole, as text or inside JSON."""

    def quoted(text: str) -> str:
        return json.dumps(text.strip(), ensure_ascii=False)[1:-1]

    for whole, folded in logs:
        if whole.strip() and len(printed) >= len(folded):
            printed = printed.replace(whole.strip(), folded.strip())
            printed = printed.replace(quoted(whole), quoted(folded))
    return printed


def command_value(item: CommandExecution, text: str) -> dict[str, object]:
    """The output is taken from `text`, which has the sandbox's hints and hooks' changes."""
    output = re.sub(_STATUS, "", text)
    value = {"output": output, "wall_time_seconds": round((item.duration_ms or 0) / 1000, 1)}
    if item.exit_code is None and item.process_id:
        return value | {"session_id": int(item.process_id)}
    return value | {"exit_code": item.exit_code}


def _type_of(schema: Any, depth: int = 0) -> str:
    """A JSON Schema as a TypeScript type. Schemas from outside can have any shape."""
    if not isinstance(schema, dict) or depth > 8:
        return "any"
    match schema:
        case {"enum": list(choices)}:
            return "|".join(json.dumps(c).replace('"', "'") for c in choices)
        case {"anyOf": list(members)} | {"oneOf": list(members)}:
            return "|".join(_type_of(member, depth + 1) for member in members)
        case {"type": list(kinds)}:
            return "|".join(_type_of(schema | {"type": kind}, depth + 1) for kind in kinds)
        case {"type": "array"}:
            member = _type_of(schema.get("items"), depth + 1)
            return f"({member})[]" if "|" in member and member[0] != "{" else f"{member}[]"
        case {"properties": dict(properties)}:
            return "{" + ", ".join(_field(schema, name, depth) for name in properties) + "}"
        case {"type": str(kind)}:
            return "number" if kind == "integer" else kind
    return "any"


def _field(parent: Schema, name: str, depth: int) -> str:
    schema, required = parent["properties"][name], parent.get("required")
    mark = "" if isinstance(required, list) and name in required else "?"
    remark = schema.get("description") if isinstance(schema, dict) else None
    return f"{name}{mark}: {_type_of(schema, depth + 1)}" + (f" /*{remark}*/" if remark else "")
