"""One connection to a server. The SDK's types and errors end here."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import mcp
import msgspec
import trio
from mcp import types
from mcp.client import oauth
from mcp.shared.dispatcher import ProgressFnT
from pydantic import BaseModel, ValidationError

from triode import __version__
from triode.actors.extensions.mcp.callers import WaitingCalls
from triode.actors.extensions.mcp.failures import LoginNeeded, NotSent, OnlyModern
from triode.actors.extensions.mcp.http import http_streams, stored_login
from triode.actors.extensions.mcp.stdio import stdio_streams
from triode.actors.extensions.outside import Outsider
from triode.pipeline.errors import TriodeError, first_cause
from triode.pipeline.jsonl import encode_json
from triode.pipeline.mcp.catalog import Catalog, RemoteTool
from triode.pipeline.mcp.route import Http, Route
from triode.pipeline.protocol.jsonrpc import MAX_MESSAGE_BYTES

Json = dict[str, Any]
_MOST_PAGES = 100
_NOT_SPOKEN = (types.METHOD_NOT_FOUND, types.UNSUPPORTED_PROTOCOL_VERSION)


class McpLink:
    _client: mcp.Client

    def __init__(self, route: Route, callers: WaitingCalls) -> None:
        self.is_lost = False
        self._route = route
        self._callers = callers
        self._http_status = 200  # The latest, which the SDK's errors leave out.
        self._news = trio.Event()
        self._login = (
            stored_login(route) if isinstance(route, Http) and not route.has_token else None
        )

    async def connect(self, program: Outsider | None, modern: bool, stack: AsyncExitStack) -> None:
        """Older servers may die of a probe for the 2026 protocol, so `initialize` goes first."""
        if isinstance(self._route, Http):
            transport = http_streams(self._route, self._login, self._note_status)
        else:
            assert program
            transport = stdio_streams(program, self._lose)
        client = mcp.Client(
            transport,
            mode="auto" if modern else "legacy",
            client_info=types.Implementation(name="triode", version=__version__),
            elicitation_callback=self._elicit,
            message_handler=self._hear,
            validate_tool_results=False,
            cache=None,
        )
        with self._explaining(connecting=True):
            self._client = await stack.enter_async_context(client)

    async def tools_change(self) -> bool:
        """Waits until they do. False once the connection is lost."""
        if not self.is_lost:
            await self._news.wait()
        self._news = trio.Event()
        return not self.is_lost

    async def catalog(self) -> Catalog:
        offered = self._client.server_capabilities
        tools = await self._all(self._client.list_tools, "tools") if offered.tools else []
        by_name = {tool["name"]: tool for tool in tools}
        return Catalog(
            msgspec.convert([by_name[name] for name in sorted(by_name)], tuple[RemoteTool, ...]),
            has_resources=offered.resources is not None,
            has_prompts=offered.prompts is not None,
            instructions=self._client.instructions or "",
        )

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

    async def _one(self, request: Awaitable[BaseModel]) -> Json:
        with self._explaining():
            return _plain(await request)

    async def _all(self, page_of: Callable[..., Awaitable[BaseModel]], key: str) -> list[Json]:
        found, cursor, size = [], None, 0
        for _ in range(_MOST_PAGES):
            page = await self._one(page_of(cursor=cursor))
            found += page[key]
            if (size := size + len(encode_json(page))) > MAX_MESSAGE_BYTES:
                raise TriodeError(f"its list of {key} is over {MAX_MESSAGE_BYTES >> 20} MiB")
            if not (cursor := page.get("nextCursor")):
                return found
        raise TriodeError(f"its list of {key} has more than {_MOST_PAGES} pages")

    @contextmanager
    def _explaining(self, connecting: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as raised:
            error = first_cause(raised)
            if isinstance(error, mcp.ConnectionClosedError | mcp.SessionNotFoundError):
                self._lose()
            explained = _explained(error, self._route.name, connecting)
            if type(error) is mcp.MCPError and self._http_status >= 400:
                hint = ". Check its token" if self._http_status in (401, 403) else ""
                explained = type(explained)(f"HTTP {self._http_status}: {error.message}{hint}")
            raise explained from raised

    def _note_status(self, status: int) -> None:
        self._http_status = status

    def _lose(self) -> None:
        self.is_lost = True
        self._news.set()

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._news.set()

    async def _elicit(self, context: object, params: BaseModel) -> types.ElicitResult:
        answer = await self._callers.elicit(_plain(params))
        return types.ElicitResult(action=answer.action, content=answer.content)


@asynccontextmanager
async def open_link(
    route: Route, program: Outsider | None, callers: WaitingCalls, modern: bool
) -> AsyncIterator[McpLink]:
    link = McpLink(route, callers)
    async with AsyncExitStack() as stack:
        await link.connect(program, modern, stack)
        yield link


def _plain(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _explained(error: BaseException, server: str, connecting: bool) -> TriodeError:
    match error:
        case oauth.AuthorizationRequiredError():
            return LoginNeeded(f"it needs you to sign in. Run `triode mcp login {server}`")
        case mcp.SessionNotFoundError():
            return NotSent("it has forgotten the session")
        case mcp.ConnectionClosedError() if connecting:
            return TriodeError(str(error.__cause__ or "") or "it closed the connection")
        case mcp.ConnectionClosedError():
            return TriodeError(
                f"The MCP server {server} went away before it answered. "
                "The call may have run, so it was not repeated."
            )
        case mcp.MCPError() if connecting and error.code in _NOT_SPOKEN:
            return OnlyModern(error.message)
        case mcp.MCPError():
            return TriodeError(f"MCP error {error.code}: {error.message}")
        case ValidationError():
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            return TriodeError(f"{server} sent a reply that is not valid: {place}: {first['msg']}")
    return TriodeError(str(error) or repr(error))
