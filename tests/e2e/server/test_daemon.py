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
from tests.support.harness import TRIODE
from tests.support.model import Gate, say
from tests.support.model.calls import patch, run
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until


@pytest.fixture
def daemon(harness):
    its_own = {"ONLY_DAEMON": "daemon", "MODEL_KEY": "daemon-key"}
    started = harness.run("daemon", "start", env=harness.env | its_own, cwd=harness.temp)
    process = psutil.Process(int(re.search(r"pid (\d+)", started.stdout)[1]))
    yield process
    harness.run("daemon", "stop")
    assert (harness.home / "log" / "daemon.log").read_text().count("\n") == 1


def sleeps(harness):
    return harness.processes("sleep")


def test_starting_and_stopping(harness, model, daemon):
    assert f"pid {daemon.pid}" in harness.run("daemon", "start").stdout
    model.script(run("sleep 99"))
    with harness.start("exec", "Wait.") as client:
        assert daemon in wait_until(lambda: sleeps(harness))[0].parents()
        thread = harness.transcripts()[0].stem
        assert f"triode resume {thread}" in harness.run("daemon", "status").stdout
        assert f"Interrupted {thread}" in harness.run("daemon", "stop").stdout
        assert not sleeps(harness)
        assert "interrupted" in client.communicate()[1]
    assert client.returncode == 1
    assert "not running" in harness.run("daemon", "status", code=1).stdout


def test_a_killed_daemon_is_no_obstacle(harness, model, daemon):
    model.script(run("sleep 99"), "By myself.")
    with harness.start("exec", "Wait.") as client:
        wait_until(lambda: sleeps(harness))
        daemon.kill()
        assert "connection to the app server was lost" in client.communicate()[1]
    assert (harness.home / "server" / "socket").exists()
    assert harness.exec("resume", "--last", "Go on.").stdout == "By myself.\n"
    assert f"pid {daemon.pid}" not in harness.run("daemon", "start").stdout


def test_a_daemon_of_another_version_is_passed_over_and_replaced(harness, model):
    old = (
        "import triode.version as v; v.__version__ = '0.0.1'; import triode.__main__ as m; m.main()"
    )
    command = [sys.executable, "-c", old, "app-server", "--listen", "unix://"]
    model.script("By myself.")
    with subprocess.Popen(command, env=harness.env, stderr=subprocess.PIPE) as older:
        try:
            older.stderr.readline()
            alone = harness.exec("Hi.")
            assert alone.stdout == "By myself.\n"
            assert "The daemon is triode 0.0.1" in alone.stderr
            assert "0.0.1" not in harness.run("daemon", "start").stdout
            assert older.wait() == 0
        finally:
            older.kill()
            harness.run("daemon", "stop")


class Installation:
    """A copy of triode, which runs with `env`."""

    def __init__(self, harness):
        self._package = harness.folder / "site" / "triode"
        self.env = harness.env | {"PYTHONPATH": str(self._package.parent)}
        shutil.copytree(Path(triode.__file__).parent, self._package)

    def replace_with_code_that_raises(self):
        for module in (*self._package.rglob("*.py"), self._package / "pipeline/protocol/new.py"):
            module.write_text("raise SystemExit('This is the new code.')")

    def reinstall(self):
        shutil.rmtree(self._package)
        shutil.copytree(Path(triode.__file__).parent, self._package)
        (self._package / "actors/system/files.py").touch()


def test_after_a_reinstall_the_daemon_finishes_its_turn_and_is_replaced(harness, model):
    model.script([gate := Gate(), patch("*** Add File: made\n+text")], "Done.", "By myself.")
    copy = Installation(harness)
    before = harness.run("daemon", "start", env=copy.env).stdout
    try:
        with harness.start("exec", "-s", "workspace-write", "Go.") as client:
            gate.reached.wait()
            assert "At work" in harness.run("daemon", "status").stdout
            copy.replace_with_code_that_raises()
            gate.open()
            assert client.communicate()[0] == "Done.\n" and (harness.work / "made").exists()
        copy.reinstall()
        assert "another installation" in harness.exec("Hi.", env=copy.env).stderr
        after = harness.run("daemon", "start", env=copy.env).stdout
        assert after.split("\n")[0] != before.split("\n")[0] and "another" not in after
    finally:
        harness.run("daemon", "stop")


