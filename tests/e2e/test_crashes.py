"""After a kill, a torn line, a full disk or a second writer, the thread goes on."""

import os
import re
import resource
import signal
import threading

import psutil
import pytest

from tests.support.embedded import drive
from tests.support.extensions import hook, write_hooks
from tests.support.harness import events_in
from tests.support.model import Gate, say, stall
from tests.support.model.calls import run
from tests.support.rpc import serving
from tests.support.waiting import PATIENCE, eventually, wait_until


@pytest.mark.parametrize("mode", ["workspace-write", "danger-full-access"])
def test_a_kill_leaves_no_process_and_keeps_what_was_finished(harness, model, mode):
    tree = "setsid sleep 300 & (trap '' TERM; exec sleep 300)"
    model.script([say("Seen."), run(tree), run("echo FINISHED | tee made"), stall()], "ok")
    with harness.start("exec", "--json", "-s", mode, "-m", "A", "go") as process:
        next(line for line in process.stdout if "FINISHED\\n" in line)
        wait_until(lambda: len(harness.processes("sleep")) == 2)
        process.kill()
    harness.check_nothing_is_left()
    (harness.home / "index-1.sqlite").write_text("damaged")
    before = harness.run("threads", "export", "last").stdout
    harness.run("exec", "resume", "--last", "again")
    for export in (before, harness.run("threads", "export", "last").stdout):
        assert export.count(tree) == export.count("triode ended before this command did") == 1
    request = model.requests[-1]
    assert "Interrupted" in request.outputs[0] and request.outputs[1] == "FINISHED\n"
    assert request.texts("assistant") == ["Seen."] and request.body["model"] == "A"
    assert [record["status"] for record in harness.records("turn_ended")] == [
        "interrupted",
        "completed",
    ]
    assert harness.run("undo", "--all").stdout.split()[-2:] == ["deleted", "made"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data[:-20] + b"\0" * 300,
        lambda data: data.replace(b'{"type":"result"', b'{"type":"res\xff'),
        lambda data: data.replace(b'"item":{"type":"call"', b'"item":{"ty'),
    ],
    ids=["torn", "padded", "lost result", "lost call"],
)
def test_damage_costs_only_the_damaged_line(harness, model, damage):
    model.script(run("echo 1"), "FIRST", "SECOND", "ok")
    harness.exec("one")
    (path,) = harness.transcripts()
    path.write_bytes(damage(path.read_bytes()))
    assert "damaged" in harness.run("exec", "resume", "--last", "two").stderr
    harness.run("exec", "resume", "--last", "three")
    assert model.requests[-1].texts("assistant") == ["FIRST", "SECOND"] and not model.rejections


@pytest.mark.parametrize("space_returns", [True, False])
def test_no_call_runs_unless_it_could_be_written(harness, model, space_returns):
    gate = Gate()
    model.script([gate, run("touch ran")])
    model.always("ok")
    with harness.start(
        "exec", "-s", "workspace-write", "-c", "undo.enabled=false", "go"
    ) as process:
        gate.reached.wait()
        size = wait_until(
            lambda: (
                harness.transcripts()
                and harness.records("item")
                and harness.transcripts()[0].stat().st_size
            )
        )
        limit = psutil.Process(process.pid).rlimit
        limit(resource.RLIMIT_FSIZE, (size + 10, resource.RLIM_INFINITY))
        gate.open()
        next(line for line in process.stderr if "cannot write the transcript" in line)
        if space_returns:
            limit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        process.communicate()
    assert (process.returncode == 0, (harness.work / "ran").exists()) == (
        space_returns,
        space_returns,
    )
    assert ("damaged" in harness.run("exec", "resume", "--last", "again").stderr) != space_returns


async def test_steps_are_synced_together_and_do_not_wait_for_it(harness, model, monkeypatch):
    disk_answers, synced = threading.Event(), []

    def slow_fsync(fd):
        status = os.fstat(fd)
        assert disk_answers.wait(PATIENCE)
        synced.append((status.st_ino, status.st_size))

    def is_synced(path):
        return (path.stat().st_ino, path.stat().st_size) in synced

    monkeypatch.setattr(os, "fsync", slow_fsync)
    model.script(*(run(f"echo {step}") for step in range(8)), stall())
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(9)
        disk_answers.set()
        await eventually(
            lambda: all(map(is_synced, (*harness.transcripts(), harness.home / "threads")))
        )
        assert not harness.records("turn_ended") and len(synced) < 8


def test_a_second_writer_is_refused_until_the_first_dies(harness, model):
    model.script(stall())
    model.always("ok")
    with harness.start("exec", "--json", "one") as first:
        thread = events_in(first.stdout.readline())[0]["thread_id"]
        model.wait_for_requests(1)
        wait_until(harness.transcripts)
        assert "fork" in harness.run("exec", "resume", thread, "two", code=1).stderr
        harness.run("exec", "fork", thread, "two")
        first.kill()
    harness.run("exec", "resume", thread, "three")
    assert "two" not in model.requests[-1].texts("user")


def test_what_is_stored_is_private(harness, model):
    model.script(run("touch f"), "ok")
    harness.exec("--trace", "go")
    harness.run("threads")
    made = [path for path in harness.home.iterdir() if path.name != "config.toml"]
    assert made and not [path for path in made if os.stat(path).st_mode & 0o077]


def test_input_that_was_acknowledged_outlives_a_kill_and_is_answered_once(harness, model):
    model.script(stall())
    model.always("ok")
    with serving(harness, "stdio", exit_code=-signal.SIGKILL) as server:
        rpc = server.client()
        thread = rpc.thread()
        turn = rpc.start(thread, "FIRST")
        model.wait_for_requests(1)
        steering = [{"type": "text", "text": "LEFT"}]
        rpc.call("turn/steer", threadId=thread, expectedTurnId=turn, input=steering)
        rpc.start(thread, "RIGHT")
        server.process.kill()

    def exported():
        return re.findall("FIRST|LEFT|RIGHT", harness.run("threads", "export", thread).stdout)[-4:]

    before = exported()
    assert before[-3:] == ["FIRST", "LEFT", "RIGHT"]
    harness.run("exec", "resume", thread, "again")
    harness.run("exec", "resume", thread, "once more")
    typed = [text for text in model.requests[-1].texts("user") if "<turn_aborted>" not in text]
    assert typed[-4:] == ["LEFT", "RIGHT", "again", "once more"]
    assert model.requests[-1].text.count("LEFT") == 1 and exported() == before


def test_a_prompt_outlives_a_kill_before_the_first_step(harness, model):
    write_hooks(harness.home, SessionStart=hook("test -e go || sleep 300"))
    model.script("ok")
    with harness.start("exec", "FIRST") as process:
        wait_until(lambda: harness.processes("sleep"))
        process.kill()
    (harness.work / "go").touch()
    harness.run("exec", "resume", "--last", "again")
    first, note, again = model.requests[0].texts("user")[-3:]
    assert (first, again) == ("FIRST", "again") and "<turn_aborted>" in note
