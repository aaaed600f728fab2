import hashlib
import os
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest
import trio

from tests.support.sandbox import CONFINED, EVERY_BACKEND, processes_of, read_all, read_until
from tests.support.waiting import eventually
from triode.actors.sandbox import Command, open_sandbox, open_sandboxes
from triode.actors.sandbox.grants import granting
from triode.pipeline.errors import TriodeError

every_way = pytest.mark.parametrize("backend", EVERY_BACKEND)
# A plain child, one that ignores SIGTERM, one in its own session, and an orphan.
TREE = """
sleep 300 & (trap '' TERM; touch deaf; exec sleep 300) & setsid sleep 300 & (setsid sleep 300 &)
until [ -e deaf ]; do sleep 0.01; done; echo ready; wait
"""


def my_processes():
    return set(psutil.Process().children(recursive=True))


@every_way
async def test_output_is_merged_in_order_and_the_status_is_kept(machine, backend):
    async with machine.session(backend) as session:
        result = await session.run("echo one; echo two >&2; echo three; exit 7")
        assert (result.status, result.output, result.notes) == (7, "one\ntwo\nthree\n", [])
        assert (await session.run("kill -TERM $$")).status == 143
        assert (await session.run("yes | head -1")).output == "y\n"
        assert (await session.run("ls /proc/self/fd")).output.split() == ["0", "1", "2", "3"]


@every_way
async def test_closing_kills_the_whole_tree_even_in_a_cancelled_scope(machine, backend):
    async with machine.session(backend) as session:
        process = await session.spawn(f"echo early; {TREE}")
        await eventually((machine.work / "deaf").exists)
        with trio.CancelScope() as scope:
            scope.cancel()
            await process.aclose()
        assert processes_of(machine) == []
        assert (await read_all(process)).startswith("early\n")
        assert await process.wait() in (137, 143)
        await process.aclose()


@every_way
async def test_a_command_gets_to_clean_up_before_it_is_killed(machine, backend, monkeypatch):
    monkeypatch.setattr("triode.actors.sandbox.process._GRACE_SECONDS", 30)
    async with machine.session(backend) as session:
        process = await session.spawn(
            "trap 'echo tidy; exit' TERM; echo ready; while :; do :; done"
        )
        await read_until(process, "ready\n")
        await process.aclose()
        assert await read_all(process) == "tidy\n"


@every_way
async def test_a_cancelled_session_leaves_no_process_descriptor_or_file(machine, backend):
    before = my_processes(), psutil.Process().num_fds()
    with trio.CancelScope() as scope:
        async with machine.session(backend) as session:
            await read_until(await session.spawn(f"mkdir -m 0 $TMPDIR/shut; {TREE}"), "ready")
            session.sandbox.prepare(session.permissions)
            scope.cancel()
    assert processes_of(machine) == []
    assert my_processes() <= before[0]
    assert psutil.Process().num_fds() <= before[1]
    assert list(machine.temp.iterdir()) == []


@every_way
async def test_cancelling_a_start_at_any_point_leaks_nothing(machine, backend):
    before = my_processes(), psutil.Process().num_fds()
    async with machine.session(backend) as session:
        for number in range(30):
            with trio.move_on_after(number**2 / 20_000):
                await (await session.spawn("sleep 300")).aclose()
        assert (await session.run("echo fine")).output == "fine\n"
        assert processes_of(machine) == []
    assert my_processes() <= before[0]
    assert psutil.Process().num_fds() <= before[1]


# Each round is a runtime that kills itself. Its orphans come to us, and all must end.
KILLED = """
import ctypes, os, pathlib, sys, threading, trio
from tests.support.sandbox import Machine, read_until

async def main(delay):
    async with Machine(pathlib.Path(sys.argv[1])).session(sys.argv[2]) as session:
        await session.run("rm -f deaf")
        if delay is None:
            await read_until(await session.spawn(sys.argv[3]), "ready")
            os.kill(os.getpid(), 9)
        threading.Timer(delay, os.kill, (os.getpid(), 9)).start()
        await (await session.spawn(sys.argv[3])).wait()

ctypes.CDLL(None).prctl(36, 1)
for delay in (0, 0.001, 0.002, 0.004, 0.008, None):
    if not (runtime := os.fork()):
        trio.run(main, delay)
    assert os.waitpid(runtime, 0)[1] == 9
try:
    while True:
        os.wait()
except ChildProcessError:
    print("all ended")
"""


