"""A program of the user's that runs outside the sandbox. Its whole tree dies with triode."""

import os
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

import trio
from trio.lowlevel import FdStream

from triode.actors.sandbox.backend import Invocation, ProcessTree
from triode.actors.sandbox.keeper import Keeper
from triode.actors.sandbox.supervised import Supervised
from triode.pipeline.errors import TriodeError

_AFTER_SIGTERM, _AFTER_SIGKILL = 0.25, 1


class Outsider(Supervised):
    def __init__(
        self, tree: ProcessTree, stdin: FdStream, stdout: FdStream, stderr: FdStream
    ) -> None:
        super().__init__(tree)
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr

    async def supervise(self, scope: trio.CancelScope) -> None:
        with scope:
            await self.read_reports()

    async def stop(self, patience: float) -> None:
        self.stdin.close()
        with trio.move_on_after(patience):
            await self.exited.wait()
        await self.kill(_AFTER_SIGTERM, _AFTER_SIGKILL)


@asynccontextmanager
async def open_outsider(
    keeper: Keeper,
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    patience: float = 0,
    umask: int | None = None,
) -> AsyncIterator[Outsider]:
    """As the block ends, its input is closed, and after `patience` it is stopped."""
    argv = [_program(argv[0], env, cwd), *argv[1:]]
    with ExitStack() as ours:
        with ExitStack() as theirs:
            (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (
                os.pipe() for _ in range(3)
            )
            for fd in (stdin, stdout, stderr):
                theirs.callback(os.close, fd)
            fds = (to_stdin, from_stdout, from_stderr)
            streams = [ours.enter_context(closing(FdStream(fd))) for fd in fds]
            invocation = Invocation(
                argv=argv,
                env=dict(env),
                cwd=cwd,
                stdin=stdin,
                output=stdout,
                errors=stderr,
                passed=(),
                tty=False,
                umask=umask,
            )
            tree = await keeper.start(invocation)
        ours.callback(tree.report.socket.close)
        outsider, supervising = Outsider(tree, *streams), trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(outsider.supervise, supervising)
            try:
                yield outsider
            finally:
                with trio.CancelScope(shield=True):
                    await outsider.stop(patience)
                supervising.cancel()


def _program(name: str, env: Mapping[str, str], cwd: Path) -> str:
    if not cwd.is_dir():
        raise TriodeError(f"its folder {cwd} does not exist")
    folders = [entry for entry in env.get("PATH", os.defpath).split(":") if entry.startswith("/")]
    found = shutil.which(cwd / name if "/" in name else name, path=":".join(folders))
    if found is None:
        raise TriodeError(f"there is no program {name!r}{'' if '/' in name else ' on PATH'}")
    return str(found)
