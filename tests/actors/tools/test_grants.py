"""A yes is given once: what is kept, for how long, and how it is taken back."""

import pytest

from tests.support.embedded import drive
from tests.support.model import call
from tests.support.model.calls import edit, escalated, run
from tests.support.trees import write
from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.notifications import JobsUpdated
from triode.pipeline.protocol.questions import Approval, Grant

COMMIT = "git commit -q --allow-empty -m"


@pytest.fixture(autouse=True)
def identity(harness):
    write(harness.user_home / ".gitconfig", "[user]\nname = T\nemail = t@example.invalid\n")


@pytest.fixture
def outside(harness):
    (folder := harness.folder / "outside").mkdir()
    return folder


async def turn(thread, model, *calls, answers=(), **settings):
    """Runs the calls, gives these answers, and returns the questions and the calls' results."""
    model.script(*calls, "done")
    await thread.start("go", **settings)
    asked = []
    for decision in answers:
        asked.append((question := await thread.question()).request)
        question.reply.send(Approval(decision))
    assert (await thread.end()).status == "completed"
    return asked, model.requests[-1].outputs[-len(calls) :]


def commits(harness):
    return harness.git("log", "--all", "--format=%s").split()[::-1]


async def test_a_plain_commit_asks_once_and_the_yes_outlasts_a_resume(harness, model):
    async with drive(harness) as first:
        calls = run(f"echo >> ran; {COMMIT} a"), run(f"{COMMIT} b"), escalated(f"{COMMIT} c")
        [asked], _ = await turn(first, model, *calls, answers=["acceptForSession"])
        assert f"may commit, branch and stash in {harness.work}/.git" in model.requests[1].text
        model.script("A summary.")
        await first.call(requests.ThreadCompactStart(first.id))
        await first.end()
    async with drive(harness, resume=first.id) as thread:
        await turn(thread, model, run("sh -c 'g=git; eval ${g} commit -q --allow-empty -m d'"))
    async with drive(harness) as other:
        await turn(other, model, run(f"{COMMIT} e"), answers=["decline"])
    assert asked.grant.repositories == (f"{harness.work}/.git",)
    assert commits(harness) == [*"abcd"] and (harness.work / "ran").read_text() == "\n"


async def test_git_leaves_the_sandbox_only_after_it_has_failed_inside(harness, model):
    setting = escalated("git config core.pager cat")
    async with drive(harness) as thread:
        asked, outputs = await turn(thread, model, setting, setting, answers=["accept"] * 2)
    assert [each.grant.unconfined for each in asked] == [False, True]
    assert "ask again" in outputs[0] and harness.git("config", "core.pager") == "cat\n"


async def test_a_checkout_asks_for_the_protected_files_that_it_changes(harness, model):
    harness.git("commit", "-qm", "a", "--allow-empty")
    harness.git("branch", "before")
    write(harness.work / ".vscode/settings.json", "{}")
    harness.git("add", ".")
    harness.git("commit", "-qm", "b")
    async with drive(harness, **{"sandbox_workspace_write.writable_roots": [".git"]}) as thread:
        switches = run("git switch -q before"), run("git switch -q -")
        asked, _ = await turn(thread, model, *switches, answers=["accept"] * 2)
        assert not harness.git("status", "--short")
        _, [unforeseen] = await turn(thread, model, run("git revert --no-edit HEAD"))
    assert {each.grant for each in asked} == {
        Grant(paths=(f"{harness.work}/.vscode/settings.json",))
    }
    assert "git restore" in unforeseen


@pytest.mark.parametrize("policy", ["on-request", "never"])
def test_with_nobody_to_ask_the_rest_of_the_script_still_runs(harness, model, policy):
    model.script(run(f"touch made; {COMMIT} a"), "done")
    harness.exec("-c", f"approval_policy={policy}", "go")
    assert (harness.work / "made").exists() and not commits(harness)
    assert "The sandbox blocked writing" in model.requests[-1].outputs[0]


async def test_one_answer_settles_parallel_commands_and_later_patches(harness, model, outside):
    both = [escalated(f"echo a > {outside}/{name}", grant=[str(outside)]) for name in "fg"]
    async with drive(harness) as thread:
        await turn(thread, model, both, edit(outside / "f", "a", "b"), answers=["acceptForSession"])
    assert [(outside / name).read_text() for name in "fg"] == ["b\n", "a\n"]
    assert len(thread.seen(Question)) == 1


async def test_always_holds_in_the_project_and_its_worktrees_alone(harness, model, outside):
    harness.git("commit", "-qm", "a", "--allow-empty")
    harness.git("worktree", "add", "-q", str(linked := harness.folder / "linked"))
    async with drive(harness) as thread:
        asking = escalated(f"{COMMIT} b", grant=[str(outside)])
        await turn(thread, model, asking, answers=["acceptForProject"])
    async with drive(harness) as thread:
        forging = run(f"echo > {harness.home}/grants.json")
        await turn(thread, model, forging, run(f"touch {outside}/a"))
        await turn(thread, model, run(f"{COMMIT} c"), cwd=str(linked))
        await turn(thread, model, run(f"touch {outside}/b"), cwd=str(harness.temp))
    async with drive(harness, sandbox_mode="read-only") as thread:
        await turn(thread, model, run(f"touch {outside}/c"))
    assert [path.name for path in outside.iterdir()] == ["a"]
    assert sorted(commits(harness)) == [*"abc"]