@every_way
async def test_nothing_survives_a_killed_runtime_and_the_next_one_cleans_up(
    machine, backend, request
):
    await machine.run("true", backend)
    argv = [sys.executable, "-c", KILLED, machine.root, backend, TREE]
    with trio.fail_after(90):
        run = await trio.run_process(argv, cwd=request.config.rootpath, capture_stdout=True)
    assert run.stdout == b"all ended\n"
    assert list(machine.temp.iterdir()) != []
    await machine.run("true", backend)
    assert list(machine.temp.iterdir()) == []


async def test_a_command_that_kills_its_supervisor_dies_too(machine):
    async with machine.session("unconfined") as session:
        await session.run("setsid sleep 300 & kill -9 $PPID; wait")
        await eventually(lambda: not processes_of(machine))
        assert (await session.run("echo fine")).output == "fine\n"


@every_way
@pytest.mark.parametrize("leftover", ["sleep 120 &", "setsid sleep 120 &"])
async def test_a_process_that_holds_the_pipe_is_stopped_and_reported(machine, backend, leftover):
    result = await machine.run(f"{leftover} echo ready", backend)
    assert (result.status, result.output) == (0, "ready\n")
    assert "left running" in result.notes[0]
    assert processes_of(machine) == []


@every_way
async def test_output_still_passing_through_tee_is_waited_for(machine, backend, monkeypatch):
    monkeypatch.setattr("triode.actors.sandbox.process._DRAIN_SECONDS", 30)
    result = await machine.run("exec > >(sleep 0.05; tee log); echo ready", backend)
    assert (result.status, result.output, result.notes) == (0, "ready\n", [])


@every_way
async def test_nothing_waits_for_input_a_terminal_or_an_editor(machine, backend):
    machine.make_repository()
    machine.shell("git config core.editor 'sleep 300 #'")
    async with machine.session(backend) as session:
        assert (await session.run("cat")).status == 0
        assert (await session.run("read line < /dev/tty")).status == 1
        result = await session.run(
            "git commit --allow-empty", granting(session.permissions, [".git"])
        )
        assert "empty commit message" in result.output
        with pytest.raises(TriodeError, match="tty"):
            await (await session.spawn("true")).write(b"x")


@every_way
async def test_a_terminal_takes_typing_and_ctrl_c(machine, backend):
    async with machine.session(backend) as session:
        process = await session.spawn("stty size; read a < /dev/tty; echo got $a; cat", tty=True)
        await read_until(process, "24 80")
        await process.write("é\nagain\n".encode())
        await read_until(process, "got é\r\nagain")
        process.interrupt()
        assert await process.wait() == 130
        with pytest.raises(TriodeError, match="ended"):
            await process.write(b"late")


@every_way
async def test_ctrl_c_reaches_a_command_on_pipes(machine, backend):
    async with machine.session(backend) as session:
        process = await session.spawn("sh -c 'echo ready; exec sleep 300'; echo not reached")
        await read_until(process, "ready\n")
        process.interrupt()
        assert (await read_all(process), await process.wait()) == ("", 130)


@pytest.mark.parametrize("shell", ["bash", "sh", "zsh"])
async def test_a_script_of_any_size_and_content_arrives_whole(machine, shell):
    text = "".join(map(chr, range(1, 0x80))) + "é漢😀\u2028 $(x) `y` \\\n"
    text *= 3000 if shell != "sh" else 1000
    folder = machine.work / "a 'b'\n-c$x"
    folder.mkdir()
    async with machine.session() as session:
        script = f"printf %s {shlex.quote(text)} > copy; cat <<'E'\nlast\nE\n"
        result = await session.run(script, cwd=folder, shell=shell)
        assert (result.status, result.output) == (0, "last\n")
        assert (folder / "copy").read_bytes() == text.encode()
        assert (await session.run("", shell=shell)).status == 0


