"""What a provider, an MCP server or a client sends cannot grow without end."""

import itertools
import json
from contextlib import suppress

import pytest

from tests.support import sampling
from tests.support.embedded import drive
from tests.support.mcp import Stub, server_settings
from tests.support.model import call
from tests.support.web import LocalServer, QuietHandler
from triode.actors.providers.http import MAX_EVENTS, ResponseBuffer
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, jsonrpc
from triode.pipeline.tools import parse_object
from triode.pipeline.wire.encoder import CODECS

MANY_VALUES = "[" + "[]," * 600_000 + "[]]"
LONG = "x" * 2**20


def endless(content_type, piece):
    class Handler(QuietHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", content_type)
            self.end_headers()
            with suppress(OSError):
                while True:
                    self.wfile.write(piece * (2**16 // len(piece)))

    return LocalServer(Handler)


@pytest.mark.parametrize("piece", [b"data: 12345678901234567890\n", b"data: without an end"])
def test_an_event_without_an_end_fails_the_turn(harness, piece):
    with endless("text/event-stream", piece) as server:
        harness.configure(base_url=server.origin)
        assert "an event may hold 32 MiB" in harness.exec("Go.", code=1).stderr


async def test_events_stop_piling_up_while_nobody_takes_them():
    buffer = ResponseBuffer()
    for _ in range(5):
        buffer.put([b"1"] * MAX_EVENTS, 1)
    assert "1,000,000 events" in buffer.fault.message
    assert len(await buffer.take(0)) == 2 * MAX_EVENTS


def chat(**delta):
    return {"choices": [{"delta": delta}]}


def item(stage, **fields):
    return {"type": f"response.output_item.{stage}", "item": fields}


def block(index, **fields):
    return {"type": "content_block_start", "index": index, "content_block": fields}


@pytest.mark.parametrize(
    ("name", "event", "limit"),
    [
        ("chat", lambda n: chat(content=LONG), "characters"),
        ("chat", lambda n: chat(tool_calls=[{"function": {"arguments": LONG}}]), "characters"),
        ("chat", lambda n: chat(tool_calls=[{"id": f"c{n}"}]), "items"),
        ("chat", lambda n: chat(reasoning_details=[{"index": n}]), "items"),
        ("chat", lambda n: chat(reasoning_details=[{"data": [[]] * 100_000}]), "values"),
        ("responses", lambda n: item("done", type="message", content="a"), "items"),
        ("responses", lambda n: item("done", type="message", content=LONG), "characters"),
        ("responses", lambda n: item("added", type="function_call", id=n, call_id="c"), "items"),
        ("responses", lambda n: {"type": "response.metadata", "headers": {n: 1}}, "headers"),
        ("anthropic", lambda n: block(n, type="text"), "items"),
        ("anthropic", lambda n: block(0, type="text", text=LONG), "characters"),
        ("anthropic", lambda n: json.loads("[" * 200 + "]" * 200), "128 deep"),
    ],
)
def test_a_response_that_only_grows_is_refused_and_not_asked_for_again(name, event, limit):
    parser = CODECS[name].parser(sampling.request(), sampling.target(name))
    for number in itertools.takewhile(lambda _: not parser.outcome, range(2000)):
        parser.feed([json.dumps(event(number)).encode()])
    assert limit in parser.outcome.message and not parser.outcome.transient


@pytest.mark.parametrize(
    ("value", "limit"),
    [(MANY_VALUES, "1,000,000 values"), ("[" * 500 + "]" * 500, "128 deep")],
    ids=["many", "deep"],
)
def test_messages_and_arguments_share_the_limits_on_json(value, limit):
    with pytest.raises(TriodeError, match=limit):
        jsonrpc.parse(f'{{"params": {value}}}'.encode())
    with pytest.raises(TriodeError, match=limit):
        parse_object(f'{{"cmd": {value}}}')


def test_text_that_only_looks_like_many_values_is_taken():
    text = '[],\\"' * 1_100_000
    assert parse_object(json.dumps({"input": text})) == {"input": text}


async def test_an_mcp_answer_of_null_fails_its_call_without_waiting(harness, model):
    harness.configure(Stub(harness).settings(required=True))
    model.script(call("mcp__stub__reply", result=None), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go.")
    assert "unreadable" in model.requests[-1].outputs[0]


async def test_an_mcp_answer_without_an_end_fails_only_its_server(harness):
    with endless("application/json", b" ") as server:
        harness.configure(server_settings("web", url=server.origin))
        async with drive(harness) as thread:
            failed = await thread.next(extensions.McpStartupUpdated, lambda e: e.status == "failed")
    assert "64 MiB" in failed.error
