"""Runs workloads on the agents in turn, and gathers the figures."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from msgspec import Struct

from bench.agents import Agent
from bench.harness import Harness
from bench.model import Model
from bench.script import command, reply
from bench.workload import Row, Workload, WorkNotDone, check

RUN_TIMEOUT_SECONDS = 600
SLOW_TIMEOUT_SECONDS = 7200
MOUNT_NAMESPACE = "/proc/self/ns/mnt"


class Result(Struct):
    workload: str
    row: Row
    # Each run's figure, by agent. An agent that failed any run has none.
    figures: dict[str, list[float]]

    def ratio(self, peer: str) -> float | None:
        if {peer, "triode"} <= self.figures.keys():
            return median(self.figures[peer]) / median(self.figures["triode"])
        return None


class Report(Struct):
    command: str
    machine: str
    versions: dict[str, str]
    results: list[Result] = []
    notes: list[str] = []
    failures: list[str] = []
    format_version: int = 1


def check_sandbox(harness: Harness) -> None:
    """Also the warm-up, which brings the agent's files into the page cache."""
    if harness.agent.name == "pi":  # It has none.
        harness.exec([reply(harness.echo(0))], harness.repository())
        return
    inside, outside = harness.repository() / "inside", harness.scratch / "outside"
    probe = command("call", f"readlink {MOUNT_NAMESPACE} > {inside}; touch {outside}")
    with _deadline():
        harness.exec([reply(probe)], inside.parent)
    check(inside.exists(), f"{harness.agent.name} cannot write in its workspace")
    check(not outside.exists(), f"{harness.agent.name} is not sandboxed")
    # Landlock alone costs much less than bubblewrap, so a fallback to it would flatter.
    own_mounts = inside.read_text().strip() not in ("", os.readlink(MOUNT_NAMESPACE))
    check(own_mounts, f"{harness.agent.name} does not use bubblewrap")
    inside.unlink()


def run_workload(
    workload: Workload, agents: list[Agent], model: Model, scratch: Path, runs: int, report: Report
) -> None:
    harnesses = [Harness(a, model, scratch) for a in agents if workload.is_for(a.name)]
    figures: dict[str, list[list[float]]] = {harness.agent.name: [] for harness in harnesses}
    for run in range(runs):
        # The order alternates, so that neither always inherits the other's leftovers.
        for harness in reversed(harnesses) if run % 2 else harnesses:
            if (name := harness.agent.name) not in figures:
                continue
            print(f"{workload.name}: {name}, run {run + 1} of {runs}", file=sys.stderr)
            try:
                with _deadline(SLOW_TIMEOUT_SECONDS if workload.slow else RUN_TIMEOUT_SECONDS):
                    figures[name].append(workload.measure(harness))
            except Exception as failure:  # Whatever it is, the other workloads' figures stand.
                if not isinstance(failure, WorkNotDone):
                    traceback.print_exc()
                del figures[name]
                report.failures.append(f"`{workload.name}`: {name} failed: {failure}")
    for column, row in enumerate(workload.rows):
        by_agent = {name: [run[column] for run in own] for name, own in figures.items()}
        report.results.append(Result(workload.name, row, by_agent))
    report.notes += [
        f"`{workload.name}`: {h.agent.name} {note}." for h in harnesses for note in h.notes
    ]


@contextmanager
def _deadline(seconds: int = RUN_TIMEOUT_SECONDS) -> Iterator[None]:
    signal.signal(signal.SIGALRM, lambda *_: check(False, f"over {seconds} s"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
