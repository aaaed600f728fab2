"""The ways in which servers depart from Chat Completions."""

import json

import pytest

from tests.support.sampling import PIXEL, body, parse, request, result, target, user
from triode.pipeline.history import Image, Message, Reasoning, Text, ToolCall
from triode.pipeline.sampling import Finished, ItemDone, TextDelta, ToolSpec, Usage

CHAT = target("chat")
GEMINI = target("chat", "gemini-pro-latest")
DONE = b"data: [DONE]\n\n"
A, B = '{"cmd":"a"}', '{"cmd":"b"}'


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def piece(name=None, arguments=None, **fields):
    return chunk("", tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def replayed(model, got):
    return body(model, *got.continuing(user("hi")))["messages"][2]


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param(
            [piece("shell", A, id="1", index=0), piece("shell", B, id="2", index=0)],
            id="every call has index 0",
        ),
        pytest.param([piece("shell", A, id=""), piece("shell", B, id="")], id="no index or id"),
        pytest.param(
            [piece("shell", A, index=0), piece("shell", B, index=0)], id="index 0 and no id"
        ),
        pytest.param(
            [piece("shell", A, id="x", index=0), piece("shell", B, id="x", index=1)],
            id="one id for all",
        ),
        pytest.param(
            [piece("shell", A, id="x", index=0), piece("shell", B, id="x", index=0)],
            id="one id and index for all",
        ),
        pytest.param(
            [piece("shell", A, id="x"), piece("shell", "", id="x"), piece(None, B)],
            id="one id for all, in fragments",
        ),
        pytest.param(
            [piece("shell", t, id="1") for t in (A, '{"cmd": "a"}', "", "{}")]
            + [piece("shell", B, id="2")],
            id="a whole call repeated",
        ),
        pytest.param(
            [piece("shell", {"cmd": "a"}, id="1"), piece("shell", {"cmd": "b"}, id="2")],
            id="arguments as objects",
        ),
        pytest.param(
            [
                *(piece(id="1", index=0), piece(id="2", index=1)),
                *(piece(None, A[:4], index=0), piece("shell", B, index=1)),
                *(piece(None, A[4:], index=0), piece("shell", index=0)),
            ],
            id="interleaved, with the id first and the name last",
        ),
        pytest.param(
            [piece("shell", A[:4], id="1"), piece(None, A[4:]), piece("shell", B, id="2")],
            id="fragments with no address",
        ),
        pytest.param(
            [piece("shell", t, id=i, index=0) for i, t in [("1", A[:4]), ("1", A[4:]), ("2", B)]],
            id="the id and name repeated",
        ),
        pytest.param(
            [piece("shell", "{}", index=0), piece(None, A, index=0), piece("shell", B, index=1)],
            id="an empty object first",
        ),
    ],
)
def test_calls_are_put_together(pieces):
    got = parse(CHAT, *pieces, chunk("stop"), DONE)
    assert [(made.name, made.arguments) for made in got.calls] == [("shell", A), ("shell", B)]
    assert len({made.call_id for made in got.calls} - {""}) == 2
    assert got.ending == Finished()


def test_no_arguments_mean_an_empty_object():
    assert parse(CHAT, piece("shell", "", id="1"), DONE).calls[0].arguments == "{}"


def test_an_id_from_an_earlier_response_is_not_used_again():
    earlier = ToolCall("call_0", "shell", A)
    asked = request(user("hi"), earlier, result(earlier))
    assert (
        parse(CHAT, piece("shell", B, id="call_0"), DONE, asked=asked).calls[0].call_id != "call_0"
    )


def test_the_output_limit_spoils_only_the_unfinished_call():
    got = parse(CHAT, piece("shell", A, id="1"), piece("shell", "", id="2"), chunk("length"))
    assert [done.cut_off for done in got.of(ItemDone)] == [False, True]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "reasoning_text"])
def test_reasoning_is_replayed_under_its_own_key(key):
    got = parse(CHAT, chunk(**{"reasoning_content": "", key: "Hm."}), piece("shell", A), DONE)
    assert replayed(CHAT, got).keys() - {"role", "content", "tool_calls"} == {key}
    assert replayed(CHAT, got)[key] == "Hm."


def test_reasoning_sent_under_two_keys_counts_once():
    got = parse(CHAT, chunk(reasoning_content="Hm.", reasoning="Hm."), DONE)
    assert got.items[0].text == "Hm."


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("content", "thought", "text"),
    [
        ("\n<think>a < b</think>\n\nUse <think>.", "a < b", "Use <think>."),
        ("<think>never closed </thi", "never closed </thi", ""),
        ("<thing>", "", "<thing>"),
        ("<thi", "", "<thi"),
        ("\n\n", "", ""),
    ],
)
def test_think_tags_at_the_start_are_reasoning(size, content, thought, text):
    chunks = [chunk(content=content[n : n + size]) for n in range(0, len(content), size)]
    got = parse(CHAT, *chunks, DONE)
    assert "".join(item.text for item in got.items if isinstance(item, Reasoning)) == thought
    assert got.text == "".join(delta.text for delta in got.of(TextDelta)) == text


def test_a_character_split_between_two_deltas_is_joined():
    assert parse(CHAT, chunk(content="\ud83d"), chunk(content="\ude42"), DONE).text == "🙂"


def test_openrouter_details_are_replayed_whole_even_if_they_come_last():
    block = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "zz", "index": 1}
    got = parse(
        CHAT,
        b": OPENROUTER PROCESSING\n\n",
        chunk(reasoning="a", reasoning_details=[block | {"text": "a"}]),
        chunk(reasoning="b", reasoning_details=[block | {"text": "b", "signature": "s"}]),
        piece("shell", A, id="1"),
        chunk("tool_calls", reasoning_details=[sealed]),
    )
    whole = block | {"text": "ab", "signature": "s"}
    assert replayed(CHAT, got)["reasoning_details"] == [whole, sealed]


