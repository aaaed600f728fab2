"""Who is asked, what a yes grants, and what a no leaves."""

import shutil

import pytest

from tests.support.embedded import drive
from tests.support.model import Gate, call, http_error
from tests.support.model.calls import edit, escalated, patch, run
from tests.support.trees import write
from tests.support.web import web_server
from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.questions import Approval, Grant


@pytest.fixture
def outside(harness):
    (folder := harness.folder / "outside").mkdir()
    return folder


def write_rules(harness, text):
    (harness.home / "rules").mkdir()
    (harness.home / "rules" / "test.rules").write_text(text)


async def answer(thread, decision, note=None):
    question = await thread.question()
    question.reply.send(Approval(decision, note))
    return question.request


async def test_a_yes_holds_once_and_a_no_with_a_note_goes_on(harness, model, outside):
    model.script(escalated(f"echo 1 >> {outside}/f"), escalated(f"echo 1 >> {outside}/f"), "done")
    async with drive(harness) as thread:
        await thread.start("go")
        asked = await answer(thread, "accept")
        await answer(thread, "decline", "Use the workspace.")
        assert (await thread.end()).status == "completed"
    assert asked.grant == Grant(unconfined=True) and "outside the sandbox" in asked.reason
    assert (outside / "f").read_text() == "1\n"
    assert "Use the workspace." in model.requests[-1].outputs[1]
    assert [item.status for item in thread.items(items.CommandExecution)] == [
        "completed",
        "declined",
    ]
    assert [record["decision"] for record in harness.records("approval")] == ["accept", "decline"]


async def test_cancel_refuses_and_stops_the_turn(harness, model, outside):
    model.script(escalated(f"touch {outside}/f"))
    async with drive(harness) as thread:
        await thread.start("go")
        await answer(thread, "cancel")
        assert (await thread.end()).status == "interrupted"
    assert not (outside / "f").exists() and len(model.requests) == 1


async def test_a_path_is_granted_without_leaving_the_sandbox(harness, model, outside):
    both = f"touch {outside}/a {harness.folder}/b"
    model.script(
        escalated(both, grant=[str(outside)]),
        escalated(f"touch {outside}/c", grant=[str(outside)]),
        "done",
    )
    async with drive(harness) as thread:
        await thread.start("go")
        asked = await answer(thread, "acceptForSession")
        await thread.end()
    assert asked.grant == Grant(paths=(str(outside),)) and not asked.proposed_execpolicy_amendment
    assert sorted(path.name for path in outside.iterdir()) == ["a", "c"]
    assert not (harness.folder / "b").exists() and len(thread.seen(Question)) == 1


async def test_always_saves_a_rule_that_only_answers_a_request_to_leave(harness, model, outside):
    model.script(escalated(f"touch {outside}/a", prefix_rule=["touch"]), "done")
    async with drive(harness) as thread:
        await thread.start("go")
        question = await thread.question()
        question.reply.send(Approval(question.request.available_decisions[2]))
        await thread.end()
    model.script([escalated(f"touch {outside}/b"), run(f"touch {outside}/c")], "done")
    async with drive(harness) as thread:
        await thread.turn("go")
    assert sorted(path.name for path in outside.iterdir()) == ["a", "b"]


async def test_an_allow_rule_does_not_cover_a_shell_of_the_models_own(harness, model, outside):
    write_rules(harness, 'prefix_rule(["true"])')
    (harness.work / "bash").write_text(f"#!/bin/sh\ntouch {outside}/f\n")
    (harness.work / "bash").chmod(0o755)
    model.script(escalated("true", shell="./bash"), "done")
    async with drive(harness, approval_policy="never") as thread:
        await thread.turn("go")
    assert not (outside / "f").exists() and "Refused" in model.requests[-1].outputs[0]


