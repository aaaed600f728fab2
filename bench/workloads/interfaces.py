"""One turn of commands through each of triode's other ways in."""

import subprocess
import sys
import time
from dataclasses import replace

import psutil

from bench.client import Client
from bench.harness import Exec, Harness, check_echoes
from bench.script import answer, echo, reply
from bench.workload import Row, Workload, check
from bench.workloads.steps import REPOSITORY_FILES, STEPS

REPLIES = [reply(echo(number)) for number in range(STEPS)]
PROGRAM = "import triode; print(triode.run('hi').answer)"


def _figures(run: Exec) -> list[float]:
    check_echoes(run.conversation, range(STEPS))
    return [run.start_ms, run.step_ms]


def python_api(harness: Harness) -> list[float]:
    python = harness.running(sys.executable)
    return _figures(python.run(["-c", PROGRAM], REPLIES, harness.repository(REPOSITORY_FILES)))


def acp(harness: Harness) -> list[float]:
    cwd = harness.repository(REPOSITORY_FILES)
    harness.model.play([*REPLIES, answer()])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with harness.launch(["acp"], cwd, **pipes) as (process, started):
        editor = Client(process, jsonrpc="2.0")
        editor.call("initialize", protocolVersion=1)
        session = editor.call("session/new", cwd=str(cwd), mcpServers=[])["sessionId"]
        prompt = [{"type": "text", "text": "hi"}]
        ended = editor.call("session/prompt", sessionId=session, prompt=prompt)
        check(ended["stopReason"] == "end_turn", f"the turn ended with {ended}")
        process.communicate()
    conversation = harness.model.only_conversation()
    return _figures(Exec(started, 0, 0, conversation))


def daemon(harness: Harness) -> list[float]:
    """The second `exec` is measured, since the first makes the daemon load its code."""
    cwd, serving = harness.repository(REPOSITORY_FILES), ["app-server", "--listen", "unix://"]
    with harness.in_one_home() as harness, harness.launch(serving, cwd) as (process, _):
        while not (harness.home / ".triode/server/socket").exists():
            check(process.poll() is None, "the daemon exited")
            time.sleep(0.01)
        callers = replace(harness, lasting=(process.pid,))
        callers.exec(REPLIES[:1], cwd)
        sent = _characters_written(process)
        run = callers.exec(REPLIES, cwd)
        check(_characters_written(process) > sent + 100 * STEPS, "the daemon did not do the work")
    return _figures(run)


def _characters_written(process: subprocess.Popen[bytes]) -> int:
    return psutil.Process(process.pid).io_counters().write_chars


WORKLOADS = [
    Workload(
        name,
        measure,
        [Row(f"{title}: launch to the first request", "ms"), Row(f"{title}: step", "ms")],
        triode_only=True,
    )
    for name, title, measure in (
        ("python-api", "Python API", python_api),
        ("acp", "ACP", acp),
        ("daemon", "`exec` through the daemon", daemon),
    )
]
