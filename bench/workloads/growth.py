"""How triode's costs grow with the number of live threads and the size of the repository."""

import math
import time
from functools import partial
from statistics import median

from bench import system
from bench.client import Client
from bench.harness import Harness
from bench.script import stream
from bench.workload import Row, Workload
from bench.workloads.server import check_working_turns, working_turn
from bench.workloads.steps import echo_steps

THREAD_COUNTS = (1, 10, 100, 1000)
DELTA_PAUSE_SECONDS = 0.02
# Each is timed while all the others stream, so timing every one would be quadratic.
TIMED_INTERRUPTS = 100
LARGE_REPOSITORY_FILES = 100_000
LIVE_ROWS = {
    "Throughput": "steps/s",
    "Step, p50": "ms",
    "Step, p99": "ms",
    "Interrupt, p50": "ms",
    "Interrupt, p99": "ms",
    "Memory per idle thread": "MB",
}


def live_threads(count: int, harness: Harness) -> list[float]:
    endless = stream(10_000, pause=0.2)
    replies = [*working_turn(DELTA_PAUSE_SECONDS), endless]
    with harness.app_server(working_turn(), harness.repository()) as client:
        # The first turn loads code, which is not a cost of each thread.
        client.finish_turns(client.start_turns(client.start_threads(1)))
        empty_mb = system.pss_mb(harness.processes())
        harness.model.play(replies)
        threads = client.start_threads(count)
        started = time.monotonic()
        turns = client.start_turns(threads)
        client.finish_turns(turns)
        seconds = time.monotonic() - started
        idle_mb = (system.pss_mb(harness.processes()) - empty_mb) / count
        check_working_turns(harness, client, turns)
        steps = [
            step for conversation in harness.model.conversations() for step in conversation.steps
        ]
        interrupts = _interrupt_each(client, threads)
    return [len(steps) / seconds, *_percentiles(steps), *_percentiles(interrupts), idle_mb]


def _interrupt_each(client: Client, threads: list[str]) -> list[float]:
    """One after another, while those not yet interrupted go on streaming; then the rest."""
    turns = client.start_turns(threads)
    for turn in turns:
        client.read_until(partial(client.characters_streamed.get, turn))
    calls = [{"threadId": each, "turnId": turn} for each, turn in zip(threads, turns, strict=True)]
    latencies = []
    for call in calls[:TIMED_INTERRUPTS]:
        sent = time.monotonic()
        client.call("turn/interrupt", **call)
        client.finish_turns([call["turnId"]], "interrupted")
        latencies.append(time.monotonic() - sent)
    client.call_many("turn/interrupt", calls[TIMED_INTERRUPTS:])
    client.finish_turns(turns, "interrupted")
    return latencies


def _percentiles(seconds: list[float]) -> tuple[float, float]:
    return median(seconds) * 1e3, sorted(seconds)[math.ceil(len(seconds) * 0.99) - 1] * 1e3


def large_repository(harness: Harness) -> list[float]:
    first, *later = echo_steps(harness, LARGE_REPOSITORY_FILES).conversation.steps
    return [first * 1e3, median(later) * 1e3]


WORKLOADS = [
    *(
        Workload(
            f"live-{count}",
            partial(live_threads, count),
            [Row(title, unit, live_threads=count) for title, unit in LIVE_ROWS.items()],
            triode_only=True,
            slow=count == max(THREAD_COUNTS),
        )
        for count in THREAD_COUNTS
    ),
    Workload(
        "large-repository",
        large_repository,
        [Row("100,000 files: first step", "ms"), Row("100,000 files: later steps", "ms")],
        triode_only=True,
    ),
]
