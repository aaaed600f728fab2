"""Sub-agents and reviews, through the installed command."""

import json
import shlex
import signal

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.harness import items_in
from tests.support.model import call
from tests.support.model.calls import edit, run
from tests.support.waiting import wait_until

FINDING = {"priority": 1, "title": "Off by one", "file": "f", "line": 1, "body": "Skips the first."}


def meet(own, other):
    """Ends only if the other's command runs at the same time."""
    return run(f"touch {own}; until [ -e {other} ]; do sleep 0.01; done", yield_time_ms=50_000)


def test_a_planner_two_parallel_workers_and_a_reviewer_finish_a_task(harness, model):
    (harness.work / "add.sh").write_text("echo $(($1 - $2))\n")
    (harness.work / "mul.sh").write_text("echo $(($1 + $2))\n")
    workers = [spawn(name, f"Fix {name}.sh.", role="worker") for name in ("add", "mul")]
    scripts = AgentScripts(model)
    scripts.script("root", spawn("planner", role="explorer"), done("planner"), workers)
    scripts.script(
        "root", done("add", "mul"), spawn("check", role="reviewer"), done("check"), "Fixed."
    )
    scripts.script("planner", run("cat *.sh"), "Fix add.sh and mul.sh; they are independent.")
    scripts.script(
        "add", meet("a", "m"), edit("add.sh", "echo $(($1 - $2))", "echo $(($1 + $2))"), "+"
    )
    scripts.script(
        "mul", meet("m", "a"), edit("mul.sh", "echo $(($1 + $2))", "echo $(($1 * $2))"), "*"
    )
    scripts.script("check", run("sh add.sh 3 4; sh mul.sh 3 4"), lambda seen: seen.outputs[0])

    result = harness.exec("Fix the calculator")

    assert result.stdout == "Fixed.\n"
    assert "/root/check completed.\n7\n12" in scripts.last("root").text
    assert [scripts.last(name).outputs[0] for name in ("add", "mul")] == [
        "The command succeeded."
    ] * 2
    for shown in ("Start add: Fix add.sh.", "[planner] $ cat *.sh", "[check] completed: 7 12"):
        assert shown in result.stderr
    assert "update mul.sh" in result.stderr and "4 files changed" in result.stderr


def test_a_killed_tree_leaves_nothing_and_goes_on_after_resume(harness, model):
    scripts = AgentScripts(model)
    scripts.script("root", [spawn("a"), call("wait_agent")])
    scripts.script("a", [spawn("b"), call("wait_agent")], "Back.")
    scripts.script("a/b", run("sleep 600", yield_time_ms=600_000))
    with harness.start("exec", "go") as process:
        wait_until(lambda: harness.processes("sleep"))
        process.send_signal(signal.SIGKILL)
    harness.check_nothing_is_left()

    again = call("followup_task", target="a", message="Go on.")
    scripts.script("root", [call("list_agents"), again], done("a"), "Done.")
    result = harness.exec("--json", "resume", "--last", "go on")

    assert scripts.last("root").outputs[2].count('"interrupted"') == 2
    assert "triode stopped in the middle" in scripts.last("a").text
    calls = items_in(result.stdout, "collab_tool_call")
    assert [each["tool"] for each in calls][:2] == ["list_agents", "followup_task"]
    assert list(calls[1]["agents_states"]) == calls[1]["receiver_thread_ids"] != []


def test_review_prints_findings_as_text_and_as_json(harness, model):
    (harness.work / "f").write_text("new\n")
    model.always(json.dumps({"findings": [FINDING], "summary": "One fault."}))
    assert "- [P1] Off by one — `f:1`" in harness.run("review").stdout
    events = harness.run("exec", "review", "--json", "-", input="Only the locking").stdout
    assert items_in(events, "review")[0]["findings"] == [FINDING | {"path": "f", "found": "line"}]
    assert model.requests[-1].texts()[-1] == "Only the locking"


def test_a_headless_plan_says_how_to_implement_it(harness, model):
    model.script(run("touch early"), "The plan.", run("touch late"), "Done.")
    offer = harness.exec("--plan", "Plan it").stderr.partition("To implement: triode ")[2]
    harness.run(*shlex.split(offer))
    assert [path.name for path in harness.work.glob("[!.]*")] == ["late"]


def test_a_review_that_a_limit_stops_exits_as_any_turn_does(harness, model):
    model.always(run("true"))
    assert "max_steps" in harness.run("review", "--max-steps", "1", "Everything", code=3).stderr


def test_review_refuses_what_it_cannot_do(harness):
    assert "only one of" in harness.run("review", "--base", "main", "words", code=2).stderr
    assert "no branch or commit 'gone'" in harness.run("review", "--base", "gone", code=1).stderr
