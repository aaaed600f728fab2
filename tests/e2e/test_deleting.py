"""What a deleted thread, or input that a hook blocked, leaves in triode's home: nothing."""

import json
import shutil
import subprocess

import pytest

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.embedded import drive
from tests.support.extensions import hook, write_hooks
from tests.support.harness import events_in
from tests.support.model import Gate, call, http_error, stall
from tests.support.model.calls import patch, run
from tests.support.terminal_user import TerminalUser
from tests.support.waiting import eventually, wait_until
from triode.pipeline.protocol import requests


def holders(harness, text):
    """The files of the home with this text in their name, their bytes or their git objects."""
    found = {}
    for path in harness.home.rglob("*"):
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
            env = harness.env | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(path.parent / "kept")}
            found[path] = subprocess.run(command, env=env, capture_output=True, check=True).stdout
    holding = (path for path, data in found.items() if text.encode() in data.lower())
    return {path.relative_to(harness.home).parts[0] for path in holding}


def thread_of(done):
    return events_in(done.stdout)[0]["thread_id"]


def test_a_deleted_thread_leaves_no_text_and_the_others_stay_whole(harness, model):
    harness.configure("features.multi_agent = true\ntrace = true")
    (harness.work / "old").write_text("committed\n")
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    harness.git("gc", "-q")
    scripts = AgentScripts(model)
    scripts.script("root", run("echo earlier >> old"), "Done.")
    earlier = thread_of(harness.exec("--json", "An earlier one."))

    # So many files go into one pack, which the next thread needs a part of.
    many = "mkdir many; for n in $(seq 120); do echo $n > many/$n; done; echo walrus > many/walrus"
    broken = call("exec_command", '{"cmd": walrus')
    scripts.script("root", run(many), patch("*** Add File: walrus.txt\n+walrus"), broken)
    scripts.script("root", spawn("a", "walrus"), done("a"), http_error(400, "No walrus."))
    scripts.script("a", spawn("b", "walrus"), done("a/b"), "A walrus.")
    scripts.script("a/b", run("echo walrus"), "A walrus.")
    doomed = thread_of(harness.exec("--json", "Walrus " * 2000, code=1))
    scripts.script("root", "It only reads, and so records no checkpoint.")
    harness.exec("resume", doomed, "Walrus again.")
    for name in ("walrus.txt", "many/walrus"):
        (harness.work / name).unlink()
    scripts.script("root", run("rm -r many"), "Done.")
    later = thread_of(harness.exec("--json", "A later one."))
    harness.run("threads", "search", "walrus")
    kinds = {"threads", "traces", "subagents", "undo", "log", "index-1.sqlite"}
    assert holders(harness, "walrus") == kinds

    harness.run("threads", "delete", doomed)

    assert not holders(harness, "walrus") and not holders(harness, doomed)
    assert holders(harness, "a later one") == {"threads", "traces", "index-1.sqlite"}
    harness.run("undo", later)
    assert (harness.work / "many/120").read_text() == "120\n"
    scripts.script("root", run("rm -r many"), "Done.")
    harness.exec("resume", later, "Once more.")
    harness.run("undo", later)
    shutil.rmtree(harness.work / ".git")
    harness.run("undo", earlier)
    assert (harness.work / "old").read_text() == "committed\n" and (
        harness.work / "many/1"
    ).exists()


def test_checkpoints_go_with_the_last_fork_even_if_the_workspace_is_gone(harness, model):
    model.script(run("echo walrus > walrus.txt"), "Done.")
    parent = thread_of(harness.exec("--json", "Go."))
    fork = harness.run("threads", "fork", parent).stdout.strip()
    harness.run("threads", "delete", parent)
    harness.run("undo", fork)
    assert not (harness.work / "walrus.txt").exists()
    shutil.rmtree(harness.work)
    harness.run("threads", "delete", fork, cwd=harness.temp)
    assert not holders(harness, "walrus")


async def test_a_running_turn_keeps_its_checkpoint(harness, model):
    model.script(run("echo one > file"), "Done.", run("echo two > file"), [gate := Gate(), "Done."])
    async with drive(harness) as doomed:
        await doomed.turn("One.")
    async with drive(harness, sandbox_mode="danger-full-access") as running:
        await running.start("Two.")
        await eventually(gate.reached.is_set)
        await running.call(requests.ThreadDelete(doomed.id))
        gate.open()
        await running.end()
        await running.call(requests.ThreadUndo(running.id, None, requests.UndoOptions(all=True)))
    assert (harness.work / "file").read_text() == "one\n"


@pytest.fixture
def terminal_user(harness):
    with TerminalUser(harness) as terminal_user:
        yield terminal_user


def test_a_deleted_thread_takes_its_prompts_out_of_the_history(harness, model, terminal_user):
    history = harness.home / "history.jsonl"
    model.always("Done.")
    terminal = terminal_user.open()
    for prompt in ("A walrus", "Both said this"):
        terminal.turn(prompt)
    terminal.press("an unsent walrus", "\x03")
    terminal.quit()
    (doomed,) = harness.transcripts()
    with history.open("a") as file:  # As the first release wrote them, and as a crash leaves one.
        file.write('{"version":1,"text":"A walrus"}\n{"version":1,"text":"Older"}\n')
        file.write('{"version":1,"text":"A torn walrus\n')
    terminal = terminal_user.open()
    terminal.turn("Both said this")
    terminal.quit()

    harness.run("threads", "delete", doomed.stem)

    assert not holders(harness, "walrus")
    left = [json.loads(line)["text"] for line in history.read_text().split("\n") if line.strip()]
    assert left == ["Older", "Both said this"]


def test_blocked_input_is_given_back_but_not_kept_in_the_history(harness, model, terminal_user):
    write_hooks(
        harness.home, UserPromptSubmit=hook("! grep -q hunte.2 || { echo Never >&2; exit 2; }")
    )
    terminal = terminal_user.open()
    terminal.enter("It is hunter2")
    terminal.see("Never", "was blocked")
    wait_until(lambda: not holders(harness, "hunter2"))
    terminal.press(", I said", "\x03")
    terminal.quit()
    assert not holders(harness, "hunter2")


async def test_input_that_was_indexed_before_a_hook_blocked_it_is_erased(harness, model):
    write_hooks(harness.home, UserPromptSubmit=hook("! grep -q hunte.2 || exit 2"))
    model.script(stall(), "Done.")
    search = requests.ThreadList(search_term="hunter2", source_kinds=requests.ALL_SOURCES)
    async with drive(harness) as thread:
        await thread.start("Go.")
        await model.requests_arrive(1)
        await thread.start("It is hunter2")
        await thread.interrupt()
        assert (await thread.call(search)).data
        await thread.turn("Hello")
        await eventually(lambda: not holders(harness, "hunter2"))
        assert not (await thread.call(search)).data
