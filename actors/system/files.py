"""Resolves paths, and reads and writes shared files so that a crash or a race loses nothing."""

import os
import re
import stat
import sys
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from triode.actors.system import fs, lock
from triode.actors.system.trees import make_folder
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_within

MAX_PATH = 4096

# Left to choose among all code pages, the library often misreads a short Western text. It takes
# "utf_16" only with a BOM. Nearly any bytes are valid UTF-16, so without one NULs must show it.
_WITHOUT_NULS, _WITH_NULS = ["cp1252", "utf_16"], ["utf_16", "utf_16_le", "utf_16_be"]
# A device, a stream of another file, or a name that Windows would take for a shorter one.
_NOT_ON_WINDOWS = (
    r'(?i)^(con|prn|aux|nul|con(in|out)\$|(com|lpt)[1-9¹²³]) *(\.|$)|[<>:"|\1-\37]|[. ]$'
)
_HOMEBREW = ("/opt/homebrew", "/usr/local", "/usr/local/Homebrew", "/home/linuxbrew/.linuxbrew")


def resolved(path: str | Path) -> Path:
    """Like `os.path.realpath`, which calls itself for each link and so fails on a long chain.

    A loop of links stays in the result with all that follows it, so opening that fails.
    """
    if sys.platform == "win32":  # This also gives each name its true letter case and long form.
        # With the prefix for long paths, which `realpath` keeps, it would lie in no known folder.
        plain = os.path.normpath(path).replace("\\\\?\\UNC\\", "\\\\", 1)
        has_prefix = plain.startswith("\\\\?\\") and plain[5:6] == ":"
        return Path(os.path.realpath(plain[4:] if has_prefix else plain))
    path = os.fspath(path)
    real = "" if path.startswith("/") else os.getcwd().rstrip("/")
    # The names still to resolve, last first. A tuple marks where that link's target ends.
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
    """Refuses a path that no file can have, before any work is spent on it."""
    if len(path) > MAX_PATH:
        raise TriodeError(f"The path {path[:60]}... is longer than {MAX_PATH:,} characters.")
    if "\0" in path:
        raise TriodeError(f"The path {path!r} holds a NUL character, which no file's name can.")
    if sys.platform == "win32":
        for name in re.split(r"[\\/]", os.path.splitdrive(path)[1]):
            if name not in (".", "..") and re.search(_NOT_ON_WINDOWS, name):
                raise TriodeError(f"Windows does not allow a file or folder named {name!r}.")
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
    if sys.platform == "win32":
        # Merely looking at a network path would send the user's credentials to that machine.
        drive = Path(path).drive.lower()
        if drive.startswith("\\") and drive not in (cwd.drive.lower(), user_home.drive.lower()):
            raise TriodeError(f"{path} is a device or a network path. Map it to a drive letter.")
    return resolved(user_home.joinpath(*parts[1:]) if parts[:1] == ("~",) else cwd / path)


def as_spelled_on_disk(path: Path) -> Path:
    """`path`, or else the one existing path that looks the same.

    macOS names screenshots with narrow spaces, curly apostrophes and decomposed accents, which
    people and models retype in their plain forms.
    """

    def plain(name: str) -> str:
        return unicodedata.normalize("NFKC", name).replace("’", "'")

    found = Path()
    for name in path.parts:
        alike = [name] if os.path.lexists(found / name) else []
        with suppress(OSError, ValueError):
            alike = alike or [other for other in os.listdir(found) if plain(other) == plain(name)]
        if len(alike) != 1:
            return path
        found /= alike[0]
    return found


def is_in_checkout(path: Path, user_home: Path) -> bool:
    """Whether a git repository holds `path`, other than one that installs the user's own tools."""
    for folder in (path, *path.parents):
        is_tool = folder.parent == user_home and folder.name.startswith(".")  # Such as ~/.pyenv.
        if is_within(user_home, folder) or is_tool or str(folder) in _HOMEBREW:
            return False
        if os.path.lexists(folder / ".git"):
            return True
    return False


def private_folder(path: Path) -> Path:
    """Create `path` and its missing parents for their owner alone."""
    return make_folder(path, 0o700)


def open_private(path: Path | str, mode: Literal["wb", "xb", "ab"] = "wb") -> BinaryIO:
    """A file that this creates is for its owner alone."""
    return open(path, mode, opener=partial(fs.open, mode=0o600))


def read_text(path: Path, max_bytes: int = 2**20) -> str | None:
    """The text of a small file, or None if there is none. It keeps line ends and drops a BOM."""
    try:
        return None if (data := _read(path, max_bytes)) is None else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise TriodeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_prose(path: Path, max_bytes: int = 2**20) -> str | None:
    """Like `read_text`, for instructions to the model, which may be in Windows' encodings too."""
    if (data := _read(path, max_bytes)) is None:
        return None
    # Loading the library would slow every start. Text with NULs is UTF-16, even if valid as UTF-8.
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    from charset_normalizer import from_bytes

    encodings = _WITH_NULS if b"\0" in data else _WITHOUT_NULS
    if (text := from_bytes(data, cp_isolation=encodings).best()) is None:
        raise TriodeError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return str(text)


def _read(path: Path, max_bytes: int) -> bytes | None:
    try:
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise TriodeError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise TriodeError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise TriodeError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return data


def replace_file(
    path: Path,
    data: bytes | Iterable[bytes],
    *,
    private: bool = True,
    sync: bool = True,
    mtime: float | None = None,
) -> None:
    """Writes a file atomically: readers see the old content or the new.

    A symbolic link is followed, and an existing file keeps its mode. A new file is for its owner
    alone, or follows the umask if it is not `private`. Without `sync` the content survives a killed
    process, but perhaps not a power cut.
    """
    target = resolved(path)
    temporary = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
    try:
        opener = partial(fs.open, mode=0o600 if private else 0o666)
        with open(temporary, "xb", opener=opener) as file:
            with suppress(FileNotFoundError):
                fs.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            if mtime is not None:
                fs.utime(file.fileno(), ns=(round(mtime * 1e9),) * 2)
            if sync:
                os.fsync(file.fileno())
        fs.rename(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    if sync:
        sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """A power cut can lose a new name in a folder, even that of a file that was synced."""
    with suppress(OSError):  # Some file systems cannot sync a folder.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Block until no other process or thread holds `path`. The lock dies with its holder."""
    with open_lock(path) as file:
        lock(file, wait=True)
        yield


def open_lock(path: Path) -> BinaryIO:
    """The file to lock for `path`. It lies beside it, since each write replaces `path` itself."""
    return open_private(private_folder(path.parent) / f".{path.name}.lock", "ab")


def update_text(path: Path, change: Callable[[str], str]) -> None:
    """Changes a small file under its lock, and keeps its BOM. A missing file reads as empty."""
    try:
        with locked(path):
            before = read_text(path) or ""
            if (after := change(before)) != before:
                has_bom = (_read(path, 2**20) or b"").startswith(BOM_UTF8)
                replace_file(path, after.encode("utf-8-sig" if has_bom else "utf-8"))
    except OSError as error:
        raise TriodeError(f"Cannot write {path}: {error.strerror}.") from None
