"""The requests of `web_fetch` and `web_search`. None carries a cookie."""

import zlib
from collections.abc import Mapping
from contextlib import aclosing
from functools import partial

import httpx
import trio
from socksio import SOCKSError

from triode.actors.providers.http import proxy_at, read_up_to, trusting
from triode.actors.sandbox.network import EVERYWHERE
from triode.actors.sandbox.route import Route
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call
from triode.pipeline import web
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hosts import Hosts, plain_host
from triode.pipeline.models.endpoint import proxy_for
from triode.pipeline.protocol.items import CommandAction, CommandExecution
from triode.pipeline.sandbox.proxy_requests import BadRequest, ProxyRequest
from triode.pipeline.sandbox.registries import Registries
from triode.pipeline.transcript.records import ConnectionRecord
from triode.version import __version__

MAX_BYTES = 2 * 2**20
_MAX_REDIRECTS = 10
_SECONDS = 30
_HEADERS = {
    "user-agent": f"triode/{__version__}",
    "accept": "text/markdown, text/html;q=0.9, */*;q=0.8",
    "accept-encoding": "gzip",
}


async def fetch_text(call: Call, address: str) -> str:
    """Follows redirects, and applies the network policy to each host on the way."""
    url = first = _web_url(address)
    for _ in range(_MAX_REDIRECTS + 1):
        response, body = await _get(url, await _admitted(call, url), call.settings.caller.env)
        if not response.has_redirect_location:
            break
        url = _web_url(response.headers["location"], url)
    else:
        raise TriodeError(f"{first} redirects more than {_MAX_REDIRECTS} times.")
    if not response.is_success:
        raise TriodeError(f"{url} answered {response.status_code} {response.reason_phrase}.")
    convert = partial(web.as_markdown, body, response.headers.get("content-type", ""), str(url))
    text = await trio.to_thread.run_sync(convert, abandon_on_cancel=True)
    moved = f"[redirected to {url}]\n" * (url != first)
    cut = f"\n[the rest is over the limit of {MAX_BYTES >> 20} MB]" * (len(body) >= MAX_BYTES)
    return moved + (text or "The page has no text. It may need JavaScript.") + cut


async def search(settings: Settings, query: str) -> str:
    """The user chose this service, so the network policy does not apply to it."""
    service, env = settings.config.search_service, settings.caller.env
    assert service
    asked = web.search_request(service, query, env)
    request = httpx.Request(
        "POST" if asked.json else "GET",
        _web_url(asked.url).copy_merge_params(asked.params),
        headers=_HEADERS | {"accept": "application/json"} | asked.headers,
        json=asked.json,
    )
    response, body = await _send(request, proxy_for(str(request.url), env), env)
    if not response.is_success:
        raise TriodeError(f"The search service answered {response.status_code}.")
    return web.search_results(body)


def _web_url(address: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = base.join(address) if base else httpx.URL(address.strip())
    except httpx.InvalidURL as error:
        raise TriodeError(f"{address[:200]!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 2**16:
        raise TriodeError(f"{address[:200]!r} is not an http:// or https:// URL.")
    return url


async def _admitted(call: Call, url: httpx.URL) -> list[str]:
    """The addresses at which the host may be reached. The user is asked if it is not allowed."""
    permissions, action = call.permissions, f"web_fetch {url}"
    hosts = permissions.hosts
    if permissions.open_network or not permissions.confined:
        hosts = Hosts(allow=EVERYWHERE.allow, deny=hosts.deny)
    item = CommandExecution(call.id, action, str(call.cwd), (CommandAction(action),))
    refusals: dict[str, str] = {}
    route = Route(hosts, Registries(), None, partial(call.approvals.allows, item, refusals), None)
    is_secure = url.scheme == "https"
    host, port = plain_host(url.raw_host.decode()), url.port or (443 if is_secure else 80)
    method = "CONNECT" if is_secure else "GET"
    request = ProxyRequest(
        method=method, host=host, port=port, path="/", version="", token="", headers=[]
    )
    try:
        addresses = await route.admit(request)
    except BadRequest as refusal:
        await call.journal.record(ConnectionRecord(call.id, host, port, False))
        raise Declined(next(iter(refusals.values()), str(refusal))) from None
    await call.journal.record(ConnectionRecord(call.id, host, port, True))
    return addresses


async def _get(
    url: httpx.URL, addresses: list[str], env: Mapping[str, str]
) -> tuple[httpx.Response, bytes]:
    if proxy := proxy_for(str(url), env):
        return await _send(httpx.Request("GET", url, headers=_HEADERS), proxy, env)
    failure = TriodeError(f"Cannot find the host {url.host}.")
    for address in addresses:  # Another look-up might give an address that was not judged.
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers=_HEADERS | {"host": url.netloc.decode()},
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        try:
            return await _send(request, None, env)
        except TriodeError as error:
            failure = error
    raise failure


async def _send(
    request: httpx.Request, proxy: str | None, env: Mapping[str, str]
) -> tuple[httpx.Response, bytes]:
    """The response, and at most `MAX_BYTES` of its body, however well that is compressed."""
    context = trusting(None, env.get("SSL_CERT_FILE") or None, env.get("SSL_CERT_DIR") or None)
    request.extensions["timeout"] = {"connect": _SECONDS / 3}
    host = request.headers["host"]
    try:
        with trio.fail_after(_SECONDS):
            async with (
                httpx.AsyncHTTPTransport(context, proxy=proxy_at(proxy, context)) as transport,
                aclosing(await transport.handle_async_request(request)) as response,
            ):
                body = await read_up_to(response, MAX_BYTES)
        if "gzip" in response.headers.get("content-encoding", ""):
            return response, zlib.decompressobj(wbits=31).decompress(body, MAX_BYTES)
    except trio.TooSlowError:
        raise TriodeError(f"{host} took over {_SECONDS} seconds.") from None
    except (httpx.TransportError, SOCKSError, OSError, zlib.error) as error:
        raise TriodeError(f"Cannot read from {host}: {error or type(error).__name__}") from None
    return response, body[:MAX_BYTES]
