"""Calls a server's tools, and offers its resources and prompts as tools too."""

import base64
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.extensions.mcp.requests import WaitingCall
from triode.actors.extensions.mcp.servers import SharedServer
from triode.actors.system.images import image_from
from triode.actors.tools.approvals import Declined
from triode.actors.tools.capture import Capture
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.config.keys import join_key
from triode.pipeline.config.schema import McpServer
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Image
from triode.pipeline.mcp import (
    Catalog,
    RemoteTool,
    ToolHints,
    blocks_of,
    images_in,
    needs_approval,
    text_in,
)
from triode.pipeline.protocol.extensions import Elicitation, Elicited, McpToolCallProgress
from triode.pipeline.protocol.items import McpResult, McpToolCall
from triode.pipeline.protocol.questions import Grant

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.connection import Json, McpConnection


_MAX_IMAGES = 8
_MAX_ITEM_BYTES = 2**18  # Of a larger result, clients and the transcript get what the model does.
_MAX_WAITING_PROGRESS = 64
_INTERRUPTED = "Interrupted. The server was told to stop, but the call may have run."


class LeasedServer(Struct, frozen=True):
    """A shared server, with one session's settings for it."""

    name: str
    server: SharedServer
    config: McpServer
    output_dir: Callable[[], Path]  # Where a result that is too long for the model is saved.

    @property
    def tools(self) -> list[RemoteTool]:
        offered = self.server.catalog.tools if self.server.catalog else ()
        return [tool for tool in offered if self.config.offers(tool.name)]

    def waiting_call(self, call: Call) -> WaitingCall:
        elicit = partial(_elicit, call, self.name)
        return WaitingCall(self.config.tool_timeout_sec, call.journal.root.thread_id, elicit)


Servers = Mapping[str, LeasedServer]


async def call_tool(
    leased: LeasedServer, name: str, call: Call, arguments: dict[str, Any]
) -> ToolOutput:
    item = McpToolCall(call.id, leased.name, name, arguments)
    await call.start(item)
    await leased.server.connect()  # Approval goes by the server's own hints, not cached ones.
    if (tool := next((tool for tool in leased.tools if tool.name == name), None)) is None:
        raise TriodeError(f"The MCP server {leased.name} no longer has the tool {name}.")
    await _require_approval(leased, item, tool.annotations, call)

    showing = trio.CapacityLimiter(_MAX_WAITING_PROGRESS)

    async def progress(progress: float, total: float | None, message: str | None) -> None:
        figures = f"{progress:g} of {total:g}" if total else f"{progress:g}"
        # The SDK starts a task for each report, and these would pile up behind a slow client.
        with suppress(trio.WouldBlock):
            showing.acquire_nowait()
            try:
                shown = call.journal.redactor.redact(message or figures)
                await call.journal.stream(McpToolCallProgress(*call.journal.ids, call.id, shown))
            finally:
                showing.release()

    async with call.acting(may_write=not tool.annotations.read_only_hint):
        call.if_interrupted = lambda: call.failure(TriodeError(_INTERRUPTED))
        began = time.monotonic()
        result = await leased.server.ask(
            leased.waiting_call(call),
            lambda connection: connection.call_tool(name, arguments, progress),
        )
    return await _output_of(
        leased, call, replace(item, duration_ms=int((time.monotonic() - began) * 1000)), result
    )


async def _output_of(
    leased: LeasedServer, call: Call, item: McpToolCall, result: dict[str, Any]
) -> ToolOutput:
    blocks, failed = blocks_of(result), bool(result.get("isError"))
    spill_folder = None if call.config.remote else leased.output_dir
    with closing(Capture(call.output_limit, spill_folder)) as capture:
        capture.add(text_in(blocks).encode())
        text = capture.take(call.output_limit, call.journal.redactor) or "(no content)"
    images = [await _decoded_image(data) for data in list(images_in(blocks))[:_MAX_IMAGES]]
    if not all(images):
        text += "\n[An image could not be decoded, and is left out.]"
    shown = McpResult(tuple(result.get("content", blocks)), result.get("structuredContent"))
    if len(msgspec.json.encode(shown)) > _MAX_ITEM_BYTES:
        shown = McpResult(({"type": "text", "text": text},))
    return ToolOutput(
        f"The tool failed: {text}" if failed else text,
        failed,
        replace(item, status="failed" if failed else "completed", result=shown),
        tuple(filter(None, images)),
        value={"content": blocks} | result,
    )


