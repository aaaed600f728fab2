"""What work runs under: its caller, the administrator's requirements, and the resulting settings.

A `Caller` brings a folder, an environment and flags. From those, `actors/config/load.py` finds the
layers, combines them into a `Config` within the `Requirements`, and returns all three as
`Settings`.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from triode.pipeline.config.choices import ApprovalPolicy, SandboxMode
from triode.pipeline.config.schema import AllowedServer, Config, HookTable, Reviewer, WebSearch
from triode.pipeline.hosts import Hosts
from triode.pipeline.paths import with_home

_NOT_EMPTY = Meta(min_length=1)


DAEMON = "daemon"


class Caller(Struct, frozen=True, kw_only=True, dict=True):
    """The folder, environment and flags of whoever started the work.

    Under a daemon these differ from the process's own, so code reads them here and never from
    `os.environ`.
    """

    cwd: Path
    env: dict[str, str]
    # For the files that are made for the caller. None means this process's.
    umask: int | None = None
    # Flags and `-c`, by dotted key.
    overrides: dict[str, Any] = {}
    # What a client has set for all of its threads, also those that are open. `overrides` wins.
    defaults: dict[str, Any] = {}
    profile: str | None = None
    ignore_user_config: bool = False
    ignore_rules: bool = False
    strict_config: bool = False
    # Where the app server runs. None means in this process, `DAEMON` means in the daemon if one is
    # running, and anything else is an address.
    server: str | None = None
    server_token_variable: str | None = None
    # Files that would let a command into the app server, and so out of the sandbox.
    secrets: tuple[Path, ...] = ()
    # A pause that a provider asks for also holds for the other processes that set this.
    shares_pauses: bool = False

    @cached_property
    def user_home(self) -> Path:
        return Path(self.env.get("HOME") or Path.home())

    @cached_property
    def home(self) -> Path:
        return Path(self.env.get("TRIODE_HOME") or self.user_home / ".triode").absolute()

    @property
    def codex_home(self) -> Path:
        return Path(self.env.get("CODEX_HOME") or self.user_home / ".codex")

    @property
    def claude_home(self) -> Path:
        return Path(self.env.get("CLAUDE_CONFIG_DIR") or self.user_home / ".claude")

    @property
    def is_remote(self) -> bool:
        return self.server not in (None, DAEMON)

    @property
    def config_file(self) -> Path:
        return self.home / "config.toml"

    def locate(self, name: str) -> Path:
        """A path as the caller would type it. Links are not followed."""
        return self.cwd / with_home(name, self.user_home)


class Token(Struct, frozen=True, forbid_unknown_fields=True):
    """One word of a required rule's pattern."""

    token: str | None = None
    any_of: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.token) == bool(self.any_of):
            raise ValueError("a word of a pattern needs one of token and any_of")


class RequiredRule(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: Annotated[tuple[Token, ...], _NOT_EMPTY]
    decision: Literal["prompt", "forbidden"]
    justification: str | None = None


class RequiredRules(Struct, frozen=True):
    prefix_rules: tuple[RequiredRule, ...] = ()


class RequiredNetwork(Struct, frozen=True):
    enabled: bool = True
    allowed_domains: tuple[str, ...] | None = None
    denied_domains: tuple[str, ...] = ()


class RequiredFilesystem(Struct, frozen=True):
    deny_read: tuple[str, ...] = ()


class RequiredPermissions(Struct, frozen=True):
    filesystem: RequiredFilesystem = RequiredFilesystem()


class Requirements(Struct, frozen=True, kw_only=True):
    """An administrator's bounds, from requirements.toml. No layer and no client can lift them."""

    allowed_sandbox_modes: Annotated[tuple[SandboxMode, ...], _NOT_EMPTY] = get_args(SandboxMode)
    allowed_approval_policies: Annotated[tuple[ApprovalPolicy, ...], _NOT_EMPTY] = get_args(
        ApprovalPolicy
    )
    allowed_approvals_reviewers: Annotated[tuple[Reviewer, ...], _NOT_EMPTY] = get_args(Reviewer)
    allowed_web_search_modes: tuple[WebSearch, ...] = get_args(WebSearch)
    model_provider: str | None = None
    model_providers: dict[str, dict[str, Any]] = {}
    rules: RequiredRules = RequiredRules()
    network_proxy: RequiredNetwork = RequiredNetwork()
    permissions: RequiredPermissions = RequiredPermissions()
    hooks: HookTable = {}
    allow_managed_hooks_only: bool = False
    mcp_servers: dict[str, AllowedServer] | None = None

    def hosts_within(self, patterns: Iterable[str]) -> tuple[str, ...]:
        """Those of `patterns` that an allow list may hold."""
        if (bound := self.network_proxy.allowed_domains) is None:
            return tuple(patterns)
        judge = Hosts(allow=bound).judge
        return tuple(each for each in patterns if each in bound or judge(each) == "allow")

    @property
    def may_leave_sandbox(self) -> bool:
        """Whether a command may run unconfined, even with the user's approval."""
        denials = self.network_proxy.denied_domains + self.permissions.filesystem.deny_read
        confined = denials or not self.may_grant_hosts
        return "danger-full-access" in self.allowed_sandbox_modes and not confined

    @property
    def may_grant_writes(self) -> bool:
        """Whether the user may let a command write somewhere."""
        return set(self.allowed_sandbox_modes) != {"read-only"}

    @property
    def may_grant_hosts(self) -> bool:
        """Whether the user may open a host that is not listed."""
        return self.network_proxy.allowed_domains is None


class Settings(Struct, frozen=True, kw_only=True):
    """A `Config` as it was loaded for one caller, with its project, its trust and its sources."""

    caller: Caller
    config: Config
    requirements: Requirements = Requirements()
    # The nearest folder at or above `caller.cwd` with a root marker.
    project_root: Path | None = None
    trust: Literal["trusted", "untrusted", "unknown"] = "unknown"
    # The folder that trust was given for, or would be.
    trust_folder: Path | None = None
    # The project's `.triode` or `.codex` folders, root first, whether trusted or not.
    project_folders: tuple[Path, ...] = ()
    # What `config` would be by the user's own layers. None if the project sets nothing.
    without_project: Config | None = None
    system_folder: Path | None = None
    # The layers that were found, weakest first.
    sources: tuple[str, ...] = ()
    # Where each dotted key that is not at its default was set.
    origins: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    # Codex's keys that have no effect and deserve no warning. `triode doctor` lists them.
    passed_over: tuple[str, ...] = ()
    # Set where nothing may be changed, even with approval: in plan mode, a review, an explorer.
    read_only_reason: str | None = None

    @property
    def project(self) -> Path:
        """The project's root or, outside one, the working folder."""
        return self.project_root or self.caller.cwd
