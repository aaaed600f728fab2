"""One set of behaviours, which every transport must show."""

import json
import socket
from email.utils import formatdate

import pytest
import trio

from tests.support.model import (
    Gate,
    bytewise,
    call,
    cut,
    delay,
    finish,
    freeform,
    http_error,
    raw,
    raw_call,
    say,
    stall,
    stream_error,
    think,
    unfinished,
    usage,
)
from tests.support.sampling import (
    PIXEL,
    TRANSPORTS,
    open_link,
    open_model,
    request,
    result,
    sample,
    settings_for,
    user,
)
from triode.actors.stream_reader import read_stream
from triode.pipeline.history import Image, Message, Reasoning, Text, ToolCall
from triode.pipeline.sampling import (
    CallDelta,
    Failed,
    Finished,
    ItemDone,
    Notice,
    ReasoningDelta,
    Retrying,
    TextDelta,
    Usage,
    Wasted,
)

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
AT_ONCE = {"retry-after-ms": "1"}


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def settings(server, tmp_path, transport):
    return lambda **config: settings_for(server, tmp_path, transport, **config)


@pytest.fixture
def ask(server, settings):
    async def ask(*replies, asked=None, **config):
        server.script(*replies)
        async with open_model(settings(**config)) as model:
            return await sample(model, asked)

    return ask


async def test_text_streams_then_arrives_whole_with_its_usage(ask, server, transport):
    got = await ask([say("Hel", "lo"), usage(input=50, output=9, cached=30, reasoning=4)])
    assert "".join(delta.text for delta in got.of(TextDelta)) == got.text == "Hello"
    assert got.ending == Finished(Usage(input=50, cached=30, output=9, reasoning=4))
    [seen] = server.requests
    assert (seen.instructions, seen.texts()) == ("Be brief.", ["hi"])
    assert seen.websocket == (transport == "websocket")


async def test_any_characters_survive_one_byte_at_a_time(ask, server):
    text = "雪🙂é \u2028\u2029\x85\f\r\nend"
    got = await ask([bytewise(), say(text)], asked=request(user(text)))
    assert got.text == text
    assert server.requests[0].texts() == [text]


async def test_lone_surrogates_go_neither_in_nor_out(ask, server):
    got = await ask([say("a\ud83db"), call("shell", cmd="\udc00")], asked=request(user("x\udcff")))
    assert got.text == "a\ufffdb"
    assert json.loads(got.calls[0].arguments) == {"cmd": "\ufffd"}
    assert [delta.text for delta in got.of(TextDelta)] == ["a\ufffdb"]
    assert server.requests[0].texts() == ["x\ufffd"]


async def test_reasoning_is_shown_and_replayed(server, settings, transport):
    server.script([think("Let me ", "look.", signature="s1"), call("shell", cmd="ls")], "Done.")
    async with open_model(settings(model_reasoning_effort="high")) as model:
        first = await sample(model)
        await sample(model, request(*first.continuing(user("hi"))))
    assert "".join(delta.text for delta in first.of(ReasoningDelta)) == "Let me look."
    assert isinstance(first.items[0], Reasoning)
    entries = server.requests[1].entries
    assert [entry.kind for entry in entries] == ["user", "reasoning", "call", "output"]
    assert entries[1].text == ("Let me look." if transport == "chat" else "s1")


async def test_parallel_calls_each_arrive_before_the_response_ends(server, settings):
    gate = Gate()
    server.script([call("shell", cmd="a"), call("shell", cmd="b"), gate], "Done.")

    def open_after_both(event):
        if isinstance(event, ItemDone) and '"b"' in event.item.arguments:
            gate.open()

    async with open_model(settings()) as model:
        first = await sample(model, on_event=open_after_both)
        second = await sample(model, request(*first.continuing(user("hi"))))
    assert [json.loads(made.arguments) for made in first.calls] == [{"cmd": "a"}, {"cmd": "b"}]
    for made in first.calls:
        deltas = [d.text for d in first.of(CallDelta) if d.call_id == made.call_id]
        assert "".join(deltas) == made.arguments
    assert second.text == "Done."
    assert server.requests[1].outputs == ["ok", "ok"]


