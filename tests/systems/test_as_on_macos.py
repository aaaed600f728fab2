"""triode as it runs on macOS, staged on Linux. The stand-in for `sandbox-exec` confines nothing."""

import shlex
import subprocess
import sys

import pytest

from tests.support import as_macos
from tests.support.model.calls import patch, run
from tests.support.trees import write
from tests.support.web import web_server

SANDBOX_EXEC = '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; shift; exec "$@"\n'
SERVER = """
import http.server, pathlib, sys
server = http.server.HTTPServer((sys.argv[1], 0), http.server.SimpleHTTPRequestHandler)
pathlib.Path("port.new").write_text(str(server.server_port))
pathlib.Path("port.new").rename("port")
server.serve_forever()
"""


@pytest.fixture
def mac(harness, monkeypatch):
    folders = harness.folder / "folders"
    for name in "0TC":
        (folders / name).mkdir(parents=True)
    write(folders / "sandbox-exec", SANDBOX_EXEC).chmod(0o755)
    start = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", as_macos.__file__])} "$@"\n'
    (program := write(folders / "triode", start)).chmod(0o755)
    monkeypatch.setattr("tests.support.harness.TRIODE", str(program))
    harness.env |= {"TRIODE_TEST_MACOS": str(folders), "TRIODE_TEST_SKIP_SELF_TEST": "1"}
    harness.folders = folders
    return harness


def test_the_self_test_notices_that_nothing_is_confined(mac, model):
    del mac.env["TRIODE_TEST_SKIP_SELF_TEST"]
    del mac.env["TMPDIR"]  # pytest's is too long for a socket's address.
    model.script(run("touch ran"), "done")
    mac.exec("go")
    told = model.requests[1].outputs[0]
    assert told.startswith("Refused") and not (mac.work / "ran").exists()
    for way in ("truncate", "a hard link", "chflags", "a clone", "variables", "TCP", "unix socket"):
        assert f"{way} was allowed" in told


def test_a_turn_can_be_undone(mac, model):
    write(mac.work / "kept", "old\n")
    write(mac.work / "gone", "here\n")
    edit = patch("*** Update File: kept\n@@\n-old\n+new")
    model.script(edit, run("rm gone; echo made > made"), run("tty", tty=True), "done")
    mac.exec("go")
    assert (mac.work / "kept").read_text() == "new\n"
    assert "/dev/pts/" in model.requests[-1].outputs[-1]
    mac.run("undo", "--all")
    files = {path.name: path.read_text() for path in mac.work.glob("[!.]*")}
    assert files == {"kept": "old\n", "gone": "here\n"}


def test_apples_folders_are_the_sessions_own(mac):
    write(mac.folders / "T/xcrun_db", "cached")
    script = (
        f'cd {mac.folders}; cat "T/$DIRHELPER_USER_DIR_SUFFIX/xcrun_db"; ls -d */triode_* | wc -l'
    )
    assert mac.run("sandbox", "--", "sh", "-c", script).stdout == "cached3\n"
    assert [path.name for path in mac.folders.glob("?/*")] == ["xcrun_db"]


def test_what_a_command_leaves_running_is_stopped(mac, model):
    leave = 'python -c \'import os, time; os.setpgid(0, 0); open("left", "w"); time.sleep(300)\''
    model.script(run(f"sleep 300 & {leave} & until [ -e left ]; do sleep 0.01; done"), "done")
    mac.exec("go")
    assert "left running in the background were stopped" in model.requests[1].outputs[0]


def test_a_jobs_server_is_announced_and_reached_by_later_commands(mac, model):
    write(mac.work / "serve.py", SERVER)
    write(mac.work / "page", "served\n")
    fetch = "until [ -e port ]; do sleep 0.01; done; curl -sSv localhost:$(cat port)/page"
    waits = [run(f"{fetch} 2>&1 | grep -i 'served\\|proxy-auth'")]

    def until_announced(request):
        return (
            "done"
            if "The user can open port" in str(request.body)
            else run(f"sleep 0.1; echo {len(model.requests)}")
        )

    model.script(
        run("python serve.py 127.0.0.1", yield_time_ms=1), *waits, *[until_announced] * 300
    )
    mac.exec("go")
    fetched = model.requests[2].outputs[-1]
    assert "served" in fetched and "Proxy-Authorization" in fetched
    assert f"http://localhost:{(mac.work / 'port').read_text()}" in str(model.requests[-1].body)


def test_the_users_server_is_not_taken_for_the_sessions(mac):
    with web_server() as users:
        ran = mac.run("sandbox", "--", "curl", "-sS", users.origin, code=None)
    assert "The sandbox blocked localhost:" in ran.stdout and not users.seen
    ran = mac.run("sandbox", "--", "curl", "-sS", users.origin, code=None)
    assert "Empty reply" in ran.stderr and "blocked" not in ran.stderr


def test_a_server_that_other_machines_could_reach_is_stopped(mac):
    """It runs in a network of its own, so that none can."""
    argv = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        'ip link set lo up; exec "$@"',
        "sh",
    ]
    argv += [mac.folders / "triode", "sandbox", "-s", "workspace-write", "--"]
    argv += ["python", "-c", SERVER, "0.0.0.0"]
    ran = subprocess.run(argv, cwd=mac.work, env=mac.env, capture_output=True, text=True)
    assert ran.returncode and "Have it listen on 127.0.0.1" in ran.stderr
