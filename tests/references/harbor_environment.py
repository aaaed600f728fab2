"""An environment for Harbor that needs no Docker: this machine's system, with a root of its own."""

import asyncio
import os
import shutil
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/opt")


class Bubblewrap(BaseEnvironment):
    capabilities = EnvironmentCapabilities()

    @staticmethod
    def type():
        return "bubblewrap"

    def _validate_definition(self):
        pass

    def _at(self, path):
        return Path(f"{self.trial_paths.trial_dir}/root/{path}")

    async def start(self, force_build):
        for name in ("app", "tmp", "root", "logs/agent", "logs/verifier", "logs/artifacts"):
            self._at(name).mkdir(parents=True)

    async def stop(self, delete):
        shutil.rmtree(self._at(""))

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self._at(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._at(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._at(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self._at(source_dir), target_dir, dirs_exist_ok=True, symlinks=True)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        mounts = [word for path in _SYSTEM for word in ("--ro-bind-try", path, path)]
        argv = ["bwrap", "--bind", self._at(""), "/", *mounts, "--dev", "/dev", "--proc", "/proc"]
        # An installer needs this machine's index, and its certificates.
        kept = {k: v for k, v in os.environ.items() if k.startswith(("PIP_", "UV_", "SSL_"))}
        process = await asyncio.create_subprocess_exec(
            *argv,
            *("--chdir", cwd or "/app", "bash", "-c", command),
            env=kept | {"PATH": os.environ["PATH"], "HOME": "/root"} | (env or {}),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        return ExecResult(stdout=output.decode(), stderr="", return_code=process.returncode)