@pytest.mark.parametrize("name", ["gpt-5.5", "claude-opus-5-6", "claude-haiku-4-5", "anything"])
async def test_every_model_gets_the_patch_tool(server, settings, transport, name):
    server.script(freeform("apply_patch", "*** Begin Patch"), "Done.")
    async with open_model(settings(model=name, model_reasoning_effort="medium")) as model:
        first = await sample(model)
        await sample(model, request(*first.continuing(user("hi"))))
    [made] = first.calls
    assert made.freeform == (name == "gpt-5.5" and transport in ("responses", "websocket"))
    patch = made.arguments if made.freeform else json.loads(made.arguments)["input"]
    assert patch == "*** Begin Patch"
    assert server.rejections == []


def with_images():
    made = ToolCall("c1", "shell", "{}")
    return request(user("Look.", Image(PIXEL)), made, result(made, "Shown.", Image(PIXEL)))


async def test_images_reach_the_model_from_the_user_and_from_tools(ask, server):
    await ask("Seen.", asked=with_images())
    assert server.requests[0].images == [PIXEL, PIXEL]
    assert server.requests[0].outputs == ["Shown."]


async def test_a_model_without_vision_is_told_of_the_images(ask, server):
    await ask("Blind.", asked=with_images(), models={"scripted": {"images": False}})
    assert server.requests[0].images == []
    assert "image was left out" in server.requests[0].text


async def test_images_that_the_server_refuses_do_not_block_the_thread(server, settings):
    server.script(http_error(400, "Could not process image"), "Without.", "Again.")
    asked = with_images()
    async with open_model(settings()) as model:
        first = await sample(model, asked)
        await sample(model, request(*first.continuing(*asked.items), user("New", Image(PIXEL))))
    assert "Could not process image" in first.of(Notice)[0].message
    assert [len(seen.images) for seen in server.requests] == [2, 0, 1]


async def test_an_output_schema_is_told_to_the_model_and_the_server(ask, server):
    got = await ask('{"n": 1}', asked=request(output_schema=SCHEMA, tools=()))
    assert got.text == '{"n": 1}'
    assert json.dumps(SCHEMA) in json.dumps(server.requests[0].body)
    assert '"required":["n"]' in server.requests[0].instructions


async def test_a_schema_that_the_server_refuses_is_left_to_the_model(ask, server):
    refusal = http_error(400, "This response_format type is unavailable now")
    got = await ask(refusal, '{"n": 1}', asked=request(output_schema=SCHEMA), model="gpt-5.5")
    assert got.text == '{"n": 1}'
    assert [b"json_schema" in seen.raw for seen in server.requests] == [True, False]


async def test_a_connection_that_closes_as_it_is_reused_is_no_failure(server, settings):
    server.script("One.", cut(), "Two.")
    async with open_model(settings(provider={"stream_max_retries": 0})) as model:
        assert [(await sample(model)).text for _ in range(2)] == ["One.", "Two."]


async def test_an_overflow_fails_at_once(ask, server):
    server.max_request_bytes = 2000
    got = await ask("unused", asked=request(user("word " * 1000)))
    assert [(type(event), event.kind) for event in got.events] == [(Failed, "overflow")]


async def test_a_call_cut_by_the_output_limit_is_marked_and_replayed_as_valid(server, settings):
    server.script(raw_call("shell", '{"cmd": "rm -r build/', cut_off=True), "Sorry.")
    async with open_model(settings()) as model:
        first = await sample(model)
        await sample(model, request(*first.continuing(user("hi"))))
    assert [done.cut_off for done in first.of(ItemDone)] == [True]
    assert first.ending.reason == "length"
    assert [made.text for made in server.requests[1].calls] == ["{}"]


