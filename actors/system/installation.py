"""Keeps a running process on the code that it started with, even if triode is reinstalled.

Most modules are imported when they are first needed. After a reinstall, such an import would put
a new module beside old ones. So a long-lived process reads all the source into memory, and
imports from there whatever has changed on disk.
"""

import binascii
import marshal
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[2])
# Short commands end before this, and so pay nothing.
_LASTING_SECONDS = 0.5
_FROM_MEMORY = """\
import binascii, marshal, sys, zlib
from importlib.machinery import ModuleSpec
kept = marshal.loads(zlib.decompress(binascii.a2b_base64({packed!a})))
class Loader:
    def find_spec(name, *_):
        return ModuleSpec(name, Loader, is_package=True) if name.startswith("triode") else None
    def create_module(spec):
        return None
    def exec_module(module, sources=kept):
        exec(sources.get(module.__name__, ""), vars(module))
sys.meta_path.insert(0, Loader)
"""

_Stamp = tuple[int, int]
_lock = threading.Lock()
_stamps: dict[str, _Stamp | None] = {}
_sources: dict[str, bytes] = {}


def installed_build() -> str:
    """Tells apart installations that have the same version."""
    return _build({path: _stamp(path) for path in _source_files()})


def running_build() -> str | None:
    """What `installed_build` was at `keep_code`, or None before that."""
    return _build(_stamps) if _stamps else None


def build_of(*folders: str) -> str:
    """Like `running_build`, for only some of triode's folders, which is far cheaper to find."""
    roots = tuple(os.path.join(_PACKAGE, folder, "") for folder in folders)
    kept = {path: stamp for path, stamp in [*_stamps.items()] if path.startswith(roots)}
    on_disk = (path for root in roots for path in _source_files(root.rstrip(os.sep)))
    return _build(kept or {path: _stamp(path) for path in on_disk})


def was_reinstalled() -> bool:
    return bool(_stamps) and running_build() != installed_build()


def keep_code() -> None:
    """Reads all of the source into memory, and makes imports fall back on it."""
    with _lock, suppress(OSError):  # A reinstall that is under way leaves nothing to keep.
        if _stamps:
            return
        stamps = {path: _stamp(path) for path in _source_files()}
        for path in stamps:
            with open(path, "rb", buffering=0) as file:
                _sources[path] = file.read()
        _stamps.update(stamps)
        for folder in {os.path.dirname(path) for path in stamps}:
            sys.path_importer_cache[folder] = _Finder(folder)


def keep_code_if_lasting() -> None:
    """Calls `keep_code` later, if the process is still running by then."""
    timer = threading.Timer(_LASTING_SECONDS, keep_code)
    timer.daemon = True
    timer.start()


def loader_of(package: str) -> str:
    """Code that lets a bare Python import one of triode's packages as this process knows it.

    The package may import only itself and the standard library.
    """
    folder = os.path.join(_PACKAGE, *package.split(".")[1:], "")
    if not any(_has_changed(path) for path in _stamps if path.startswith(folder)):
        return f"import sys; sys.path.append({os.path.dirname(_PACKAGE)!a})\n"
    inside = (path for path in _sources if path.startswith(folder))
    sources = {f"{package}.{Path(path).stem}": _sources[path] for path in inside}
    # It is passed as one argument, which Linux limits to 128 KB.
    return _FROM_MEMORY.format(packed=binascii.b2a_base64(zlib.compress(marshal.dumps(sources))))


class _Finder:
    """Finds and lists the modules that one folder had."""

    def __init__(self, folder: str) -> None:
        self._prefix = os.path.join(folder, "")

    def find_spec(self, fullname: str, target: object = None) -> ModuleSpec | None:
        stem = self._prefix + fullname.rpartition(".")[2]
        for path in (f"{stem}{os.sep}__init__.py", f"{stem}.py"):
            if path in _stamps:
                loader = _MemoryLoader if _has_changed(path) else SourceFileLoader
                return spec_from_file_location(fullname, path, loader=loader(fullname, path))
        return None

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For `pkgutil.iter_modules`."""
        inside = (path for path in _stamps if path.startswith(self._prefix))
        for path in sorted(inside):
            match path[len(self._prefix) : -len(".py")].split(os.sep):
                case [name, "__init__"]:
                    yield prefix + name, True
                case [name] if name != "__init__":
                    yield prefix + name, False


class _MemoryLoader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return _sources[path]

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError  # So that the cached bytecode of the new code is neither read nor replaced.


def _source_files(root: str = _PACKAGE) -> Iterator[str]:
    for folder, below, names in os.walk(root, followlinks=True):
        below[:] = (name for name in below if name != "__pycache__")
        yield from (f"{folder}{os.sep}{name}" for name in names if name.endswith(".py"))


def _has_changed(path: str) -> bool:
    return path in _stamps and _stamp(path) != _stamps[path]


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # The change time would also move when a package manager links the file elsewhere.
    return status.st_mtime_ns, status.st_size


def _build(stamps: dict[str, _Stamp | None]) -> str:
    root = len(_PACKAGE)
    listing = repr(sorted((path[root:], stamp) for path, stamp in stamps.items()))
    return f"{zlib.crc32(listing.encode()):08x}"