def test_a_terminal_goes_on_with_its_own_code_after_a_reinstall(harness, model):
    model.script(run("touch made"), "Done.")
    copy = Installation(harness)
    with Terminal(
        [TRIODE, "-s", "danger-full-access", "-a", "never"], copy.env, harness.work
    ) as terminal_user:
        terminal_user.see("% context")
        terminal_user.watch(1)
        copy.replace_with_code_that_raises()
        terminal_user.enter("Go.")
        terminal_user.see("─ Done")
        terminal_user.enter("/diff")
        terminal_user.see("made")
        assert "new code" not in terminal_user.text and (harness.work / "made").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_daemon_without_descriptors_says_so_recovers_and_can_be_stopped(harness, model, daemon):
    def use_them_up():
        wait_until(lambda: len(daemon.net_connections("unix")) == sockets)
        used = {int(fd) for fd in os.listdir(f"/proc/{daemon.pid}/fd")}
        first_free = min(set(range(len(used) + 1)) - used)
        daemon.rlimit(resource.RLIMIT_NOFILE, (first_free, limits[1]))

    limits, sockets = daemon.rlimit(resource.RLIMIT_NOFILE), len(daemon.net_connections("unix"))
    model.script("By myself.", run("sleep 99"))
    use_them_up()
    assert "Too many open files" in harness.exec("Hi.").stderr
    daemon.rlimit(resource.RLIMIT_NOFILE, limits)
    with harness.start("exec", "Wait.") as client:
        assert daemon in wait_until(lambda: sleeps(harness))[0].parents()
        sockets = len(daemon.net_connections("unix"))
        use_them_up()
        assert "has stopped" in harness.run("daemon", "stop").stdout
        assert "interrupted" in client.communicate()[1] and not sleeps(harness)


def test_each_run_has_its_callers_folder_variables_keys_and_flags(harness, model, daemon):
    harness.configure(env_key="MODEL_KEY")
    (folder := harness.work / "inner").mkdir()
    model.script(run('echo "$PWD [$ONLY_DAEMON] $ODD" > seen'), "Done.")
    assert "MODEL_KEY" in harness.exec("Hi.", code=1).stderr
    mine = harness.env | {"MODEL_KEY": "my-key", "ODD": os.fsdecode(b"\xff=\n.")}
    harness.exec("-m", "another", "Hi.", env=mine, cwd=folder)

    assert (folder / "seen").read_bytes() == bytes(folder) + b" [] \xff=\n.\n"
    assert model.requests[0].headers["authorization"] == "Bearer my-key"
    assert model.requests[0].body["model"] == "another"


def test_a_client_of_the_daemon_loads_no_core_unless_told_to(harness, model, daemon):
    model.always("Hello.")
    watched = harness.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    core = re.compile(r"triode\.actors\.(providers|sandbox|session)|httpcore|wsproto")
    assert not core.findall(harness.exec("Hi.", env=watched).stderr)
    assert core.findall(harness.exec("--no-daemon", "resume", "--last", "Hi.", env=watched).stderr)


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_exec_leaves_no_turn_and_no_job_behind(harness, model, daemon, ending):
    model.script(run("sleep 98", yield_time_ms=250), run("sleep 99") if ending else "Done.")
    with harness.start("exec", "Wait.") as client:
        if ending:
            wait_until(lambda: len(sleeps(harness)) == 2)
            client.send_signal(ending)
        client.communicate()
    if ending == signal.SIGKILL:
        wait_until(
            lambda: not sleeps(harness) and '"interrupted"' in harness.transcripts()[0].read_text()
        )
    else:
        assert not sleeps(harness)
        assert client.returncode == (128 + ending if ending else 0)


def test_a_turn_outlives_its_terminal_and_is_shown_live_to_the_next(harness, model, daemon):
    model.script([say("Before."), gate := Gate(), run("touch approved")], "After.")
    flags = "-s", "workspace-write", "-a", "untrusted"
    with Terminal([TRIODE, *flags, "Go."], harness.env, harness.work) as terminal:
        terminal.see("Before.")
    gate.open()
    with Terminal([TRIODE, *flags, "resume", "--last"], harness.env, harness.work) as terminal:
        terminal.see("Before.", "touch approved", "Yes")
        terminal.watch(1)  # Keys typed as a question appears are not its answer.
        terminal.press("y")
        terminal.see("After.")
        assert terminal.text.count("Before.") == 1
    assert (harness.work / "approved").exists()


def test_exec_hands_over_before_its_imports_and_acts_as_if_it_ran_itself(harness, model, daemon):
    model.script(run("echo $ONLY_CALLER; pwd"), "Done.")
    (folder := harness.work / "sub").mkdir()
    env = harness.env | {"PYTHONPROFILEIMPORTTIME": "1", "ONLY_CALLER": "caller"}
    done = harness.exec("-o", "answer", "Hi.", input="Piped.", cwd=folder, env=env, umask=0o027)
    assert "handover" in done.stderr and "trio._core" not in done.stderr
    assert done.stdout == "Done.\n" and f"caller\n{folder}" in model.requests[-1].outputs[-1]
    assert (folder / "answer").stat().st_mode & 0o777 == 0o640
    assert "Piped." in harness.transcripts()[0].read_text()
    assert "No such option" in harness.exec("--mistyped", code=2).stderr

    model.script("Alone.")
    assert "trio._core" in harness.exec("--no-daemon", "Hi.", env=env).stderr
