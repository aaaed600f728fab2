"""The interactive terminal, in a pseudo-terminal: how soon it is ready and shows a key."""

import itertools
import os
import re
import select
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median, quantiles

import psutil

from bench.harness import Harness
from bench.script import ANSWER, answer, command, note, reply, stream
from bench.workload import Row, Workload, check

PATIENCE_SECONDS = 30
KEYS = 100
KEY_PAUSE_SECONDS = 0.023
IDLE_SECONDS = 3
DELTAS_PER_WRITE, LEAST_DELTAS_A_SECOND = 12, 5000
ITEMS = 10_000
# With an older one, Codex first stops to advertise this.
CURRENT_MODEL = "gpt-6.3-astra"
# What every common terminal answers. An agent that asks in vain waits, Codex for 250 ms.
ANSWERS = {
    b"\x1b[c": b"\x1b[?62c",  # What it is.
    b"\x1b[6n": b"\x1b[1;1R",  # Where its cursor is.
    b"\x1b]10;?": b"\x1b]10;rgb:ffff/ffff/ffff\x1b\\",  # The text's colour.
    b"\x1b]11;?": b"\x1b]11;rgb:0000/0000/0000\x1b\\",  # The background's.
}
QUESTION = re.compile(b"|".join(map(re.escape, ANSWERS)))


class Pty:
    def __init__(self, master: int, pid: int, started: float) -> None:
        self.process, self.started = psutil.Process(pid), started
        self._master = master
        self._unread = b""
        # Each key is a character that nothing else prints.
        self._keys = (chr(code).encode() for code in itertools.count(0x4E00))

    def write(self, data: bytes) -> None:
        os.write(self._master, data)

    def shows(self, wanted: bytes, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while wanted not in self._unread:
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([self._master], [], [], left)[0]:
                return False
            data = os.read(self._master, 2**16)
            self.write(b"".join(ANSWERS[asked] for asked in QUESTION.findall(data)))
            self._unread = self._unread[-(2**12) :] + data
        self._unread = self._unread.partition(wanted)[2]
        return True

    def wait_for(self, wanted: bytes) -> None:
        check(self.shows(wanted, PATIENCE_SECONDS), f"no {wanted!r} in {self._unread[-300:]!r}")

    def watch(self, seconds: float) -> None:
        self.shows(b"\0never", seconds)

    def forget(self) -> None:
        self._unread = b""

    def echo_times(self) -> list[float]:
        times = []
        for key in itertools.islice(self._keys, KEYS):
            self.watch(KEY_PAUSE_SECONDS)
            pressed = time.monotonic()
            self.write(key)
            self.wait_for(key)
            times.append((time.monotonic() - pressed) * 1e3)
        return times


@contextmanager
def opened(harness: Harness, *arguments: str, files: int = 0) -> Iterator[Pty]:
    cwd = harness.repository(files)
    trust = f'projects={{"{cwd}" = {{trust_level = "trusted"}}}}'
    harness = harness.configured(*harness.settings, trust)
    flags = ["--no-daemon"] if harness.agent.name == "Codex" else []
    master, slave = os.openpty()
    with open(master), open(slave):
        termios.tcsetwinsize(master, (40, 120))
        tty.setcbreak(slave)  # Or the kernel would do the echoing.
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        with harness.launch(
            [*flags, *arguments], cwd, start_new_session=True, **streams
        ) as launched:
            yield Pty(master, launched[0].pid, launched[1])


def start(harness: Harness) -> list[float]:
    with opened(harness, "-m", CURRENT_MODEL) as pty:
        with_flag = _first_echo(pty)
    with opened(replace(harness, agent=replace(harness.agent, model=CURRENT_MODEL))) as pty:
        bare = _first_echo(pty)
        pty.write(b"\x15")  # Ctrl+U. With a draft, Codex hides the name.
        pty.wait_for(b"6.3-")
        named = time.monotonic() - pty.started
        pty.watch(2)
        pty.write("¶".encode())
        pty.wait_for("¶".encode())  # No dialog has replaced the composer.
        return [bare * 1e3, with_flag * 1e3, named * 1e3, pty.process.memory_info().rss / 1e6]


def _first_echo(pty: Pty) -> float:
    """The key is pressed again and again, since an agent may discard what comes early."""
    while not pty.shows("§".encode(), 0.005):
        check(time.monotonic() - pty.started < PATIENCE_SECONDS, "no key was echoed")
        pty.write("§".encode())
    return time.monotonic() - pty.started


def echo_under_load(harness: Harness) -> list[float]:
    loads = _echoes_while_streaming(harness), _echoes_while_flooding(harness)
    return [figure for times in loads for figure in (median(times), quantiles(times, n=20)[-1])]


def _echoes_while_streaming(harness: Harness) -> list[float]:
    harness.model.play([stream(100_000, pause=0.001, per_write=DELTAS_PER_WRITE)])
    with opened(harness, "hi") as pty:
        pty.wait_for(b"word word")
        times = pty.echo_times()
        conversation = harness.model.only_conversation()
        seconds = time.monotonic() - conversation.arrivals[0]
    check(not conversation.ends, "the stream ended before the typing")
    rate = conversation.writes * DELTAS_PER_WRITE / seconds
    check(rate > LEAST_DELTAS_A_SECOND, f"only {rate:.0f} deltas a second were sent")
    return times


def _echoes_while_flooding(harness: Harness) -> list[float]:
    harness.model.play([reply(command("call", "yes flooding-$((1+1))")), answer()])
    with opened(harness, "hi") as pty:
        pty.wait_for(b"flooding-2")
        times = pty.echo_times()
        check(any(each.name() == "yes" for each in harness.processes()), "the flood ended early")
    return times


def long_thread(harness: Harness) -> list[float]:
    medians = []
    for items in (1, ITEMS):
        with harness.in_one_home() as at_home:
            notes = [*map(note, range(items))]
            replies = [  # A response may hold only 1,024 items.
                reply(*notes[first : first + 1000], command(f"call_{first}", f": {first}"))
                for first in range(0, items, 1000)
            ]
            at_home.exec(replies, harness.repository())
            with opened(at_home, "resume", "--last", "--all") as pty:
                pty.wait_for(ANSWER.encode())
                medians.append(median(pty.echo_times()))
                pty.watch(1)
                before = sum(pty.process.cpu_times()[:2])
                pty.watch(IDLE_SECONDS)
                idle = sum(pty.process.cpu_times()[:2]) - before
    return [*medians, idle / IDLE_SECONDS * 100]


WORKLOADS = [
    Workload(
        "terminal",
        start,
        [
            Row("Terminal: launch to the first echoed key", "ms"),
            Row("Terminal: launch with a flag to the first echoed key", "ms"),
            Row("Terminal: launch to the model's name shown", "ms"),
            Row("Terminal: idle memory", "MB"),
        ],
    ),
    Workload(
        "typing",
        echo_under_load,
        [
            Row(f"Key echo {load}: {figure}", "ms")
            for load in ("at over 5,000 deltas a second", "while a command floods")
            for figure in ("p50", "p95")
        ],
        triode_only=True,
    ),
    Workload(
        "long-thread",
        long_thread,
        [
            Row("Key echo in a short thread: p50", "ms"),
            Row("Key echo in a thread of 10,000 items: p50", "ms"),
            Row("Terminal: idle CPU", "%"),
        ],
        triode_only=True,
    ),
]
