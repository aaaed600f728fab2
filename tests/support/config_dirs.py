"""A user's home, a project and a system folder, for tests of settings, trust and rules."""

import os
import subprocess

from tests.support.harness import TRIODE
from tests.support.trees import write
from tests.support.waiting import PATIENCE
from triode.actors.config.load import load_settings
from triode.pipeline.config.settings import Caller


class ConfigDirs:
    def __init__(self, root):
        self.root = root.resolve()
        self.user, self.project, self.system = (self.root / name for name in ("me", "app", "etc"))
        self.home = self.user / ".triode"
        self.config = self.home / "config.toml"
        self.user.mkdir()
        write(self.project / ".git/HEAD", "ref: refs/heads/main\n")

    def write(self, path, text):
        return write(self.root / path, text)

    def caller(self, env=None, cwd=None, **fields):
        env = {"HOME": str(self.user), **(env or {})}
        return Caller(cwd=cwd or self.project, env=env, **fields)

    def load(self, remembered=None, **caller):
        return load_settings(self.caller(**caller), remembered or {}, system=self.system)

    def triode(self, *arguments, env=None, cwd=None):
        """Run the installed command."""
        return subprocess.run(
            [TRIODE, *map(str, arguments)],
            cwd=cwd or self.project,
            env={"HOME": str(self.user), "PATH": os.environ["PATH"], **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
