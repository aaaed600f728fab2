"""A made-up user's machine, and real commands run in a sandbox on it."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from tests.support.harness import processes_with
from tests.support.trees import write
from triode.actors.sandbox import Command, explain_denial, open_sandbox, open_sandboxes
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings

CONFINED = ("bubblewrap", "landlock")
EVERY_BACKEND = (*CONFINED, "unconfined")


class Machine:
    def __init__(self, root):
        self.root = root.resolve()
        self.home, self.work, self.outside, self.temp = (
            self.root / name for name in ("me", "work", "out", "t")
        )
        for folder in (self.home, self.work, self.outside, self.temp):
            folder.mkdir(exist_ok=True)
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": str(self.temp),
            **{
                f"GIT_{who}_{what}": "t"
                for who in ("AUTHOR", "COMMITTER")
                for what in ("NAME", "EMAIL")
            },
        }

    def write(self, path, text="", mode=0o644):
        path = write(self.root / path, text)
        path.chmod(mode)
        return path

    def shell(self, script, cwd=None):
        """Act as the user, outside any sandbox."""
        run = subprocess.check_output
        return run(["sh", "-ec", script], cwd=cwd or self.work, env=self.env, text=True)

    def make_repository(self):
        self.shell("git init -q; echo one > tracked; git add .; git commit -qm first")

    def path_with_only(self, *programs):
        folder = self.root / "bin"
        folder.mkdir(exist_ok=True)
        for program in programs:
            (folder / program).symlink_to(shutil.which(program))
        return str(folder)

    def settings(self, backend="auto", cwd=None, project_root=None, **config):
        mode = "danger-full-access" if backend == "unconfined" else "workspace-write"
        chosen = "auto" if backend == "unconfined" else backend
        sandbox = {"backend": chosen, "max_cache_mb": 0, **config.pop("sandbox", {})}
        config = {"sandbox_mode": mode, "allow_login_shell": False, "sandbox": sandbox, **config}
        return Settings(
            caller=Caller(cwd=cwd or self.work, env=self.env),
            config=msgspec.convert(config, Config),
            project_root=project_root,
        )

    @asynccontextmanager
    async def session(self, backend="auto", **options):
        settings = self.settings(backend, **options)
        async with (
            open_sandboxes() as sandboxes,
            open_sandbox(sandboxes, settings.caller, "thread") as sandbox,
        ):
            yield Sandboxed(sandbox, settings)

    async def run(self, script, backend="auto", **options):
        async with self.session(backend, **options) as session:
            return await session.run(script)


@pytest.fixture
def machine():
    # Shorter than pytest's folders, so that unix sockets fit in it.
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        yield Machine(Path(root))


@dataclass
class Result:
    status: int
    output: str
    notes: list
    denial: object


class Sandboxed:
    def __init__(self, sandbox, settings):
        self.sandbox, self.cwd = sandbox, settings.caller.cwd
        sandbox.configure(settings)
        self.permissions = sandbox.permissions(settings)

    async def spawn(self, script, permissions=None, cwd=None, **fields):
        command = Command(script, cwd or self.cwd, **fields)
        return await self.sandbox.spawn(command, permissions or self.permissions)

    async def run(self, script, permissions=None, **fields):
        process = await self.spawn(script, permissions, **fields)
        output, status = await read_all(process), await process.wait()
        used = permissions or self.permissions
        denial = explain_denial(
            output, status, self.cwd, used, process.blocked_hosts, process.refused_paths
        )
        return Result(status, output, process.notes, denial)


async def read_all(process):
    chunks = []
    while chunk := await process.receive_some():
        chunks.append(chunk)
    return b"".join(chunks).decode(errors="replace")


async def read_until(process, text):
    seen = ""
    while text not in seen:
        chunk = await process.receive_some()
        assert chunk, f"ended with {seen!r}"
        seen += chunk.decode()
    return seen


def processes_of(machine):
    """Everything that a command started."""
    return processes_with("HOME", machine.home)
