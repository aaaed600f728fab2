"""Undo takes back all of a turn's own work, and nobody else's."""

import os
import resource
import time
from functools import partial

from tests.support.embedded import drive
from tests.support.extensions import hook, write_hooks
from tests.support.harness import events_in, running_in
from tests.support.model import Gate, stall
from tests.support.model.calls import edit, run
from tests.support.trees import contents, write_tree
from tests.support.waiting import wait_until
from triode.pipeline.protocol.requests import ThreadUndo

# Seconds after which a write is clearly not part of a command, and not part of a killed one.
APART, LONG_AFTER = 0.3, 1.3
HELD = "until [ -e .git/go ]; do sleep 0.02; done"


def files(harness):
    return contents(harness.work, skip=".git")


def start(harness, prompt="go"):
    return harness.start("exec", "--json", "-s", "workspace-write", prompt)


def finish(process):
    return events_in(process.communicate()[0])[0]["thread_id"]


def reported(harness, *command):
    return sorted(" ".join(line.split()[:2]) for line in harness.run(*command).stdout.splitlines())


def test_what_a_command_wrote_just_before_a_kill_is_undone(harness, model):
    write_tree(harness.work, {"a": b"old\n", "b": b"old\n"})
    model.script(run("sleep 1.2; echo lost > a; touch made; sleep 300"))
    with start(harness) as process:
        wait_until((harness.work / "made").exists)
        process.kill()
    time.sleep(LONG_AFTER)
    write_tree(harness.work, {"b": b"mine\n"})
    harness.run("undo")
    assert files(harness) == {"a": b"old\n", "b": b"mine\n"}


def test_a_kill_during_a_checkpoint_leaves_no_git(harness, model):
    os.mkfifo(harness.work / ".gitignore")  # Git waits for ever to read it.
    model.script(stall())
    with start(harness) as process:
        try:
            model.wait_for_requests(1)
            wait_until(lambda: len(running_in(harness.work, "git")) >= 2)
            time.sleep(APART)
        finally:
            process.kill()
    wait_until(lambda: not running_in(harness.work, "git"))


def test_what_the_user_edits_while_the_model_thinks_stays(harness, model):
    write_tree(harness.work, dict.fromkeys(["early", "late", "theirs", "untouched"], b"old\n"))
    gate = Gate()
    model.script(
        [edit("early", "old", "new"), run("touch made")],
        [gate, edit("late", "old", "new"), edit("theirs", "old", "new")],
        "Done.",
    )
    with start(harness) as process:
        gate.reached.wait()
        time.sleep(APART)
        mine = {"early": b"new\nmine\n", "late": b"old\nmine\n", "untouched": b"mine\n"}
        write_tree(harness.work, mine)
        time.sleep(APART)
        gate.open()
        thread = finish(process)
    assert reported(harness, "undo") == [
        *("restored made", "restored theirs"),
        *("shared early", "shared late", "shared untouched"),
    ]
    assert files(harness) == mine | {"late": b"new\nmine\n", "theirs": b"old\n"}
    harness.run("redo")
    (harness.temp / "series").write_text(
        harness.run("threads", "export", thread, "--patches").stdout
    )
    harness.git("apply", "-R", "--include=late", str(harness.temp / "series"))
    assert files(harness)["late"] == b"old\n"


def test_two_runs_in_one_folder_each_undo_their_own_work(harness, model):
    write_tree(harness.work, {"a": b"old\n", "b": b"old\n"})
    model.script(
        [edit("a", "old", "new"), run(f"touch by-a; {HELD}")],
        [edit("b", "old", "new"), run("touch by-b")],
        *("Done.", "Done."),
    )
    with start(harness) as first:
        wait_until((harness.work / "by-a").exists)
        time.sleep(APART)
        second = finish(start(harness))
        (harness.work / ".git/go").touch()
        # Both had a command running when `by-b` was made, so neither may claim it.
        assert reported(harness, "undo", finish(first)) == [
            *("restored a", "restored by-a", "shared b", "shared by-b")
        ]
    assert files(harness) == {"a": b"old\n", "b": b"new\n", "by-b": b""}
    assert reported(harness, "undo", second) == ["restored b", "shared by-b"]


def test_what_a_background_job_writes_between_calls_is_the_turns(harness, model):
    gate = Gate()
    model.script(run(f"{HELD}; touch made; sleep 300", yield_time_ms=250), [gate, "Done."])
    with start(harness) as process:
        gate.reached.wait()
        time.sleep(APART)
        (harness.work / ".git/go").touch()
        wait_until((harness.work / "made").exists)
        gate.open()
        finish(process)
    assert reported(harness, "undo") == ["restored made"]


def test_what_a_hook_writes_is_the_turns(harness, model):
    write_tree(harness.work, {"f": b"old\n"})
    write_hooks(harness.home, PostToolUse=hook(f"sleep {APART}; echo formatted > f"))
    model.script(edit("f", "old", "new"), "Done.")
    harness.exec("go")
    assert files(harness) == {"f": b"formatted\n"}
    assert reported(harness, "undo") == ["restored f"]


def test_a_patch_deep_in_a_nested_repository_does_not_pass_undo_on_to_an_earlier_turn(
    harness, model
):
    write_tree(harness.work, {"nested/src/f": b"old\n"})
    harness.git("init", "-q", "nested")
    model.script(run("touch made"), "Done.", edit("nested/src/f", "old", "new"), "Done.")
    harness.exec("one")
    harness.exec("resume", "--last", "two")
    assert "not covered  nested/src/f" in harness.run("undo").stdout
    assert (harness.work / "made").exists()


def test_what_a_hook_writes_before_the_first_call_is_the_turns(harness, model):
    write_tree(harness.work, {"f": b"old\n"})
    write_hooks(
        harness.home, PreToolUse=hook(f"sleep {LONG_AFTER}; echo stamp >> f; sleep {APART}")
    )
    model.script(edit("f", "old", "new"), "Done.")
    harness.exec("go")
    assert reported(harness, "undo") == ["restored f"]


async def test_a_turn_shares_nothing_with_the_one_that_has_just_ended(harness, model):
    model.script(run("sleep 300", yield_time_ms=250), "Done.", run("touch made"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("start a server")
        await thread.turn("go on")
        assert (await thread.call(ThreadUndo(thread.id))).restored == ("made",)


def test_a_file_that_cannot_be_written_is_no_conflict_and_undo_can_be_tried_again(harness, model):
    old = {"large": b"old\n" * 2**18, "small": b"old\n"}
    write_tree(harness.work, old)
    model.script(run("echo new | tee large small"), "Done.")
    harness.exec("go")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2**19, 2**19))
    failed = harness.run("undo", code=1, preexec_fn=limit)
    assert "large: File too large" in failed.stderr and "conflict" not in failed.stdout
    assert reported(harness, "undo") == ["restored large"]
    assert files(harness) == old
