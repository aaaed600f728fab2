"""Reads and writes the files that only commands see: those of an image, and the session's /tmp."""

import os
import shlex
import tempfile
from collections.abc import Callable, Iterable
from contextlib import aclosing
from pathlib import Path

from msgspec import Struct

from triode.actors.patching.files import MAX_FILE_BYTES, File, Replacement
from triode.actors.sandbox.process import Process
from triode.actors.sandbox.sandbox import Command, Sandbox
from triode.actors.supervisor.messages import JournalSpec
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions

_MISSING = 44


class SandboxFiles(Struct, frozen=True):
    """Each read or write is a command, so the sandbox decides what a path means and allows."""

    sandbox: Sandbox
    permissions: Permissions
    # For undo, since a link there may lead into the workspace.
    journal: JournalSpec | None = None
    on_start: Callable[[Process], object] = lambda process: None

    async def read(self, path: Path) -> File | None:
        file = shlex.quote(str(path))
        is_regular = f"test -f {file} || {{ echo {file} is not a regular file.; exit 1; }}"
        data = await self._run(f"test -e {file} || exit {_MISSING}; {is_regular}; cat {file}")
        return None if data is None else File(data)

    async def replace(self, replacements: Iterable[Replacement]) -> None:
        """Removals come last, so that a move which fails loses nothing."""
        for each in sorted(replacements, key=lambda each: each.after is None):
            file, folder = shlex.quote(str(each.path)), shlex.quote(str(each.path.parent))
            if not isinstance(each.after, File):
                await self._run(f"rm -f {file}")
            elif each.after != each.before:
                with tempfile.TemporaryFile() as content:
                    os.pwrite(fd := content.fileno(), each.after.data, 0)
                    await self._run(f"mkdir -p {folder} && cat <&{fd} > {file}", fd)

    async def _run(self, script: str, *fds: int) -> bytes | None:
        command = Command(
            script, self.permissions.temp, login=False, pass_fds=fds, journal=self.journal
        )
        printed = bytearray()
        async with aclosing(await self.sandbox.spawn(command, self.permissions)) as process:
            self.on_start(process)
            while data := await process.receive_some():
                printed += data
                if len(printed) > MAX_FILE_BYTES:
                    raise TriodeError(f"The file is over {MAX_FILE_BYTES:,} bytes.")
            if (status := await process.wait()) not in (0, _MISSING):
                raise TriodeError(printed.decode(errors="replace").strip())
        return None if status else bytes(printed)
