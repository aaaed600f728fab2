"""A program that runs shell scripts inside and outside triode's sandbox, and prints their cost.

`sandbox_cost.py SCRIPT COUNT JOURNAL` runs the script COUNT times in the folder `outside`, and as
often in `inside`, taking turns. It uses the sandbox directly, so no other part of a step counts.
"""

import json
import os
import resource
import shutil
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import trio

from triode.actors.config.load import load_settings
from triode.actors.sandbox import Command, open_sandbox, open_sandboxes
from triode.actors.supervisor.messages import JournalSpec
from triode.pipeline.config.settings import Caller

MAX_TURNS = 10


def clocks() -> Counter[str]:
    """Seconds so far: by the wall clock, and of CPU here, in supervisors and in ended commands."""
    own, supervisors = resource.getrusage(resource.RUSAGE_CHILDREN), psutil.Process().children(True)
    threads = (path for each in supervisors for path in Path(f"/proc/{each.pid}/task").iterdir())
    reaped = sum(sum(each.cpu_times()[2:4]) for each in supervisors)
    seconds: Any = {
        "supervisor": sum(int((t / "schedstat").read_text().split()[0]) for t in threads) / 1e9,
        "command": own.ru_utime + own.ru_stime + reaped,
        "caller": time.process_time(),
        "wall": time.monotonic(),
    }
    return Counter(seconds)


async def main(script: str, count: int, journalled: bool) -> None:
    settings = load_settings(Caller(cwd=Path.cwd(), env=dict(os.environ)))
    bash = shutil.which("bash") or "bash"
    async with (
        open_sandboxes() as sandboxes,
        open_sandbox(sandboxes, settings.caller, "bench") as sandbox,
    ):
        sandbox.configure(settings)
        sandbox.prepare(permissions := sandbox.permissions(settings))

        journal = None
        if journalled and permissions.journals:
            folder = permissions.journals / f"bench-{os.getpid()}"
            journal = JournalSpec(bytes(folder), os.getcwdb(), None, 2**30)

        async def inside(script: str) -> int:
            command = Command(script, Path.cwd(), login=False, journal=journal)
            process = await sandbox.spawn(command, permissions)
            while output := await process.receive_some():
                sys.stderr.buffer.write(output)
            return await process.wait()

        async def outside(script: str) -> int:
            to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
            shell = os.posix_spawn(bash, [bash, "-c", script], env, file_actions=to_stderr)  # noqa: ASYNC221
            return os.waitpid(shell, 0)[1]  # noqa: ASYNC222

        env = dict(os.environb)
        await inside(":")  # The sandbox is set up before anything is counted.
        costs: dict[str, Counter[str]] = {"outside": Counter(), "inside": Counter()}
        turns = min(count, MAX_TURNS)
        for run in (outside, inside) * turns:
            before = clocks()
            for _ in range(count // turns):
                if await run(f"cd {run.__name__}; {script}"):
                    sys.exit(f"The script failed {run.__name__} the sandbox.")
            costs[run.__name__].update(clocks())
            costs[run.__name__].subtract(before)
    print(json.dumps(costs))


if __name__ == "__main__":
    trio.run(main, sys.argv[1], int(sys.argv[2]), bool(sys.argv[3]))
