"""The head of a request to the proxy, and what is sent on in its place.

The listener adds two things to HTTP (actors/supervisor/ports.py). A first line `triode TOKEN` names
the command for a client that sends no password. The method `PLAIN` is `CONNECT` for a client that
knows of no proxy.
"""

import base64
import re
from urllib.parse import urlsplit

from msgspec import Struct

from triode.pipeline.hosts import is_host, plain_host

_REASONS = {
    400: "Bad Request",
    403: "Forbidden",
    407: "Proxy Authentication Required",
    502: "Bad Gateway",
}
_TUNNELS = ("CONNECT", "PLAIN")
# `host` is rewritten, so that a request cannot name one host to us and another to the server.
_NOT_PASSED_ON = ("proxy-authorization", "proxy-connection", "connection", "keep-alive", "host")
# Stricter than servers are, so that none of them can read a head in another way.
_HEAD = re.compile(rb"[A-Z-]+ [!-~\x80-\xff]+ HTTP/1\.[01](\r\n[!-9;-~]+:[^\r\n\0]*)*")


class BadRequest(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ProxyRequest(Struct, frozen=True, kw_only=True):
    method: str
    host: str
    port: int
    path: str
    version: str
    token: str
    headers: list[tuple[str, str]]

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == 80 and not self.is_tunnel else f"{host}:{self.port}"

    @property
    def is_tunnel(self) -> bool:
        return self.method in _TUNNELS

    def for_server(self) -> bytes:
        upgrade = any(name.lower() == "upgrade" for name, _ in self.headers)
        return self._head(self.path, [f"Connection: {'upgrade' if upgrade else 'close'}"])

    def for_proxy(self, credentials: str | None) -> bytes:
        added = [f"Proxy-Authorization: Basic {credentials}"] if credentials else []
        if self.is_tunnel:
            return self._head(self.authority, added)
        # One request for each connection, since the next could be meant for another host.
        return self._head(f"http://{self.authority}{self.path}", [*added, "Connection: close"])

    def _head(self, target: str, added: list[str]) -> bytes:
        first = [f"{self.method} {target} {self.version}", f"Host: {self.authority}"]
        kept = (
            f"{name}:{value}" for name, value in self.headers if name.lower() not in _NOT_PASSED_ON
        )
        return "\r\n".join([*first, *kept, *added, "", ""]).encode("latin-1")


def parse_request(head: bytes) -> ProxyRequest:
    introduction = re.match(rb"triode (\w+)\r\n", head)
    head = head[introduction.end() :] if introduction else head
    first, *lines = head.decode("latin-1").split("\r\n")
    try:
        if not _HEAD.fullmatch(head):
            raise ValueError
        method, target, version = first.split(" ")
        url = urlsplit(f"//{target}" if method in _TUNNELS else target)
        host, port = plain_host(url.hostname or ""), url.port or 80
        headers = [(name, value) for name, value in (line.split(":", 1) for line in lines)]
        token = introduction[1].decode() if introduction else _token(headers)
    except ValueError:
        raise BadRequest(400, "This is not an HTTP proxy request.") from None
    if not is_host(host) or (method not in _TUNNELS and url.scheme != "http"):
        raise BadRequest(400, "Ask for an http:// address, or CONNECT to a host.")
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    return ProxyRequest(
        method=method,
        host=host,
        port=port,
        path=path,
        version=version,
        token=token,
        headers=headers,
    )


def refusal(status: int, message: str) -> bytes:
    body = f"{message}\n"
    challenge = 'Proxy-Authenticate: Basic realm="triode"\r\n' * (status == 407)
    return (
        f"HTTP/1.1 {status} {_REASONS[status]}\r\nX-Proxy-Error: {message}\r\n{challenge}"
        f"Content-Type: text/plain\r\nContent-Length: {len(body.encode())}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()


def _token(headers: list[tuple[str, str]]) -> str:
    for name, value in headers:
        if name.lower() == "proxy-authorization":
            return base64.b64decode(value.strip().partition(" ")[2]).decode().partition(":")[2]
    return ""
