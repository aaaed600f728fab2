"""Requests with which a client reads, changes, watches and searches files."""

import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import trio

from triode.actors.server.connection import Connection, Handler, Handlers
from triode.actors.system import last_change
from triode.actors.system.faults import start_contained
from triode.actors.system.files import checked_path, replace_file, resolved
from triode.actors.system.git import list_files
from triode.actors.system.trees import make_folder, remove_tree, walk
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.file_search import MAX_MATCHES, FileFinder, matched_letters
from triode.pipeline.paths import is_within
from triode.pipeline.protocol import files
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.jsonrpc import MAX_MESSAGE_BYTES
from triode.pipeline.protocol.requests import Page
from triode.pipeline.protocol.settings import FilesList

_MAX_FILE_BYTES = MAX_MESSAGE_BYTES // 2  # Base64 makes it a third larger.
_MAX_WATCHES, _WATCH_SECONDS = 128, 0.5
_LISTING_SECONDS = 10  # A search uses one listing while the user types a name.


def read_file(caller: Caller, request: files.ReadFile) -> files.FileContent:
    with _regular(_absolute(request.path)).open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise TriodeError(f"{request.path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    return files.FileContent(data)


def write_file(caller: Caller, request: files.WriteFile) -> Empty:
    if exists := (path := _absolute(request.path)).exists():
        _regular(path).open("ab").close()  # A rename would replace even a read-only file.
    replace_file(path, request.data_base64, private=False)
    if not exists and caller.umask is not None:
        path.chmod(0o666 & ~caller.umask)
    return Empty()


def create_directory(caller: Caller, request: files.CreateDirectory) -> Empty:
    create = make_folder if request.recursive else os.mkdir
    create(_absolute(request.path), 0o777 & ~(caller.umask or 0))
    return Empty()


def get_metadata(caller: Caller, request: files.GetMetadata) -> files.Metadata:
    path = _absolute(request.path)
    status = path.stat() if path.exists() else path.lstat()
    is_file = stat.S_ISREG(status.st_mode)
    return files.Metadata(
        is_directory=stat.S_ISDIR(status.st_mode),
        is_file=is_file,
        is_symlink=path.is_symlink(),
        created_at_ms=int(getattr(status, "st_birthtime", 0) * 1000),
        modified_at_ms=status.st_mtime_ns // 10**6,
        size_bytes=status.st_size if is_file else None,
    )


def read_directory(caller: Caller, request: files.ReadDirectory) -> files.Entries:
    paths = sorted(_absolute(request.path).iterdir())
    return files.Entries(
        tuple(files.Entry(p.name, os.path.isdir(p), os.path.isfile(p)) for p in paths)
    )


def remove(caller: Caller, request: files.Remove) -> Empty:
    path = _absolute(request.path)
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=request.force)
    elif not request.recursive:
        path.rmdir()
    elif any(is_within(resolved(home), resolved(path)) for home in (caller.user_home, caller.home)):
        raise TriodeError(f"{path} holds your home or triode's, so it is not removed.")
    else:
        remove_tree(resolved(path))
        if path.exists():
            raise TriodeError(f"Some of what is in {path} could not be removed.")
    return Empty()


def copy(caller: Caller, request: files.Copy) -> Empty:
    source, target = _absolute(request.source_path), _absolute(request.destination_path)
    if source.is_symlink() or not source.is_dir():
        _copy_one(source, target)
        return Empty()
    if not request.recursive:
        raise TriodeError(f"{source} is a folder, so copying it needs `recursive`.")
    if is_within(resolved(target), resolved(source)):
        raise TriodeError(f"{source} cannot be copied into itself.")
    os.listdir(source)  # The walk would pass over an unreadable folder, and this raises for one.
    for parent, folders, names in walk(source):
        inside = make_folder(target / Path(parent).relative_to(source))
        for path in (Path(parent, name) for name in (*folders, *names)):
            if path.is_dir() and not path.is_symlink():
                os.listdir(path)
            else:
                _copy_one(path, inside / path.name)
    return Empty()


