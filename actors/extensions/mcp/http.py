"""Streamable HTTP, and the OAuth sign-in that a server may want."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth
from mcp.client.streamable_http import streamable_http_client

from triode.actors.providers.http import trusting
from triode.pipeline.config.schema import OAuth
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp import HttpRoute, Route
from triode.pipeline.models.endpoint import proxy_for
from triode.pipeline.protocol.jsonrpc import MAX_MESSAGE_BYTES

_OAUTH_SECONDS = 30


@asynccontextmanager
async def http_streams(
    route: HttpRoute, auth: oauth.UserAuth | None, on_status: Callable[[int], None]
) -> AsyncIterator[Any]:
    async def note(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            on_status(response.status_code)

    hooks = {"response": [note]}
    # Each call has its own time limit, which is suspended while the user answers a question.
    async with (
        _client(route, headers=route.headers, auth=auth, timeout=None, event_hooks=hooks) as client,
        streamable_http_client(
            route.url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


def stored_login(
    route: HttpRoute, handler: oauth.AuthorizationHandler | None = None
) -> oauth.UserAuth:
    """It refreshes tokens by itself. Without a `handler`, it never starts a sign-in."""
    client = route.oauth.client_id
    try:
        callback = _callback(route.oauth)
        settings = oauth.ServerSettings(
            scopes=route.scopes,
            resource=route.resource,
            redirect_uri=callback,
            allow_fixed_redirect_uri=bool(callback),
        )
        app = oauth.OAuthApp(
            "triode",
            store=oauth.FileOAuthStore(Path(route.home, "mcp"), encryption_key=None),
            authorization_handler=handler,
            server_settings={route.url: settings},
            client_metadata_url=route.oauth.client_metadata_url,
            steps=_KnownClient(client, route.oauth.client_secret) if client else None,
            http_client_factory=partial(_client, route, timeout=_OAUTH_SECONDS),
        )
        return app.auth(route.url, user_id="local")
    except ValueError as error:
        raise TriodeError(f"its address or OAuth settings are not valid: {error}") from None


def _callback(settings: OAuth) -> str | None:
    """Codex saves a loopback address without a port, which stands for any free one."""
    if not (settings.callback_url or settings.callback_port):
        return None
    url = urlsplit(settings.callback_url or "http://localhost/callback")
    port = "" if url.port is not None else f":{settings.callback_port or 0}"
    return url._replace(netloc=url.netloc + port).geturl()


class _KnownClient(oauth.OAuthSteps):
    """The settings name a client, but not its issuer, which only discovery finds."""

    def __init__(self, client_id: str, secret: str | None) -> None:
        self._id = client_id
        self._secret = secret

    async def get_client(
        self, ctx: oauth.StepContext, discovery: oauth.Discovery, scopes: Sequence[str], /
    ) -> oauth.RegisteredClient:
        issuer = discovery.authorization_server.issuer
        return oauth.RegisteredClient(issuer=issuer, client_id=self._id, client_secret=self._secret)


def _client(route: HttpRoute, **options: Any) -> httpx2.AsyncClient:
    """It follows the caller's variables, which under a daemon are not this process's."""
    env = route.env
    tls = trusting(None, env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR"))
    client = httpx2.AsyncClient(
        verify=tls, proxy=proxy_for(route.url, env), trust_env=False, **options
    )
    client.event_hooks["response"].append(_limit_body)
    return client


async def _limit_body(response: httpx2.Response) -> None:
    """The SDK limits the events of a stream, but reads any other body whole."""
    read = response.aiter_bytes

    async def limited(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        size = 0
        async with aclosing(read(chunk_size)) as chunks:
            async for chunk in chunks:
                if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                    raise httpx2.ReadError(f"a message may hold {MAX_MESSAGE_BYTES >> 20} MiB")
                yield chunk

    kind = response.headers.get("content-type", "").lower()
    if not (response.is_success and kind.startswith("text/event-stream")):
        response.aiter_bytes = limited  # type: ignore[method-assign,assignment]


def route_for_login(route: Route) -> HttpRoute:
    if not isinstance(route, HttpRoute) or route.has_token:
        raise TriodeError(
            f"{route.name} needs no sign-in: it is a local program, or has a token set."
        )
    return route


async def log_in(
    route: HttpRoute, show: Callable[[str], Awaitable[None]] | None = None, seconds: float = 300
) -> None:
    """`show` is given the page to visit. Without it, this machine's browser opens it."""
    authorize = partial(oauth.authorize_in_browser, open_url=show, timeout=seconds)
    with _explaining(f"Could not sign in to {route.name}"):
        await stored_login(route, authorize).authorize()


async def log_out(route: HttpRoute) -> bool:
    """Whether there was a sign-in. The server is asked to revoke it."""
    with _explaining(f"Could not sign out of {route.name}"):
        login = stored_login(route)
        tokens = await login.get_tokens()
        await login.delete_tokens()
    return tokens is not None


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except oauth.PreRegistrationRequiredError as error:
        raise TriodeError(
            f"{what}: {error.issuer} takes only registered clients. Register one there, "
            "and set the server's oauth.client_id, oauth.callback_url and any "
            "oauth.client_secret. If it takes a Client ID Metadata Document, set "
            "oauth.client_metadata_url instead."
        ) from None
    except oauth.OAuthError as error:
        raise TriodeError(f"{what}: {error}") from None
