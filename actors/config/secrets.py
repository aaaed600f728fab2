"""Gathers the secrets that a thread could come across, and keeps its redactor up to date."""

import hashlib
import json
import os
import re
import threading
import time
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from weakref import WeakSet

import trio
from msgspec.structs import replace

from triode.actors.system import last_change
from triode.actors.system.files import locked, private_folder, replace_file, resolved
from triode.actors.system.project_root import original_of
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.known_secrets import (
    KnownSecret,
    is_env_file,
    is_key_file,
    known_secret,
    secrets_in_env_file,
    secrets_in_key_file,
    secrets_in_tool_settings,
    secrets_in_variables,
)
from triode.pipeline.paths import MIRROR_SETTINGS
from triode.pipeline.redaction import Redactor
from triode.pipeline.sandbox.environment import secrets_in_settings
from triode.pipeline.sandbox.tool_settings import settings_files

_KEY_BYTES = 32
_MAX_FILE_BYTES = 2**18
_MAX_FOLDERS = 20_000
_FEW_FOLDERS = 32  # Up to this many are checked after every call, without a worker thread.
_SEARCH_SHARE = 0.01  # With more folders, searching takes at most this share of the time.
_SLOW_SECONDS = 0.02  # A first search that takes longer is stored for the project's next thread.
_SEARCH_VERSION = 2  # A stored search knows only of the kinds of file that it looked for.
_KEEP_SECONDS = 30 * 24 * 3600
_CLOCK_TICK_NS = 20 * 10**6
_NOT_SEARCHED = {".git", "node_modules", "site-packages", "__pycache__", ".cache", ".venv", "venv"}
# A project's own settings of package managers.
_TOOL_SETTINGS = {".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "pip.conf", "uv.toml"}
_NAMED_ENV_FILE = r"(?<![\w~./-])[\w~./-]{0,400}?(?<!process)(?<!meta)\.env\b[\w.-]{0,40}"
_MAX_NAMED = 200

_Reader = Callable[[str], Iterable[KnownSecret]]
_Stamp = tuple[int, int, int] | None
_in_use: "WeakSet[Secrets]" = WeakSet()


class Secrets:
    """The secret values that one thread and its sub-agents must redact. The session owns it.

    They come from variables, settings, stored keys, package managers' files, the project's .env
    and key files, and earlier output. A value stays known after its source has changed. A
    cancelled search is simply repeated later.
    """

    def __init__(self, home: Path) -> None:
        self.redactor = Redactor(cache(partial(_hash_key, home)))
        self._home = home
        self._settings: Settings | None = None
        self._variables: Mapping[str, str] = {}
        self._files: dict[str, _Reader] = {}
        self._file_stamps: dict[str, _Stamp] = {}
        self._folders: dict[str, _Stamp] = {}
        self._roots: set[Path] = set()
        self._originals: set[Path] = set()
        self._searched: set[Path] = set()
        self._next_search = 0.0
        self._searching = trio.Lock()
        _in_use.add(self)

    def configure(self, settings: Settings) -> None:
        self._next_search = 0.0
        if settings != self._settings:
            self._settings, caller = settings, settings.caller
            self._add(secrets_in_settings(settings))
            self.add_variables(caller.env)
            self._files[str(caller.home / "auth.json")] = _read_stored_keys
            self._files[str(caller.home / "chatgpt.json")] = _read_stored_keys
            self._files[str(caller.home / "mcp" / "oauth.sqlite3")] = _read_mcp_tokens
            self._files |= dict.fromkeys(map(str, caller.secrets), _read_token_file)
            of_tools = [file.path for file in settings_files(caller.user_home, caller.env)]
            of_tools += (caller.user_home / name for name in MIRROR_SETTINGS)
            self._files |= dict.fromkeys(map(str, of_tools), _read_tool_settings)
            self._roots |= {caller.cwd, settings.project_root or caller.cwd}
            # A batch's copy or a worktree lacks the ignored files, but can read the original's.
            original = original_of(resolved(settings.project_root or caller.cwd), settings)
            self._originals |= {original} - self._roots if original else set()
            for root in self._roots | self._originals:
                self._files[str(root / ".env")] = _read_env_file
            not_secret = frozenset(settings.config.redaction.not_secret)
            self.redactor = replace(self.redactor, not_secret=not_secret)
        self._read_changed_files()

    def add_variables(self, variables: Mapping[str, str]) -> None:
        if variables is not self._variables:
            self._variables = variables
            self._add(secrets_in_variables(variables))

    def add_key(self, key: str | None) -> None:
        if key and KnownSecret(key) not in self.redactor.known:
            self._add(known_secret(key))

    def search_early(self, nursery: trio.Nursery) -> None:
        """Searches while the model is writing, so that the first tool call need not wait."""
        if self._searched != self._roots:
            nursery.start_soon(self.prepare)

    async def prepare(self) -> None:
        """Call before something runs, so that its live output is covered."""
        if self._searched != self._roots:
            await self._search(only_if_new=True)
        self._read_changed_files()

    async def refresh(self, *texts: str) -> None:
        """Call after something ran. If one of its `texts` names a .env file, that may be new."""
        for text in texts:
            self.redactor = self.redactor.having_seen(text)
        named = [name for t in texts if ".env" in t for name in re.findall(_NAMED_ENV_FILE, t)]
        if named and self._settings:
            self._read_named(named, self._settings.caller)
        if named or len(self._folders) <= _FEW_FOLDERS or time.monotonic() >= self._next_search:
            await self._search()
        self._read_changed_files()

    def in_env_files(self, can_read: Callable[[Path], bool]) -> dict[Path, dict[str, str]]:
        """What each placeholder stands for, in each of the .env files that commands can read."""
        values = {}
        for path in (
            resolved(name) for name, read in self._files.items() if read is _read_env_file
        ):
            with suppress(OSError):
                if can_read(path) and path.is_file():
                    values[path] = self.redactor.values_in(_read(str(path)))
        return values

    def _add(self, secrets: Iterable[KnownSecret]) -> None:
        self.redactor = self.redactor.knowing(secrets)

    def _read_named(self, names: Iterable[str], caller: Caller) -> None:
        """The search misses a file that lies outside the project, or beyond its limits."""
        for name in [*dict.fromkeys(names)][:_MAX_NAMED]:
            path = caller.locate(name)
            with suppress(OSError):
                if is_env_file(path.name) and str(path) not in self._files and path.is_file():
                    self._add(_read_env_file(str(path)))

    def _read_changed_files(self) -> None:
        found: list[KnownSecret] = []
        for path, read in self._files.items():
            with suppress(OSError):
                stamp = _stamp(path)
                if (not stamp or stamp != self._file_stamps.get(path)) and os.path.isfile(path):
                    found += read(path)
                self._file_stamps[path] = stamp
        self._add(found)

    async def _search(self, only_if_new: bool = False) -> None:
        if self._searched == self._roots and len(self._folders) <= _FEW_FOLDERS:
            with suppress(OSError):
                if all(stamp == _stamp(folder) for folder, stamp in self._folders.items()):
                    return
        async with self._searching:
            if only_if_new and self._searched == self._roots:  # The early search has just ended.
                return
            roots, began = set(self._roots), time.monotonic()
            folders = dict.fromkeys(map(str, roots)) | self._folders
            is_plain = self._folders or self._originals  # A copy of a project is soon deleted.
            find = _find_env_files if is_plain else partial(_find_from_cache, self._home)
            self._folders, found = await trio.to_thread.run_sync(
                find, folders, abandon_on_cancel=True
            )
            for original in map(_shared_search, list(self._originals)):
                found += await trio.to_thread.run_sync(original.env_files, abandon_on_cancel=True)
            self._searched = roots
            self._files |= {p: read for p in found if (read := _reader_of(os.path.basename(p)))}
            self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE


class _SharedSearch:
    """The search of one project, which all the threads in its copies share."""

    def __init__(self, root: Path) -> None:
        self._folders: dict[str, _Stamp] = {str(root): None}
        self._found: set[str] = set()
        self._next_search = 0.0
        self._lock = threading.Lock()

    def env_files(self) -> list[str]:
        """It blocks. A later search lists only the folders that have changed."""
        with self._lock:
            if (began := time.monotonic()) >= self._next_search:
                self._folders, found = _find_env_files(self._folders)
                self._found.update(found)
                self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE
            return list(self._found)


_shared_search = lru_cache(maxsize=32)(_SharedSearch)


async def redactor_for(settings: Settings) -> Redactor:
    """For text that belongs to no running thread."""
    secrets = Secrets(settings.caller.home)
    secrets.configure(settings)
    await secrets.prepare()
    return secrets.redactor


def redact_for_log(text: str) -> str:
    """Redacts the secrets of every thread, since they all share the log."""
    known = frozenset[KnownSecret]().union(*(secrets.redactor.known for secrets in list(_in_use)))
    return Redactor(_temporary_key, known).redact(text)


def _stamp(path: str) -> _Stamp:
    """None if the change is so recent that another could follow with the same time."""
    changed = last_change(status := os.stat(path))
    is_old_enough = abs(time.time_ns() - changed) > _CLOCK_TICK_NS
    return (status.st_ino, changed, status.st_size) if is_old_enough else None


def _find_from_cache(home: Path, roots: dict[str, _Stamp]) -> tuple[dict[str, _Stamp], list[str]]:
    """Goes on from an earlier process's search, so that a large project is listed only once."""
    name = hashlib.sha256(ascii([_SEARCH_VERSION, *sorted(roots)]).encode()).hexdigest()[:16]
    path, known, earlier = home / "cache" / "env-files-v1" / f"{name}.json", {}, []
    with suppress(OSError, ValueError, TypeError):
        rows, paths = json.loads(path.read_bytes())
        known = {folder: stamp and tuple(stamp) for folder, stamp in rows}
        earlier = list(filter(os.path.lexists, paths))
    began = time.monotonic()
    folders, found = _find_env_files(roots | known)
    if known and len(folders) >= _MAX_FOLDERS:  # The nearest folders must be the ones that count.
        known, (folders, found) = {}, _find_env_files(roots)
    found = list(dict.fromkeys(earlier + found))
    with suppress(OSError, TriodeError):
        if len(folders) >= _MAX_FOLDERS:
            path.unlink()
        elif folders != known and time.monotonic() - began >= _SLOW_SECONDS:
            private_folder(path.parent)
            replace_file(path, json.dumps([[*folders.items()], found]).encode(), sync=False)
            for other in path.parent.iterdir():
                if other.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    other.unlink()
    return folders, found


def _find_env_files(before: dict[str, _Stamp]) -> tuple[dict[str, _Stamp], list[str]]:
    """Lists only the folders that are new or have changed, nearest first."""
    waiting, folders, found = deque(before), dict[str, _Stamp](), []
    while waiting and len(folders) < _MAX_FOLDERS:
        folder = waiting.popleft()
        with suppress(OSError):
            stamp, folders[folder] = _stamp(folder), None
            if not stamp or stamp != before.get(folder):
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            if entry.name not in _NOT_SEARCHED and entry.path not in before:
                                waiting.append(entry.path)
                        elif _reader_of(entry.name):
                            found.append(entry.path)
            folders[folder] = stamp  # Only now, so that a failed listing is tried again.
    return folders, found


def _reader_of(name: str) -> _Reader | None:
    if is_env_file(name):
        return _read_env_file
    if name in _TOOL_SETTINGS:
        return _read_tool_settings
    return _read_key_file if is_key_file(name) else None


def _read(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    is_wide = data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))  # As PowerShell's `>` writes.
    return data.decode("utf-16" if is_wide else "utf-8", "replace").replace("\r\n", "\n")


