"""The tables that shape the sandbox."""

from typing import Literal

from msgspec import Struct

from triode.pipeline.policy.hosts import check_pattern

BackendName = Literal["bubblewrap", "landlock", "seatbelt"]


class WorkspaceWrite(Struct, frozen=True, kw_only=True):
    writable_roots: tuple[str, ...] = ()
    network_access: bool = False


class Sandbox(Struct, frozen=True, kw_only=True):
    backend: Literal["auto", BackendName] = "auto"
    deny_read: tuple[str, ...] = ()


class Network(Struct, frozen=True, kw_only=True):
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for pattern in self.allow + self.deny:
            check_pattern(pattern)


class ShellEnvironment(Struct, frozen=True, kw_only=True):
    inherit: Literal["all", "core", "none"] = "all"
    ignore_default_excludes: bool = False
    pass_through: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    set: dict[str, str] = {}
    include_only: tuple[str, ...] = ()
    filters: dict[str, Literal["include", "exclude"]] = {}
