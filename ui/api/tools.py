"""A Python function as a tool. Its signature gives both the schema and the check of each call."""

import inspect
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, get_type_hints

import msgspec
import trio

from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol import questions
from triode.pipeline.protocol.questions import DynamicToolResult
from triode.ui.api.events import ApprovalRequest
from triode.ui.api.result import ThreadOptions

# MERGED ui/api/schemas: JSON Schemas for Python types, in the plain form that model servers accept.
Schema = dict[str, Any]
_DEFINED = "#/$defs/"


def schema_of(kind: type, strict: bool = False) -> Schema:
    """A strict schema closes every object and requires all its fields, so servers enforce it."""
    called = getattr(kind, "__name__", kind)
    try:
        schema = msgspec.json.schema(kind)
    except TypeError as error:
        raise TriodeError(
            f"{called} cannot be described as JSON; use plain types, dataclasses or msgspec.Struct"
        ) from error
    definitions = schema.pop("$defs", {})
    recursive: list[str] = []

    def plain(node: Schema, inside: tuple[str, ...]) -> Schema:
        """Spells references out, except where a type contains itself."""
        if name := node.get("$ref", "").removeprefix(_DEFINED):
            if name in inside:
                recursive.extend({name} - set(recursive))
                return {"$ref": node["$ref"]}
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return plain(definitions[name] | beside, (*inside, name))
        node = {key: value for key, value in node.items() if key not in ("title", "discriminator")}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = plain(node[key], inside)
        for key in node.keys() & {"anyOf", "prefixItems"}:
            node[key] = [plain(member, inside) for member in node[key]]
        if "properties" in node:
            node["properties"] = {k: plain(v, inside) for k, v in node["properties"].items()}
        if all(isinstance(choice, str) for choice in node.get("enum", [None])):
            node["type"] = "string"
        return _closed(node) if strict else node

    root = plain(schema, ())
    if "properties" not in root:
        raise TriodeError(f"{called} has no named fields; use a msgspec.Struct")
    for name in recursive:  # It may grow meanwhile.
        root.setdefault("$defs", {})[name] = plain(definitions[name], (name,))
    return root


def _closed(node: Schema) -> Schema:
    node.pop("default", None)
    if "properties" not in node:
        return node
    return node | {"required": list(node["properties"]), "additionalProperties": False}


# MERGED ui/api/calling: Running a program's own code beside the agent's.
async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function may block, so it gets a thread, which a cancellation leaves behind."""
    bound = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        return await bound()
    # Outside trio's shared limit, or slow functions would hold up the transcripts' writes.
    unlimited = trio.CapacityLimiter(math.inf)
    return await settled(
        await trio.to_thread.run_sync(bound, abandon_on_cancel=True, limiter=unlimited)
    )


async def settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A lone error leaves as it was raised, so that the caller's `except` catches it."""
    with ungrouped():
        async with trio.open_nursery() as nursery:
            yield nursery


# MERGED ui/api/tools: A Python function as a tool. Its signature gives both the schema and the check of each call.
_log = logging.getLogger(__name__)


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name: str = getattr(function, "__name__", "")
        if not self.name.isidentifier():
            raise TriodeError(f"a tool needs a name; define {function!r} with `def`")
        self._function = function
        fields = list(_fields(function))
        self._takes_struct = len(fields) == 1 and _is_struct(fields[0][1])
        self._arguments: Any = (
            fields[0][1]
            if self._takes_struct
            else msgspec.defstruct(self.name, fields, kw_only=True, forbid_unknown_fields=True)
        )
        self.declaration = {
            "name": self.name,
            "description": inspect.getdoc(function) or "",
            "inputSchema": schema_of(self._arguments),
        }

    async def run(self, given: Any) -> DynamicToolResult:
        """A failure is a result that the model reads."""
        try:
            arguments = msgspec.convert(given, self._arguments, strict=False)
        except msgspec.ValidationError as error:
            return tool_result(f"Invalid arguments: {error}", success=False)
        try:
            if self._takes_struct:
                return tool_result(await call(self._function, arguments))
            return tool_result(await call(self._function, **msgspec.structs.asdict(arguments)))
        except Exception as error:
            _log.warning("the tool %s failed", self.name, exc_info=error)
            return tool_result(f"{type(error).__name__}: {error}", success=False)


def by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, FunctionTool]:
    tools: dict[str, FunctionTool] = {}
    for tool in map(FunctionTool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise TriodeError(f"two tools are named {tool.name}")
    return tools


def tool_result(value: object, success: bool = True) -> DynamicToolResult:
    text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
    return DynamicToolResult(success, ({"type": "inputText", "text": valid_unicode(text)},))


def _fields(function: Callable[..., Any]) -> Iterable[Any]:
    types = get_type_hints(function, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not (named and name in types):
            raise TriodeError(
                f"the parameter `{name}` of the tool {function.__name__} needs a type, "
                "and must be one that can be passed by name"
            )
        required = parameter.default is parameter.empty
        yield (name, types[name]) if required else (name, types[name], parameter.default)


def _is_struct(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


# MERGED ui/api/answers: Answers the server's questions with a program's functions. With none, the answer is no.
_NOBODY = "Nobody can approve here; do what you can without it."


class Answerer:
    def __init__(self, options: ThreadOptions) -> None:
        self.tools = by_name(options.get("tools", ()))
        self._options = options

    async def answer(self, question: Question) -> None:
        question.reply.send(await self._reply_to(question.request))

    async def _reply_to(self, request: questions.ServerRequest[Any]) -> object:
        match request:
            case questions.CommandApproval() | questions.FileChangeApproval():
                return await self._approval(request)
            case questions.UserInputRequest():
                return await self._answers(request)
            case questions.DynamicToolRequest(tool=name) if name in self.tools:
                return await self.tools[name].run(request.arguments)
        return tool_result("This tool is not available any more.", success=False)

    async def _approval(self, request: ApprovalRequest) -> questions.Approval:
        if "approve" not in self._options:
            return questions.Approval("decline", _NOBODY)
        decision = await call(self._options["approve"], request)
        if decision is None or isinstance(decision, bool):
            return questions.Approval("accept" if decision else "decline")
        try:  # Anything else is a mistake, and must not pass for a yes.
            return msgspec.convert({"decision": decision}, questions.Approval)
        except msgspec.ValidationError:
            raise TypeError(f"`approve` returned {decision!r}, not a bool or a decision") from None

    async def _answers(self, request: questions.UserInputRequest) -> questions.Answers:
        if (answer := self._options.get("answer")) is None:
            return questions.Answers({})
        return questions.Answers(
            {q.id: questions.Answer((str(await call(answer, q)),)) for q in request.questions}
        )
