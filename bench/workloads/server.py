"""Streaming, interrupting and many threads at once, through `app-server`."""

import os
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from bench import system
from bench.client import Client
from bench.harness import Harness, check_echoes
from bench.script import WORD, Reply, answer, command, echo, reply, stream
from bench.workload import Row, Workload, check
from bench.workloads.steps import REPOSITORY_FILES

BURST_DELTAS = 50_000
SLEEPERS = 8
SLEEP = ["sleep", "600"]
START_PATIENCE_SECONDS = 20
DEATH_PATIENCE_SECONDS = 1
THREADS = 50
COMMANDS_PER_THREAD = 3
DELTAS_PER_THREAD = 300


def burst(harness: Harness) -> list[float]:
    with harness.app_server([stream(BURST_DELTAS, per_write=100)], harness.repository()) as client:
        [turn] = client.start_turns(client.start_threads(1))
        client.finish_turns([turn])
        finished = time.monotonic()
    check(client.characters_streamed[turn] == BURST_DELTAS * len(WORD), "deltas were lost")
    conversation = harness.model.only_conversation()
    return [(finished - conversation.arrivals[0]) / BURST_DELTAS * 1e6]


def interrupt(harness: Harness) -> list[float]:
    """Until every command is dead; for an agent that leaves them alive, until it answers."""
    calls = [command(f"call_{number}", " ".join(SLEEP)) for number in range(SLEEPERS)]
    with harness.app_server([reply(*calls), answer()], harness.repository()) as client:
        [thread] = client.start_threads(1)
        [turn] = client.start_turns([thread])
        with ExitStack() as stack, ThreadPoolExecutor() as pool:
            sleepers = [stack.enter_context(open(os.pidfd_open(pid))) for pid in _sleepers(harness)]
            last_death = pool.submit(_time_of_last_death, sleepers)
            sent = time.monotonic()
            client.call("turn/interrupt", threadId=thread, turnId=turn)
            acknowledged = time.monotonic()
        client.finish_turns([turn], "interrupted")
    if not last_death.result():
        check(harness.agent.name != "triode", "commands outlived the interrupt")
        harness.notes.add("left the commands alive, so its figure is the time to acknowledge")
    return [((last_death.result() or acknowledged) - sent) * 1e3]


def _sleepers(harness: Harness) -> list[int]:
    deadline = time.monotonic() + START_PATIENCE_SECONDS
    while True:
        check(time.monotonic() < deadline, f"{SLEEPERS} commands never ran at once")
        time.sleep(0.2)
        with suppress(psutil.NoSuchProcess):
            pids = [
                process.pid
                for process in harness.processes()
                if process.name() == "sleep" and process.cmdline() == SLEEP
            ]
            if len(pids) == SLEEPERS:
                return pids


def _time_of_last_death(pidfds: list) -> float | None:
    for pidfd in pidfds:
        if not select.select([pidfd], [], [], DEATH_PATIENCE_SECONDS)[0]:
            return None
    return time.monotonic()


def working_turn(pause: float = 0) -> list[Reply]:
    """Commands and text, with the text spread evenly over the responses."""
    share = DELTAS_PER_THREAD // (COMMANDS_PER_THREAD + 1)
    steps = [stream(share, echo(number), pause=pause) for number in range(COMMANDS_PER_THREAD)]
    return [*steps, stream(share, pause=pause)]


def check_working_turns(harness: Harness, client: Client, turns: list[str]) -> None:
    streamed = {client.characters_streamed[turn] for turn in turns}
    check(streamed == {DELTAS_PER_THREAD * len(WORD)}, "deltas were lost")
    conversations = harness.model.conversations()
    check(len(conversations) == len(turns), f"the model saw {len(conversations)} threads")
    for conversation in conversations:
        check_echoes(conversation, range(COMMANDS_PER_THREAD))


def threads(harness: Harness) -> list[float]:
    cwd = harness.repository(REPOSITORY_FILES)
    cpu_before = system.reaped_cpu_seconds()
    with harness.app_server(working_turn(), cwd) as client, harness.watch_pss() as samples:
        started = time.monotonic()
        turns = client.start_turns(client.start_threads(THREADS))
        client.finish_turns(turns)
        seconds = time.monotonic() - started
    check_working_turns(harness, client, turns)
    return [seconds, system.reaped_cpu_seconds() - cpu_before, max(samples)]


WORKLOADS = [
    Workload("burst", burst, [Row("Burst of 50,000 text deltas, each", "µs")]),
    Workload("interrupt", interrupt, [Row("Interrupt with 8 commands running", "ms")]),
    Workload(
        "threads",
        threads,
        [
            Row("50 threads at once: time", "s"),
            Row("50 threads at once: CPU", "s"),
            Row("50 threads at once: memory (PSS)", "MB"),
        ],
    ),
]
