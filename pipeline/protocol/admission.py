"""Who may open a WebSocket, judged by the head of the HTTP request."""

from hmac import compare_digest
from http import HTTPStatus

import h11

MAX_HEAD_BYTES = 16 * 2**10
_HEALTH_CHECKS = (b"/readyz", b"/healthz")


def plain_answer(head: bytes, token: str | None) -> bytes | None:
    """The HTTP response to send in place of a WebSocket upgrade, or None to upgrade."""
    if (request := _request(head)) is None:
        return _response(HTTPStatus.BAD_REQUEST, "This is not an HTTP request.")
    headers = dict(request.headers)
    if b"origin" in headers:
        return _response(HTTPStatus.FORBIDDEN, "A web page may not connect.")
    if request.target in _HEALTH_CHECKS:
        return _response(HTTPStatus.OK, "Ready.")
    scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
    if token and not (scheme.lower() == b"bearer" and compare_digest(offered, token.encode())):
        return _response(HTTPStatus.UNAUTHORIZED, "The bearer token is missing or wrong.")
    if headers.get(b"upgrade", b"").lower() != b"websocket":
        return _response(HTTPStatus.UPGRADE_REQUIRED, "Connect with a WebSocket.")
    return None


def _request(head: bytes) -> h11.Request | None:
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(head[:MAX_HEAD_BYTES])
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError:
        return None
    return event if isinstance(event, h11.Request) else None


def _response(status: HTTPStatus, text: str) -> bytes:
    lines = [f"HTTP/1.1 {status.value} {status.phrase}", "Connection: close"]
    if status is HTTPStatus.UNAUTHORIZED:
        lines.append("WWW-Authenticate: Bearer")
    lines += ["Content-Type: text/plain", f"Content-Length: {len(text) + 1}"]
    return "\r\n".join([*lines, "", f"{text}\n"]).encode()
