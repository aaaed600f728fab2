"""The port on which `triode app` listens from one run to the next."""

from pathlib import Path

from triode.actors.system.files import read_text
from triode.pipeline.protocol.address import server_folder


def app_port_file(home: Path) -> Path:
    return server_folder(home) / "app-port"


def app_port(home: Path) -> int | None:
    """A job's server must never get it, since its pages could then read the app's drafts."""
    text = (read_text(app_port_file(home)) or "").strip()
    return int(text) if text.isdecimal() and 0 < int(text) < 2**16 else None