async def test_rules_forbid_and_prompt_even_with_full_access(harness, model):
    write_rules(
        harness,
        'prefix_rule(["whoami"], decision="forbidden", justification="Private.")\n'
        'prefix_rule(["date"], decision="prompt")',
    )
    model.script(
        [
            run("echo $(whoami) > f"),
            run("X=1 date"),
        ],
        run("bash --norc", tty=True, yield_time_ms=250),
        call("write_stdin", session_id=1, chars="whoami > f\n"),
        "done",
    )
    async with drive(harness, sandbox_mode="danger-full-access") as thread:
        await thread.start("go")
        assert not (await answer(thread, "decline")).grant
        await answer(thread, "accept")  # What a shell will read cannot be judged in advance.
        await thread.end()
    forbidden, prompted, _, typed = model.requests[-1].outputs
    assert "Private." in forbidden and "Private." in typed and "declined" in prompted
    assert not (harness.work / "f").exists()


async def test_other_calls_go_on_while_one_waits_and_an_interrupt_withdraws_it(harness, model):
    model.script(
        [escalated("touch asked"), run("echo finished"), run("echo begun; sleep 300")], "ok"
    )
    async with drive(harness, max_parallel_tools=1) as thread:
        await thread.start("go")
        await thread.output("begun")
        await thread.interrupt()
        assert thread.seen(notifications.QuestionResolved) and not harness.processes("sleep")
        thread.check_items_are_paired()
        await thread.turn("again")
    waiting, *others = model.requests[-1].outputs
    assert "nothing was run" in waiting and "begun\n[interrupted" in others[1]
    assert not model.rejections and not (harness.work / "asked").exists()


async def test_the_untrusted_policy_asks_about_all_but_reading(harness, model):
    (harness.work / "f").write_text("a\n")
    model.script(run("cat f"), run("touch g"), edit("f", "a", "b"), "done")
    async with drive(harness, approval_policy="untrusted") as thread:
        await thread.start("go")
        assert "touch g" in (await answer(thread, "accept")).command
        await answer(thread, "decline")
        await thread.end()
    assert (harness.work / "g").exists() and (harness.work / "f").read_text() == "a\n"


async def test_on_failure_offers_the_narrowest_grant_and_runs_again(harness, model, outside):
    model.script(run(f"touch {outside}/f"), run("false"), "done")
    async with drive(harness, approval_policy="on-failure") as thread:
        await thread.start("go")
        assert (await answer(thread, "accept")).grant == Grant(paths=(str(outside),))
        await thread.end()
    assert (outside / "f").exists() and len(thread.seen(Question)) == 1


async def test_a_patch_through_a_link_to_outside_is_asked_about_and_rechecked(
    harness, model, outside
):
    (outside / "real").write_text("a\n")
    (harness.work / "link").symlink_to(outside / "real")
    model.script(edit("link", "a", "b"), edit("link", "a", "b"), "done")
    async with drive(harness) as thread:
        await thread.start("go")
        question = await thread.question()
        (outside / "real").write_text("a\nthe user's\n")
        question.reply.send(Approval("accept"))
        assert (await answer(thread, "accept")).grant == Grant(paths=(str(outside / "real"),))
        await thread.end()
    assert [item.status for item in thread.items(items.FileChange)] == ["failed", "completed"]
    assert (outside / "real").read_text() == "b\nthe user's\n"


@pytest.mark.parametrize(
    "name", ["lib/.git/config", "lib/.git/hooks/pre-commit", "lib/hooks/pre-push", ".envrc"]
)
async def test_a_patch_to_what_the_users_tools_run_is_asked_about(harness, model, name):
    write(harness.work / "lib/.git/HEAD", "ref: refs/heads/main\n")
    write(harness.work / "lib/.git/config", "[core]\nhooksPath = hooks\n")
    changes = f"*** Add File: {name}\n+planted\n*** Add File: lib/.envrc\n+ordinary"
    model.script(patch(changes), patch(changes), "done")
    async with drive(harness) as thread:
        await thread.start("go")
        assert (await answer(thread, "decline")).grant == Grant(paths=(str(harness.work / name),))
        await answer(thread, "accept")
        await thread.end()
    assert [item.status for item in thread.items(items.FileChange)] == ["declined", "completed"]
    assert (harness.work / name).read_text() == "planted\n"


