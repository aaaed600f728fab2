"""HTTP to a provider, on httpx. It follows no redirects, so a key stays with its host."""

import ssl
import time
from contextlib import aclosing, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import httpx
import trio
from socksio import SOCKSError

from triode.pipeline.errors import TriodeError
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.wire import faults
from triode.pipeline.wire.faults import Fault
from triode.pipeline.wire.parser import EventSplitter
from triode.pipeline.wire.payload import decode_leniently, encode

# Reading never waits for the consumer, so these limit what a response can pile up.
MAX_RESPONSE_BYTES = 256 * 2**20
MAX_EVENTS = 1_000_000
CONNECT_SECONDS = 15
# Long enough to outlast most tool calls, so that the next step needs no new handshake.
_KEEP_ALIVE_SECONDS = 90
_MAX_ERROR_BYTES = 2**16
_JSON = {"content-type": "application/json"}
_FORM = {"content-type": "application/x-www-form-urlencoded"}
_NETWORK_ERRORS = (httpx.TransportError, SOCKSError, OSError)


class ResponseBuffer:
    """Where a transport leaves a response's events for the task that parses them.

    Unlike a channel, it hands over all that has arrived in one step.
    """

    def __init__(self) -> None:
        self.request_sent = trio.Event()
        self.closed = False
        self.fault: Fault | None = None
        self.headers: dict[str, str] = {}
        self._payloads: list[bytes] = []
        self._size = 0
        self._count = 0
        self._changed = trio.Event()

    def put(self, payloads: list[bytes], size: int = 0) -> None:
        """With no payloads, this still shows that the server is alive."""
        if self.closed:
            return
        self._payloads += payloads
        self._count += len(payloads)
        self._size += size
        self._changed.set()
        if self._size > MAX_RESPONSE_BYTES:
            limit = MAX_RESPONSE_BYTES >> 20
            self.close(Fault("server", f"The response is larger than the limit of {limit} MB."))
        elif self._count > MAX_EVENTS:
            self.close(Fault("server", f"The response has more than {MAX_EVENTS:,} events."))

    def close(self, fault: Fault | None = None) -> None:
        if not self.closed:
            self.closed, self.fault = True, fault
            self._changed.set()

    async def take(self, deadline: float) -> list[bytes] | None:
        """None if nothing at all has come by the deadline."""
        if not self._changed.is_set():
            with trio.move_on_at(deadline):
                await self._changed.wait()
        if not self._changed.is_set():
            return None
        if not self.closed:
            self._changed = trio.Event()
        payloads, self._payloads = self._payloads, []
        return payloads


class HttpClient:
    """An HTTP client for one endpoint.

    Each session has its own, since a shared pool does quadratic work on every request.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._urls: dict[str, httpx.URL] = {}  # By path, since parsing one is slow.
        context = tls_context(endpoint)
        # The transport is used without httpx's client, which would add cookies and redirects. Its
        # responses also refer to themselves, which keeps each request's body until a collection.
        self._transport = httpx.AsyncHTTPTransport(
            verify=context,
            proxy=proxy_at(endpoint.proxy, context),
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
        )

    async def aclose(self) -> None:
        with trio.move_on_after(1, shield=True):
            await self._transport.aclose()

    async def stream(
        self, path: str, headers: dict[str, str], body: bytes, buffer: ResponseBuffer
    ) -> None:
        """Posts the body, puts the response's events in `buffer`, and closes that."""
        steps: list[str] = []

        async def on_step(step: str, details: object) -> None:
            steps.append(step)
            if step.endswith(".send_request_body.complete"):
                buffer.request_sent.set()

        headers = {"accept": "text/event-stream"} | headers
        request = self._request(path, headers, body, trace=on_step)
        while not buffer.closed:
            steps.clear()
            response = None
            try:
                response = await self._transport.handle_async_request(request)
                async with aclosing(response):
                    buffer.close(await _receive(response, buffer))
            except _NETWORK_ERRORS as error:
                # A server may close an idle connection just as it is reused. That is no failure.
                reused = steps and not any(".connect_tcp." in step for step in steps)
                if response or not reused:
                    buffer.close(self._network_fault(error))

    async def request_json(
        self,
        path: str,
        headers: dict[str, str],
        post: Any = None,
        form: dict[str, str] | None = None,
    ) -> Any | Fault:
        """The JSON that answers a GET, or a POST of the JSON `post` or of a `form`."""
        if form is None:
            request = self._request(path, headers, None if post is None else encode(post))
        else:
            request = self._request(path, headers | _FORM, urlencode(form).encode())
        try:
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                body = await read_up_to(response, MAX_RESPONSE_BYTES)
        except _NETWORK_ERRORS as error:
            return self._network_fault(error)
        if response.status_code == 200:
            with suppress(ValueError, RecursionError):
                return decode_leniently(body) if body or form is None else None
        return _fault_from(response, body)

    def _request(
        self, path: str, headers: dict[str, str], body: bytes | None, **extensions: object
    ) -> httpx.Request:
        # Uncompressed, a response's size can be limited as it arrives.
        usual = {"accept-encoding": "identity"} | (_JSON if body else {})
        return httpx.Request(
            "GET" if body is None else "POST",
            self._url(path),
            headers=usual | headers,
            content=body,
            extensions={"timeout": {"connect": CONNECT_SECONDS}, **extensions},
        )

    def _url(self, path: str) -> httpx.URL:
        if path not in self._urls:
            try:
                self._urls[path] = httpx.URL(self._endpoint.url(path))
            except httpx.InvalidURL as error:
                raise TriodeError(f"The provider's base_url cannot be used: {error}") from None
        return self._urls[path]

    def _network_fault(self, error: BaseException) -> Fault:
        cause = _root_cause(error)
        reason = getattr(cause, "strerror", None) or str(cause) or type(error).__name__
        place = self._endpoint.origin + (" through the proxy" if self._endpoint.proxy else "")
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = cause.verify_message.rstrip(".")
            fix = "For a private authority, set the provider's ca_file or SSL_CERT_FILE."
            return Fault("connection", f"{place} is not trusted: {why}. {fix}")
        if isinstance(error, httpx.ConnectTimeout):
            return faults.dropped(f"Cannot reach {place} within {CONNECT_SECONDS} s.")
        if isinstance(error, httpx.ConnectError | httpx.ProxyError | SOCKSError):
            return faults.dropped(f"Cannot reach {place}: {reason}.")
        return faults.dropped()


def tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    if not any(url and url.startswith("https") for url in (endpoint.origin, endpoint.proxy)):
        return _empty_context()
    return trusting(endpoint.provider.ca_file, endpoint.ca_file, endpoint.ca_folder)


@cache
def trusting(extra_file: str | None, file: str | None, folder: str | None) -> ssl.SSLContext:
    """A context that trusts these certificates. It is cached, since loading them is slow."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not file and not folder:
        file, folder = _system_roots()
    if folder:
        context.load_verify_locations(capath=folder)
    for path in filter(None, (file, extra_file)):
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise TriodeError(f"Cannot load the certificates in {path}: {error}") from None
    return context


@cache
def _empty_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _system_roots() -> tuple[str | None, str | None]:
    """Prefers a hashed folder to a bundle, since it is read one certificate at a time."""
    paths = ssl.get_default_verify_paths()
    if any(Path(paths.openssl_capath).glob("*.0")):
        return None, paths.openssl_capath
    if Path(paths.openssl_cafile).is_file():
        return paths.openssl_cafile, None
    import certifi

    return certifi.where(), None


def proxy_at(address: str | None, context: ssl.SSLContext) -> httpx.Proxy | None:
    if address is None:
        return None
    with suppress(ValueError, httpx.InvalidURL):  # Their messages may quote a password.
        return httpx.Proxy(address, ssl_context=context if address.startswith("https:") else None)
    raise TriodeError(
        "HTTPS_PROXY, HTTP_PROXY and ALL_PROXY must be http://, https:// or socks5:// URLs."
    )


async def _receive(response: httpx.Response, buffer: ResponseBuffer) -> Fault | None:
    buffer.headers = dict(response.headers)
    content_type = buffer.headers.get("content-type", "")
    if response.status_code != 200 or "json" in content_type or "html" in content_type:
        return _fault_from(response, await read_up_to(response, _MAX_ERROR_BYTES))
    buffer.put([])
    splitter = EventSplitter()
    async for chunk in response.aiter_raw():
        buffer.put(splitter.feed(chunk), len(chunk))
    buffer.put(splitter.end())
    return None


async def read_up_to(response: httpx.Response, limit: int) -> bytes:
    """The raw body. It ends with the chunk that reaches `limit`."""
    body = bytearray()
    # Leaving by a cancel scope, unlike `break`, unwinds the library's generators.
    with trio.CancelScope() as enough:
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) >= limit:
                enough.cancel()
    return bytes(body)


def _fault_from(response: httpx.Response, body: bytes) -> Fault:
    headers = dict(response.headers)
    if 300 <= response.status_code < 400:
        place = headers.get("location", "").partition("?")[0]
        return Fault("request", f"The server redirects to {place}. Set base_url to match.")
    if response.status_code == 200 and b'"error"' not in body:
        return Fault("request", "The server does not answer as a model API does. Check base_url.")
    return faults.from_response(response.status_code, headers, body, time.time())


def _root_cause(error: BaseException) -> BaseException:
    while inner := (
        error.exceptions[0]
        if isinstance(error, BaseExceptionGroup)
        else error.__cause__ or error.__context__
    ):
        error = inner
    return error
