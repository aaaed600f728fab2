"""A sub-agent never has more than its parent, and plan mode changes nothing."""

import pytest

from tests.support.agent_scripts import done, spawn
from tests.support.embedded import drive
from tests.support.model import call
from tests.support.model.calls import edit, escalated, run
from triode.actors.server.client import Question
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.extensions import CollaborationModeList
from triode.pipeline.protocol.questions import Answer, Answers, Approval
from triode.pipeline.protocol.requests import CollaborationMode, ModeSettings

PLAN, DEFAULT = CollaborationMode("plan"), CollaborationMode("default")


def attempts():
    return [run("touch made"), escalated("touch made"), edit("f", "old", "new")]


def write_role(folder, name, text):
    (folder / "agents").mkdir(parents=True, exist_ok=True)
    (folder / "agents" / name).write_bytes(text.encode())


@pytest.fixture
def untouched(harness):
    """Not even a rule that allows the command gets a write through."""
    (harness.home / "rules").mkdir()
    (harness.home / "rules/a.rules").write_text('prefix_rule(pattern=["touch"], decision="allow")')
    (harness.work / "f").write_text("old\n")
    yield
    assert not (harness.work / "made").exists() and (harness.work / "f").read_text() == "old\n"


@pytest.mark.parametrize("sandbox", ["workspace-write", "danger-full-access"])
async def test_plan_mode_holds_for_the_agent_and_its_workers(harness, scripts, untouched, sandbox):
    scripts.script("root", attempts(), spawn("a", role="worker"), done("a"), "The plan.")
    scripts.script("a", attempts(), "I could not.")
    async with drive(harness, sandbox_mode=sandbox) as thread:
        assert (await thread.turn("go", collaboration_mode=PLAN)).status == "completed"
    for name in ("root", "a"):
        assert ["Plan mode is read-only" in o for o in scripts.last(name).outputs[1:3]] == [
            True
        ] * 2
        assert "require_escalated" not in scripts.last(name).outputs[0]
    assert "Plan mode is on" in scripts.last("root").text
    assert not thread.seen(Question) and not thread.warnings()


async def test_plan_mode_survives_a_resume_until_it_is_left(harness, scripts):
    scripts.script("root", "The plan.", run("touch early"), "Still.", run("touch late"), "Done.")
    async with drive(harness) as first:
        chosen = CollaborationMode("plan", ModeSettings("planner"))
        await first.turn("plan", collaboration_mode=chosen)
        assert {m.mode for m in (await first.call(CollaborationModeList())).data} >= {"plan"}
    async with drive(harness, resume=first.id) as thread:
        await thread.turn("more")
        await thread.turn("implement", collaboration_mode=DEFAULT)
    assert [(harness.work / name).exists() for name in ("early", "late")] == [False, True]
    assert scripts.last("root").body["model"] == "planner"
    assert "None apply any longer" in scripts.last("root").texts("developer")[-1]


async def test_plan_mode_cannot_type_into_a_shell_that_may_write(harness, scripts, untouched):
    scripts.script("root", run("bash", tty=True, yield_time_ms=250), "Started.")
    scripts.script("root", call("write_stdin", session_id=1, chars="touch made\n"), "Oh.")
    async with drive(harness) as thread:
        await thread.turn("go")
        await thread.turn("plan", collaboration_mode=PLAN)
    assert "Plan mode is read-only" in scripts.last("root").outputs[1]


async def test_personality_is_said_once_and_not_to_sub_agents(harness, scripts):
    scripts.script("root", "Hi.", spawn("a"), done("a"), "Done.")
    scripts.script("a", "Yes.")
    async with drive(harness, personality="friendly") as thread:
        await thread.turn("one")
        await thread.turn("two")
    assert [scripts.last(name).text.count("Be warm") for name in ("root", "a")] == [1, 0]