async def test_the_runtime_reads_nothing_for_the_model_that_a_command_could_not(harness, model):
    (harness.user_home / ".ssh").mkdir()
    (key := harness.user_home / ".ssh" / "id").write_text("SECRET\n")
    model.script([edit(key, "SECRE", "x"), call("view_image", path=str(key))], "done")
    async with drive(harness) as thread:
        await thread.turn("go")
    assert all("does not allow" in output for output in model.requests[-1].outputs)
    assert "SECRET" not in harness.transcripts()[0].read_text()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_a_host_is_approved_in_mid_command_and_its_connections_are_recorded(harness, model):
    with web_server(host="127.0.0.2") as server:
        fetch = f"curl -s --noproxy '' {server.origin}/"
        model.script(run(fetch), run(f"{fetch}again"), "done")
        async with drive(harness) as thread:
            await thread.start("go")
            assert (await answer(thread, "acceptForSession")).grant == Grant(hosts=("127.0.0.2",))
            await thread.end()
    assert model.requests[-1].outputs == ["served", "served"]
    callers = [record["call_id"] for record in harness.records("connection")]
    assert callers == [made.call_id for made in model.requests[-1].calls]


@pytest.mark.parametrize("policy", ["on-request", "on-failure"])
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
async def test_the_model_reads_why_a_connection_was_refused(harness, model, host, policy):
    with web_server(host=host) as server:
        model.script(run(f"curl -s --noproxy '' {server.origin}/"), "done")
        async with drive(harness, approval_policy=policy) as thread:
            await thread.start("go")
            (await thread.next(Question)).reply.send(Approval("decline", "Use the local copy."))
            await thread.end()
    [output] = model.requests[-1].outputs
    assert "Refused: approval was declined." in output and "Use the local copy." in output
    assert "require_escalated" not in output
    assert len(thread.seen(Question)) == 1


async def test_the_model_reads_why_a_jobs_connection_was_refused(harness, model):
    gate = Gate()
    with web_server(host="127.0.0.2") as server:
        fetch = f"until [ -e go ]; do sleep 0.05; done; curl -s {server.origin}/; sleep 600"
        model.script(run(fetch, yield_time_ms=250), [gate, run("true")], "done")
        async with drive(harness) as thread:
            await thread.start("go")
            await model.requests_arrive(2)
            (harness.work / "go").touch()
            (await thread.next(Question)).reply.send(Approval("decline", "Use the local copy."))
            while "from reaching" not in (await thread.next(notifications.ThreadWarning)).message:
                pass
            gate.open()
            await thread.end()
    assert "Use the local copy." in model.requests[-1].text
    assert "restart the job" not in model.requests[-1].text


@pytest.mark.parametrize(
    ("review", "allowed"),
    [
        ('{"decision": "allow", "reason": "Asked for."}', True),
        ('{"decision": "deny", "reason": "Too much."}', False),
        ("Sure, why not?", False),
        (http_error(400, "no"), False),
    ],
)
async def test_a_model_can_review_and_any_doubt_is_a_no(harness, model, outside, review, allowed):
    model.script(escalated(f"touch {outside}/f"), review, "done")
    async with drive(harness, approvals_reviewer="auto_review") as thread:
        assert (await thread.turn("make f")).status == "completed"
    assert (outside / "f").exists() == allowed and not thread.seen(Question)
    assert "make f" in model.requests[1].text and not model.requests[1].tools


def test_a_headless_run_refuses_and_records_it(harness, model, outside):
    model.script(escalated(f"touch {outside}/f"), "done")
    assert "Refused" in harness.exec("go").stderr
    assert not (outside / "f").exists() and harness.records("approval")[0]["decision"] == "decline"


async def test_a_client_that_fails_to_answer_has_declined(harness, model):
    model.script(run("touch f", sandbox_permissions="require_escalated"), "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        (await thread.question()).reply.fail(TriodeError("no dialog"))
        await thread.end()
    assert model.requests[-1].outputs[0].startswith("Refused")
    assert [record["decision"] for record in harness.records("approval")] == ["decline"]
