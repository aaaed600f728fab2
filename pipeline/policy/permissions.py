"""What a command, or the runtime acting for the model, may read, write and reach."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.hosts import Hosts


class _PathSet:
    def __init__(self, paths: Iterable[Path], *, any_case: bool = False) -> None:
        self._fold = str.lower if any_case else str
        self._names = {self._fold(str(path)).rstrip("/") for path in paths}

    def depth(self, path: Path) -> int:
        """How deep the deepest entry that contains `path` is; 0 if none does."""
        name = self._fold(str(path)).rstrip("/")
        while name not in self._names:
            if not name:
                return 0
            name = name.rpartition("/")[0]
        return name.count("/") + 1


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
    # Hidden by the administrator, which no grant lifts.
    sealed: tuple[Path, ...] = ()
    open_network: bool = False
    hosts: Hosts = Hosts()
    sockets: tuple[Path, ...] = ()  # The user's own unix sockets that may be reached.

    @property
    def confined(self) -> bool:
        return self.mode != "danger-full-access"

    @property
    def write_roots(self) -> tuple[Path, ...]:
        return (self.temp, *self.writable, *self.granted)

    def can_read(self, path: Path) -> bool:
        hidden = self._hidden.depth(path)
        return not self.confined or not hidden or self._opened.depth(path) > hidden

    def can_write(self, path: Path) -> bool:
        """By these entries alone. `unwritable` adds the rule for nested repositories."""
        if not self.confined:
            return True
        protected, hidden = self._protected.depth(path), self._hidden.depth(path)
        granted = self._granted.depth(path)
        by_grant = granted > hidden and granted >= protected
        return by_grant or self._writable.depth(path) > max(protected, hidden)

    def is_sealed(self, path: Path) -> bool:
        return _PathSet(self.sealed, any_case=True).depth(path) > 0

    def unconfined(self) -> "Permissions":
        return replace(self, mode="danger-full-access")

    def describe(self) -> str:
        """For the model's context. It holds nothing that changes when a thread is resumed."""
        if not self.confined:
            return "No sandbox: commands have full access to files and the network."
        roots = [str(path) for path in (*self.writable, *self.granted)]
        files = f"Sandbox: {self.mode}. Writable: {', '.join([*roots, '$TMPDIR'])} (not /tmp)."
        if roots:
            files += " Protected: .git, .triode, .envrc, hooks, editor/agent config."
        return f"{files} Credentials are unreadable.\nNetwork: {self._describe_network()}."

    def _describe_network(self) -> str:
        if self.open_network:
            return "open"
        allowed = ", ".join(self.hosts.allow)
        return f"HTTP(S) to {allowed}; other hosts need approval" if allowed else "needs approval"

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