def test_deepseek_always_gets_its_reasoning_key():
    messages = body(
        target("chat", "deepseek-v4-pro"), user("a"), Message("assistant", (Text("b"),)), user("c")
    )["messages"]
    assert messages[2] == {"role": "assistant", "content": "b", "reasoning_content": " "}


def test_a_gemini_signature_that_comes_late_is_replayed():
    signed = {"google": {"thought_signature": "sig"}}
    got = parse(GEMINI, piece("shell", A, id=""), piece(extra_content=signed), chunk("stop"))
    assert [made["extra_content"] for made in replayed(GEMINI, got)["tool_calls"]] == [signed]


def test_gemini_is_told_to_accept_another_models_calls():
    got = parse(CHAT, piece("shell", A, id="1"), DONE)
    assert "skip_thought_signature_validator" in json.dumps(replayed(GEMINI, got))


@pytest.mark.parametrize(
    "error",
    [
        {"error": "It broke."},
        {"error": {"code": 502, "message": "It broke."}, **chunk("error")},
        {"choices": [{"error": {"message": "It broke."}, "finish_reason": "error"}]},
    ],
)
def test_an_error_inside_the_stream_is_reported(error):
    got = parse(CHAT, chunk(content="Hal"), error, DONE)
    assert (got.items, got.ending.message, got.ending.transient) == ([], "It broke.", True)


@pytest.mark.parametrize(
    ("ending", "whole"), [([DONE], True), ([chunk("stop")], True), ([], False)]
)
def test_a_stream_needs_one_of_its_two_endings(ending, whole):
    assert isinstance(parse(CHAT, chunk(content="a"), *ending).ending, Finished) == whole


def test_a_response_that_the_server_abandons_is_not_taken_as_whole():
    got = parse(CHAT, chunk(content="Hal"), chunk("insufficient_system_resource"), DONE)
    assert (got.items, got.ending.transient) == ([], True)


@pytest.mark.parametrize(
    ("model", "tool_choice", "enforced"),
    [("m", "auto", False), ("m", "none", True), ("gpt-5.5", "auto", True)],
)
def test_a_schema_is_enforced_only_where_tools_still_work(model, tool_choice, enforced):
    sent = body(target("chat", model), output_schema={"type": "integer"}, tool_choice=tool_choice)
    assert ("response_format" in sent) == enforced


def test_usage_may_sit_inside_the_choice():
    last = {"choices": [{"finish_reason": "stop", "usage": {"prompt_tokens": 7}}]}
    assert parse(CHAT, last).ending.usage == Usage(input=7)


def test_roles_alternate_after_one_system_message():
    made = ToolCall("c" * 60, "shell", A)
    messages = body(
        CHAT,
        *(Message("developer", (Text("Rules."),)), user("Go."), made),
        *(result(made, "", Image(PIXEL)), Message("developer", (Text("Changed."),)), user("On.")),
    )["messages"]
    roles = [message["role"] for message in messages]
    assert roles == ["system", "user", "assistant", "tool", "user"]
    assert messages[1]["content"] == "Rules.\n\nGo."
    assert messages[2]["tool_calls"][0]["id"] == messages[3]["tool_call_id"]
    assert len(messages[3]["tool_call_id"]) == 40
    kinds = [part["type"] for part in messages[4]["content"]]
    assert kinds == ["text", "image_url", "text", "text"]


def test_a_tool_with_an_awkward_name_goes_out_flat_and_comes_back_as_it_was():
    tools = (ToolSpec("files/read.text", "Reads.", {"type": "object"}),)
    flat = body(CHAT, tools=tools)["tools"][0]["function"]["name"]
    assert flat.startswith("files_read_text_")
    got = parse(CHAT, piece(flat, A), DONE, asked=request(tools=tools))
    assert got.calls[0].name == "files/read.text"


@pytest.mark.parametrize(
    ("model", "key"), [("m", "max_tokens"), ("gpt-5", "max_completion_tokens")]
)
def test_the_output_limit_goes_under_the_name_that_the_server_knows(model, key):
    sent = body(target("chat", model, {"max_output_tokens": 9}))
    assert {name: value for name, value in sent.items() if "max" in name} == {key: 9}


def test_thinking_that_only_the_total_shows_is_paid_for_as_output():
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 150}
    got = parse(GEMINI, chunk("stop", content="Hi") | {"usage": usage}, DONE)
    assert got.ending.usage == Usage(input=100, output=50, reasoning=40)


@pytest.mark.parametrize(
    ("reason", "kind", "retried"),
    [
        ("content_filter: RECITATION", "refusal", False),
        ("sensitive", "refusal", False),
        ("SAFETY", "refusal", False),
        ("abort", "server", True),
        ("network_error", "server", True),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "server", True),
    ],
)
def test_a_filter_that_names_its_cause_is_no_finished_answer(reason, kind, retried):
    ending = parse(GEMINI, chunk(reason), DONE).ending
    assert (ending.kind, ending.transient) == (kind, retried)
    assert reason in ending.message


@pytest.mark.parametrize("reason", ["model_length", "MAX_TOKENS", "model_context_window_exceeded"])
def test_each_name_for_the_output_limit_means_a_cut_answer(reason):
    got = parse(CHAT, chunk(reason, content="The fix is to"), DONE)
    assert (got.ending.reason, got.of(ItemDone)[0].cut_off) == ("length", True)
