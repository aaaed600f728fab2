"""Long use: a turn of 2,000 steps, a thread of 10,000, and a stress test of 10,000 rounds."""

import functools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bench.agents import Agent
from bench.harness import Harness, timed
from bench.model import CHECKOUT, Model
from bench.script import ANSWER, Reply, answer, call, command, note, reply
from bench.workload import Row, Workload, check
from bench.workloads.terminal import opened

LONG_TURN_STEPS = 2000
LONG_THREAD_STEPS = 10_000
STEPS_PER_COMMAND = 10
STRESS_ROUNDS = 10_000
LONG_TURNS = ("max_steps = 20000", "model_context_window = 32000")


def busy_steps(count: int) -> list[Reply]:
    """A remark and a call with 1 KB of text. With no usage reported, the agent counts tokens."""

    def work(number: int) -> dict:
        if number % STEPS_PER_COMMAND == 0:
            return command(f"call_{number}", f"seq {number} {number + 200}")
        plan = [{"step": f"part {number} " * 100, "status": "pending"}]
        return call(f"call_{number}", "update_plan", plan=plan)

    return [reply(note(n), work(n), seconds=0, usage=None) for n in range(count)]


def long_turn(harness: Harness) -> list[float]:
    harness = harness.configured(*LONG_TURNS)
    replies = [*busy_steps(LONG_TURN_STEPS), answer()]
    with (
        harness.app_server(replies, harness.repository()) as client,
        harness.watch_pss() as samples,
    ):
        client.finish_turns(client.start_turns(client.start_threads(1)))
    conversation = harness.model.only_conversation()
    steps = conversation.steps
    check(len(steps) == LONG_TURN_STEPS, f"it took {len(steps)} steps")
    commands = client.commands_completed
    check(commands == LONG_TURN_STEPS // STEPS_PER_COMMAND, f"{commands} commands succeeded")
    check(conversation.summaries > 10, f"it compacted {conversation.summaries} times")
    times = [median(quarter) * 1e3 for quarter in _first_and_last_quarter(steps)]
    return [*times, *map(max, _first_and_last_quarter(samples))]


def _first_and_last_quarter(values: list[float]) -> tuple[list[float], list[float]]:
    quarter = max(len(values) // 4, 1)
    return values[:quarter], values[-quarter:]


@functools.cache
def home_with_a_long_thread(agent: Agent, model: Model, scratch: Path) -> Path:
    harness = Harness(agent, model, scratch, home=Path(tempfile.mkdtemp(dir=scratch)))
    harness.configured(*LONG_TURNS).exec(busy_steps(LONG_THREAD_STEPS), harness.repository())
    return harness.home


def resume(harness: Harness) -> list[float]:
    original = home_with_a_long_thread(harness.agent, harness.model, harness.scratch)
    with harness.in_one_home() as harness:
        shutil.copytree(original, harness.home, symlinks=True, dirs_exist_ok=True)
        [thread] = (path.stem for path in harness.home.glob(".triode/threads/*.jsonl"))
        with opened(harness, "resume", thread) as pty:
            pty.wait_for(ANSWER.encode())
            shown = (time.monotonic() - pty.started) * 1e3
        with harness.app_server([], harness.repository()) as client:
            bare, _ = timed(client.call, "thread/resume", threadId=thread, excludeTurns=True)
        with harness.app_server([], harness.repository()) as client:
            whole, result = timed(client.call, "thread/resume", threadId=thread)
            check(len(result["thread"]["turns"][0]["items"]) > LONG_THREAD_STEPS, "items are lost")
        run = harness.run(["exec", "resume", thread, "hi"], [], harness.repository())
    check(b"Note %d." % (LONG_THREAD_STEPS - 1) in run.conversation.last_request, "history is lost")
    return [run.start_ms, run.peak_mb, bare, whole, shown]


def stress(harness: Harness) -> list[float]:
    """The test suite's stress test, which brings its own model and does its own checking."""
    python = harness.running(sys.executable)
    with (
        tempfile.TemporaryDirectory(dir=harness.scratch) as folder,
        tempfile.TemporaryFile() as said,
    ):
        arguments = ["-m", "tests.support.stress", folder, "4", str(STRESS_ROUNDS)]
        with python.launch(arguments, CHECKOUT, stdout=said) as (process, started):
            # Its orphans are ours to reap, and there are tens of thousands.
            while (ended := os.wait())[0] != process.pid:
                pass
            check(ended[1] == 0, "the stress test found a fault:")
            minutes = (time.monotonic() - started) / 60
        said.seek(0)
        counts = ", ".join(f"{kind} {count:,}" for kind, count in json.load(said).items())
    harness.notes.add(f"leaked and lost nothing ({counts})")
    return [minutes]


WORKLOADS = [
    Workload(
        "long-turn",
        long_turn,
        [
            Row(f"2,000 steps: {figure} in the {part} quarter", unit)
            for figure, unit in (("step", "ms"), ("memory (PSS)", "MB"))
            for part in ("first", "last")
        ],
        triode_only=True,
    ),
    Workload(
        "resume",
        resume,
        [
            Row("Resume of 10,000 steps: `exec`, launch to the request", "ms"),
            Row("Resume of 10,000 steps: `exec`, peak memory", "MB"),
            Row("Resume of 10,000 steps: app server, without the items", "ms"),
            Row("Resume of 10,000 steps: app server, with every item", "ms"),
            Row("Resume of 10,000 steps: terminal, launch to the last answer", "ms"),
        ],
        triode_only=True,
    ),
    Workload(
        "stress",
        stress,
        [Row("Storm of 10,000 rounds", "min")],
        triode_only=True,
        slow=True,
    ),
]
