"""Where a path really leads."""

import os
from pathlib import Path

from triode.pipeline.errors import TriodeError

MAX_PATH = 4096

_HOMEBREW = ("/opt/homebrew", "/usr/local", "/usr/local/Homebrew", "/home/linuxbrew/.linuxbrew")


def resolved(path: str | Path) -> Path:
    """Like `os.path.realpath`, which calls itself for each link and so fails on a long chain.

    A loop of links stays in the result with all that follows it, so opening that fails.
    """
    path = os.fspath(path)
    real = "" if path.startswith("/") else os.getcwd().rstrip("/")
    # The names to go, last first. A link stands, in a tuple, after the names of its target.
    rest: list[str | tuple[str]] = [*reversed(path.split("/"))]
    leads_to: dict[str, str | None] = {}  # None while the link is being followed.
    while rest:
        name = rest.pop()
        if isinstance(name, tuple):
            leads_to[name[0]] = real
        elif name == "..":
            real = real.rpartition("/")[0]
        elif name not in ("", "."):
            entry = f"{real}/{name}"
            if entry in leads_to:
                if (known := leads_to[entry]) is None:
                    return Path(entry, *(n for n in reversed(rest) if isinstance(n, str)))
                real = known
                continue
            try:
                target = os.readlink(entry)
            except OSError:
                real = entry
            else:
                leads_to[entry] = None
                rest += [(entry,), *reversed(target.split("/"))]
                real = "" if target.startswith("/") else real
    return Path(real or "/")


def checked_path(path: str) -> str:
    """Refuses what no file can be called, before any work is spent on it."""
    if len(path) > MAX_PATH:
        raise TriodeError(f"The path {path[:60]}... is longer than {MAX_PATH:,} characters.")
    if "\0" in path:
        raise TriodeError(f"The path {path!r} holds a NUL character, which no file's name can.")
    try:
        os.fsencode(path)
    except UnicodeEncodeError as error:
        fix = "" if error.encoding == "utf-8" else " Start Python with `-X utf8`."
        raise TriodeError(
            f"The path {path!r} cannot be written in {error.encoding}.{fix}"
        ) from None
    return path


def located(path: str | Path, cwd: Path, user_home: Path) -> Path:
    """Where a path that a user or model wrote leads."""
    parts = Path(checked_path(str(path))).parts
    return resolved(user_home.joinpath(*parts[1:]) if parts[:1] == ("~",) else cwd / path)


def is_in_checkout(path: Path, user_home: Path) -> bool:
    """Whether a git repository holds `path`, other than one that installs the user's own tools."""
    for folder in (path, *path.parents):
        is_tool = folder.parent == user_home and folder.name.startswith(".")  # Such as ~/.pyenv.
        if user_home.is_relative_to(folder) or is_tool or str(folder) in _HOMEBREW:
            return False
        if os.path.lexists(folder / ".git"):
            return True
    return False
