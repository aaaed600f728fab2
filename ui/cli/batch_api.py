"""`triode.batch`, the Python API's way to run `triode batch`.

It runs that very command, as a child. A batch handles signals and keeps a core busy, and neither
belongs in the caller's process. So every flag works here, and either one resumes the other's work.
"""

import math
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import trio
from msgspec import Struct

from triode.actors.batch.output import RESULTS, Results
from triode.actors.system.interpreter import python_command
from triode.actors.system.spawn import child_pipe, run_tied
from triode.pipeline.batch.runs import Outcome
from triode.pipeline.config.keys import join_key, show
from triode.pipeline.config.layers import dotted_values
from triode.pipeline.errors import TriodeError
from triode.ui.api.loops import blocking, on_program_loop, on_trio
from triode.ui.api.shapes import as_json
from triode.ui.api.thread import open_ungrouped_nursery

Tasks = str | os.PathLike[str] | Iterable[object]
# The options that threads have under another name than their flag's.
_FLAGS = {"cwd": "cd", "approval_policy": "ask-for-approval"}
_STOP_SECONDS = 30
_ERROR = "Error: "


class BatchResult(Struct, frozen=True):
    """What an output folder holds once a batch has ended."""

    folder: Path
    runs: tuple[Outcome, ...]
    finished: bool  # False if a limit stopped it, or a run ended in an error or could not start.
    tokens: int
    cost: float


@on_trio
async def batch_async(
    tasks: Tasks,
    out: str | os.PathLike[str],
    *,
    on_progress: Callable[[str], object] | None = None,
    env: Mapping[str, str] | None = None,
    **flags: Any,
) -> BatchResult:
    """`tasks` is a task file, or its rows. Cancelling stops the batch, and a later call goes on."""
    if isinstance(tasks, str | os.PathLike):
        file, rows = os.fspath(tasks), b""
    else:
        file, rows = "/dev/stdin", "".join(f"{as_json(row)}\n" for row in tasks).encode()
        if not rows:
            raise TriodeError("a batch needs at least one task")
    folder = Path(out).absolute()
    arguments = ["batch", *_arguments(flags), f"--out={folder}", "--", file]
    code, error = await _run(python_command("triode", *arguments), rows, env, on_progress)
    if code not in (0, 3) and (error or code != 1):
        raise TriodeError(error or f"the batch ended with exit code {code}")
    return await trio.to_thread.run_sync(_read, folder, code == 0)


def batch(
    tasks: Tasks,
    out: str | os.PathLike[str],
    *,
    on_progress: Callable[[str], object] | None = None,
    env: Mapping[str, str] | None = None,
    **flags: Any,
) -> BatchResult:
    """`batch_async` for a program that is not async. Ctrl-C stops it cleanly."""
    return blocking(partial(batch_async, tasks, out, on_progress=on_progress, env=env, **flags))


def _arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, given in flags.items():
        if isinstance(given, Mapping):
            given = [f"{join_key(key)}={show(value)}" for key, value in dotted_values(given)]
        flag = f"--{_FLAGS.get(name, name).replace('_', '-')}"
        for value in given if isinstance(given, list | tuple | set) else [given]:
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


async def _run(
    command: list[str],
    stdin: bytes,
    env: Mapping[str, str] | None,
    on_progress: Callable[[str], object] | None,
) -> tuple[int, str]:
    """Returns the exit code, and the error with which the command ended, if any."""
    printed, writing = child_pipe(child_writes=True)
    error: list[str] = []

    async def follow(printed: trio.abc.ReceiveStream) -> None:
        rest = b""
        async for data in printed:
            *lines, rest = (rest + data).split(b"\n")
            for line in (each.decode(errors="replace") for each in lines):
                if error or line.startswith(_ERROR):
                    error.append(line)
                elif on_progress:
                    await on_program_loop(partial(on_progress, line))

    async with printed, open_ungrouped_nursery() as nursery:
        nursery.start_soon(follow, printed)
        try:
            done = await run_tied(
                command,
                math.inf,
                stdin=stdin,
                stdout=writing,
                stderr=subprocess.STDOUT,
                env=env,
                deliver_cancel=_stop,
            )
        finally:
            os.close(writing)
    return done.returncode, "\n".join(error).removeprefix(_ERROR)


async def _stop(process: trio.Process) -> None:
    process.terminate()
    await trio.sleep(_STOP_SECONDS)
    process.kill()


def _read(folder: Path, finished: bool) -> BatchResult:
    results = Results(folder)
    runs = tuple(results) if (folder / RESULTS).is_file() else ()
    spent = results.spent()
    return BatchResult(folder, runs, finished, spent.tokens, spent.cost)
