"""The web server, and who gets in.

Whoever has the token can run commands. It reaches the page in the address's fragment, which no
request carries, and comes back as a subprotocol of the one WebSocket. There are no cookies, since
a browser would send those to a dev server on another port too. Over plain HTTP there are only the
app's own files, which hold no secret, and images and batch reports under unguessable names.
"""

import hmac
import logging
import mimetypes
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import trio
from hypercorn.config import Config
from hypercorn.trio import serve
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    PlainTextResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Route, WebSocketRoute
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketClose, WebSocketDisconnect

from triode.pipeline.errors import TriodeError, explained
from triode.ui.app.layout import Layout
from triode.ui.app.state import AppState
from triode.ui.app.tab import Action, Tab, macros
from triode.ui.html.templates import stylesheet

HOST = "127.0.0.1"
PROTOCOL = "triode"
MAX_MESSAGE_BYTES = 48 * 2**20
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # SVG can hold a script.
_FILE_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


class _Request(msgspec.Struct):
    id: int
    name: str
    detail: dict[str, Any]
    delivery: str | None = None


class WebServer:
    """Serves one run of the app, with a token that is worthless after it."""

    def __init__(
        self,
        app: AppState,
        listener: socket.socket,
        report: Callable[[Path], Awaitable[Iterator[str]]],
        frame_ancestors: Sequence[str] = (),
    ) -> None:
        """`report` makes the page of `triode report` for a batch's folder."""
        self.on_tab: Callable[[], None] = lambda: None
        self._app = app
        self._listener = listener
        self._make_report = report
        self._token = secrets.token_urlsafe()
        self._host = f"{HOST}:{listener.getsockname()[1]}"
        self._origin = f"http://{self._host}"
        self._files = {"items.css": stylesheet().encode()} | {
            file.name: file.read_bytes()
            for file in sorted(files(__package__).joinpath("static").iterdir(), key=str)
            if file.name.rpartition(".")[2] in _FILE_TYPES
        }
        self._headers = _security_headers(self._host, frame_ancestors)
        self._routes = Starlette(
            routes=[
                Route("/", self._index),
                Route("/static/{name}", self._static),
                Route("/images/{name}", self._image),
                Route("/reports/{name}", self._report),
                WebSocketRoute("/socket", self._socket),
            ]
        )

    @property
    def address(self) -> str:
        """Whoever knows it gets in."""
        return f"{self._origin}/#token={self._token}"

    async def run(self, task_status: trio.TaskStatus[Any] = trio.TASK_STATUS_IGNORED) -> None:
        config = Config()
        config.bind = [f"fd://{self._listener.detach()}"]
        config.errorlog = logging.getLogger(__name__)
        config.include_server_header = False
        config.websocket_max_message_size = MAX_MESSAGE_BYTES
        await serve(self._guard, config, mode="asgi", task_status=task_status)  # type: ignore[arg-type]

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*(self._headers | dict(message["headers"])).items()]
            await send(message)

        if scope["type"] == "lifespan" or self._admits(scope):
            await self._routes(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            refusal = PlainTextResponse(f"Open the app at {self._origin}.", 403)
            await refusal(scope, receive, send_with_headers)

    def _admits(self, scope: Scope) -> bool:
        """The exact `Host` defeats a name that an outside page has pointed at this machine."""
        headers = Headers(scope=scope)
        if headers.getlist("host") != [self._host]:
            return False
        if scope["type"] == "http":
            return headers.getlist("origin") in ([], [self._origin])
        offered = ",".join(scope["subprotocols"]).encode()
        has_token = hmac.compare_digest(offered, f"{PROTOCOL},{self._token}".encode())
        return has_token and headers.getlist("origin") == [self._origin]

    async def _index(self, _: Request) -> Response:
        return HTMLResponse(macros("layout").document(self._files))

    async def _static(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in self._files:
            return Response(status_code=404)
        return Response(self._files[name], media_type=_FILE_TYPES[name.rpartition(".")[2]])

    async def _image(self, request: Request) -> Response:
        path = self._app.files.get(request.path_params["name"])
        if path and (kind := mimetypes.guess_type(path)[0]) in _IMAGE_TYPES and path.is_file():
            return FileResponse(path, media_type=kind)
        return Response(status_code=404)

    async def _report(self, request: Request) -> Response:
        """The sandbox gives it an origin of its own, without the app's token and drafts."""
        from triode.ui.batch.report.page import content_security_policy

        if not (folder := self._app.reports.get(request.path_params["name"])):
            return PlainTextResponse("Open the report again from the app's Batches.", 404)
        try:
            pieces = await self._make_report(folder)
        except (TriodeError, OSError) as error:
            return PlainTextResponse(str(explained(error)), 404)
        policy = f"{content_security_policy()}; frame-ancestors 'none'; sandbox allow-scripts"
        # A browser refuses a sandboxed page with any other opener policy.
        headers = {"content-security-policy": policy, "cross-origin-opener-policy": "unsafe-none"}
        return StreamingResponse(_joined(pieces), headers=headers, media_type="text/html")

    async def _socket(self, connection: WebSocket) -> None:
        async def deliver(frame: object) -> None:
            with suppress(WebSocketDisconnect, RuntimeError):  # Receiving ends the tab.
                await connection.send_bytes(msgspec.json.encode(frame))

        await connection.accept(PROTOCOL)
        self.on_tab()
        tab = Tab(self._app)
        self._app.tabs.add(tab)
        try:
            async with trio.open_nursery() as nursery:
                layout = Layout(tab, nursery)
                nursery.start_soon(tab.paint, layout.render, deliver)
                async for text in connection.iter_text():
                    request = msgspec.json.decode(text, type=_Request)
                    work: Action = partial(layout.handler(request.name), **request.detail)
                    if request.delivery:
                        work = partial(self._app.deliveries.take, request.delivery, work)
                    await self._app.nursery.start(tab.answer, request.id, work)
                nursery.cancel_scope.cancel()
        finally:
            self._app.tabs.remove(tab)
            tab.close()


def _joined(pieces: Iterator[str]) -> Iterator[str]:
    """Each piece that is streamed costs a switch of threads, and a template's are tiny."""
    while some := [*islice(pieces, 1000)]:
        yield "".join(some)


def _security_headers(host: str, frame_ancestors: Sequence[str]) -> dict[bytes, bytes]:
    policy = {
        "default-src": "'none'",
        "script-src": "'self'",
        "style-src": "'self'",
        "img-src": "'self' data:",
        "connect-src": f"'self' ws://{host}",
        "base-uri": "'none'",
        "form-action": "'none'",
        "frame-ancestors": " ".join(frame_ancestors) or "'none'",
    }
    headers = {
        "content-security-policy": "; ".join(map(" ".join, policy.items())),
        "cross-origin-opener-policy": "same-origin",
        "cross-origin-resource-policy": "cross-origin" if frame_ancestors else "same-origin",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
        "x-dns-prefetch-control": "off",
        "cache-control": "no-store",
    }
    return {name.encode(): value.encode() for name, value in headers.items()}