async def test_a_refusal_is_final(ask):
    got = await ask([say("I"), finish("refusal")])
    assert (got.ending.kind, got.of(Retrying)) == ("refusal", [])


@pytest.mark.parametrize(
    ("reply", "kind", "advice"),
    [
        (http_error(401, "Said so."), "auth", "triode login scripted"),
        (http_error(429, "Said so.", "insufficient_quota"), "quota", "resume the thread"),
        (stream_error("insufficient_quota", "Said so."), "quota", "resume the thread"),
        (http_error(400, "Said so."), "request", "--trace"),
        (http_error(404, "Said so.", "model_not_found"), "request", "triode models"),
        (http_error(429, "Said so.", headers={"Retry-After": "7200"}), "rate", "7200 s"),
        (http_error(500, "Said so.", headers={"x-should-retry": "false"}), "server", "later"),
    ],
)
async def test_what_retrying_cannot_help_fails_at_once(server, settings, reply, kind, advice):
    server.script(reply, "Usable.")
    async with open_model(settings()) as model:
        events = (await sample(model)).events
        [failed] = (event for event in events if not isinstance(event, Wasted))
        assert (await sample(model)).text == "Usable."
    assert failed.kind == kind
    assert "Said so." in failed.message
    assert advice in failed.message


@pytest.mark.parametrize(
    "reply",
    [
        http_error(500, headers=AT_ONCE),
        http_error(529, code="overloaded_error", headers=AT_ONCE),
        http_error(429, headers={"Retry-After": "0"}),
        http_error(503, headers={"Retry-After": formatdate(0, usegmt=True)}),
        stream_error("rate_limit_exceeded", "Please try again in 2ms."),
        cut(),
        [unfinished(say("Hal")), cut()],
        [unfinished(call("shell", cmd="rm -r x")), cut()],
        raw(b"data: {not json\n\n"),
    ],
)
async def test_a_passing_failure_is_retried_and_nothing_comes_twice(ask, server, reply):
    got = await ask(reply, "Whole.")
    assert [retry.attempt for retry in got.of(Retrying)] == [1]
    assert (len(got.items), got.text) == (1, "Whole.")
    assert server.requests[0].entries == server.requests[1].entries


async def test_all_failures_draw_on_one_budget(ask, server):
    server.always(http_error(500, "Down.", headers=AT_ONCE))
    limits = {"request_max_retries": 2, "stream_max_retries": 3}
    got = await ask(stream_error("rate_limit_exceeded", "try again in 1ms"), provider=limits)
    assert len(server.requests) == 4
    assert [(r.attempt, r.max_attempts) for r in got.of(Retrying)] == [(1, 3), (2, 3), (3, 3)]
    assert (got.ending.kind, got.ending.status) == ("server", 500)


async def test_a_stream_cut_after_a_call_is_not_sent_again(server, settings):
    server.always([call("shell", cmd="echo >> n.txt"), cut()])
    async with open_model(settings(provider={"stream_max_retries": 1})) as model:
        first = await sample(model)
        assert (len(first.calls), first.ending.reason) == (1, "more")
        assert len(server.requests) == 1
        second = await sample(model, request(*first.continuing(user("hi"))))
    assert server.requests[1].outputs == ["ok"]
    assert second.ending.kind == "connection"


@pytest.mark.parametrize(
    ("reply", "deadline", "cause"),
    [
        (stall(), "first_byte_timeout_ms", "No response began"),
        ([unfinished(say("a")), stall()], "stream_idle_timeout_ms", "silent"),
        (stall(heartbeat=True), "stream_progress_timeout_ms", "no progress"),
    ],
)
async def test_each_kind_of_stall_has_its_own_deadline(ask, reply, deadline, cause):
    limits = {"first_byte_timeout_ms": 60_000, "stream_progress_timeout_ms": 60_000}
    got = await ask(reply, provider=limits | {deadline: 100, "stream_max_retries": 0})
    assert got.ending.kind == "connection"
    assert cause in got.ending.message


