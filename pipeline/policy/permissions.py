"""What a command, or the runtime acting for the model, may read, write and reach."""

import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.hosts import Hosts
from triode.pipeline.paths import slashed

# Whether this system can give a session a /tmp of its own.
_OFFERS_TMP = sys.platform == "linux" and not os.path.islink("/tmp")


class _PathSet:
    def __init__(self, paths: Iterable[Path], *, any_case: bool = False) -> None:
        self._fold = str.lower if any_case or sys.platform == "win32" else str
        self._names = {self._fold(slashed(path)).rstrip("/") for path in paths}

    def depth(self, path: Path) -> int:
        """How deep the deepest entry that contains `path` is; 0 if none does."""
        name = self._fold(slashed(path)).rstrip("/") if self._names else ""
        while name not in self._names:
            if not name:
                return 0
            name = name.rpartition("/")[0]
        return name.count("/") + 1


class Alias(Struct, frozen=True):
    """A second path under which commands find a folder, and the one that they start in."""

    real: Path
    shown: Path


class Permissions(Struct, frozen=True, kw_only=True, cache_hash=True, dict=True):
    """What may be read, written and reached.

    The sandbox enforces this for commands, and triode checks it itself for patches and image reads.
    Paths are resolved. Of the entries that contain a path, the deepest decides.
    """

    mode: SandboxMode
    workspace: Path
    user_home: Path
    temp: Path
    writable: tuple[Path, ...] = ()
    # Writable by approval, even where that very path is protected.
    granted: tuple[Path, ...] = ()
    protected: tuple[Path, ...] = ()
    # Protected too, but by the listener alone. They need no mount, so they cost a command nothing.
    guarded: tuple[Path, ...] = ()
    git_folders: tuple[Path, ...] = ()
    # The files with the user's own git settings, which hold in every repository.
    git_configs: tuple[str, ...] = ()
    hidden: tuple[Path, ...] = ()
    # Readable although inside something hidden.
    shown: tuple[Path, ...] = ()
    # The home's dot-files are private, and so are these folders. What is private is hidden too,
    # but `toolchains` may be read in it.
    private: tuple[Path, ...] = ()
    toolchains: tuple[Path, ...] = ()
    # Hidden by the administrator, which no grant lifts.
    sealed: tuple[Path, ...] = ()
    # The listener may write journals here, though commands may not.
    journals: Path | None = None
    open_network: bool = False
    hosts: Hosts = Hosts()
    sockets: tuple[Path, ...] = ()  # The user's own unix sockets that may be reached.
    # The root is then an image's, and all of it is writable. Only `mounted` is this machine's.
    in_image: bool = False
    alias: Alias | None = None

    @property
    def confined(self) -> bool:
        return self.mode != "danger-full-access"

    @property
    def write_roots(self) -> tuple[Path, ...]:
        return (self.temp, *self.writable, *self.granted)

    @property
    def mounted(self) -> tuple[Path, ...]:
        return (self.workspace, *self.write_roots, *self.shown, *self.git_folders)

    @property
    def shown_home(self) -> Path:
        """What `~` means to commands."""
        return Path("/root") if self.in_image else self.user_home

    @property
    def has_private_tmp(self) -> bool:
        """A /tmp that is the workspace, or that was made writable, stays the machine's own."""
        tmp = Path("/tmp")
        is_plain = self.workspace != tmp and self.can_read(tmp) and not self.can_write(tmp)
        return _OFFERS_TMP and is_plain and not self.in_image

    def is_in_image(self, path: Path) -> bool:
        """Whether commands have the image's file at this path, and not this machine's."""
        return self.in_image and not self._mounted.depth(path)

    def real_path(self, path: Path) -> Path:
        """triode's own path for one that a command or the model used."""
        return _moved(path, self.alias.shown, self.alias.real) if self.alias else path

    def shown_path(self, path: Path) -> Path:
        return _moved(path, self.alias.real, self.alias.shown) if self.alias else path

    def is_private(self, path: Path) -> bool:
        """Whether it is hidden unless it is shown, and no toolchain needs it."""
        return self._private_below(path) > 0 and not self._toolchains.depth(path)

    def can_read(self, path: Path) -> bool:
        hidden, private = self._hidden.depth(path), self._private_below(path)
        if private > hidden and not self._toolchains.depth(path):
            hidden = private
        return not self.confined or not hidden or self._opened.depth(path) > hidden

    def can_write(self, path: Path) -> bool:
        """By these entries alone. `unwritable` adds the rule for nested repositories."""
        if not self.confined:
            return True
        if not (writable := self._writable.depth(path)):
            return False
        protected, granted = self._protected.depth(path), self._granted.depth(path)
        if writable <= protected and granted < protected:
            return False
        hidden = max(self._hidden.depth(path), self._private_below(path))
        return (granted > hidden and granted >= protected) or writable > max(protected, hidden)

    def is_sealed(self, path: Path) -> bool:
        return _PathSet(self.sealed, any_case=True).depth(path) > 0

    def unconfined(self) -> "Permissions":
        """Even with full access, commands stay in their image."""
        if not self.in_image:
            return replace(self, mode="danger-full-access", alias=None)
        roots = tuple(dict.fromkeys((self.workspace, *self.writable, *self.git_folders)))
        opened = replace(self, mode="workspace-write", writable=roots, protected=(), guarded=())
        return replace(opened, open_network=True, hosts=Hosts())

    def outside_image(self) -> "Permissions":
        """For this machine's own programs, such as hooks."""
        return replace(self, in_image=False, alias=None) if self.in_image else self

    def describe(self) -> str:
        """For the model's context. It holds nothing that changes when a thread is resumed."""
        if not self.confined:
            return "No sandbox: commands have full access to files and the network."
        roots = [str(self.shown_path(p)) for p in dict.fromkeys((*self.writable, *self.granted))]
        scratch = "the folder in TEMP" if sys.platform == "win32" else "$TMPDIR"
        scratch += ", a private /tmp" * self.has_private_tmp
        scratch = "the rest of this container, as root" if self.in_image else scratch
        files = f"Sandbox: {self.mode}. Writable: {', '.join([*roots, scratch])}."
        if roots:
            files += " Protected: .git, .triode, .envrc, hooks, editor/agent config."
        if sys.platform == "win32":  # Only a program that uses the proxy is held to the network.
            network = f"Network (not enforced): {self._describe_network()}."
            return f"{files} Credentials are hidden.\n{network}"
        files += "" if self.in_image else " Most of ~/.* is hidden."
        return f"{files}\nNetwork: {self._describe_network()}."

    def _describe_network(self) -> str:
        if self.open_network:
            return "open"
        allowed = ", ".join([*self.hosts.allow, *map(str, self.sockets)])
        return f"open to {allowed}; other hosts need approval" if allowed else "needs approval"

    def _private_below(self, path: Path) -> int:
        """The depth of the folder whose private entry contains `path`; 0 if none does."""
        in_home = len(self.user_home.parts) * slashed(path).lower().startswith(self._dot_files)
        return max(in_home, self._private.depth(path) - 1)

    @cached_property
    def _dot_files(self) -> str:
        return f"{slashed(self.user_home).rstrip('/')}/.".lower()

    @cached_property
    def _private(self) -> _PathSet:
        return _PathSet(self.private, any_case=True)

    @cached_property
    def _toolchains(self) -> _PathSet:
        return _PathSet(self.toolchains)

    @cached_property
    def _mounted(self) -> _PathSet:
        return _PathSet(self.mounted)

    @cached_property
    def _opened(self) -> _PathSet:
        return _PathSet((*self.shown, self.workspace, *self.write_roots))

    @cached_property
    def _writable(self) -> _PathSet:
        return _PathSet(self.write_roots)

    @cached_property
    def _granted(self) -> _PathSet:
        return _PathSet(self.granted)

    # Limits match in any letter case, since many file systems take `.GIT` for `.git`.
    @cached_property
    def _protected(self) -> _PathSet:
        return _PathSet((*self.protected, *self.guarded), any_case=True)

    @cached_property
    def _hidden(self) -> _PathSet:
        return _PathSet(self.hidden, any_case=True)


def _moved(path: Path, old: Path, new: Path) -> Path:
    return new / path.relative_to(old) if path.is_relative_to(old) else path
