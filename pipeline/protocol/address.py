"""Where an app server listens."""

from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from triode.pipeline.errors import TriodeError


class WebAddress(Struct, frozen=True):
    host: str
    port: int
    tls: bool
    resource: str = "/"

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{'wss' if self.tls else 'ws'}://{self.authority}"


def server_folder(home: Path) -> Path:
    """It is inside triode's home, which no sandboxed command can see."""
    return home / "server"


def daemon_socket(home: Path) -> Path:
    return server_folder(home) / "socket"


def parse_address(text: str, home: Path) -> Path | WebAddress:
    if (path := text.removeprefix("unix://")) != text:
        return Path(path).absolute() if path else daemon_socket(home)
    try:
        url = urlsplit(text)
        if url.scheme not in ("ws", "wss") or not url.hostname or "@" in url.netloc:
            raise ValueError
        tls = url.scheme == "wss"
        port = (443 if tls else 80) if url.port is None else url.port
    except ValueError:
        raise TriodeError(
            f"{text!r} is not an address: use unix://[PATH], ws://HOST:PORT or wss://HOST:PORT."
        ) from None
    if not (tls or _is_loopback(url.hostname)):
        raise TriodeError(
            f"{text} is not on loopback, so its token and your code would travel in the clear. "
            "Use wss://, or forward a loopback port with ssh."
        )
    return WebAddress(url.hostname, port, tls, url.path or "/")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
