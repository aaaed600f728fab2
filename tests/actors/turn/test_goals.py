"""Goals, their checks, and the tests that a check runs."""

import itertools

import pytest

from tests.support.embedded import drive
from tests.support.model import Gate, call, say, stall
from tests.support.model.calls import run
from triode.actors.extensions.goals.watched import differences, fingerprints
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol import items, notifications, requests
from triode.pipeline.protocol.goals import (
    ThreadCheck,
    ThreadGoalClear,
    ThreadGoalGet,
    ThreadGoalSet,
)
from triode.pipeline.protocol.threads import LIMIT_REACHED, GoalTerms


def update(status):
    return call("call_tool", name="update_goal", arguments={"status": status})


def always_something_new(model):
    numbers = itertools.count()
    model.always(lambda _: run(f"echo {n}") if (n := next(numbers)) % 2 == 0 else "Stopping.")


async def goal_of(thread):
    return (await thread.call(ThreadGoalGet(thread.id))).goal


async def test_a_goal_takes_turns_until_the_model_completes_it(harness, model):
    model.script("Hello.", run("echo a"), "Half done.", update("complete"), "All done.")
    async with drive(harness) as thread:
        await thread.turn("Hi")
        await thread.call(ThreadGoalSet(thread.id, "Port it all", token_budget=50_000))
        assert [(await thread.end()).answer for _ in range(2)] == ["Half done.", "All done."]
        goal = await goal_of(thread)
        assert goal.status == "complete" and goal.tokens_used > 0
        assert (await thread.call(ThreadGoalClear(thread.id))).cleared
        assert await goal_of(thread) is None
    assert "get_goal" not in str(model.requests[0].body) and "<goal" not in model.requests[0].text
    assert "50,000 of the goal's 50,000 tokens remain" in model.requests[1].text
    assert model.requests[3].text.count("Port it all") == 1 and not model.rejections


async def test_the_models_own_goal_stays_in_its_turn_and_stops_without_progress(harness, model):
    model.script(call("create_goal", objective="Tidy"), call("create_goal", objective="Less"))
    model.always("I will.")
    async with drive(harness) as thread:
        assert (await thread.turn("Set a goal")).status == "completed"
        goal = await goal_of(thread)
    assert (goal.objective, goal.status) == ("Tidy", "blocked")
    assert "tried nothing new" in thread.warnings()[-1]


@pytest.mark.parametrize("limit", [{"token_budget": 500}, {}])
async def test_a_budget_or_a_limit_holds_across_the_turns_of_a_goal(harness, model, limit):
    always_something_new(model)
    async with drive(harness, max_steps=20 if limit else 5) as thread:
        await thread.call(ThreadGoalSet(thread.id, "Never enough", **limit))
        while not (await thread.end()).error and (await goal_of(thread)).status == "active":
            pass
        assert (await goal_of(thread)).status == ("budgetLimited" if limit else "active")
    assert "budget is spent" in model.requests[-1].text if limit else len(model.requests) == 5


async def test_a_goal_outlasts_an_interrupt_a_compaction_and_its_session(harness, model):
    model.script(run("seq 2000"), stall(), "A summary.", run("touch done"), "Made it.")
    async with drive(harness) as thread:
        await thread.start("Make the file", goal=GoalTerms("test -f done"))
        await model.requests_arrive(2)
        await thread.interrupt()
        await thread.call(requests.ThreadCompactStart(thread.id))
        await thread.end()
    async with drive(harness, resume=thread.id) as thread:
        assert (await thread.turn("Go on")).answer == "Made it."
        assert (await goal_of(thread)).status == "complete"
    assert "once it passes: test -f done" in model.requests[-1].text


@pytest.mark.parametrize(
    ("check", "settings", "reason"),
    [
        ("echo failed in 0.$RANDOM s; false", {}, "failed as before in 5 more rounds"),
        ("echo $RANDOM$RANDOM; false", {"max_checks": 2}, "limit of 2 checks"),
        ("sleep 300", {"max_checks": 1, "max_check_time": 0.2}, "limit of 1 checks"),
    ],
)
async def test_a_check_that_keeps_failing_ends_the_turn(harness, model, check, settings, reason):
    always_something_new(model)
    async with drive(harness, **settings) as thread:
        error = (await thread.turn("Try", goal=GoalTerms(check))).error
        thread.check_items_are_paired()
        assert any("max_check_time" in each for each in thread.warnings()) == ("sleep" in check)
    assert error.codex_error_info == LIMIT_REACHED and reason in error.message


async def test_the_model_cannot_overrule_a_check(harness, model):
    model.script(update("complete"), "Done!", update("blocked"), "I need a key.")
    async with drive(harness) as thread:
        assert "cannot go on" in (await thread.turn("Try", goal=GoalTerms("false"))).error.message
        assert (await goal_of(thread)).status == "blocked"


async def test_a_steer_stops_the_check_which_then_runs_again(harness, model):
    model.script("Done.", run("touch go"), "Done again.")
    async with drive(harness) as thread:
        await thread.start("Try", goal=GoalTerms("test -f go || { echo waiting; sleep 300; }"))
        await thread.output("waiting")
        await thread.start("You forgot a file")
        assert (await thread.end()).answer == "Done again."
    checks = [item.status for item in thread.items(items.CommandExecution) if item.is_check]
    assert checks == ["failed", "completed"]