async def test_a_slow_stream_that_progresses_outlasts_every_deadline(ask):
    steps = [part for n in range(18) for part in (call("shell", cmd=str(n)), delay(0.05))]
    got = await ask(
        steps, provider={"stream_idle_timeout_ms": 800, "stream_progress_timeout_ms": 800}
    )
    assert (len(got.calls), got.of(Retrying)) == (18, [])


async def test_a_server_that_is_not_running_is_named(ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{unused.getsockname()[1]}"
        got = await ask(provider={"base_url": f"{origin}/v1", "stream_max_retries": 0})
    assert got.ending.kind == "connection"
    assert f"Cannot reach {origin}" in got.ending.message


@pytest.mark.parametrize(
    "reply", [[unfinished(say("a")), stall()], http_error(500, headers={"Retry-After": "500"})]
)
async def test_a_stream_or_a_wait_can_be_cancelled(server, settings, reply):
    server.script(reply)
    async with open_model(settings()) as model:
        with trio.CancelScope() as turn:
            await sample(model, on_event=lambda event: turn.cancel())
    assert turn.cancelled_caught


async def test_the_request_after_an_interrupt_gets_only_its_own_answer(server, settings):
    gate = Gate()
    server.script([unfinished(say("old")), gate, say("stale")], "Fresh.")
    async with open_model(settings()) as model:
        with trio.CancelScope() as turn:
            await sample(model, on_event=lambda event: turn.cancel())
        gate.open()
        interrupted = Message("assistant", (Text("old"),))
        got = await sample(model, request(user("hi"), interrupted, user("Stop.")))
    assert got.text == "Fresh."


async def test_the_reader_stops_when_nobody_listens(server, settings):
    server.script([unfinished(say("a")), stall()])
    sender, receiver = trio.open_memory_channel(0)
    receiver.close()
    async with open_model(settings()) as model:
        await read_stream(model, request(), sender)
    assert sender.statistics().open_send_channels == 0


async def test_two_requests_run_at_once_on_one_link(server, settings):
    gate = Gate()
    server.script([gate, say("Slow.")], "Quick.")
    async with open_model(settings()) as model, trio.open_nursery() as nursery:
        nursery.start_soon(sample, model)
        await server.requests_arrive(1)
        assert (await sample(model, request(user("Summarise.")))).text == "Quick."
        gate.open()


async def test_reasoning_that_the_server_disowns_stays_out_from_then_on(server, settings):
    disowned = http_error(400, "The block is bound to a different conversation")
    step = [think("Hm."), call("shell", cmd="ls")]
    server.script(step, disowned, step, "Done.")
    async with open_model(settings()) as model:
        history = (user("hi"),)
        for _ in range(3):
            got = await sample(model, request(*history))
            history = got.continuing(*history)
    assert (got.text, got.of(Retrying)) == ("Done.", [])
    thoughts = [[e.kind for e in seen.entries].count("reasoning") for seen in server.requests]
    assert thoughts == [0, 1, 0, 1]


@pytest.mark.parametrize("other", ["responses", "chat", "anthropic"])
async def test_a_thread_moves_to_another_provider(server, settings, tmp_path, other):
    reply = [think("Hm.", signature="secret"), say("Patching."), freeform("apply_patch", "p")]
    server.script(reply, "Taken over.")
    async with open_link() as link:
        first = await sample(await link.choose(settings(model="gpt-5.5")))
        model = await link.choose(settings_for(server, tmp_path, other, model_provider="other"))
        second = await sample(model, request(*first.continuing(user("hi"))))
    assert second.text == "Taken over."
    seen = server.requests[1]
    assert [entry.kind for entry in seen.entries] == ["user", "assistant", "call", "output"]
    assert json.loads(seen.calls[0].text) == {"input": "p"}
    assert b"secret" not in seen.raw
    assert b"item_" not in seen.raw


async def test_a_hosted_tool_that_the_format_lacks_is_reported(ask, transport):
    got = await ask("Hello.", web_search="live")
    assert len(got.of(Notice)) == (transport == "chat")