def _read_env_file(path: str) -> Iterator[KnownSecret]:
    return secrets_in_env_file(_read(path))


def _read_key_file(path: str) -> Iterator[KnownSecret]:
    return secrets_in_key_file(_read(path))


def _read_tool_settings(path: str) -> Iterator[KnownSecret]:
    return secrets_in_tool_settings(_read(path))


def _read_token_file(path: str) -> Iterator[KnownSecret]:
    return known_secret(_read(path))


def _read_stored_keys(path: str) -> Iterator[KnownSecret]:
    return _fields(_read(path), "key|access_token|refresh_token")


def _read_mcp_tokens(path: str) -> Iterator[KnownSecret]:
    """The MCP library's own way to these would cost its import, which is slow."""
    import sqlite3

    address = f"{Path(path).as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True, timeout=0.1)) as database:
            rows = database.execute("SELECT CAST(value AS TEXT) FROM entries").fetchall()
    except sqlite3.Error as error:
        raise OSError(error) from error
    for [text] in rows:
        yield from _fields(text or "", "access_token|refresh_token|client_secret")


def _fields(json_text: str, names: str) -> Iterator[KnownSecret]:
    for value in re.findall(rf'"(?:{names})":\s*"([^"]+)"', json_text):
        yield from known_secret(value)


def _hash_key(home: Path) -> bytes:
    """It is stored, so that a resumed thread's placeholders still stand for the same values."""
    path = home / "redaction.key"
    try:
        with locked(path):
            if not path.exists():
                replace_file(path, os.urandom(_KEY_BYTES))
            return path.read_bytes()[:_KEY_BYTES]
    except OSError:
        return _temporary_key()


@cache
def _temporary_key() -> bytes:
    return os.urandom(_KEY_BYTES)