async def watch(connection: Connection, request: files.Watch) -> files.Watched:
    """It polls, which works on every system and file system, and for a path that is missing."""
    path, name = resolved(_absolute(request.path)), request.watch_id
    if name in connection.watches:
        raise TriodeError(f"the watchId {name} is in use")
    if len(connection.watches) >= _MAX_WATCHES:
        raise TriodeError(f"a client may have {_MAX_WATCHES} watches at most")
    scope = connection.watches[name] = trio.CancelScope()

    async def follow(before: dict[str, object]) -> None:
        with scope:
            while True:
                await trio.sleep(_WATCH_SECONDS)
                now = await trio.to_thread.run_sync(_states, path, abandon_on_cancel=True)
                if changed := {path for path, _ in before.items() ^ now.items()}:
                    connection.deliver(files.Changed(name, tuple(sorted(changed))))
                before = now

    first = await trio.to_thread.run_sync(_states, path)
    start_contained(connection.server.handlers, "Watching files", partial(follow, first))
    return files.Watched(str(path))


async def unwatch(connection: Connection, request: files.Unwatch) -> Empty:
    if scope := connection.watches.pop(request.watch_id, None):
        scope.cancel()
    return Empty()


async def search(connection: Connection, request: files.FuzzyFileSearch) -> files.FoundFiles:
    found: list[files.FoundFile] = []
    async with connection.searching:  # Keys that come while a folder is listed share that listing.
        recent = time.monotonic() - _LISTING_SECONDS
        kept = {root: each for root, each in connection.finders.items() if each[0] > recent}
        connection.finders = kept if request.query else {}
        for root in dict.fromkeys(request.roots):
            if root not in connection.finders:
                paths = await list_files(connection.settings(root))
                finder = await trio.to_thread.run_sync(FileFinder, paths)
                connection.finders[root] = time.monotonic(), finder
            paths = tuple(connection.finders[root][1].find(request.query))
            found += (_found(root, path, rank, request.query) for rank, path in enumerate(paths))
    return files.FoundFiles(tuple(sorted(found, key=lambda file: -file.score)[:MAX_MATCHES]))


async def list_all(connection: Connection, request: FilesList) -> Page[str]:
    return Page(await list_files(connection.settings(request.cwd)))


def _found(root: str, path: str, rank: int, query: str) -> files.FoundFile:
    bare = path.removesuffix("/")
    letters = matched_letters(query.removesuffix("/"), bare)
    name, score = os.path.basename(bare), MAX_MATCHES - rank
    return files.FoundFile(
        root, bare, name, "file" if bare == path else "directory", score, letters
    )


def _states(path: Path) -> dict[str, object]:
    states: dict[str, object] = {}
    with suppress(OSError):
        for each in path.iterdir() if path.is_dir() else [path]:
            with suppress(OSError):
                status = each.lstat()
                states[str(each)] = (status.st_ino, status.st_size, last_change(status))
    return states


def _copy_one(source: Path, target: Path) -> None:
    if target.exists():
        _regular(target)
    shutil.copy2(source if source.is_symlink() else _regular(source), target, follow_symlinks=False)


def _absolute(path: str) -> Path:
    if not os.path.isabs(checked_path(path)):
        raise TriodeError(f"The path {path!r} is not absolute.")
    return Path(path)


def _regular(path: Path) -> Path:
    """Opening a pipe or a device could wait for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise TriodeError(f"{path} is not a regular file.")
    return path


def _in_thread(work: Callable[[Caller, Any], object]) -> Handler:
    async def handle(connection: Connection, request: Any) -> object:
        try:
            return await trio.to_thread.run_sync(work, connection.caller, request)
        except shutil.SameFileError:
            raise TriodeError("A file cannot be copied onto itself.") from None

    return handle


HANDLERS: Handlers = {
    files.ReadFile: _in_thread(read_file),
    files.WriteFile: _in_thread(write_file),
    files.CreateDirectory: _in_thread(create_directory),
    files.GetMetadata: _in_thread(get_metadata),
    files.ReadDirectory: _in_thread(read_directory),
    files.Remove: _in_thread(remove),
    files.Copy: _in_thread(copy),
    files.Watch: watch,
    files.Unwatch: unwatch,
    files.FuzzyFileSearch: search,
    FilesList: list_all,
}
