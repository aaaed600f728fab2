"""Codex's permission profiles, as the sandbox settings that they stand for.

Where triode cannot do just what an entry says, it gives less access and says so. It refuses an
entry that it does not understand, since that could be a restriction.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triode.pipeline.config.keys import ConfigError, Key, Table, join_key, leaves, show
from triode.pipeline.config.layers import Layer, make_layer, resolve
from triode.pipeline.config.settings import Caller
from triode.pipeline.paths import PROTECTED_NAMES, is_absolute, slashed

BUILT_IN_PROFILES = {
    ":read-only": "read-only",
    ":workspace": "workspace-write",
    ":danger-full-access": "danger-full-access",
}
_WORKSPACE = (":workspace_roots", ":project_roots", ":cwd")
# Of two entries for one path, the later in this order wins.
_LEVELS = ("read", "write", "none", "deny")
# These set up Codex's own proxy, or open more than triode does.
_NETWORK_EXTRAS = r"\w+_url|\w+_port|enable_socks5\w*|allow_\w+|dangerously_\w+|unix_sockets"


def profile_layer(source: str, name: str, profiles: Table, caller: Caller) -> Layer:
    """The settings that `default_permissions = name` stands for."""
    base, entries = _inherited(source, name, profiles)
    profile = _Profile(f"{source} (permissions {name})", base, caller)
    # The workspace's roots come first, since other entries are relative to them.
    for key in sorted(entries, key=lambda key: key[0] != "workspace_roots"):
        profile.add(key, entries[key])
    return profile.layer()


class _Profile:
    """Collects one profile's entries, and gives the layer that enforces them."""

    def __init__(self, source: str, base: str | None, caller: Caller) -> None:
        self._source = source
        self._base = base
        self._caller = caller
        self._roots = [caller.cwd]
        self._top = Path(caller.cwd.anchor)  # On Windows, the workspace's drive.
        self._access: dict[Path, str] = {}
        self._globs: dict[Path, str] = {}
        self._reads_system = False
        self._online = base == "danger-full-access"
        self._limited = False
        self._hosts: dict[str, list[str]] = {"allow": [], "deny": []}
        self._unused: list[str] = []

    def add(self, key: Key, value: Any) -> None:
        match key, value:
            case ("description",) | ("filesystem", "glob_scan_max_depth"), _:
                pass
            case ("workspace_roots", path), bool():
                self._roots += [self._path(path, self._caller.cwd)] * value
            case ("filesystem", ":minimal", *_), "read":
                self._reads_system = True
            case ("filesystem", ":tmpdir" | ":slash_tmp", *_), "read" | "write":
                pass  # Commands get a temp folder of their own in place of these.
            case ("filesystem", top, *below), _ if value in _LEVELS and (tops := self._tops(top)):
                self._add_paths(key, [self._path("/".join(below) or ".", t) for t in tops], value)
            case ("network", "enabled"), bool():
                self._online = value
            case ("network", "mode"), "full" | "limited":
                self._limited = value == "limited"
            case ("network", "domains", host), "allow" | "deny":
                self._hosts[value].append(host)
            case ("network", "allowed_domains" | "denied_domains" as name), list():
                self._hosts["allow" if name == "allowed_domains" else "deny"] += value
            case ("network", name, *_), _ if re.fullmatch(_NETWORK_EXTRAS, name):
                self._unused += [join_key(key)] * (value not in (False, "deny", "none"))
            case _:
                raise ConfigError(
                    f"{self._source}: triode cannot enforce {join_key(key)} = {show(value)}. "
                    "Remove it, or choose other permissions."
                )

    def layer(self) -> Layer:
        restricts = {*self._access.values(), *self._globs.values()} - {"write"}
        is_open = self._online and not (self._limited or any(self._hosts.values()))
        writes_all = self._base == "danger-full-access" or self._access.get(self._top) == "write"
        values: dict[Key, Any] = {("sandbox_mode",): "danger-full-access"}
        if not (writes_all and is_open) or restricts:
            self._unused += ["writing everywhere"] * writes_all
            values = self._files(writes_all, is_open) | dict(self._network(is_open))
        layer = make_layer(self._source, values.items(), self._caller.cwd, self._caller)
        if self._limited and self._online:
            layer = layer.warning("triode cannot limit HTTP methods, so each host needs approval.")
        unused = ", ".join(self._unused)
        return layer.warning(f"no effect in triode: {unused}.") if unused else layer

    def _path(self, name: str, folder: Path) -> Path:
        return Path(resolve(re.sub(r"/\*\*/?$", "/", name), folder, self._caller))

    def _tops(self, name: str) -> list[Path]:
        """The folders that the first part of an entry stands for."""
        temp = self._caller.env.get("TMPDIR") or "/tmp"
        name = {":root": "/", ":slash_tmp": "/tmp", ":tmpdir": temp}.get(name, name)
        if name in _WORKSPACE:
            return self._roots
        is_whole = is_absolute(name) or slashed(name).partition("/")[0] in ("~", "")
        return [self._path(name, self._top)] if name and is_whole else []

    def _add_paths(self, key: Key, paths: list[Path], level: str) -> None:
        is_glob = any({*"*?["} & {*part.removesuffix("/**")} for part in key)
        if level == "write" and (is_glob or paths[0].name in PROTECTED_NAMES):
            self._unused.append(join_key(key))
            return
        table = self._globs if is_glob else self._access
        for path in paths:
            table[path] = max(level, table.get(path, level), key=_LEVELS.index)

    def _files(self, writes_all: bool, is_open: bool) -> dict[Key, Any]:
        cwd, writes = self._caller.cwd, writes_all or self._base == "workspace-write"
        access = {self._top: "read" if self._base else "deny"}
        access |= dict.fromkeys(self._roots if writes else (), "write") | self._access
        if access[self._top] == "write":
            access[self._top] = "read"

        def level_around(path: Path) -> str:
            return next((access[up] for up in path.parents if up in access), "read")

        is_hidden = access.get(cwd, level_around(cwd)) in ("deny", "none")
        if is_hidden or (access[self._top] != "read" and not self._reads_system):
            raise ConfigError(
                f"{self._source}: commands must be able to read the workspace and the system's "
                'programs. Add ":workspace_roots" = "read" and ":minimal" = "read".'
            )
        writable, hidden, shown, protected = [], [], [], []
        for path, level in access.items():
            match level, level_around(path):
                case "deny" | "none", _:
                    hidden.append(path)
                case "write", around if around != "write" and path != cwd:
                    writable.append(path)
                case "read", "write":
                    protected.append(path)
                case "read", "deny" | "none":
                    shown.append(path)
        for path, level in self._globs.items():
            (protected if level == "read" else hidden).append(path)
        writes_workspace = access.get(cwd, level_around(cwd)) == "write"
        # Only workspace-write has writable roots or an open network. It opens the workspace too.
        is_writing = writes_workspace or bool(writable) or is_open
        protected += [cwd] * (is_writing and not writes_workspace)
        lists = {
            ("sandbox_workspace_write", "writable_roots"): writable,
            ("sandbox", "deny_read"): hidden,
            ("sandbox", "allow_read"): shown,
            ("sandbox", "deny_write"): protected,
        }
        values: dict[Key, Any] = {key: [*map(str, paths)] for key, paths in lists.items() if paths}
        return values | {("sandbox_mode",): "workspace-write" if is_writing else "read-only"}

    def _network(self, is_open: bool) -> Iterator[tuple[Key, Any]]:
        yield ("sandbox_workspace_write", "network_access"), is_open
        if self._hosts["deny"]:
            yield ("network", "deny"), self._hosts["deny"]
        if self._hosts["allow"] and self._online and not self._limited:
            yield ("network", "allow"), self._hosts["allow"]


def _inherited(source: str, name: Any, profiles: Table) -> tuple[str | None, dict[Key, Any]]:
    """The mode at the end of a chain of `extends`, and the entries along it."""
    entries: dict[Key, Any] = {}
    unvisited = dict(profiles)
    while name is not None and str(name) not in BUILT_IN_PROFILES:
        if str(name) not in unvisited:
            choices = ", ".join([*BUILT_IN_PROFILES, *unvisited])
            raise ConfigError(f"{source}: permissions {show(name)} must be one of {choices}.")
        own = dict(leaves(unvisited.pop(name)))
        name = own.pop(("extends",), None)
        entries = own | entries
    return BUILT_IN_PROFILES.get(name), entries
