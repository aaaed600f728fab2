"""The shell and the variables that a session's commands get."""

import os
import shutil
from functools import cached_property
from pathlib import Path

from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.programs import default_shell
from triode.actors.sandbox.sandboxes import Sandboxes
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.sandbox.environment import command_environment, withheld_variables


class ShellSetup:
    """Worked out when first needed, and kept until the settings change."""

    def __init__(
        self, sandboxes: Sandboxes, settings: Settings, folder: SessionFolder, thread_id: str
    ) -> None:
        self.settings = settings
        self.given = settings.launch.env  # With the login profile's, once that has run.
        self.withheld: set[str] = set()
        self._sandboxes = sandboxes
        self._bin = folder.bin
        self._own = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(folder.temp))
        # Zsh puts its here-documents under TMPPREFIX.
        self._own |= {"TMPPREFIX": f"{folder.temp}/zsh", "TRIODE_THREAD_ID": thread_id}
        self._known: dict[tuple[bool, bool], dict[str, str]] = {}

    async def variables(self, *, login: bool, unattended: bool = True) -> dict[str, str]:
        if (login, unattended) not in self._known:
            given, config = self.settings.launch.env, self.settings.config
            if login and config.allow_login_shell:
                given = self.given = await self._sandboxes.login_environment(self.settings)
            env = command_environment(given, config, unattended=unattended)
            self.withheld |= {*withheld_variables(given, config)} - env.keys()
            path = f"{self._bin}:{env.get('PATH', os.defpath)}"
            self._known[login, unattended] = env | self._own | {"PATH": path}
        return self._known[login, unattended]

    def shell(self, name: str | None, cwd: Path, env: dict[str, str]) -> str:
        if not name:
            return self._default_shell
        if not (found := shutil.which(str(cwd / name) if "/" in name else name, path=env["PATH"])):
            raise TriodeError(f"There is no shell named {name}.")
        return found

    @cached_property
    def _default_shell(self) -> str:
        return default_shell(self.settings)
