"""Whatever a tool, a method or a stream is given, the answer is a result or a clear error."""

import reprlib
from contextlib import suppress

import msgspec
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.support.embedded import drive
from tests.support.fuzzing import Schema, examples, mutations
from tests.support.mcp import Stub
from tests.support.model import call, generated_image, raw, say, think, usage, web_search
from tests.support.model.calls import run
from tests.support.model.formatters import FORMATTERS, as_json
from tests.support.rpc import Refused, serving
from triode.actors.system.channels import Question
from triode.actors.tools.toolbox import Toolbox
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import catalog, jsonrpc, notifications, requests


def try_some(cases, count, attempt):
    """A seeded sample. `attempt` returns all that the user and the model were told."""
    if not (cases := list(cases)):
        return

    # Cases go by number, since Hypothesis would be slow to look into them.
    @examples(count)
    @given(st.integers(0, len(cases) - 1))
    def check(number):
        _, found, fault = repr(attempt(cases[number])).partition("Internal error")
        assert not found, f"{reprlib.repr(cases[number])}: {fault[:300]}"

    check()


def command_then_answer(request):
    return "Done." if request.outputs else run("true")


def is_taken(params, kind):
    """This step is cheap, so every case goes through it."""
    with suppress(TriodeError):
        return jsonrpc.typed(jsonrpc.parse(as_json({"params": params})).params, kind)
    return None


def test_every_method(harness, model):
    harness.configure('voice.dictation_model = "/none"')  # The default would be downloaded.
    model.always(command_then_answer)
    usual = {"threadId": "THREAD", "command": ["cat"], "processId": "cat", "cwd": str(harness.work)}

    def attempt(case):
        method, params = case
        client.forget()
        thread = client.thread()
        if method.startswith("thread/") and method != "thread/start":
            client.turn(thread)
        if isinstance(params, dict) and params.get("threadId") == "THREAD":
            params = params | {"threadId": thread}
        client.send({"id": "odd", "method": method, "params": params})
        with suppress(Refused):
            answer = client.answer_to("odd")
            if "thread" in answer or method.startswith(("thread/settings", "turn/", "review/")):
                client.turn(answer.get("thread", {"id": thread})["id"])  # It must work with them.
        with suppress(Refused):
            client.call("thread/delete", threadId=thread)
        return client.log

    with serving(harness, "unix-lines") as server:
        client = server.client()
        client.ask(
            "command/exec", command=["cat"], processId="cat", streamStdin=True, disableTimeout=True
        )
        for method, kind in catalog.client_requests().items():
            if kind.__struct_fields__:  # The others take no values, and one stops the server.
                given = usual | {"command": "true"} if method.startswith("thread/") else usual
                spoiled = Schema(msgspec.json.schema(kind), given).mutations()
                try_some(((method, p) for p in spoiled if is_taken(p, kind)), 2, attempt)


def as_event(event):
    return event if isinstance(event, bytes) else b"data: %s\n\n" % as_json(event)


def image(url):
    return {"input": [{"type": "image", "url": url}]}


def test_a_nul_a_huge_number_and_bad_base64_are_named(harness, model):
    last = [generated_image("A cat", "A"), say("Done.")]
    model.script(run("true", workdir="a\0"), run("true", yield_time_ms=10**400), last)
    with serving(harness, "stdio") as server:
        client = server.client()
        thread = client.thread()
        for method, params, cause in [
            ("config/read", {"cwd": "a\0"}, "NUL"),
            ("thread/start", {"config": {"max_steps": 10**400}}, "must be a number that fits"),
            ("usage/read", {"days": 10**400}, "`days` must be a number that fits"),
            ("turn/start", {"threadId": thread, **image("data:image/png;base64,A")}, "base64"),
            ("turn/start", {"threadId": thread, **image("data:image/png;base64,é")}, "base64"),
        ]:
            with pytest.raises(Refused, match=cause):
                client.call(method, **params)
        assert client.turn(thread)["status"] == "completed"
        assert client.items("imageGeneration")[0]["status"] == "failed"
    path, number = model.requests[-1].outputs
    assert "NUL" in path and "`yield_time_ms` must be a number that fits" in number


async def try_turns(harness, model, replies, count):
    """Each reply opens a turn of a new thread. Questions are refused."""

    async def attempt(reply):
        waiting = [reply if isinstance(reply, tuple) else raw(*map(as_event, reply))]
        model.always(lambda request: waiting.pop() if waiting else "Done.")
        model.requests.clear()
        driver.id = (await driver.call(requests.ThreadStart())).thread.id
        before = len(driver.events)
        await driver.start("Go.")
        while isinstance(
            event := await driver.next((Question, notifications.TurnCompleted)), Question
        ):
            event.reply.fail(TriodeError("No."))
        await driver.call(requests.ThreadRead(driver.id, include_turns=True))
        await driver.call(requests.ThreadDelete(driver.id))
        return driver.events[before:], [request.raw for request in model.requests]

    async with drive(harness) as driver:
        await trio.to_thread.run_sync(
            try_some, replies, count, lambda reply: trio.from_thread.run(attempt, reply)
        )


async def test_every_tool(harness, model, monkeypatch):
    toolboxes, real = [], Toolbox.__init__
    monkeypatch.setattr(
        Toolbox, "__init__", lambda *a, **k: toolboxes.append(a[0]) or real(*a, **k)
    )
    harness.configure(
        Stub(harness).settings(required=True, enabled_tools=["reply"]) + "agents.max_threads = 1"
    )
    model.script("Done.")
    async with drive(harness) as driver:
        await driver.turn("Go.")  # The tools for sub-agents exist only once a turn has begun.
        specs = [tool.spec() for tool in await toolboxes[-1].everything()]
    assert {"exec_command", "view_image", "spawn_agent", "save_memory"} <= {s.name for s in specs}
    usual = {"cmd": "true", "server": "stub"}
    calls = [
        (call(spec.name, **arguments),)
        for spec in specs
        for arguments in Schema(spec.parameters, usual).mutations()
        if isinstance(arguments, dict)
    ]
    picture = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    resource = {"type": "resource", "resource": {"uri": "a:b", "text": "c"}}
    result = {"content": [picture, resource], "structuredContent": {"a": 1}, "isError": False}
    calls += [(call("mcp__stub__reply", result=odd),) for odd in mutations(result)]
    await try_turns(harness, model, calls, 30)


@pytest.mark.parametrize("wire", FORMATTERS)
async def test_every_stream(harness, model, wire):
    harness.configure(wire=wire, request_max_retries=0, stream_max_retries=0)
    formatter = FORMATTERS[wire]()
    parts = (think("Hm."), say("Hello."), call("update_plan", plan=[]), usage())
    if wire == "responses":
        parts += (web_search("cats"), generated_image("A cat", "AAAA"))
    events = [
        *formatter.start(),
        *(e for part in parts for e in formatter.part(part)),
        *formatter.end(),
    ]
    streams = (stream for stream in mutations(events) if isinstance(stream, list) and stream)
    await try_turns(harness, model, streams, 5)
