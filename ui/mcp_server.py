"""triode as a tool for other agents: an MCP server on standard input and output."""

from contextlib import suppress
from typing import Annotated, Any, cast, get_args

import msgspec
import trio
from mcp import MCPError, stdio_server, types
from mcp.server import Server, ServerRequestContext
from msgspec import Meta, Struct, field

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained, mentions_internal_error
from triode.pipeline.protocol import items
from triode.pipeline.protocol.base import Transport
from triode.pipeline.protocol.overrides import MODES
from triode.pipeline.tools import check_arguments, schema_of
from triode.ui.api import Result
from triode.ui.api.agent import Agent, open_agent_for
from triode.ui.api.events import ApprovalRequest, ItemStarted
from triode.ui.api.thread import Thread
from triode.ui.text import one_line
from triode.ui.wording import command_parts
from triode.version import __version__

Context = ServerRequestContext[Any]


class StartArguments(Struct, frozen=True):
    prompt: str
    cwd: Annotated[str, Meta(description="The folder to work in.")] = "."
    model: str = ""
    sandbox: Annotated[SandboxMode | None, Meta(description="To narrow the user's.")] = None


class ReplyArguments(Struct, frozen=True):
    thread_id: str = field(name="threadId")
    prompt: str


class TurnAnswer(Struct, frozen=True, rename="camel"):
    thread_id: str
    content: str


_TOOLS: dict[str, tuple[str, type[Struct]]] = {
    "triode": (
        "Give a coding task to an agent that runs commands and edits files.",
        StartArguments,
    ),
    "triode-reply": ("Go on in a thread that the triode tool began.", ReplyArguments),
}


async def serve_mcp(caller: Caller, transport: Transport) -> None:
    """Serves one MCP client until its input ends."""
    # We read the input ourselves, since the SDK would do it in a thread that no signal can end.
    to_server, lines = trio.open_memory_channel[str](0)
    async with open_agent_for(caller, "triode-mcp-server") as agent, trio.open_nursery() as nursery:
        call = _Tools(agent).call
        server = Server("triode", version=__version__, on_list_tools=_list_tools, on_call_tool=call)
        nursery.start_soon(_read_lines, transport, to_server)
        async with stdio_server(cast(Any, lines)) as (read, write):
            await server.run(read, write, server.create_initialization_options())
        nursery.cancel_scope.cancel()


class _Conversation:
    """A thread that an MCP client has started, and can continue."""

    thread: Thread
    _context: Context  # Of the request that is being answered.

    async def run_turn(self, prompt: str, context: Context) -> Result[Any]:
        async with self.thread.stream(prompt) as turn:
            self._context, count = context, 0
            async for event in turn:
                if isinstance(event, ItemStarted):  # This keeps a client from timing out.
                    count += 1
                    await context.session.report_progress(
                        count, message=_progress_message(event.item)
                    )
            return await turn.result()

    async def approve(self, request: ApprovalRequest) -> bool:
        """Asks the client's user. If the client cannot ask, the answer is no."""
        session, form = self._context.session, {"type": "object", "properties": {}}
        action = getattr(request, "command", "a patch")
        message = f"Allow {action}?\nThat lets it {request.grant}.\n{request.reason}"
        if session.client_capabilities and session.client_capabilities.elicitation is not None:
            with suppress(MCPError):
                answer = await session.elicit_form(message, form, self._context.request_id)
                return answer.action == "accept"
        return False


class _Tools:
    """Runs the calls of both tools, and owns the conversations."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._conversations: dict[str, _Conversation] = {}

    async def call(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            if params.name not in _TOOLS:
                raise TriodeError(f"Unknown tool {params.name!r}.")
            arguments: Any = check_arguments(params.arguments or {}, _TOOLS[params.name][1])
            conversation = (
                await self._start(arguments)
                if isinstance(arguments, StartArguments)
                else self._conversation_for(arguments)
            )
            result = await conversation.run_turn(arguments.prompt, context)
        except Exception as error:
            message = types.TextContent(text=str(explained(error)))
            return types.CallToolResult(content=[message], is_error=True)
        answer = TurnAnswer(result.thread_id, result.answer)
        faults = filter(mentions_internal_error, result.warnings)
        texts = (msgspec.json.encode(answer).decode(), *faults)
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts],
            structured_content=msgspec.to_builtins(answer),
        )

    async def _start(self, arguments: StartArguments) -> _Conversation:
        conversation = _Conversation()
        options: Any = {"cwd": arguments.cwd, "model": arguments.model or None}
        if arguments.sandbox:
            await self._check_narrows(arguments.sandbox, options)
            options["sandbox"] = arguments.sandbox
        conversation.thread = await self._agent.start(approve=conversation.approve, **options)
        self._conversations[conversation.thread.id] = conversation
        return conversation

    async def _check_narrows(self, sandbox: SandboxMode, options: Any) -> None:
        """The client is driven by a model, so it may never widen the user's sandbox."""
        async with await self._agent.start(ephemeral=True, **options) as usual:
            allowed = MODES[usual.settings.sandbox.type]
        if get_args(SandboxMode).index(sandbox) > get_args(SandboxMode).index(allowed):
            raise TriodeError(
                f"The sandbox here is {allowed}. Only the user can widen it, with "
                "`triode trust` or `triode mcp-server -s MODE`."
            )

    def _conversation_for(self, arguments: ReplyArguments) -> _Conversation:
        if arguments.thread_id not in self._conversations:
            raise TriodeError(f"This server has begun no thread {arguments.thread_id}.")
        return self._conversations[arguments.thread_id]


async def _list_tools(context: Context, params: object) -> types.ListToolsResult:
    tools = [
        types.Tool(
            name=name,
            description=description,
            input_schema=schema_of(arguments),
            output_schema=schema_of(TurnAnswer),
        )
        for name, (description, arguments) in _TOOLS.items()
    ]
    return types.ListToolsResult(tools=tools)


def _progress_message(item: items.ThreadItem) -> str:
    if isinstance(item, items.CommandExecution):
        return one_line(" ".join(command_parts(item, item.cwd)), 200)
    return "working"


async def _read_lines(transport: Transport, to_server: trio.MemorySendChannel[str]) -> None:
    with to_server:
        while batch := await transport.receive():
            for line in batch:
                await to_server.send(line.decode(errors="replace"))
