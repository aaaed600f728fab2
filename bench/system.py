"""What the benchmarks need from Linux: a private network, and every process's true cost."""

import ctypes
import fcntl
import os
import platform
import re
import resource
import signal
import socket
import struct
from contextlib import suppress
from pathlib import Path

import psutil

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
MB = 1e6


def leave_the_network() -> None:
    """From here on, this process and its children have loopback alone. Call before any thread."""
    uid, gid = os.getuid(), os.getgid()
    libc("unshare", CLONE_NEWUSER | CLONE_NEWNET)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    raise_loopback()


def raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def adopt_orphans() -> None:
    """A sandbox's first process often ends as an orphan, with half of a command's CPU time."""
    libc("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def agent_processes(*others: int) -> list[psutil.Process]:
    """The running agent, its descendants and its orphans."""
    spared = {child for pid in others for child in psutil.Process(pid).children(recursive=True)}
    descendants = psutil.Process().children(recursive=True)
    return [each for each in descendants if each.pid not in others and each not in spared]


def reap(*others: int) -> None:
    """Ends what an agent left behind, so that it is counted now and disturbs no later run."""
    while leftovers := agent_processes(*others):
        _, alive = psutil.wait_procs(leftovers, timeout=0.1)
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def reaped_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peak_rss_mb(pid: int) -> float:
    """Not `ru_maxrss`, which a child inherits from the harness. 0 once the process has ended."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) * 1024 / MB if peak else 0


def pss_mb(processes: list[psutil.Process]) -> float:
    """Python's libraries count in full: PSS would put two thirds on the harness and the model.

    A fork of a Python process shares them with its parent, which has counted them already.
    """
    total, python = 0, psutil.Process().exe()
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            is_fork = psutil.Process(process.ppid()).cmdline() == process.cmdline()
            total += memory.rss if process.exe() == python and not is_fork else memory.pss
    return total / MB


def describe_machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}"
    )
