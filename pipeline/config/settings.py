"""How triode was launched, and the settings that follow from that."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from triode.pipeline.config.requirements import Requirements
from triode.pipeline.config.schema import Config

DAEMON = "daemon"


class Launch(Struct, frozen=True, kw_only=True, dict=True):
    """The caller's side. Under a daemon it is not this process's, so never read `os.environ`."""

    cwd: Path
    env: dict[str, str]
    # For the files that are made for the caller. None means this process's.
    umask: int | None = None
    # Flags and `-c`, by dotted key.
    overrides: dict[str, Any] = {}
    profile: str | None = None
    ignore_user_config: bool = False
    ignore_rules: bool = False
    strict_config: bool = False
    # Where the core runs: None in this process, DAEMON there if one is running, else an address.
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
    def is_remote(self) -> bool:
        return self.server not in (None, DAEMON)

    @property
    def config_file(self) -> Path:
        return self.home / "config.toml"

    def locate(self, name: str) -> Path:
        """A path as the caller would type it. Links are not followed."""
        return self.user_home / name[2:] if name.startswith("~/") else self.cwd / name


class Settings(Struct, frozen=True, kw_only=True):
    launch: Launch
    config: Config
    requirements: Requirements = Requirements()
    # The nearest folder at or above `launch.cwd` with a root marker.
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
    # Set where nothing may be changed, even with approval: in plan mode, a review, an explorer.
    read_only_reason: str | None = None