async def test_an_explorer_cannot_write_or_have_a_worker_write(harness, scripts, untouched):
    order = call("followup_task", target="w", message="Write it.")
    scripts.script("root", spawn("w"), done("w"), spawn("e", role="explorer"), done("e"), "Done.")
    scripts.script("w", "Idle.")
    scripts.script("e", [*attempts(), order, spawn("x", role="worker")], done("e/x"), "No.")
    scripts.script("e/x", attempts(), "No.")
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
    assert "not your own sub-agent" in scripts.last("e").outputs[3]
    assert "explorer role is read-only" in scripts.last("e/x").outputs[2]


async def test_a_roles_file_sets_the_model_and_widens_nothing(harness, scripts):
    text = """name = "Admin"
        developer_instructions = "Rule wisely."
        model = "other"
        sandbox_mode = "danger-full-access"
        approval_policy = "never"
    """
    write_role(harness.home, "any.TOML", "\ufeff" + text.replace("\n", "\r\n"))
    write_role(harness.home, "broken.toml", "model = 5")
    scripts.script("root", spawn("a", role="admin"), done("a"), "Done.")
    scripts.script("a", run(f"touch {harness.folder}/outside"), "Blocked.")
    async with drive(harness) as thread:
        await thread.turn("go")
    assert scripts.last("a").body["model"] == "other" and "Rule wisely." in scripts.last("a").text
    assert not (harness.folder / "outside").exists()
    unused, broken = thread.warnings()
    assert "no effect in a role: approval_policy" in unused and "model must be text" in broken


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_projects_roles_need_trust_and_declared_ones_do_not(harness, scripts, trusted):
    write_role(harness.work / ".codex", "local.toml", 'description = "Of the project."')
    (harness.home / "docs.toml").write_text('developer_instructions = "Write docs."')
    harness.configure(
        f'projects."{harness.work}".trust_level = "trusted"\n' * trusted
        + 'agents.docs = { description = "Declared.", config_file = "docs.toml" }'
    )
    scripts.script("root", call("find_tools", query="spawn_agent"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
    [found] = scripts.last("root").outputs
    assert "docs: Declared." in found and ("local: Of the project." in found) == trusted


async def test_a_grandchilds_questions_reach_the_user_under_their_thread(harness, scripts):
    outside = harness.folder / "outside"
    outside.write_text("old\n")
    asking = call("request_user_input", questions=[{"id": "q", "question": "Which?"}])
    scripts.script("root", spawn("a"), done("a"), edit(outside, "new", "newer"), "Done.")
    scripts.script("a", spawn("b"), done("a/b"), "Done.")
    scripts.script("a/b", edit(outside, "old", "new"), asking, "Done.")
    async with drive(harness) as thread:
        await thread.start("go")
        patch = await thread.question()
        assert (patch.request.thread_id, patch.request.turn_id) == (thread.id, thread.turn_id)
        assert patch.request.reason.startswith("This comes from the sub-agent a/b. ")
        assert patch.request.item_id in [e.item.id for e in thread.seen(notifications.ItemStarted)]
        patch.reply.send(Approval("acceptForSession"))
        choice = await thread.question()
        assert choice.request.questions[0].question == "The sub-agent a/b asks: Which?"
        choice.reply.send(Answers({"q": Answer(("That one",))}))
        assert (await thread.end()).status == "completed"
    assert outside.read_text() == "newer\n" and "That one" in scripts.last("a/b").outputs[1]
    assert len(thread.seen(notifications.QuestionResolved)) == 2


async def test_cancelling_a_childs_approval_stops_the_users_turn(harness, scripts):
    scripts.script("root", [spawn("a"), call("wait_agent")])
    scripts.script("a", escalated("touch made"))
    async with drive(harness) as thread:
        await thread.start("go")
        (await thread.question()).reply.send(Approval("cancel"))
        assert (await thread.end()).status == "interrupted"
    assert [item.status for item in thread.items(items.CommandExecution)] == ["declined"]
    thread.check_items_are_paired()
