"""Which shell runs a session's commands, and with which variables."""

import os
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.sandbox.backends import Sandboxes
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.home import with_toolchains
from triode.actors.system.programs import DEFAULT_PATH, default_shell, which
from triode.actors.system.project_root import worktree_variables
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.environment import (
    command_environment,
    withheld_variables,
)

if TYPE_CHECKING:
    from triode.actors.sandbox.images import Image

_MAX_VARIANTS = 8  # Of a session's permissions: its commands' own, and those of hooks and grants.


class ShellSetup:
    """The shell and the variables of a session's commands, cached until the settings change."""

    def __init__(
        self, sandboxes: Sandboxes, settings: Settings, folder: SessionFolder, thread_id: str
    ) -> None:
        self.settings = settings
        self.caller_env = settings.caller.env  # The login profile adds to it.
        self.withheld: set[str] = set()
        self._sandboxes = sandboxes
        self._bin = folder.bin
        self._own = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(folder.temp))
        # Zsh puts its here-documents under TMPPREFIX.
        self._thread = {"TRIODE_THREAD_ID": thread_id}
        self._own |= {"TMPPREFIX": f"{folder.temp}/zsh"} | self._thread
        self._cache: dict[tuple[bool, bool], dict[str, str]] = {}
        self._confined: dict[Hashable, tuple[dict[str, str], Permissions]] = {}

    async def for_toolchains(
        self, env: dict[str, str], permissions: Permissions, caches: Caches, version: int
    ) -> tuple[dict[str, str], Permissions]:
        """Moves the caches, and shows the toolchains that only the login profile names.

        `env` is a result of `variables`, and `version` that of the session's folder.
        """
        if (key := (id(env), permissions, version)) not in self._confined:
            # Without this session's own folders, all sessions can share one search of the home.
            common = {name: value for name, value in env.items() if name not in self._own}
            common["PATH"] = env["PATH"].removeprefix(f"{self._bin}{os.pathsep}")
            moved = await trio.to_thread.run_sync(caches.variables, common, permissions)
            has_login = self.caller_env != self.settings.caller.env
            shown = with_toolchains(permissions, common) if has_login else permissions
            self._confined = dict([*self._confined.items()][-_MAX_VARIANTS:])
            self._confined[key] = env | moved, shown
        return self._confined[key]

    async def variables(self, *, login: bool, unattended: bool = True) -> dict[str, str]:
        if (login, unattended) not in self._cache:
            given, config = self.settings.caller.env, self.settings.config
            if login and config.allow_login_shell:
                given = self.caller_env = await self._sandboxes.login_environment(self.settings)
            env = command_environment(given, config, unattended=unattended)
            self.withheld |= {*withheld_variables(given, config)} - env.keys()
            env = worktree_variables(env, self.settings.caller.cwd, self.settings.caller.home)
            path = f"{self._bin}{os.pathsep}{env.get('PATH', DEFAULT_PATH)}"
            self._cache[login, unattended] = env | self._own | {"PATH": path}
        return self._cache[login, unattended]

    def variables_in(self, image: "Image", *, unattended: bool) -> dict[str, str]:
        """The machine's own variables name its files, so an image gets only those passed on."""
        config, given = self.settings.config, self.settings.caller.env
        names = given.keys() & config.shell_environment_policy.pass_through
        env = command_environment(
            {name: given[name] for name in names}, config, unattended=unattended
        )
        return env | image.env | config.shell_environment_policy.set | self._thread

    def shell(self, name: str | None, cwd: Path, env: dict[str, str]) -> str:
        if not name:
            return self._default_shell
        if not (found := which(name, env["PATH"].split(os.pathsep), cwd)):
            raise TriodeError(f"There is no shell named {name}.")
        return found

    @cached_property
    def _default_shell(self) -> str:
        return default_shell(self.settings)
