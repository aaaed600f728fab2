"""Servers that are slow, die or misbehave, and their life beside the turns."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.support.embedded import Driver, drive
from tests.support.mcp import Stub, server_settings
from tests.support.model import call
from tests.support.model.calls import run
from tests.support.oauth_server import GuardedServer
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, notifications, requests

FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}


def state(name, status):
    return extensions.McpStartupUpdated, lambda event: (event.name, event.status) == (name, status)


def png(data):
    return {"type": "image", "data": data, "mimeType": "image/png"}


def reply(**fields):
    return call("mcp__stub__reply", **fields)


async def test_an_interrupt_reaches_the_server_which_stays_up(harness, model):
    stub = Stub(harness)
    harness.configure(stub.settings())
    model.script(call("mcp__stub__wait"), call("mcp__stub__add_note"), "Done.")
    async with drive(harness) as thread:
        await thread.start("Wait")
        waiting = await stub.receives("tools/call")
        await thread.interrupt()
        assert (await stub.receives("notifications/cancelled"))["params"]["requestId"] == waiting[
            "id"
        ]
        await thread.turn("Again")
    cut, done = model.requests[-1].outputs
    assert "may have run" in cut and done == "did add-note"
    assert len(stub.received("start")) == 1


async def test_an_interrupt_does_not_disturb_a_server_that_is_starting(harness, model):
    stub = Stub(harness, "slow")
    harness.configure(stub.settings())
    model.script(call("mcp__stub__add_note"), call("mcp__stub__add_note"), "Done.")
    async with drive(harness) as thread:
        await thread.start("Note")
        await stub.receives("initialize")
        await model.requests_arrive(1)
        await thread.interrupt()
        stub.release()
        await thread.turn("Again")
    assert stub.calls() == ["add-note"] and len(stub.received("start")) == 1


async def test_only_a_required_server_delays_the_first_request(harness, model):
    good, hung = Stub(harness), Stub(harness, "mute", name="hung")
    harness.configure(good.settings(required=True) + hung.settings(startup_timeout_sec=600))
    model.script(call("mcp__stub__add_note"), "Done.")
    async with drive(harness) as thread:
        assert (await thread.turn("Go")).status == "completed"
    first = model.requests[0]
    assert "mcp__stub__add_note" in first.tools and "- hung" in first.text
    assert model.requests[1].outputs == ["did add-note"]


async def test_each_server_that_cannot_start_is_explained(harness, model):
    harness.configure(
        Stub(harness, "broken", name="broken").settings()
        + Stub(harness, "mute", name="hung").settings(startup_timeout_ms=100)
        + server_settings("absent", command="no-such-program")
        + server_settings("both", command="true", url="http://x.invalid")
        + server_settings("keyless", url="http://x.invalid", bearer_token_env_var="UNSET")
        + server_settings("off", command="true", enabled=False)
    )
    model.script(call("find_tools", query="note"), "Done.")
    async with drive(harness) as thread:
        assert (await thread.turn("Go")).status == "completed"
        listed = (await thread.call(extensions.McpServerStatusList())).data
    assert [server.runtime_status for server in listed] == [*["failed"] * 5, "disabled"]
    said = "\n".join(thread.warnings())
    for cause in ("(exit code 1)\nthe database is missing", "not ready in 0.1 s", "UNSET"):
        assert cause in said
    assert "no program 'no-such-program'" in said and "either `command` or `url`" in said


async def test_a_required_server_that_fails_stops_the_thread(harness):
    harness.configure(Stub(harness, "broken").settings(required=True))
    with pytest.raises(TriodeError, match="the database is missing"):
        async with drive(harness):
            pass


async def test_a_dead_server_restarts_and_neither_the_call_nor_the_tool_list_is_redone(
    harness, model
):
    stub = Stub(harness)
    harness.configure(stub.settings(required=True))
    model.script(call("mcp__stub__die"), call("mcp__stub__grow"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
        await stub.receives("tools/list", 8 + 8 + 9)
        model.script(call("call_tool", name="mcp__stub__grown"), "Done.")
        await thread.turn("Use the new one")
    model.script("Done.")
    async with drive(harness, resume=thread.id) as resumed:
        await resumed.turn("More")
    died, _, grown = model.requests[-1].outputs
    assert "may have run" in died and grown == "did grown"
    assert stub.calls() == ["die", "grow", "grown"]
    assert "(exit code 7)\nout of cheese" in thread.warnings()[0]
    for before, after in zip(model.requests, model.requests[1:], strict=False):
        assert json.dumps(after.body["tools"]) == json.dumps(before.body["tools"])
        assert after.body["input"][: len(before.body["input"])] == before.body["input"]


async def test_a_server_that_was_up_before_is_listed_before_it_is_up_again(harness, model):
    stub = Stub(harness, "slow")
    harness.configure(stub.settings(disabled_tools=["erase"]))
    stub.release()
    async with drive(harness) as thread:
        await thread.next(*state("stub", "ready"))
    stub.log.with_suffix(".go").unlink()
    model.script(call("mcp__stub__erase"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
    assert "mcp__stub__add_note" in model.requests[0].tools
    assert model.requests[1].outputs[0].startswith("Unknown tool")


async def test_odd_replies_reach_the_model_as_what_they_are(harness, model):
    harness.configure(Stub(harness).settings())
    Image.new("RGB", (1, 1)).save(dot := io.BytesIO(), "PNG")
    breaks = "a\u2028b\u2029c\x85d"
    model.script(
        [
            reply(result={"content": [{"type": "text", "text": breaks}]}),
            reply(result={"content": [{"type": "text", "text": "no disk"}], "isError": True}),
            reply(error={"code": -32000, "message": "no luck"}),
            reply(result={"content": "not a list"}),
            reply(result={"content": [], "structuredContent": {"rows": 3}}),
            reply(
                result={"content": [png("AAAA"), png(base64.b64encode(dot.getvalue()).decode())]}
            ),
            reply(result="not an object"),
            reply(half_an_emoji=True),
        ],
        "Done.",
    )
    async with drive(harness) as thread:
        await thread.turn("Go")
    text, failed, refused, invalid, structured, picture, odd, half = model.requests[1].outputs
    assert (text, failed, structured) == (breaks, "The tool failed: no disk", '{"rows":3}')
    assert "no luck" in refused and "not valid" in invalid
    assert "could not be decoded" in picture and len(model.requests[1].images) == 1
    assert half == "cut ?" and "unreadable" in odd


async def test_a_call_that_is_never_answered_times_out(harness, model):
    harness.configure(Stub(harness).settings(tool_timeout_sec=0.2))
    model.script(call("mcp__stub__wait"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
    assert "tool_timeout_sec" in model.requests[1].outputs[0]


async def test_a_huge_reply_is_cut_and_kept_in_a_file(harness, model):
    harness.configure(Stub(harness).settings())
    model.script(reply(flood=3_000_000), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
        [output] = model.requests[1].outputs
        assert Path(re.search(r"is in (\S+)", output)[1]).stat().st_size == 3_000_007
    assert output.endswith("THE END") and harness.transcripts()[0].stat().st_size < 200_000


async def test_threads_share_a_server_which_gets_no_keys_and_ends_with_the_last(harness, model):
    stub = Stub(harness)
    harness.env |= {"OPENAI_API_KEY": "secret", "WANTED": "yes"}
    harness.configure(
        stub.settings(env_vars=["TRIODE_TEST_HARNESS", "WANTED"], **{"env.SET": "here"})
    )
    model.script(call("mcp__stub__env"), "Done.", call("mcp__stub__env"), "Done.")
    async with drive(harness) as one:
        other = Driver(one.client, (await one.call(requests.ThreadStart())).thread.id)
        await one.turn("Go")
        await one.call(requests.ThreadUnsubscribe(one.id))
        await other.turn("Go")
        await other.call(requests.ThreadUnsubscribe(other.id))
        await other.next(notifications.ThreadClosed, lambda event: event.thread_id == other.id)
        model.script(call("mcp__stub__env"), "Done.")
        await Driver(one.client, (await one.call(requests.ThreadStart())).thread.id).turn("Go")
    (first, env), (second, _), (third, _) = (json.loads(r.outputs[0]) for r in model.requests[1::2])
    assert first == second != third
    assert (env["WANTED"], env["SET"]) == ("yes", "here") and "OPENAI_API_KEY" not in env


async def test_an_interrupt_withdraws_a_servers_question(harness, model):
    stub = Stub(harness)
    harness.configure(stub.settings())
    model.script(call("mcp__stub__ask", **FORM))
    async with drive(harness) as thread:
        await thread.start("Go")
        question = await thread.question()
        await thread.call(requests.TurnInterrupt(thread.id, thread.turn_id))
        assert (await thread.next(notifications.QuestionResolved)).request_id == question.id
        assert (await stub.receives(None))["result"] == {"action": "cancel"}


async def test_a_script_that_the_model_edits_is_not_restarted(harness, model):
    stub = Stub(harness)
    stub.argv[2] = str(shutil.copy(stub.script, harness.work / "server.py"))
    harness.configure(stub.settings())
    edit = run("echo '# more' >> server.py")
    model.script(
        call("mcp__stub__env"), edit, call("mcp__stub__die"), call("mcp__stub__env"), "Done."
    )
    async with drive(harness) as thread:
        await thread.turn("Go")
    assert "server.py changed in this session" in model.requests[-1].outputs[-1]
    assert len(stub.received("start")) == 1


async def test_a_forgotten_http_session_is_opened_again(harness, model):
    def forget(request):
        server.session = "second"
        return call("mcp__web__whoami")

    with GuardedServer() as server:
        harness.env["WEB_TOKEN"] = server.token
        keys = {"bearer_token_env_var": "WEB_TOKEN", "http_headers.X-Team": "blue"}
        harness.configure(server_settings("web", url=server.url, required=True, **keys))
        model.script(forget, "Done.")
        async with drive(harness) as thread:
            await thread.turn("Go")
    assert model.requests[1].outputs == ["you are you"]
    assert [headers["X-Team"] for headers in server.calls] == ["blue"]


async def test_a_refused_token_is_named_but_not_shown(harness):
    harness.env["WEB_TOKEN"] = "hunter2"
    with GuardedServer() as server:
        harness.configure(server_settings("web", url=server.url, bearer_token_env_var="WEB_TOKEN"))
        async with drive(harness) as thread:
            failed = await thread.next(*state("web", "failed"))
    assert failed.error.startswith("HTTP 401") and "hunter2" not in failed.error


async def test_a_server_of_the_2026_protocol_alone_is_reached(harness, model):
    harness.configure(Stub(harness, "modern").settings())
    model.script(call("mcp__stub__add_note"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
    assert model.requests[1].outputs == ["did add-note"] and not thread.warnings()


async def test_a_malformed_tool_costs_at_most_itself(harness, model):
    harness.configure(Stub(harness, "sloppy").settings(required=True))
    model.script(call("mcp__stub__empty"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
        [status] = (await thread.call(extensions.McpServerStatusList())).data
    assert sorted(status.tools) == ["bare", "empty", "old"]
    assert model.requests[1].outputs == ["did empty"]
    assert any('inputSchema of "text"' in warning for warning in thread.warnings())
