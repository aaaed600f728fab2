"""What one run needs: an agent, the scripted model, and ways to drive and measure the agent."""

import os
import select
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from bench import system
from bench.agents import Agent
from bench.client import Client
from bench.model import Conversation, Model
from bench.script import ANSWER, Event, Reply, answer, echo, echoed
from bench.workload import WorkNotDone, check
from bench.workspaces import repository

PLACEHOLDERS = (".git", ".codex", ".agents", ".aws")
RSS_POLL_SECONDS = 0.01
# Rarely, because reading PSS walks every page table.
PSS_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Exec:
    started: float
    cpu_seconds: float
    peak_mb: float
    conversation: Conversation

    @property
    def start_ms(self) -> float:
        """From the launch to the first request."""
        return (self.conversation.arrivals[0] - self.started) * 1e3

    @property
    def step_ms(self) -> float:
        return median(self.conversation.steps) * 1e3


@dataclass(frozen=True)
class Harness:
    agent: Agent
    model: Model
    scratch: Path
    # By default, each launch gets a fresh one.
    home: Path | None = None
    # What the table should say beside this workload's figures.
    notes: set[str] = field(default_factory=set)
    # Lines for the top of config.toml.
    settings: tuple[str, ...] = ()
    # Processes that outlast a launch, and are no part of the agent's figures.
    lasting: tuple[int, ...] = ()

    def configured(self, *settings: str) -> "Harness":
        return replace(self, settings=settings)

    def running(self, program: str) -> "Harness":
        """Another program, in the agent's home and environment."""
        return replace(self, agent=replace(self.agent, program=Path(program)))

    @contextmanager
    def in_one_home(self) -> Iterator["Harness"]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as home:
            yield replace(self, home=Path(home))

    def ms_since_last_response(self) -> float:
        now = time.monotonic()
        return (now - self.model.only_conversation().ends[-1]) * 1e3

    def echo(self, number: int) -> Event:
        return echo(number, self.agent.command)

    def repository(self, files: int = 0) -> Path:
        return repository(self.scratch, files)

    def processes(self) -> list[psutil.Process]:
        return system.agent_processes(self.model.pid)

    @contextmanager
    def watch_pss(self) -> Iterator[list[float]]:
        """Samples the memory of all the agent's processes, the last time on leaving."""
        samples: list[float] = []
        done = threading.Event()

        def sample() -> None:
            while not done.wait(PSS_POLL_SECONDS):
                samples.append(system.pss_mb(self.processes()))

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield samples
        finally:
            done.set()
            sampler.join()
        samples.append(system.pss_mb(self.processes()))

    @contextmanager
    def launch(
        self, arguments: list[str], cwd: Path, **streams: Any
    ) -> Iterator[tuple[subprocess.Popen[bytes], float]]:
        """Starts the agent, and says when. Afterwards nothing of it is left."""
        with (
            _without_placeholders(cwd, Path("/tmp")),
            tempfile.TemporaryDirectory(dir=self.scratch) as fresh_home,
            _spool() as errors,
        ):
            env = self.agent.set_up_home(
                self.home or Path(fresh_home), self.model.url, self.settings
            )
            started = time.monotonic()
            argv = self.agent.argv(arguments)
            process = subprocess.Popen(argv, cwd=cwd, env=env, **{"stderr": errors} | streams)
            try:
                yield process, started
            except WorkNotDone as failure:
                raise WorkNotDone(f"{failure} {_read(errors)[-500:]}") from None
            finally:
                process.kill()
                process.wait()
                system.reap(self.model.pid, *self.lasting)

    def exec(self, replies: list[Reply], cwd: Path) -> Exec:
        return self.run(self.agent.headless("hi"), replies, cwd)

    def run(self, arguments: list[str], replies: list[Reply], cwd: Path) -> Exec:
        """Runs the agent to its exit, through the replies and a final answer."""
        self.model.play([*replies, answer()])
        cpu_before = system.reaped_cpu_seconds()
        with _spool() as events:
            streams = {"stdin": subprocess.DEVNULL, "stdout": events}
            with self.launch(arguments, cwd, **streams) as (process, started):
                peak_mb = _wait_and_weigh(process)
                output = _read(events)
                check(process.returncode == 0, f"exit status {process.returncode}: {output[-300:]}")
                check(ANSWER in output, "the answer is missing")
        conversation = self.model.only_conversation()
        return Exec(started, system.reaped_cpu_seconds() - cpu_before, peak_mb, conversation)

    @contextmanager
    def app_server(self, replies: list[Reply], cwd: Path) -> Iterator[Client]:
        """Every thread gets the same replies."""
        self.model.play(replies)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self.launch(["app-server"], cwd, **pipes) as (process, _):
            client = Client(process)
            client.initialize()
            yield client
            # Closes stdin. A clean exit reaps the server's children, whose CPU time counts.
            process.communicate()


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    """Milliseconds, and the result."""
    started = time.monotonic()
    result = function(*arguments, **keywords)
    return (time.monotonic() - started) * 1e3, result


def check_echoes(conversation: Conversation, numbers: Iterable[int]) -> None:
    outputs = conversation.outputs
    for number in numbers:
        output = outputs.get(f"call_{number}", "")
        check(echoed(number) in output, f"command {number} gave {output[:200]!r}")


@contextmanager
def _without_placeholders(*writable: Path) -> Iterator[None]:
    """Codex's sandbox mounts over empty folders, which stay if its commands have to be killed."""
    candidates = (folder / name for folder in writable for name in PLACEHOLDERS)
    absent = [path for path in candidates if not path.exists()]
    try:
        yield
    finally:
        for path in absent:
            with suppress(OSError):
                path.rmdir()


def _wait_and_weigh(process: subprocess.Popen[bytes]) -> float:
    peak_mb = 0.0
    with open(os.pidfd_open(process.pid)) as exited:
        while not select.select([exited], [], [], RSS_POLL_SECONDS)[0]:
            peak_mb = max(peak_mb, system.peak_rss_mb(process.pid))
    process.wait()
    return peak_mb


def _spool() -> Any:
    """A file, not a pipe, so that the harness sleeps while the agent writes."""
    return tempfile.TemporaryFile("w+", errors="replace")


def _read(spool: Any) -> str:
    spool.seek(0)
    return spool.read().strip()
