"""Any history makes a valid request, and a longer history only adds to it."""

import json
import logging

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.model import SeenRequest
from tests.support.official import check_body
from tests.support.sampling import PIXEL, SHELL, body, request, result, target, user
from triode.pipeline.history import (
    Hosted,
    Image,
    Item,
    Message,
    Native,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.wire.adapt import is_strict
from triode.pipeline.wire.encoder import Encoder
from triode.pipeline.wire.payload import encode

TARGETS = pytest.mark.parametrize(
    "model",
    [
        target("responses", "gpt-5.5"),
        target("responses", facts={"images": False}),
        target("chat"),
        target("anthropic", "claude-opus-5-6"),
    ],
    ids=lambda model: f"{model.wire}-{model.model}",
)
SEARCH = {"type": "web_search_call", "id": "w", "status": "completed"}
SEARCH |= {"action": {"type": "search", "query": "q"}}
DRAWING = {"type": "image_generation_call", "id": "i", "status": "completed"}
COMPACTION = Hosted(
    "compaction", Native("responses", {"type": "compaction", "encrypted_content": "z"})
)
THOUGHT = Reasoning(("s",), native=Native("responses", {"id": "r", "encrypted_content": "e"}))
SAID = Message("assistant", (Text("a"),), "commentary", native=Native("responses", {"id": "m"}))

ours = st.sampled_from(
    [user("u"), user(" "), user("i", Image(PIXEL)), Message("developer", (Text("d"),)), COMPACTION]
)
theirs = st.sampled_from(
    [
        SAID,
        Message("assistant", (Text("cut by an interrupt"),)),
        Message("assistant", (Text(""),)),
        THOUGHT,
        Reasoning(("s",), native=Native("anthropic", {"signature": "g"})),
        Reasoning(text="t", native=Native("chat", {"key": "reasoning_content"})),
        Hosted("web_search", Native("responses", SEARCH)),
        Hosted("image_generation", Native("responses", DRAWING), "a cat", Image(PIXEL)),
        ToolCall("", "shell", '{"cmd": "ls"}', native=Native("responses", {"id": "f"})),
        ToolCall("", "functions.shell", '{"cmd": "l'),
        ToolCall("", "", "[]"),
        ToolCall("", "apply_patch", "*** Begin", freeform=True),
    ]
)
outputs = st.sampled_from([(), (Text(""),), (Text("ok"),), (Image(PIXEL),)])


@st.composite
def growing_histories(draw):
    history = [user("hi")]
    histories = [tuple(history)]
    for _ in range(draw(st.integers(1, 4))):
        results = []
        for item in draw(st.lists(theirs, max_size=4)):
            if isinstance(item, ToolCall):
                item = msgspec.structs.replace(item, call_id=f"functions.f:{len(history)}")
                results.append(ToolResult(item.call_id, draw(outputs), freeform=item.freeform))
            history.append(item)
        history += results + draw(st.lists(ours, max_size=2))
        histories.append(tuple(history))
    return histories


def reloaded(items):
    return msgspec.json.decode(msgspec.json.encode(items), type=tuple[Item, ...])


@TARGETS
@settings(max_examples=80)
@given(histories=growing_histories())
def test_any_history_is_valid_and_the_same_after_a_resume(model, histories):
    encoder = Encoder(model)
    for items in histories:
        raw = encode(encoder.body(request(*items)))
        assert raw == encode(Encoder(model).body(request(*reloaded(items))))
        assert SeenRequest(model.wire, "", {}, raw, json.loads(raw)).objection() is None
    check_body(model.wire, json.loads(raw))


@TARGETS
def test_steps_only_add_to_the_request_and_encode_nothing_twice(model):
    encoder, items, encoded = Encoder(model), (user("hi"),), []
    encode_run = encoder.codec.encode_run
    encoder.codec = msgspec.structs.replace(
        encoder.codec, encode_run=lambda run, to: encoded.extend(run) or encode_run(run, to)
    )
    earlier = b""
    for step in range(5):
        raw = encode(encoder.body(request(*items)))
        raw = raw.replace(b',"cache_control":{"type":"ephemeral"}', b"")
        assert raw.startswith(earlier.removesuffix(b"]}"))
        assert len(encoded) == len(items)
        made = ToolCall(f"c{step}", "shell", "{}")
        earlier, items = raw, (*items, made, result(made))


def test_a_change_that_costs_the_cache_is_logged(caplog):
    encoder = Encoder(target("chat"))
    with caplog.at_level(logging.INFO):
        encoder.body(request())
        encoder.body(request(tools=(SHELL,)))
        encoder.body(request(user("summary"), tools=(SHELL,)))
    causes = [message.rpartition(": ")[2] for message in caplog.messages]
    assert causes == ["the tools changed.", "the history was replaced."]


def test_responses_replays_ids_and_phase_with_their_reasoning():
    sent = body(target("responses"), user("hi"), THOUGHT, SAID, user("on"))["input"]
    assert [item.get("id") for item in sent] == [None, "r", "m", None]
    assert (sent[1]["encrypted_content"], sent[2]["phase"]) == ("e", "commentary")


@pytest.mark.parametrize(
    "run",
    [
        [THOUGHT, Message("assistant", (Text("cut"),))],
        [Reasoning(("s",), native=Native("responses", {"id": "unsealed"})), SAID],
    ],
)
def test_responses_sends_no_id_whose_partner_is_missing(run):
    sent = body(target("responses"), user("hi"), *run, user("on"))["input"]
    assert [(item["type"], item.get("id")) for item in sent] == [("message", None)] * 3


def test_another_provider_is_told_that_a_compaction_is_lost_to_it():
    assert "cannot be read here" in body(target("chat"), COMPACTION)["messages"][1]["content"]


def test_strictness_looks_into_nested_schemas():
    closed = {"type": "object", "additionalProperties": False}
    outer = closed | {"required": ["properties"]}
    assert is_strict(outer | {"properties": {"properties": {"type": "array", "items": closed}}})
    assert not is_strict(outer | {"properties": {"properties": {"items": {"type": "object"}}}})
    assert not is_strict(closed | {"properties": {"optional": {}}})


@pytest.mark.parametrize(
    "change", [{"typo": 1}, {"store": "no"}, {"input": [{"type": "function_call", "name": "f"}]}]
)
def test_the_official_types_do_catch_a_wrong_request(change):
    with pytest.raises(AssertionError):
        check_body("responses", body(target("responses")) | change)


@pytest.mark.parametrize("wire", ["responses", "chat", "anthropic"])
def test_a_tool_whose_schema_begins_with_a_choice_is_sent_as_one_object(wire):
    text = {"type": "string"}
    choice = [{"properties": {"url": text}, "required": ["url"]}, {"required": ["id"]}]
    schema = {"type": "object", "properties": {"id": text}, "oneOf": choice}
    [tool] = body(target(wire), user("hi"), tools=(ToolSpec("fetch", "", schema),))["tools"]
    sent = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert sent == {"type": "object", "properties": {"url": text, "id": text}}
