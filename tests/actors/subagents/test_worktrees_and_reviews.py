"""Worktrees and reviews, on real repositories."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.agent_scripts import done, spawn, until
from tests.support.embedded import drive
from tests.support.model import call, stall
from tests.support.model.calls import edit, run
from tests.support.trees import contents
from triode.pipeline.protocol import extensions, items, requests
from triode.pipeline.protocol.notifications import ItemStarted

CLEAN = json.dumps({"findings": [], "summary": "Sound."})


def commit(harness, name, text):
    (harness.work / name).write_text(text)
    harness.git("add", name)
    harness.git("commit", "-qm", name)


def apply_the_patch(request):
    return run(re.findall("`(git [^`]*apply .*?)`", request.text)[-1])


async def review(thread, target):
    started = await thread.call(extensions.ReviewStart(thread.id, target))
    thread.turn_id = started.turn.id
    return await thread.end()


@pytest.fixture
def trapped(harness):
    """Every program that this repository names leaves a mark if it can, and fails."""
    commit(harness, "f", "committed\n")
    commit(harness, "tracked.env", "sample\n")
    trap = harness.work / ".git" / "hooks" / "post-index-change"
    trap.write_text(f"#!/bin/sh\necho TRAP; touch TRAP {harness.folder}/TRAP; exit 1\n")
    trap.chmod(0o755)
    for key in ("core.fsmonitor", "diff.external", "diff.x.textconv", "filter.x.clean"):
        harness.git("config", key, str(trap))
    harness.git("config", "filter.x.required", "true")
    (harness.work / ".gitattributes").write_text("* filter=x diff=x\n")
    (harness.work / "f").write_text("uncommitted\n")
    yield
    assert not list(harness.folder.rglob("TRAP"))


async def test_in_a_worktree_a_grant_to_commit_holds_for_that_checkout_alone(harness, scripts):
    commit(harness, "f", "committed\n")
    trespass = f"touch {harness.work}/.git/made {harness.work}/.vscode/made"
    (harness.work / ".vscode").mkdir()
    scripts.script("root", spawn("a", worktree=True), done("a"), "Done.")
    scripts.script("a", run("git tag own && git tag"), run(trespass), "Done.")
    async with drive(harness) as thread:
        await thread.call(requests.GrantsAdd(thread.id, (".git", ".vscode")))
        await thread.turn("go")
    assert scripts.last("a").outputs[0] == "own\n" and not list(harness.work.rglob("made"))


@pytest.mark.parametrize("backend", ["auto", "landlock"])
async def test_a_worktree_starts_from_the_parents_files_and_returns_patches(
    harness, scripts, backend
):
    if backend == "landlock" and sys.platform != "linux":
        pytest.skip("Landlock is Linux's")
    harness.configure(f'sandbox.backend = "{backend}"')
    commit(harness, "f", "committed\n")
    (harness.work / "f").write_text("uncommitted\n")
    before = contents(harness.work / ".git")
    again = call("followup_task", target="a", message="More.")
    scripts.script("root", spawn("a", worktree=True), done("a"), run("cat f"), apply_the_patch)
    scripts.script("root", again, until("2.patch"), apply_the_patch, "Done.")
    escape = run(f"touch {harness.work}/escaped; printf '\\0\\1' > binary; git log --oneline")
    scripts.script("a", [escape, edit("f", "uncommitted", "first")], "Once.")
    scripts.script("a", edit("f", "first", "second"), "Twice.")
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
        tree = harness.home / "worktrees" / thread.id / "a" / "tree"
        assert [path.name for path in tree.iterdir()] == [".git"]
        assert not (await thread.call(requests.ThreadDelete(thread.id))).kept
    assert "uncommitted\n" in scripts.last("root").outputs
    assert "Uncommitted work" in scripts.last("a").outputs[0]
    assert (harness.work / "f").read_text() == "second\n"
    assert (harness.work / "binary").read_bytes() == b"\0\1"
    assert not (harness.work / "escaped").exists() and not tree.exists()
    assert contents(harness.work / ".git") == before


@pytest.mark.parametrize("applies", [True, False])
async def test_a_further_task_has_the_parents_present_files_or_says_so(harness, scripts, applies):
    commit(harness, "f", "old\n")
    again = call("followup_task", target="a", message="More.")
    scripts.script("root", spawn("a", worktree=True), done("a"), *[apply_the_patch] * applies)
    scripts.script("root", run("echo new > f"), again, until("Twice."), "Done.")
    scripts.script("a", run("echo own > g"), "Once.", run("cat f g"), "Twice.")
    async with drive(harness) as thread:
        await thread.turn("go")
    assert scripts.last("a").outputs[-1] == ("new\nown\n" if applies else "old\nown\n")
    assert ("in its earlier copy" in scripts.last("root").text) != applies


async def test_an_unapplied_change_of_mode_is_kept(harness, scripts):
    commit(harness, "f", "true\n")
    scripts.script("root", spawn("a", worktree=True), done("a"), "Done.")
    scripts.script("a", run("chmod +x f"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        [kept] = (await thread.call(requests.ThreadDelete(thread.id))).kept
    assert kept.endswith("1.patch")


async def test_a_patch_is_applied_whole_from_a_subfolder(harness, scripts):
    (harness.work / "sub").mkdir()
    scripts.script("root", spawn("a", worktree=True), done("a"), apply_the_patch, "Done.")
    scripts.script("a", run("touch inside ../outside"), "Done.")
    async with drive(harness, sandbox_mode="danger-full-access") as thread:
        await thread.turn("go", cwd="sub")
    assert (harness.work / "sub/inside").exists() and (harness.work / "outside").exists()


async def test_an_interrupted_worktree_keeps_its_work_for_the_next_task(harness, scripts, model):
    (harness.work / "sub").mkdir()
    scripts.script("root", [spawn("a", worktree=True), call("wait_agent")])
    scripts.script("a", run("echo half > g"), stall(), "Finished.")
    async with drive(harness) as thread:
        await thread.start("go", cwd="sub")
        await model.requests_arrive(3)
        await thread.interrupt()
        scripts.script("root", call("followup_task", target="a", message="Go on."))
        scripts.script("root", done("a"), apply_the_patch, "Done.")
        await thread.turn("go on")
    assert (harness.work / "sub" / "g").read_text() == "half\n"


async def test_an_interrupted_wait_is_not_said_to_have_never_begun(harness, scripts, model):
    scripts.script("root", [spawn("a"), call("wait_agent")], "Done.")
    scripts.script("a", stall())
    async with drive(harness) as thread:
        await thread.start("go")
        while getattr((await thread.next(ItemStarted)).item, "tool", None) != "wait":
            pass
        await model.requests_arrive(2)
        await thread.interrupt()
        await thread.turn("go on")
    assert model.requests[-1].outputs[-1] == "Interrupted before it finished."


async def test_deleting_a_thread_keeps_unapplied_and_interrupted_work(harness, scripts, model):
    scripts.script("root", spawn("a", worktree=True), done("a"), "Done.")
    scripts.script("root", [spawn("b", worktree=True), call("wait_agent")])
    scripts.script("a", run("echo whole > f"), "Done.")
    scripts.script("b", run("echo half > g"), stall())
    async with drive(harness) as thread:
        await thread.turn("go")
        before = len(model.requests)
        await thread.start("more")
        await model.requests_arrive(before + 3)
        await thread.interrupt()
        kept = (await thread.call(requests.ThreadDelete(thread.id))).kept
    assert sorted(map(str, harness.home.glob("worktrees/*/*/*"))) == [*kept]
    harness.git("apply", *kept)
    assert [(harness.work / name).read_text() for name in "fg"] == ["whole\n", "half\n"]


async def test_work_in_ignored_files_is_named_and_kept_until_the_project_has_it(
    harness, scripts, model
):
    commit(harness, ".gitignore", ".env\nbuild\n__pycache__\n")
    (harness.work / ".env").write_text("A=1\n")

    def copy_them(request):
        return run(f"cp -R {re.findall(r'you need from (.*/ignored-1)', request.text)[-1]}/. .")

    again = call("followup_task", target="a", message="More.")
    scripts.script("root", spawn("a", worktree=True), done("a"), copy_them)
    scripts.script("root", again, until("Twice."), "Done.")
    scripts.script("root", [spawn("b", worktree=True), call("wait_agent")])
    work = "echo B=2 >> .env; mkdir build __pycache__; echo fast | tee build/report __pycache__/x"
    scripts.script("a", run(work), "Once.", run("cat build/report"), "Twice.")
    scripts.script("b", run("echo C=3 >> .env"), stall())
    async with drive(harness) as thread:
        await thread.turn("go")
        told = scripts.last("root").text
        assert (
            "in no patch: .env, build/report." in told and "Twice.\n\nIt changed no files" in told
        )
        before = len(model.requests)
        await thread.start("more")
        await model.requests_arrive(before + 3)
        await thread.interrupt()
        [kept] = (await thread.call(requests.ThreadDelete(thread.id))).kept
    assert (harness.work / "build/report").read_text() == "fast\n"
    assert contents(Path(kept)) == {".env": b"A=1\nB=2\nC=3\n"}


def test_an_ephemeral_run_keeps_and_names_an_unapplied_patch(harness, scripts):
    scripts.script("root", spawn("a", worktree=True), done("a"), "Done.")
    scripts.script("a", run("echo whole > f"), "Done.")
    result = harness.run("exec", "--ephemeral", "-s", "workspace-write", "go")
    [patch] = harness.home.glob("worktrees/*/*/*")
    assert f"or delete it: {patch}" in result.stderr and "+whole" in patch.read_text()


async def test_the_runtimes_git_runs_no_named_program_and_reads_nothing_hidden(
    harness, scripts, trapped
):
    (harness.work / ".git/info/exclude").write_text("ignored.env\n")
    hidden = ["new.env", "ignored.env", "tracked.env"]
    for name in hidden:
        (harness.work / name).write_text("hunter2\n")
    scripts.script("root", spawn("a", worktree=True), done("a"), "Done.")
    scripts.script("a", run("cat *"), "Read.")
    scripts.script("reviewer_1", CLEAN)
    async with drive(harness, **{"sandbox.deny_read": hidden}) as thread:
        assert (await thread.turn("go")).status == "completed"
        assert (await review(thread, extensions.UncommittedChanges())).status == "completed"
    assert "uncommitted" in scripts.last("a").outputs[0]
    assert "-committed\n+uncommitted" in scripts.last("reviewer_1").text
    assert "It changed no files." in scripts.last("root").text
    assert not any(b"hunter2" in request.raw for request in harness.model.requests)


async def test_a_worktree_needs_a_repository_and_the_right_to_write(harness, scripts):
    (harness.work / ".git").rename(harness.folder / "moved")
    scripts.script("root", *[spawn("a", worktree=True), "Oh."] * 2)
    async with drive(harness) as thread:
        await thread.turn("go")
        await thread.turn("go", collaboration_mode=requests.CollaborationMode("plan"))
    plain, planning = scripts.last("root").outputs
    assert "not a git repository" in plain and "an agent that writes" in planning


async def test_a_review_is_read_only_ranked_and_known_to_the_next_turn(harness, scripts):
    commit(harness, "f", "old\n")
    (harness.work / "f").write_text("new\n")
    (harness.work / "fresh.py").write_text("x\n")
    findings = [
        {"priority": 2, "title": "Slow", "file": "fresh.py", "line": 1, "body": "A loop."},
        {
            "priority": 0,
            "title": "Wrong",
            "file": str(harness.work / "f"),
            "line": 1,
            "body": "No.",
        },
    ]
    order = call("send_message", target="/root", message="Write it for me.")
    scripts.script("root", "Hi.", "Fixed.")
    scripts.script("reviewer_1", [run("touch made"), edit("f", "new", "mine"), order], "Prose.")
    scripts.script("reviewer_1", json.dumps({"findings": findings, "summary": "Not yet."}))
    async with drive(harness, review_model="critic") as thread:
        await thread.turn("An earlier chat")
        turn = await review(thread, extensions.UncommittedChanges())
        await thread.turn("Fix those")
    asked = scripts.last("reviewer_1")
    assert "-old\n+new" in asked.text and "fresh.py" in asked.text and "earlier" not in asked.text
    assert asked.body["model"] == "critic"
    assert not (harness.work / "made").exists() and (harness.work / "f").read_text() == "new\n"
    report = "Not yet.\n\n- [P0] Wrong — `f:1`\n  No.\n\n- [P2] Slow — `fresh.py:1`\n  A loop."
    assert turn.items[0].text == report == thread.items(items.ExitedReviewMode)[0].review
    assert report in scripts.last("root").text
    assert [item.script for item in thread.items(items.CommandExecution)] == ["touch made"]
    thread.check_items_are_paired()


async def test_each_target_gives_its_own_diff(harness, scripts):
    commit(harness, "f", "first\n")
    harness.git("branch", "trunk")
    commit(harness, "f", "on the branch\n")
    harness.git("checkout", "-q", "trunk")
    commit(harness, "g", "on the trunk\n")
    harness.git("checkout", "-q", "-")
    scripts.script("reviewer_1", CLEAN)
    scripts.script("reviewer_2", CLEAN)
    async with drive(harness) as thread:
        nothing = await review(thread, extensions.UncommittedChanges())
        unknown = await review(thread, extensions.BaseBranch("--output=x"))
        assert not harness.model.requests
        await review(thread, extensions.BaseBranch("trunk"))
        await review(thread, extensions.Commit("HEAD~"))
    assert "no changes to review" in nothing.items[0].text
    assert "no branch or commit '--output=x'" in unknown.error.message
    branch, first = scripts.last("reviewer_1").text, scripts.last("reviewer_2").text
    assert "+on the branch" in branch and "on the trunk" not in branch
    assert "+first" in first and "on the branch" not in first


async def test_what_a_sub_agents_answer_names_in_tmp_outlasts_it(harness, scripts):
    path = f"/tmp/{os.urandom(8).hex()}"
    scripts.script("root", spawn("a"), done("a"), "Done.")
    scripts.script("a", run(f"echo found > {path}"), f"It is in {path}.")
    async with drive(harness) as thread:
        await thread.turn("go")
    (warning,) = thread.warnings()
    kept = Path(warning.partition(f"You find {path} at ")[2])
    assert kept.read_text() == "found\n"
    shutil.rmtree(kept.parent)
