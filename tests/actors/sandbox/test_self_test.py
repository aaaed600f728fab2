"""The test that a back end must pass before it is used, and the advice where it fails."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.embedded import drive
from tests.support.model.calls import run
from triode.actors.sandbox import describe_backend, open_sandboxes, self_test, system
from triode.actors.sandbox.backend import Layout
from triode.actors.sandbox.bubblewrap import Bubblewrap
from triode.pipeline.protocol.questions import Approval, Grant

# Runs a program as Docker's default profile would: pidfd_getfd fails with EPERM.
WITHOUT_PIDFD_GETFD = """
import ctypes, os, struct, sys
from triode.actors.supervisor.linux import call
rows = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
call("prctl", 38, 1, 0, 0, 0)
call("seccomp", 1, 0, struct.pack("HP", len(rows), ctypes.addressof(code)))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def runs(machine, monkeypatch):
    """Gets an entry for each run of the self-test."""
    (machine.home / ".triode").mkdir()
    seen, real = [], self_test.run_self_test
    monkeypatch.setattr(self_test, "run_self_test", lambda *given: seen.append(1) or real(*given))
    return seen


def doctor(machine, *before):
    argv = [*before, "triode", "doctor", "-c", "sandbox.backend=landlock"]
    ran = subprocess.run(argv, cwd=machine.work, env=machine.env, capture_output=True, text=True)
    return ran.stdout.partition("\nSandbox\n")[2] or ran.stderr


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_every_promise_holds_and_nothing_is_left(machine, backend):
    (long := machine.temp / ("t" * 120)).mkdir()
    machine.env["TMPDIR"] = str(long)
    described = await describe_backend(machine.settings(backend))
    assert described.count("ok: ") == 12 and "no: " not in described
    assert os.listdir(long) == os.listdir(machine.work) == []


async def test_a_back_end_that_confines_nothing_is_passed_over(machine, monkeypatch):
    async def no_confinement(*_):
        return Layout()

    monkeypatch.setattr(Bubblewrap, "build", no_confinement)
    async with open_sandboxes() as sandboxes:
        broken, chosen = await sandboxes.test(machine.settings())
    assert [bool(check.failure) for check in broken.checks[:5]] == [True] * 5
    for way in ("truncate", "chmod", "mkdir", "read", "TCP", "a unix socket", "an abstract socket"):
        assert f"{way} was allowed" in broken.failure
    assert (chosen.name, chosen.failure) == ("landlock", "")
    assert "Read-only" in (await machine.run("touch ../out/f")).output


