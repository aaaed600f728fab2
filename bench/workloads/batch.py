"""Many three-step tasks: `triode batch`, against `codex exec` under `xargs -P`."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from bench import system
from bench.harness import Harness, check_echoes
from bench.script import answer, echo, reply
from bench.workload import Row, Workload, check

TASKS, MANY_TASKS, IN_FLIGHT = 1_000, 10_000, 200
FILES = 20
LARGE_FILES, LARGE_TASKS, LARGE_JOBS = 2500, 200, 4
XARGS_SETTINGS, TRIAL_TASKS = (2, 4, 8, 16, 32), 32
# Unlike triode's, these tasks make no diff and keep their copies, which is to Codex's advantage.
CODEX_TASK = 'cp -R "$1" "$2" && cd "$2" && exec "$0" exec --json hi </dev/null'
SPARE_BYTES = 2**30


@contextmanager
def _batch(
    harness: Harness, tasks: int, jobs: int, files: int = FILES
) -> Iterator[tuple[subprocess.Popen[bytes], float]]:
    repository = harness.repository(files)
    with tempfile.TemporaryDirectory(dir=harness.scratch) as folder:
        listed = Path(folder, "tasks")
        if harness.agent.name == "triode":
            listed.write_text(f"{json.dumps({'prompt': 'hi', 'repo': str(repository)})}\n" * tasks)
            arguments = ["batch", str(listed), "--out", "out", "--jobs", str(jobs)]
        else:
            listed.write_text("".join(f"{number}\n" for number in range(tasks)))
            task = ["sh", "-c", CODEX_TASK, str(harness.agent.program), str(repository)]
            arguments = ["-a", str(listed), "-n", "1", "-P", str(jobs), *task]
            harness = harness.running(shutil.which("xargs"))
        with harness.launch(arguments, Path(folder), stdout=subprocess.DEVNULL) as launched:
            yield launched


def _seconds(harness: Harness, tasks: int, jobs: int, files: int = FILES) -> float:
    harness.model.play([reply(echo(0)), reply(echo(1)), answer()])
    with _batch(harness, tasks, jobs, files) as (process, started):
        check(process.wait() == 0, f"exit status {process.returncode}")
        seconds = time.monotonic() - started
    conversations = harness.model.conversations()
    check(len(conversations) == tasks, f"the model saw {len(conversations)} of {tasks} tasks")
    for conversation in conversations:
        check_echoes(conversation, [0, 1])
    return seconds


def speed(harness: Harness) -> list[float]:
    jobs = IN_FLIGHT
    if harness.agent.name != "triode":
        jobs = min(XARGS_SETTINGS, key=lambda setting: _seconds(harness, TRIAL_TASKS, setting))
        harness.notes.add(f"was fastest with `xargs -P {jobs}`")
    return [_seconds(harness, TASKS, jobs) / TASKS * 1e3]


def large_repository(harness: Harness) -> list[float]:
    small, large = (
        _seconds(harness, LARGE_TASKS, LARGE_JOBS, files) / LARGE_TASKS * 1e3
        for files in (FILES, LARGE_FILES)
    )
    return [large, large - small]


def memory(harness: Harness) -> list[float]:
    """The second response never ends, so every task is in flight when they are weighed."""
    harness.model.play([reply(echo(0)), reply(echo(1), seconds=3600)])
    with _batch(harness, IN_FLIGHT, IN_FLIGHT) as (process, _):
        while sum(len(c.arrivals) == 2 for c in harness.model.conversations()) < IN_FLIGHT:
            check(process.poll() is None, "it ended early")
            check(psutil.virtual_memory().available > SPARE_BYTES, "the machine has no more memory")
            time.sleep(0.5)
        time.sleep(1)  # For the sandboxes that triode starts ahead.
        weight = system.pss_mb(harness.processes())
        process.terminate()
        process.wait()
    return [weight]


def growth(harness: Harness) -> list[float]:
    peaks = []
    for tasks in (TASKS, MANY_TASKS):
        with harness.watch_pss() as samples:
            _seconds(harness, tasks, IN_FLIGHT)
        peaks.append(max(samples))
    return peaks


WORKLOADS = [
    Workload("batch", speed, [Row("Batch of 1,000 three-step tasks, each", "ms")], slow=True),
    Workload(
        "batch-large",
        large_repository,
        [
            Row("Batch among 2,500 files: each task", "ms"),
            Row("Batch among 2,500 files: beyond a task among 20", "ms"),
        ],
        triode_only=True,
        slow=True,
    ),
    Workload("batch-memory", memory, [Row("Batch with 200 in flight (PSS)", "MB")], slow=True),
    Workload(
        "batch-growth",
        growth,
        [Row(f"Batch of {tasks:,} tasks, peak (PSS)", "MB") for tasks in (TASKS, MANY_TASKS)],
        triode_only=True,
        slow=True,
    ),
]
