"""One connection to a server. The SDK's types and errors do not get past this module."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import mcp
import msgspec
import trio
from mcp import types
from mcp.client import oauth
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.message import SessionMessage
from mcp.types import PARSE_ERROR, ErrorData, JSONRPCError, jsonrpc_message_adapter
from msgspec.structs import asdict
from pydantic import BaseModel, ValidationError

from triode.actors.extensions.mcp.http import http_streams, stored_login
from triode.actors.extensions.mcp.requests import (
    InitializeRefused,
    LoginNeeded,
    NotSent,
    WaitingCalls,
)
from triode.actors.sandbox.supervisor import UnsandboxedProcess
from triode.actors.system.streams import Lines
from triode.pipeline.errors import TriodeError, first_cause
from triode.pipeline.json_text import encode_json
from triode.pipeline.mcp import Catalog, HttpRoute, RemoteTool, Route, repaired_tool
from triode.pipeline.protocol import jsonrpc
from triode.pipeline.protocol.jsonrpc import MAX_MESSAGE_BYTES
from triode.version import __version__

# How long to read on after a server exits, since a process that it started may hold the pipe open.
_DRAIN_SECONDS = 0.2
_CLOSED = (trio.BrokenResourceError, anyio.BrokenResourceError, anyio.ClosedResourceError)
_MAX_UNREAD = 10_000  # A server that keeps asking, and reads none of the answers, is dropped.
Json = dict[str, Any]
_MAX_PAGES = 100
_UNSUPPORTED = (types.METHOD_NOT_FOUND, types.UNSUPPORTED_PROTOCOL_VERSION)


@asynccontextmanager
async def open_connection(
    route: Route, program: UnsandboxedProcess | None, calls: WaitingCalls, modern: bool
) -> AsyncIterator["McpConnection"]:
    connection = McpConnection(route, calls)
    async with AsyncExitStack() as stack:
        await connection.connect(program, modern, stack)
        yield connection


class McpConnection:
    """A client of the SDK, owned by a `SharedServer`. Once it is lost, a new one is made."""

    _client: mcp.Client

    def __init__(self, route: Route, calls: WaitingCalls) -> None:
        self.is_lost = False
        self._route = route
        self._calls = calls
        self._http_status = 200  # The latest, which the SDK's errors leave out.
        self._changed = trio.Event()
        self._problems: set[str] = set()
        self._login = (
            stored_login(route) if isinstance(route, HttpRoute) and not route.has_token else None
        )

    async def connect(
        self, program: UnsandboxedProcess | None, modern: bool, stack: AsyncExitStack
    ) -> None:
        """Older servers may die of a probe for the 2026 protocol, so `initialize` goes first."""
        if isinstance(self._route, HttpRoute):
            transport = http_streams(self._route, self._login, self._note_status)
        else:
            assert program
            transport = _stdio_streams(program, self._mark_lost)
        client = mcp.Client(
            transport,
            mode="auto" if modern else "legacy",
            client_info=types.Implementation(name="triode", version=__version__),
            elicitation_callback=self._elicit,
            message_handler=self._on_message,
            validate_tool_results=False,
            cache=None,
            middleware=[self._repair_tools],
        )
        with self._explaining(connecting=True):
            self._client = await stack.enter_async_context(client)

    async def wait_for_tool_change(self) -> bool:
        """Waits until the server's tools change. Returns False once the connection is lost."""
        if not self.is_lost:
            await self._changed.wait()
        self._changed = trio.Event()
        return not self.is_lost

    async def catalog(self) -> Catalog:
        offered, self._problems = self._client.server_capabilities, set()
        tools = await self._all(self._client.list_tools, "tools") if offered.tools else []
        by_name = {tool["name"]: tool for tool in tools}
        return Catalog(
            msgspec.convert([by_name[name] for name in sorted(by_name)], tuple[RemoteTool, ...]),
            has_resources=offered.resources is not None,
            has_prompts=offered.prompts is not None,
            instructions=self._client.instructions or "",
            problems=tuple(sorted(self._problems)),
        )

    async def check(self) -> None:
        """Raises if the server no longer answers, or no longer takes the sign-in."""
        if self._client.server_capabilities.tools:
            await self._one(self._client.list_tools())

    async def is_logged_in(self) -> bool:
        return bool(self._login and await self._login.get_tokens())

    async def call_tool(self, name: str, arguments: Json, progress: ProgressFnT) -> Json:
        return await self._one(self._client.call_tool(name, arguments, progress_callback=progress))

    async def read_resource(self, uri: str) -> Json:
        return await self._one(self._client.read_resource(uri))

    async def get_prompt(self, name: str, arguments: dict[str, str]) -> Json:
        return await self._one(self._client.get_prompt(name, arguments))

    async def resources(self) -> list[Json]:
        return await self._all(self._client.list_resources, "resources")

    async def resource_templates(self) -> list[Json]:
        return await self._all(self._client.list_resource_templates, "resourceTemplates")

    async def prompts(self) -> list[Json]:
        return await self._all(self._client.list_prompts, "prompts")

    async def _repair_tools(self, message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
        """The SDK refuses a whole list of tools if one of them is malformed."""
        result = await send(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        usable = []
        for listed in result["tools"]:
            try:
                usable.append(repaired_tool(listed))
            except TriodeError as error:
                self._problems.add(str(error))
        return result | {"tools": usable}

    async def _one(self, request: Awaitable[BaseModel]) -> Json:
        with self._explaining():
            return _plain(await request)

    async def _all(self, page_of: Callable[..., Awaitable[BaseModel]], key: str) -> list[Json]:
        found, cursor, size = [], None, 0
        for _ in range(_MAX_PAGES):
            page = await self._one(page_of(cursor=cursor))
            found += page[key]
            if (size := size + len(encode_json(page))) > MAX_MESSAGE_BYTES:
                raise TriodeError(f"its list of {key} is over {MAX_MESSAGE_BYTES >> 20} MiB")
            if not (cursor := page.get("nextCursor")):
                return found
        raise TriodeError(f"its list of {key} has more than {_MAX_PAGES} pages")

    @contextmanager
    def _explaining(self, connecting: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as raised:
            error = first_cause(raised)
            if isinstance(error, mcp.ConnectionClosedError | mcp.SessionNotFoundError):
                self._mark_lost()
            explained = _explained(error, self._route.name, connecting)
            if type(error) is mcp.MCPError and self._http_status >= 400:
                hint = ". Check its token" if self._http_status in (401, 403) else ""
                explained = type(explained)(f"HTTP {self._http_status}: {error.message}{hint}")
            raise explained from raised

    def _note_status(self, status: int) -> None:
        self._http_status = status

    def _mark_lost(self) -> None:
        self.is_lost = True
        self._changed.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changed.set()

    async def _elicit(self, context: object, params: BaseModel) -> types.ElicitResult:
        answer = await self._calls.elicit(_plain(params))
        return types.ElicitResult(action=answer.action, content=answer.content)


@asynccontextmanager
async def _stdio_streams(
    program: UnsandboxedProcess, on_end: Callable[[], None]
) -> AsyncIterator[Any]:
    """The SDK's message streams, over the pipes of a process that a supervisor owns."""
    lines = Lines(program.stdout, program.stdin)
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
    # Unbounded, so that cancelling a call never waits for a server that has stopped reading.
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage](math.inf)
    reading = trio.CancelScope()

    async def read() -> None:
        with reading, to_client, suppress(*_CLOSED):
            while batch := await lines.receive():
                for message in filter(None, map(_message, batch)):
                    await to_client.send(message)
                if outgoing.statistics().current_buffer_used > _MAX_UNREAD:
                    break
        on_end()

    async def write() -> None:
        with from_client, suppress(*_CLOSED):
            async for each in from_client:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await lines.send([line.encode()])

    async def stop_after_exit() -> None:
        await program.exited.wait()
        reading.deadline = trio.current_time() + _DRAIN_SECONDS

    with incoming, outgoing:
        async with trio.open_nursery() as nursery:
            for task in (read, write, stop_after_exit):
                nursery.start_soon(task)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()


def _message(line: bytes) -> SessionMessage | None:
    """Many servers print banners and logs here too, which are passed over."""
    try:
        parsed = jsonrpc.parse(line.decode(errors="replace").encode())
    except jsonrpc.Unreadable as error:
        return _unreadable(error.id, str(error))
    given = {name: value for name, value in asdict(parsed).items() if value is not None}
    with suppress(ValueError):
        return SessionMessage(jsonrpc_message_adapter.validate_python({"jsonrpc": "2.0", **given}))
    return _unreadable(parsed.id, "not JSON-RPC") if parsed.method is None else None


def _unreadable(request: jsonrpc.Id | None, why: str) -> SessionMessage | None:
    """An error reply in place of an unreadable one, so that the request need not time out."""
    if request is None:
        return None
    error = ErrorData(code=PARSE_ERROR, message=f"the server's reply is unreadable: {why}")
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=request, error=error))


def _plain(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _explained(error: BaseException, server: str, connecting: bool) -> TriodeError:
    match error:
        case oauth.AuthorizationRequiredError():
            who = "it" if connecting else f"The MCP server {server}"
            how = f"Run `triode mcp login {server}`, or `/apps {server}` in a thread"
            return LoginNeeded(f"{who} needs you to sign in. {how}")
        case mcp.SessionNotFoundError():
            return NotSent("it has forgotten the session")
        case mcp.ConnectionClosedError() if connecting:
            return TriodeError(str(error.__cause__ or "") or "it closed the connection")
        case mcp.ConnectionClosedError():
            return TriodeError(
                f"The MCP server {server} went away before it answered. "
                "The call may have run, so it was not repeated."
            )
        case mcp.MCPError() if connecting and error.code in _UNSUPPORTED:
            return InitializeRefused(error.message)
        case mcp.MCPError():
            return TriodeError(f"MCP error {error.code}: {error.message}")
        case ValidationError():
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            return TriodeError(f"{server} sent a reply that is not valid: {place}: {first['msg']}")
    return TriodeError(str(error) or repr(error))
