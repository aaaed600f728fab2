"""What an agent sends to the model while it fixes real bugs, by replaying recorded solutions."""

import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import dropwhile, pairwise, zip_longest
from pathlib import Path

import msgspec

from bench import recording
from bench.harness import Harness
from bench.tasks import TASKS, Task
from bench.workload import Row, Workload, WorkNotDone, check

# The default of both agents, so each offers the tools that most of its users get.
MODEL = "gpt-6.3-astra"
FIGURES = [
    ("requests", "count"),
    ("sent", "KB"),
    ("new", "KB"),
    ("sent without the fixed prefix", "KB"),
    ("tools' results", "KB"),
]


def tokens(harness: Harness) -> list[float]:
    by_task = measure(harness, TASKS)
    totals = [sum(column) for column in zip(*by_task, strict=True)]
    return [figure for figures in (totals, *by_task) for figure in figures]


def measure(harness: Harness, tasks: list[Task]) -> list[list[float]]:
    """The `FIGURES` of each task."""
    harness = replace(harness, agent=replace(harness.agent, model=MODEL))
    prefix = harness.exec([], harness.repository()).conversation.first_request_bytes
    by_task = []
    for task in tasks:
        try:
            requests = replay(harness, task)
        except WorkNotDone as failure:
            raise WorkNotDone(f"{task.name}: {failure}") from None
        sent = sum(map(len, requests))
        sizes = (sent, new_bytes(requests), sent - prefix * len(requests), result_bytes(requests))
        by_task.append([len(requests), *(size / 1e3 for size in sizes)])
    return by_task


def replay(harness: Harness, task: Task) -> list[bytes]:
    path = task.recording(harness.agent.name)
    with tempfile.TemporaryDirectory(dir=harness.scratch) as folder:
        (workspace := Path(folder, "project")).mkdir()
        task.create(workspace)
        check(path.exists(), f"there is no recording {path.name}")
        left = recording.replies(path.read_text())

        def next_reply(request: bytes) -> str:
            check(left, "the agent made more requests than were recorded")
            return recording.filled_in(left.pop(0), recording.placeholders(workspace, request))

        requests = converse(harness, task.prompt, workspace, next_reply)
        check(not left, "the agent made fewer requests than were recorded")
        task.check(workspace)
    return requests


def converse(
    harness: Harness, prompt: str, workspace: Path, next_reply: Callable[[bytes], str]
) -> list[bytes]:
    """Runs the agent to its exit, and returns its requests."""
    requests: list[bytes] = []
    harness.model.relay()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with harness.launch(["exec", "--json", prompt], workspace, **streams) as (process, _):
        while process.poll() is None:
            if request := harness.model.next_request():
                requests.append(request)
                harness.model.answer(recording.encode(next_reply(request), len(requests), request))
        check(process.returncode == 0, f"exit status {process.returncode}")
    return requests


def new_bytes(requests: list[bytes]) -> int:
    """What a provider's cache cannot serve: all after the prefix shared with the last request."""
    total = 0
    for before, now in pairwise([[], *map(prompt_parts, requests)]):
        changed = dropwhile(
            lambda pair: pair[0] == pair[1], zip_longest(before, now, fillvalue=b"")
        )
        total += sum(len(part) for _, part in changed)
    return total


def result_bytes(requests: list[bytes]) -> int:
    """Each result counts as often as it is sent."""
    items = (item for request in requests for item in msgspec.json.decode(request)["input"])
    return sum(len(msgspec.json.encode(item)) for item in items if "output" in item)


def prompt_parts(request: bytes) -> list[bytes]:
    """In the order in which the model reads them, which need not be that of the body."""
    body = msgspec.json.decode(request)
    parts = [body.get("instructions"), body.get("tools"), *body["input"]]
    return [msgspec.json.encode(part) for part in parts if part]


ROWS = [
    *(Row(f"All bugs: {title}", unit) for title, unit in FIGURES),
    *(Row(f"Bug `{task.name}`: {title}", unit) for task in TASKS for title, unit in FIGURES),
]
WORKLOADS = [Workload("tokens", tokens, ROWS, slow=True)]
