"""What a deleted thread, or input that a hook blocked, leaves in triode's home: nothing."""

import json
import shutil
import subprocess

import pytest

from tests.support.crew import Crew, done, spawn
from tests.support.embedded import drive
from tests.support.hooks import hook, write_hooks
from tests.support.model import Gate, call, http_error, stall
from tests.support.model.calls import patch, run
from tests.support.rig import events_in
from tests.support.seat import Seat
from tests.support.waiting import eventually, wait_until
from triode.pipeline.protocol import requests


def holders(rig, text):
    """The files of the home with this text in their name, their bytes or their git objects."""
    found = {}
    for path in rig.home.rglob("*"):
        if path.is_file() and not path.is_symlink():
            found[path] = bytes(path) + path.read_bytes()
        elif path.name == "objects" and (path.parent / "HEAD").exists():
            command = [
                "git",
                "--git-dir",
                path.parent,
                "cat-file",
                "--batch-all-objects",
                "--batch",
            ]
            env = rig.env | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(path.parent / "kept")}
            found[path] = subprocess.run(command, env=env, capture_output=True, check=True).stdout
    holding = (path for path, data in found.items() if text.encode() in data.lower())
    return {path.relative_to(rig.home).parts[0] for path in holding}


def thread_of(done):
    return events_in(done.stdout)[0]["thread_id"]


def test_a_deleted_thread_leaves_no_text_and_the_others_stay_whole(rig, model):
    rig.configure("features.multi_agent = true\ntrace = true")
    (rig.work / "old").write_text("committed\n")
    rig.git("add", ".")
    rig.git("commit", "-qm", "Start")
    rig.git("gc", "-q")
    crew = Crew(model)
    crew.script("root", run("echo earlier >> old"), "Done.")
    earlier = thread_of(rig.exec("--json", "An earlier one."))

    # So many files go into one pack, which the next thread needs a part of.
    many = "mkdir many; for n in $(seq 120); do echo $n > many/$n; done; echo walrus > many/walrus"
    broken = call("exec_command", '{"cmd": walrus')
    crew.script("root", run(many), patch("*** Add File: walrus.txt\n+walrus"), broken)
    crew.script("root", spawn("a", "walrus"), done("a"), http_error(400, "No walrus."))
    crew.script("a", spawn("b", "walrus"), done("a/b"), "A walrus.")
    crew.script("a/b", run("echo walrus"), "A walrus.")
    doomed = thread_of(rig.exec("--json", "Walrus " * 2000, code=1))
    crew.script("root", "It only reads, and so records no checkpoint.")
    rig.exec("resume", doomed, "Walrus again.")
    for name in ("walrus.txt", "many/walrus"):
        (rig.work / name).unlink()
    crew.script("root", run("rm -r many"), "Done.")
    later = thread_of(rig.exec("--json", "A later one."))
    rig.run("threads", "search", "walrus")
    kinds = {"threads", "traces", "subagents", "undo", "log", "index-1.sqlite"}
    assert holders(rig, "walrus") == kinds

    rig.run("threads", "delete", doomed)

    assert not holders(rig, "walrus") and not holders(rig, doomed)
    assert holders(rig, "a later one") == {"threads", "traces", "index-1.sqlite"}
    rig.run("undo", later)
    assert (rig.work / "many/120").read_text() == "120\n"
    crew.script("root", run("rm -r many"), "Done.")
    rig.exec("resume", later, "Once more.")
    rig.run("undo", later)
    shutil.rmtree(rig.work / ".git")
    rig.run("undo", earlier)
    assert (rig.work / "old").read_text() == "committed\n" and (rig.work / "many/1").exists()


def test_checkpoints_go_with_the_last_fork_even_if_the_workspace_is_gone(rig, model):
    model.script(run("echo walrus > walrus.txt"), "Done.")
    parent = thread_of(rig.exec("--json", "Go."))
    fork = rig.run("threads", "fork", parent).stdout.strip()
    rig.run("threads", "delete", parent)
    rig.run("undo", fork)
    assert not (rig.work / "walrus.txt").exists()
    shutil.rmtree(rig.work)
    rig.run("threads", "delete", fork, cwd=rig.temp)
    assert not holders(rig, "walrus")


async def test_a_running_turn_keeps_the_checkpoint_that_it_has_not_recorded_yet(rig, model):
    model.script(run("echo one > file"), "Done.", [gate := Gate(), run("echo two > file")], "Done.")
    async with drive(rig) as doomed:
        await doomed.turn("One.")
    (progress,) = rig.home.glob("undo/*/*/*/progress")
    saved = progress.stat().st_mtime_ns
    async with drive(rig) as running:
        await running.start("Two.")
        await eventually(lambda: progress.stat().st_mtime_ns != saved)
        await running.call(requests.ThreadDelete(doomed.id))
        gate.open()
        await running.end()
        await running.call(requests.ThreadUndo(running.id))
    assert (rig.work / "file").read_text() == "one\n"


@pytest.fixture
def seat(rig):
    with Seat(rig) as seat:
        yield seat


def test_a_deleted_thread_takes_its_prompts_out_of_the_history(rig, model, seat):
    history = rig.home / "history.jsonl"
    model.always("Done.")
    terminal = seat.open()
    for prompt in ("A walrus", "Both said this"):
        terminal.turn(prompt)
    terminal.press("an unsent walrus", "\x03")
    terminal.quit()
    (doomed,) = rig.transcripts()
    with history.open("a") as file:  # As the first release wrote them, and as a crash leaves one.
        file.write('{"version":1,"text":"A walrus"}\n{"version":1,"text":"Older"}\n')
        file.write('{"version":1,"text":"A torn walrus\n')
    terminal = seat.open()
    terminal.turn("Both said this")
    terminal.quit()

    rig.run("threads", "delete", doomed.stem)

    assert not holders(rig, "walrus")
    left = [json.loads(line)["text"] for line in history.read_text().split("\n") if line.strip()]
    assert left == ["Older", "Both said this"]


def test_blocked_input_is_given_back_but_not_kept_in_the_history(rig, model, seat):
    write_hooks(rig.home, UserPromptSubmit=hook("! grep -q hunte.2 || { echo Never >&2; exit 2; }"))
    terminal = seat.open()
    terminal.enter("It is hunter2")
    terminal.see("Never", "was blocked")
    wait_until(lambda: not holders(rig, "hunter2"))
    terminal.press(", I said", "\x03")
    terminal.quit()
    assert not holders(rig, "hunter2")


async def test_input_that_was_indexed_before_a_hook_blocked_it_is_erased(rig, model):
    write_hooks(rig.home, UserPromptSubmit=hook("! grep -q hunte.2 || exit 2"))
    model.script(stall(), "Done.")
    search = requests.ThreadList(search_term="hunter2", source_kinds=requests.ALL_SOURCES)
    async with drive(rig) as thread:
        await thread.start("Go.")
        await model.requests_arrive(1)
        await thread.start("It is hunter2")
        await thread.interrupt()
        assert (await thread.call(search)).data
        await thread.turn("Hello")
        await eventually(lambda: not holders(rig, "hunter2"))
        assert not (await thread.call(search)).data