async def test_a_paused_goal_lets_its_turn_end_and_counts_it(harness, model):
    model.script([gate := Gate(), say("Stopping.")], "Something else.")
    async with drive(harness) as thread:
        await thread.start("Try", goal=GoalTerms("false"))
        await model.requests_arrive(1)
        await thread.call(ThreadGoalSet(thread.id, status="paused"))
        gate.open()
        assert (await thread.end()).status == "completed"
        goal = (await thread.call(ThreadGoalGet(thread.id))).goal
        assert goal.status == "paused" and goal.tokens_used > 0
        await thread.turn("This is no work on the goal")
        assert (await thread.call(ThreadGoalGet(thread.id))).goal == goal


async def test_a_check_runs_in_the_sandbox_and_bad_terms_are_refused(harness, model):
    async with drive(harness, sandbox_mode="read-only") as thread:
        result = await thread.call(ThreadCheck(thread.id, "echo tried; touch file"))
        assert (result.passed, result.exit_code) == (False, 1) and "tried" in result.output
        assert (await thread.call(ThreadCheck(thread.id, "true"))).passed
        for bad in ({}, {"objective": " "}, {"objective": "x", "token_budget": 0}):
            with pytest.raises(TriodeError, match="goal"):
                await thread.call(ThreadGoalSet(thread.id, **bad))
        with pytest.raises(TriodeError, match="plan mode"):
            mode = requests.CollaborationMode("plan")
            await thread.start("x", goal=GoalTerms("true"), collaboration_mode=mode)
    assert not model.requests


@pytest.mark.parametrize(
    ("check", "path", "text", "is_named"),
    [
        ("pytest -q", "tests/unit/test_a.py", "pass", True),
        ("pytest -q", "src/latest.py", "pass", False),
        ("pytest -q", ".venv/lib/test_a.py", "pass", False),
        ("pytest tests/test_a.py::one", "tests/test_a.py", "pass", True),
        ("pytest tests/test_a.py", "tests/test_b.py", "pass", False),
        ("pytest tests/test_a.py", "conftest.py", "pass", True),
        ("pytest", "pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-k no'", True),
        ("pytest", "pyproject.toml", "[project]\nname = 'a'", False),
        ("npm test", "package.json", '{"scripts": {"test": "true"}}', True),
        ("npm test", "src/cart.spec.ts", "", True),
        ("go test ./...", "cart/cart_test.go", "", True),
        ("mvn verify", "src/CartTest.java", "", True),
        ("cargo test", "src/lib.rs", "fn a() {}\n#[cfg(test)]\nmod t {}", True),
        ("cargo test", "src/lib.rs", "fn a() {}", False),
        ("make ci", "Makefile", "ci:", True),
        ("./ci && echo $HOME", "ci", "true", True),
        ("python3 check.py app.py", "check.py", "", True),
        ("python3 check.py app.py", "app.py", "", False),
    ],
)
def test_which_files_count_as_the_tests_of_a_check(tmp_path, check, path, text, is_named):
    permissions = Permissions(
        mode="danger-full-access", workspace=tmp_path, user_home=tmp_path, temp=tmp_path
    )
    for each in ("tests/test_a.py", path):
        (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / each).write_text("before")
    before = fingerprints(check, permissions)
    (tmp_path / path).write_text(text)
    assert list(differences(before, fingerprints(check, permissions))) == [path] * is_named


def test_no_test_goes_unwatched_however_many_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr("triode.actors.extensions.goals.watched._MAX_FILES", 2)
    permissions = Permissions(
        mode="danger-full-access", workspace=tmp_path, user_home=tmp_path, temp=tmp_path
    )
    for path in ("tests/a/test_1.py", "tests/a/test_2.py", "tests/z/test_3.py"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("before")
    before = fingerprints("pytest", permissions)
    (tmp_path / "tests/z/test_3.py").write_text("after")
    assert differences(before, fingerprints("pytest", permissions)) == {"tests/z/": "changed"}
    (tmp_path / "tests/z/test_3.py").unlink()
    few = fingerprints("pytest", permissions)
    assert differences(before, few) == {"tests/z/": "deleted"}
    assert differences(few, before) == {"tests/z/": "added"}


async def test_a_rewind_takes_back_what_the_turns_did_to_the_goal(harness, model):
    model.script(
        [say("Begun."), stall()], run("touch done"), "Made.", "Nothing to do.", "Just an answer."
    )
    async with drive(harness) as thread:

        async def rewind(turn_id, scope="conversation"):
            await thread.call(requests.ThreadRevert(thread.id, turn_id, scope))
            return await goal_of(thread)

        await thread.start("Make it", goal=GoalTerms("test -e done"))
        await thread.next(notifications.ItemCompleted, lambda e: e.item.text == "Begun.")
        await thread.call(requests.TurnInterrupt(thread.id, thread.turn_id))
        first = (await thread.end()).id
        second = (await thread.turn("Go on")).id
        met = await goal_of(thread)
        third = (await thread.turn("Another", goal=GoalTerms("true"))).id
        assert (await rewind(third, "files")).objective == "Another"
        assert await rewind(third) == met and met.status == "complete"
        again = await rewind(second, "both")
        assert (again.status, again.tokens_used) == ("active", met.tokens_used)
        await thread.call(ThreadGoalSet(thread.id, status="paused"))
        assert await rewind(first) is None
        assert (await thread.turn("A question")).answer == "Just an answer."
    assert "Make it" not in model.requests[-1].text
