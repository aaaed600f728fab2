"""A thread's options, and how the functions among them are called: tools, approvals, answers."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any, TypedDict, TypeVar, get_type_hints

import msgspec
import trio

from triode.actors.server.client import Question
from triode.pipeline.config.choices import ApprovalPolicy, SandboxMode
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol import questions
from triode.pipeline.protocol.questions import Decision, DynamicToolResult
from triode.ui.api.events import ApprovalRequest, Event, UserQuestion
from triode.ui.api.loops import on_program_loop
from triode.ui.api.result import Result
from triode.ui.api.shapes import (
    Mismatch,
    Parameter,
    as_json,
    is_model,
    shape_of,
    shape_of_parameters,
)

_log = logging.getLogger(__name__)
_NO_APPROVER = "Nobody can approve here; do what you can without it."
Given = TypeVar("Given")
Returned = TypeVar("Returned")
Callback = Callable[[Given], Returned | Awaitable[Returned]]


class ThreadOptions(TypedDict, total=False):
    """The keyword arguments of `run`, `Agent.start` and `Agent.resume`."""

    cwd: str | PathLike[str]
    model: str
    sandbox: SandboxMode
    approval_policy: ApprovalPolicy
    instructions: str
    config: Mapping[str, Any]
    tools: Iterable[Callable[..., Any]]
    context: Callback[str, str | None]
    approve: Callback[ApprovalRequest, bool | Decision]
    answer: Callback[UserQuestion, str]
    on_event: Callback[Event, object]
    on_turn_end: Callback[Result[Any], object]


def settings_of(options: ThreadOptions) -> dict[str, Any]:
    """Converts the options to the fields of a request that opens a thread."""
    if unknown := options.keys() - ThreadOptions.__optional_keys__:
        known = ", ".join(ThreadOptions.__annotations__)
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {known}")
    headless = not options.keys() & {"approve", "answer"}
    return {
        "cwd": fspath(options["cwd"]) if "cwd" in options else None,
        "model": options.get("model"),
        "sandbox": options.get("sandbox"),
        "approval_policy": options.get("approval_policy"),
        "developer_instructions": options.get("instructions"),
        "config": {"headless": headless, **options.get("config", {})},
    }


class QuestionHandler:
    """Answers the server's questions with the program's functions. With none, the answer is no."""

    def __init__(self, options: ThreadOptions) -> None:
        self.tools = _tools_by_name(options.get("tools", ()))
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
        return _tool_result("This tool is not available any more.", success=False)

    async def _approval(self, request: ApprovalRequest) -> questions.Approval:
        if "approve" not in self._options:
            return questions.Approval("decline", _NO_APPROVER, unattended=True)
        decision = await call_user_function(self._options["approve"], request)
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
            {
                q.id: questions.Answer((str(await call_user_function(answer, q)),))
                for q in request.questions
            }
        )


class FunctionTool:
    """A Python function as a tool. Its signature gives the schema and the check of each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name: str = getattr(function, "__name__", "")
        if not self.name.isidentifier():
            raise TriodeError(f"a tool needs a name; define {function!r} with `def`")
        self._function = function
        parameters = list(_parameters(function))
        self._takes_model = len(parameters) == 1 and is_model(parameters[0].kind)
        self._arguments = (
            shape_of(parameters[0].kind)
            if self._takes_model
            else shape_of_parameters(self.name, parameters)
        )
        self.declaration = {
            "name": self.name,
            "description": inspect.getdoc(function) or "",
            "inputSchema": self._arguments.schema("full"),
        }

    async def run(self, given: Any) -> DynamicToolResult:
        """Calls the function. A failure is returned as a result, for the model to read."""
        try:
            arguments = self._arguments.decode(msgspec.json.encode(given))
            if self._takes_model:
                return _tool_result(await call_user_function(self._function, arguments))
            named = self._arguments.fields_of(arguments)
            return _tool_result(await call_user_function(self._function, **named))
        except Mismatch as error:
            return _tool_result(f"Invalid arguments: {error}", success=False)
        except Exception as error:
            _log.warning("the tool %s failed", self.name, exc_info=error)
            return _tool_result(f"{type(error).__name__}: {error}", success=False)


async def call_user_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a plain function in a thread, since it may block. Cancellation abandons that thread."""
    bound = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        return await on_program_loop(bound)
    # Outside trio's shared limit, or slow functions would hold up the transcripts' writes.
    unlimited = trio.CapacityLimiter(math.inf)
    # In a list, since trio refuses the coroutine that a lambda may return.
    [value] = await trio.to_thread.run_sync(
        lambda: [bound()], abandon_on_cancel=True, limiter=unlimited
    )
    return await on_program_loop(lambda: value) if inspect.isawaitable(value) else value


def _tools_by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, FunctionTool]:
    tools: dict[str, FunctionTool] = {}
    for tool in map(FunctionTool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise TriodeError(f"two tools are named {tool.name}")
    return tools


def _tool_result(value: object, success: bool = True) -> DynamicToolResult:
    text = value if isinstance(value, str) else as_json(value)
    return DynamicToolResult(success, ({"type": "inputText", "text": valid_unicode(text)},))


def _parameters(function: Callable[..., Any]) -> Iterable[Parameter]:
    types = get_type_hints(function, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not (named and name in types):
            raise TriodeError(
                f"the parameter `{name}` of the tool {function.__name__} needs a type, "
                "and must be one that can be passed by name"
            )
        yield Parameter(name, types[name], parameter.default)