async def test_much_output_arrives_whole(machine):
    expected = subprocess.check_output(["seq", "1000000"])  # noqa: ASYNC221
    output = (await machine.run("seq 1000000")).output.encode()
    assert hashlib.sha1(output).digest() == hashlib.sha1(expected).digest()


async def test_errors_carry_the_scripts_own_line_numbers(machine):
    assert "line 2: nonesuch" in (await machine.run("true\nnonesuch")).output


async def test_a_command_that_cannot_start_says_why(machine):
    async with machine.session() as session:
        with pytest.raises(TriodeError, match="NUL"):
            await session.spawn("echo \0")
        with pytest.raises(TriodeError, match="not valid text"):
            await session.spawn("echo \ud800")
        with pytest.raises(TriodeError, match="gone does not exist"):
            await session.spawn("true", cwd=machine.work / "gone")
        with pytest.raises(TriodeError, match="no shell named nonesuch"):
            await session.spawn("true", shell="nonesuch")


async def supervisor_of(session):
    """The process above a command that is still running."""
    process = await session.spawn("echo ready; exec sleep 300")
    await read_until(process, "ready")
    [sleeper] = [each for each in my_processes() if each.name() in ("bash", "sleep")]
    parent = sleeper.parent()
    await process.aclose()
    return parent


@every_way
async def test_a_turns_commands_share_a_supervisor_and_an_idle_session_keeps_none(
    machine, backend, monkeypatch
):
    monkeypatch.setattr("triode.actors.sandbox.sandbox._HOST_IDLE_SECONDS", 0.05)
    before = my_processes()
    async with machine.session(backend) as session:
        for _ in range(2):
            session.sandbox.prepare(session.permissions)
            await session.run("true")
            # Under Landlock, a new file in /tmp needs a new one, and other tests make files there.
            assert len({await supervisor_of(session) for _ in range(10)}) < 10
            session.sandbox.end_turn()
            await eventually(lambda: my_processes() <= before)


@every_way
@pytest.mark.parametrize(
    "script",
    [
        "for p in /proc/$PPID/task/*; do renice -n 5 -p ${p##*/}; done",
        "prlimit --pid $PPID --nofile=20",
        "for p in /proc/$PPID/task/*; do taskset -p 1 ${p##*/}; done",
        "umask 077; cd /tmp; ulimit -n 20; export LEFT=over; trap '' INT",
        "for p in /proc/$PPID/task/*; do kill -STOP ${p##*/}; done",
    ],
)
async def test_a_command_cannot_affect_the_next_through_its_supervisor(machine, backend, script):
    state = "nice; ulimit -n; umask; pwd; echo $LEFT;"
    state += "grep -E 'Cpus_allowed:|Sig[IB]' /proc/self/status"
    async with machine.session(backend) as session:
        session.sandbox.prepare(session.permissions)
        before = (await session.run(state)).output
        await session.run(script)
        assert (await session.run(state)).output == before


@pytest.mark.parametrize("backend", CONFINED)
async def test_a_supervisor_is_not_used_again_once_the_files_have_changed(machine, backend):
    async with machine.session(backend) as session:
        session.sandbox.prepare(session.permissions)
        await session.run("true")
        for _ in range(3):  # A folder that is made again may well get the same inode number.
            machine.write("me/.ssh/id", "secret")
            assert (await session.run("cat ~/.ssh/id")).status == 1
            shutil.rmtree(machine.home / ".ssh")
        machine.write("me/notes", "mine")
        assert (await session.run("cat ~/notes")).output == "mine"


async def test_an_unused_sandbox_makes_nothing_and_spill_files_are_readable(machine):
    settings, before = machine.settings(), my_processes()
    async with (
        open_sandboxes() as sandboxes,
        open_sandbox(sandboxes, settings.caller, "t") as sandbox,
    ):
        sandbox.configure(settings)
        permissions = sandbox.permissions(settings)
        assert (os.listdir(machine.temp), my_processes() - before) == ([], set())
        (spill := sandbox.output_dir / "1.txt").write_text("spilled")
        process = await sandbox.spawn(
            Command(f"cat {spill}; rm {spill} 2>&-", machine.work), permissions
        )
        assert (await read_all(process), await process.wait()) == ("spilled", 1)