async def test_a_kept_path_means_no_more_than_when_it_was_approved(harness, model, outside):
    key = write(harness.user_home / ".ssh/key", "secret\n")
    swap = escalated(f"ln -s {outside} .vscode", grant=[".vscode", str(key)])
    again = escalated(f"cat {key}; echo >> {key}", grant=[str(key)])
    async with drive(harness) as thread:
        await turn(thread, model, swap, answers=["acceptForSession"])
        _, outputs = await turn(
            thread, model, again, edit(key, "secret", "x"), run("touch .vscode/f")
        )
    assert outputs[0].startswith("secret") and key.read_text() == "secret\n"
    assert not list(outside.iterdir())


async def test_an_added_dot_folder_can_be_patched_unless_it_holds_credentials(harness, model):
    files = [write(harness.user_home / name, "a\n") for name in (".editor/init", ".ssh/config")]
    async with drive(harness) as thread:
        await thread.call(requests.GrantsAdd(thread.id, ("~/.editor", "~/.ssh")))
        await turn(thread, model, *(edit(file, "a", "b") for file in files))
    assert [file.read_text() for file in files] == ["b\n", "a\n"]


async def test_a_stricter_mode_suspends_the_rights_to_write(harness, model, outside):
    async with drive(harness) as thread:
        asking = escalated("true", grant=[str(outside)])
        await turn(thread, model, asking, answers=["acceptForSession"])
        plan = requests.CollaborationMode("plan")
        await turn(thread, model, run(f"touch {outside}/a"), collaboration_mode=plan)
        usual = {"collaboration_mode": requests.CollaborationMode("default")}
        other = escalated("true")
        stricter = {"permissions": ":read-only", "answers": ["acceptForSession"], **usual}
        await turn(thread, model, other, run(f"touch {outside}/b"), **stricter)
        await turn(thread, model, run(f"touch {outside}/c"), permissions=":workspace")
    assert [path.name for path in outside.iterdir()] == ["c"]


async def test_grants_are_added_listed_and_revoked(harness, model, outside):
    leaving = escalated(f"touch {harness.folder}/left")
    async with drive(harness) as first:
        await first.call(requests.GrantsAdd(first.id, ("../outside",), "project"))
        for path, problem in (("../missing", "does not exist"), (".", "already")):
            with pytest.raises(TriodeError, match=problem):
                await first.call(requests.GrantsAdd(first.id, (path,)))
        await turn(first, model, run(f"touch {outside}/a"), leaving, answers=["acceptForSession"])
    async with drive(harness, resume=first.id) as second:
        await turn(second, model, leaving)
        kept = (await second.call(requests.GrantsList(first.id))).data
        for each in kept:
            await second.call(requests.GrantsRevoke(first.id, each.right))
    async with drive(harness, resume=first.id) as third:
        await turn(third, model, run(f"touch {outside}/b"), leaving, answers=["decline"])
    listed = [(each.right.kind, each.scope) for each in kept]
    assert listed == [("action", "session"), ("write", "project")]
    assert [path.name for path in outside.iterdir()] == ["a"]
    assert "<grants>\nNone apply any longer" in "".join(model.requests[-1].texts("user"))


async def test_a_damaged_file_of_grants_is_reported_and_kept(harness, model):
    (harness.home / "grants.json").write_text("{")
    async with drive(harness) as thread:
        calls = run(f"{COMMIT} a"), run(f"{COMMIT} b")
        await turn(thread, model, *calls, answers=["acceptForProject"])
    assert ["grants.json is not valid" in each for each in thread.warnings()] == [True, True]
    assert (harness.home / "grants.json").read_text() == "{" and commits(harness) == [*"ab"]


async def test_a_job_is_told_what_the_sandbox_blocked(harness, model, outside):
    slow = run(f"read line; touch {outside}/f", tty=True, yield_time_ms=250)
    go_on = call("write_stdin", session_id=1, chars="\n", yield_time_ms=20_000)
    unwatched = run(f"until [ -e go ]; do sleep 0.02; done; touch {outside}/f", yield_time_ms=250)
    async with drive(harness) as thread:
        _, outputs = await turn(thread, model, slow, go_on, unwatched)
        (harness.work / "go").touch()
        await thread.next(JobsUpdated, lambda update: not update.data)
        await turn(thread, model)
    hint = f'grant: ["{outside}"]'
    assert hint in outputs[1] and hint in model.requests[-1].text.rpartition("Session 2")[2]


@pytest.mark.parametrize("ephemeral", [False, True])
async def test_a_fork_from_an_earlier_turn_has_no_revoked_grant(harness, model, outside, ephemeral):
    async with drive(harness) as thread:
        [kept] = (await thread.call(requests.GrantsAdd(thread.id, (str(outside),)))).data
        await turn(thread, model, run("true"))
        await thread.call(requests.GrantsRevoke(thread.id, kept.right))
        earlier = {"last_turn_id": thread.turn_id, "ephemeral": ephemeral}
        fork = await thread.call(requests.ThreadFork(thread_id=thread.id, **earlier))
        assert not (await thread.call(requests.GrantsList(fork.thread.id))).data