async def _require_approval(
    leased: LeasedServer, item: McpToolCall, hints: ToolHints, call: Call
) -> None:
    settings = call.settings
    if settings.read_only_reason and not hints.read_only_hint:
        raise Declined(f"Refused: {settings.read_only_reason}")
    if needs_approval(leased.config.approval_mode(item.tool), hints, settings.config):
        setting = join_key(("mcp_servers", leased.name, "tools", item.tool, "approval_mode"))
        grant = Grant(tool=f"{leased.name}.{item.tool}")
        await call.approvals.require_other(
            call.id,
            f"{grant.tool} {msgspec.json.encode(item.arguments).decode()}",
            f'To allow it unasked, set {setting} = "approve".',
            kept_as=f"call {item.tool!r} of the MCP server {leased.name!r}",
            grant=grant,
        )


async def _elicit(call: Call, server: str, asked: dict[str, Any]) -> Elicited:
    request = Elicitation(
        *call.journal.ids,
        server_name=server,
        mode=asked.get("mode", "form"),
        message=asked["message"],
        requested_schema=asked.get("requestedSchema"),
        url=asked.get("url"),
        elicitation_id=asked.get("elicitationId"),
    )
    with suppress(TriodeError):
        if isinstance(answer := await call.journal.ask(request), Elicited):
            return answer
    await call.journal.warn(f"Nobody could answer the MCP server {server}: {request.message[:500]}")
    return Elicited("decline")


async def _decoded_image(data: str) -> Image | None:
    """A broken image would fail every later request, so it is left out."""
    with suppress(TriodeError, ValueError):
        return await image_from(base64.b64decode(data), "the image")
    return None


class ListArguments(Struct, frozen=True):
    server: str | None = None


class ReadResource(Struct, frozen=True):
    server: str
    uri: str

    async def send(self, connection: "McpConnection") -> "Json":
        return await connection.read_resource(self.uri)


class GetPrompt(Struct, frozen=True):
    server: str
    name: str
    arguments: dict[str, str] = {}

    async def send(self, connection: "McpConnection") -> "Json":
        return await connection.get_prompt(self.name, self.arguments)


def resource_and_prompt_tools(servers: Servers) -> Iterator[Tool]:
    def having(offer: Callable[[Catalog], bool]) -> Servers:
        return {n: s for n, s in servers.items() if s.server.catalog and offer(s.server.catalog)}

    if offering := having(lambda catalog: catalog.has_resources):
        yield _lister("resources", offering, lambda connection: connection.resources())
        yield _lister(
            "resource templates", offering, lambda connection: connection.resource_templates()
        )
        yield _getter(
            "read_mcp_resource", "Read a resource of an MCP server.", ReadResource, offering
        )
    if offering := having(lambda catalog: catalog.has_prompts):
        yield _lister("prompts", offering, lambda connection: connection.prompts())
        yield _getter("get_mcp_prompt", "Fill in a prompt of an MCP server.", GetPrompt, offering)


def _lister(
    what: str, servers: Servers, request: Callable[["McpConnection"], Awaitable[Any]]
) -> Tool:
    name = f"list_mcp_{what.replace(' ', '_')}"

    async def run(call: Call, arguments: ListArguments) -> ToolOutput:
        item = await _begin(call, arguments.server or "mcp", name, arguments)
        lines: list[Json] = []
        for leased in [_named(servers, arguments.server)] if arguments.server else servers.values():
            try:
                found = await leased.server.ask(leased.waiting_call(call), request)
            except TriodeError as error:
                found = [{"error": str(error)}]
            lines += ({"server": leased.name} | each for each in found)
        text = msgspec.json.Encoder().encode_lines(lines).decode()
        return await _output_of(leased, call, item, {"content": [{"type": "text", "text": text}]})

    return Tool(name, f"List the {what} of one MCP server, or of all.", ListArguments, run)


def _getter(name: str, description: str, arguments: type[Struct], servers: Servers) -> Tool:
    return Tool(name, description, arguments, partial(_get, name, servers))


async def _get(
    name: str, servers: Servers, call: Call, arguments: ReadResource | GetPrompt
) -> ToolOutput:
    item = await _begin(call, arguments.server, name, arguments)
    leased = _named(servers, arguments.server)
    return await _output_of(
        leased, call, item, await leased.server.ask(leased.waiting_call(call), arguments.send)
    )


async def _begin(call: Call, server: str, tool: str, arguments: Struct) -> McpToolCall:
    await call.start(item := McpToolCall(call.id, server, tool, msgspec.to_builtins(arguments)))
    return item


def _named(servers: Servers, name: str) -> LeasedServer:
    if name not in servers:
        raise TriodeError(f"No server {name!r} has those. These do: {', '.join(servers)}.")
    return servers[name]