async def test_it_runs_again_only_after_a_change_or_for_doctor(machine, runs, monkeypatch):
    bwrap = machine.write("bin/bwrap", f'#!/bin/sh\nexec {shutil.which("bwrap")} "$@"\n', 0o755)
    machine.env["PATH"] = f"{bwrap.parent}:{machine.env['PATH']}"
    changes = [
        lambda: None,
        lambda: bwrap.write_text(bwrap.read_text() + "\n"),
        lambda: monkeypatch.setattr(system, "build_of", lambda *_: "another"),
        lambda: monkeypatch.setattr(system, "_sysctl", lambda _: "7"),
        lambda: (machine.home / ".triode/sandbox-test.json").write_bytes(b"\xff["),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            async with open_sandboxes() as sandboxes:
                await sandboxes.choose(machine.settings())
        assert len(runs) == count
    await describe_backend(machine.settings())
    assert len(runs) == len(changes) + 1


async def test_a_fallback_expires(machine, runs, monkeypatch):
    machine.env["PATH"] = f"{machine.root}/bin:{machine.env['PATH']}"
    machine.write("bin/bwrap", "#!/bin/sh\nexit 1\n", 0o755)
    monkeypatch.setattr(system, "_FALLBACK_SECONDS", -1)
    for _ in range(2):
        assert (await machine.run("true")).status == 0
    assert len(runs) == 4


async def test_no_command_can_write_the_result(machine):
    (machine.home / ".triode").mkdir()
    roots = {"writable_roots": [str(machine.home)]}
    script = "echo {} > ~/.triode/sandbox-test.json"
    assert (await machine.run(script, sandbox_workspace_write=roots)).status == 1


async def test_a_home_that_cannot_be_written_stops_nothing(machine):
    machine.env["TRIODE_HOME"] = str(machine.write("out/file") / "home")
    assert (await machine.run("echo fine")).output == "fine\n"


def test_every_promise_holds_in_a_container(machine):
    report = doctor(machine, sys.executable, "-c", WITHOUT_PIDFD_GETFD)
    assert "back end: landlock" in report and report.count("ok: ") == 12 and "no: " not in report


SERVER_AND_CLIENTS = """
import asyncio, multiprocessing, socket
with socket.socket() as finder:  # A closed socket frees its port at once.
    finder.bind(("127.0.0.1", 0))
    address = finder.getsockname()
unused = [socket.socket() for _ in range(100)]
server, client = socket.socket(), socket.socket()
server.bind(address)
assert client.connect_ex(address)
server.listen()
client.connect(address)
client.close()
assert server.accept()[0].recv(1) == b""
server.close()
for _ in range(3000):
    socket.socket().close()

async def echo():
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
    reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname())
    return await reader.read()

with multiprocessing.get_context("forkserver").Pool(1) as pool:
    print(asyncio.run(echo()), pool.map(abs, [-1]))
"""


@pytest.mark.parametrize("network", ["true", "false"])
def test_sockets_work_in_a_container(machine, network):
    argv = [sys.executable, "-c", WITHOUT_PIDFD_GETFD, "triode", "sandbox"]
    argv += ["-c", "sandbox.backend=landlock"]
    argv += ["-c", f"sandbox_workspace_write.network_access={network}"]
    argv += ["--", sys.executable, "-c", SERVER_AND_CLIENTS]
    ran = subprocess.run(argv, cwd=machine.work, env=machine.env, capture_output=True, text=True)
    assert ran.stdout == "b'' [1]\n", ran.stderr


def test_a_listener_that_is_taken_is_named(machine):
    inside = ["triode", "sandbox", "--", "sh", "-c", 'HOME=$TMPDIR exec "$@"', "sh"]
    report = doctor(machine, *inside)
    assert "No sandbox is available" in report and "the one seccomp listener" in report


@pytest.mark.parametrize(
    "name, value, fix",
    [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "apparmor_parser -r"),
        ("user.max_user_namespaces", "0", "sysctl user.max_user_namespaces="),
        ("kernel.unprivileged_userns_clone", "0", "sysctl kernel.unprivileged_userns_clone=1"),
        ("kernel.yama.ptrace_scope", "2", "sysctl kernel.yama.ptrace_scope=1"),
        ("kernel.yama.ptrace_scope", "3", "reboot"),
    ],
)
async def test_the_fix_fits_the_system(machine, monkeypatch, name, value, fix):
    machine.env["PATH"] = f"{machine.root}/bin:{machine.env['PATH']}"
    machine.write("bin/bwrap", "#!/bin/sh\nexit 1\n", 0o755)
    monkeypatch.setattr(system, "_sysctl", lambda asked: value * (asked == name))
    [advice] = (await describe_backend(machine.settings())).split("fix: ")[1:]
    assert fix in advice


async def test_with_no_sandbox_each_command_is_put_to_the_user(harness, model):
    model.script(run("touch a"), run("touch b"), "done")
    async with drive(harness, **{"sandbox.backend": "seatbelt"}) as thread:
        await thread.start("go")
        for decision in ("acceptForSession", "decline"):
            (question := await thread.question()).reply.send(Approval(decision))
        await thread.end()
    asked = question.request
    assert asked.grant == Grant(unconfined=True) and "No sandbox is available" in asked.reason
    assert (harness.work / "a").exists() and not (harness.work / "b").exists()


@pytest.mark.parametrize("policy", ["never", "on-request"])
def test_with_no_sandbox_and_nobody_to_ask_the_fix_is_named(harness, model, policy):
    model.script(run("touch a"), "done")
    harness.exec("-c", "sandbox.backend=seatbelt", "-c", f"approval_policy={policy}", "go")
    told = model.requests[1].outputs[0]
    assert told.startswith("Refused") and told.count('Set sandbox.backend = "auto"') == 1
    assert not (harness.work / "a").exists()
