"""`exec` and the terminal, with a daemon running."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import triode
from tests.support.model import Gate, say
from tests.support.model.calls import patch, run
from tests.support.rig import TRIODE
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until


@pytest.fixture
def daemon(rig):
    its_own = {"ONLY_DAEMON": "daemon", "MODEL_KEY": "daemon-key"}
    started = rig.run("daemon", "start", env=rig.env | its_own, cwd=rig.temp)
    process = psutil.Process(int(re.search(r"pid (\d+)", started.stdout)[1]))
    yield process
    rig.run("daemon", "stop")
    assert (rig.home / "log" / "daemon.log").read_text().count("\n") == 1


def sleeps(rig):
    return rig.processes("sleep")


def test_starting_and_stopping(rig, model, daemon):
    assert f"pid {daemon.pid}" in rig.run("daemon", "start").stdout
    model.script(run("sleep 99"))
    with rig.start("exec", "Wait.") as client:
        assert daemon in wait_until(lambda: sleeps(rig))[0].parents()
        thread = rig.transcripts()[0].stem
        assert f"triode resume {thread}" in rig.run("daemon", "status").stdout
        assert f"Interrupted {thread}" in rig.run("daemon", "stop").stdout
        assert not sleeps(rig)
        assert "interrupted" in client.communicate()[1]
    assert client.returncode == 1
    assert "not running" in rig.run("daemon", "status", code=1).stdout


def test_a_killed_daemon_is_no_obstacle(rig, model, daemon):
    model.script(run("sleep 99"), "By myself.")
    with rig.start("exec", "Wait.") as client:
        wait_until(lambda: sleeps(rig))
        daemon.kill()
        assert "connection to the app server was lost" in client.communicate()[1]
    assert (rig.home / "server" / "socket").exists()
    assert rig.exec("resume", "--last", "Go on.").stdout == "By myself.\n"
    assert f"pid {daemon.pid}" not in rig.run("daemon", "start").stdout


def test_a_daemon_of_another_version_is_passed_over_and_replaced(rig, model):
    old = "import triode; triode.__version__ = '0.0.1'; import triode.__main__ as m; m.main()"
    command = [sys.executable, "-c", old, "app-server", "--listen", "unix://"]
    model.script("By myself.")
    with subprocess.Popen(command, env=rig.env, stderr=subprocess.PIPE) as older:
        try:
            older.stderr.readline()
            alone = rig.exec("Hi.")
            assert alone.stdout == "By myself.\n"
            assert "The daemon is triode 0.0.1" in alone.stderr
            assert "0.0.1" not in rig.run("daemon", "start").stdout
            assert older.wait() == 0
        finally:
            older.kill()
            rig.run("daemon", "stop")


class Installation:
    """A copy of triode, which runs with `env`."""

    def __init__(self, rig):
        self._package = rig.folder / "site" / "triode"
        self.env = rig.env | {"PYTHONPATH": str(self._package.parent)}
        shutil.copytree(Path(triode.__file__).parent, self._package)

    def replace_with_code_that_raises(self):
        for module in (*self._package.rglob("*.py"), self._package / "pipeline/protocol/new.py"):
            module.write_text("raise SystemExit('This is the new code.')")

    def reinstall(self):
        shutil.rmtree(self._package)
        shutil.copytree(Path(triode.__file__).parent, self._package)
        (self._package / "actors/files.py").touch()


def test_after_a_reinstall_the_daemon_finishes_its_turn_and_is_replaced(rig, model):
    model.script([gate := Gate(), patch("*** Add File: made\n+text")], "Done.", "By myself.")
    copy = Installation(rig)
    before = rig.run("daemon", "start", env=copy.env).stdout
    try:
        with rig.start("exec", "-s", "workspace-write", "Go.") as client:
            gate.reached.wait()
            assert "At work" in rig.run("daemon", "status").stdout
            copy.replace_with_code_that_raises()
            gate.open()
            assert client.communicate()[0] == "Done.\n" and (rig.work / "made").exists()
        copy.reinstall()
        assert "another installation" in rig.exec("Hi.", env=copy.env).stderr
        after = rig.run("daemon", "start", env=copy.env).stdout
        assert after.split("\n")[0] != before.split("\n")[0] and "another" not in after
    finally:
        rig.run("daemon", "stop")


def test_a_terminal_goes_on_with_its_own_code_after_a_reinstall(rig, model):
    model.script(run("touch made"), "Done.")
    copy = Installation(rig)
    with Terminal([TRIODE, "-s", "danger-full-access", "-a", "never"], copy.env, rig.work) as seat:
        seat.see("% context")
        seat.watch(1)
        copy.replace_with_code_that_raises()
        seat.enter("Go.")
        seat.see("─ Done")
        seat.enter("/diff")
        seat.see("made")
        assert "new code" not in seat.text and (rig.work / "made").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_daemon_without_descriptors_says_so_recovers_and_can_be_stopped(rig, model, daemon):
    def use_them_up():
        wait_until(lambda: len(daemon.net_connections("unix")) == sockets)
        used = {int(fd) for fd in os.listdir(f"/proc/{daemon.pid}/fd")}
        first_free = min(set(range(len(used) + 1)) - used)
        daemon.rlimit(resource.RLIMIT_NOFILE, (first_free, limits[1]))

    limits, sockets = daemon.rlimit(resource.RLIMIT_NOFILE), len(daemon.net_connections("unix"))
    model.script("By myself.", run("sleep 99"))
    use_them_up()
    assert "Too many open files" in rig.exec("Hi.").stderr
    daemon.rlimit(resource.RLIMIT_NOFILE, limits)
    with rig.start("exec", "Wait.") as client:
        assert daemon in wait_until(lambda: sleeps(rig))[0].parents()
        sockets = len(daemon.net_connections("unix"))
        use_them_up()
        assert "has stopped" in rig.run("daemon", "stop").stdout
        assert "interrupted" in client.communicate()[1] and not sleeps(rig)


def test_each_run_has_its_callers_folder_variables_keys_and_flags(rig, model, daemon):
    rig.configure(env_key="MODEL_KEY")
    (folder := rig.work / "inner").mkdir()
    model.script(run('echo "$PWD [$ONLY_DAEMON] $ODD" > seen'), "Done.")
    assert "MODEL_KEY" in rig.exec("Hi.", code=1).stderr
    mine = rig.env | {"MODEL_KEY": "my-key", "ODD": os.fsdecode(b"\xff=\n.")}
    rig.exec("-m", "another", "Hi.", env=mine, cwd=folder)

    assert (folder / "seen").read_bytes() == bytes(folder) + b" [] \xff=\n.\n"
    assert model.requests[0].headers["authorization"] == "Bearer my-key"
    assert model.requests[0].body["model"] == "another"


def test_a_client_of_the_daemon_loads_no_core_unless_told_to(rig, model, daemon):
    model.always("Hello.")
    watched = rig.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    core = re.compile(r"triode\.actors\.(providers|sandbox|session)|httpcore|wsproto")
    assert not core.findall(rig.exec("Hi.", env=watched).stderr)
    assert core.findall(rig.exec("--no-daemon", "resume", "--last", "Hi.", env=watched).stderr)


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_exec_leaves_no_turn_and_no_job_behind(rig, model, daemon, ending):
    model.script(run("sleep 98", yield_time_ms=250), run("sleep 99") if ending else "Done.")
    with rig.start("exec", "Wait.") as client:
        if ending:
            wait_until(lambda: len(sleeps(rig)) == 2)
            client.send_signal(ending)
        client.communicate()
    if ending == signal.SIGKILL:
        wait_until(lambda: not sleeps(rig) and '"interrupted"' in rig.transcripts()[0].read_text())
    else:
        assert not sleeps(rig)
        assert client.returncode == (128 + ending if ending else 0)


def test_a_turn_outlives_its_terminal_and_is_shown_live_to_the_next(rig, model, daemon):
    model.script([say("Before."), gate := Gate(), run("touch approved")], "After.")
    flags = "-s", "workspace-write", "-a", "untrusted"
    with Terminal([TRIODE, *flags, "Go."], rig.env, rig.work) as terminal:
        terminal.see("Before.")
    gate.open()
    with Terminal([TRIODE, *flags, "resume", "--last"], rig.env, rig.work) as terminal:
        terminal.see("Before.", "touch approved", "Yes")
        terminal.watch(1)  # Keys typed as a question appears are not its answer.
        terminal.press("y")
        terminal.see("After.")
        assert terminal.text.count("Before.") == 1
    assert (rig.work / "approved").exists()
