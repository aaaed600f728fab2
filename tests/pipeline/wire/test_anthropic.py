import pytest
from msgspec.structs import replace

from tests.support.official import check_body
from tests.support.sampling import body, parse, request, result, target, user
from triode.pipeline.history import ToolCall
from triode.pipeline.sampling import ItemDone, Usage

CLAUDE = target("anthropic", "claude-opus-5-6")


def block(start, *deltas):
    return [
        {"type": "content_block_start", "index": 0, "content_block": start},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
    ]


def tool_use(arguments):
    start = {"type": "tool_use", "id": "t1", "name": "shell"}
    return block(start, {"type": "input_json_delta", "partial_json": arguments})


def stop(reason, **more):
    delta = {"type": "message_delta", "delta": {"stop_reason": reason, **more}}
    return [delta | {"usage": {"output_tokens": 5}}, {"type": "message_stop"}]


@pytest.mark.parametrize(
    ("reason", "meaning"),
    [
        ("end_turn", "done"),
        ("stop_sequence", "done"),
        ("tool_use", "done"),
        ("pause_turn", "more"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
    ],
)
def test_stop_reasons(reason, meaning):
    got = parse(CLAUDE, {"type": "ping"}, *tool_use(""), *stop(reason))
    assert got.ending.reason == meaning
    [done] = got.of(ItemDone)
    assert (done.item.arguments, done.cut_off) == ("{}", meaning == "length")


def test_a_refusal_gives_its_explanation():
    ending = parse(CLAUDE, *stop("refusal", stop_details={"explanation": "Not that."})).ending
    assert ending.kind == "refusal"
    assert ending.message.endswith("Not that.")


def test_no_call_runs_from_a_response_that_broke_its_schema():
    asked = request(output_schema={"type": "object"})
    got = parse(CLAUDE, *tool_use('{"a":1}'), *stop("schema_enforcement_failed"), asked=asked)
    assert (got.items, got.ending.transient) == ([], True)


def test_the_prompt_size_counts_the_cache():
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    got = parse(CLAUDE, {"type": "message_start", "message": {"usage": usage}}, *stop("end_turn"))
    assert got.ending.usage == Usage(input=321, cached=20, cache_written=300, output=5)


def test_thinking_is_replayed_unchanged_even_if_empty_or_redacted():
    signature = {"type": "signature_delta", "signature": "sig"}
    redacted = {"type": "redacted_thinking", "data": "xyz"}
    events = [*block({"type": "thinking", "thinking": ""}, signature), *block(redacted)]
    got = parse(CLAUDE, *events, *tool_use('{"a":\n1}'), *stop("tool_use"))
    sent = body(CLAUDE, *got.continuing(user("hi")))
    check_body("anthropic", sent)
    assert sent["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "", "signature": "sig"},
        redacted,
        {"type": "tool_use", "id": "t1", "name": "shell", "input": {"a": 1}},
    ]


def test_the_cache_is_marked_at_the_instructions_and_the_last_two_user_messages():
    calls = [ToolCall(f"c{n}", "shell", "{}") for n in range(3)]
    sent = body(CLAUDE, user("hi"), *(item for made in calls for item in (made, result(made))))
    marked = ["cache_control" in message["content"][-1] for message in sent["messages"]]
    assert marked == [False] * 4 + [True, False, True]
    assert "cache_control" in sent["system"][0]


@pytest.mark.parametrize(
    ("model", "effort", "thinking", "config"),
    [
        (
            "claude-opus-5-6",
            "high",
            {"type": "adaptive", "display": "summarized"},
            {"effort": "high"},
        ),
        ("claude-haiku-4-5", "low", {"type": "enabled", "budget_tokens": 2048}, None),
        ("claude-haiku-4-5", None, None, None),
        ("unknown", "high", None, None),
    ],
)
def test_each_model_is_asked_to_think_in_its_own_way(model, effort, thinking, config):
    sent = body(target("anthropic", model, effort=effort, summary="auto"))
    assert (sent.get("thinking"), sent.get("output_config")) == (thinking, config)


def test_a_schema_that_is_not_strict_goes_into_the_instructions():
    sent = body(CLAUDE, output_schema={"type": "object", "properties": {"n": {}}})
    assert "output_config" not in sent
    assert '"properties":{"n":{}}' in sent["system"][0]["text"]


def test_a_search_is_sent_back_whole_and_its_answer_is_one_message():
    searching = replace(CLAUDE, web_search="live")
    use = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    page = {"type": "web_search_result", "url": "https://a.example", "title": "A"}
    found = {
        "type": "web_search_tool_result",
        "tool_use_id": "s1",
        "content": [page | {"encrypted_content": "x"}],
    }
    text = {"type": "text", "text": ""}
    got = parse(
        searching,
        *block(use, {"type": "input_json_delta", "partial_json": '{"query": "tea"}'}),
        *block(found),
        *block(text, {"type": "text_delta", "text": "It is "}),
        *block(text, {"type": "citations_delta", "citation": page}, {"text": "hot"}),
        *block(use | {"id": "never-answered"}),
        *stop("end_turn"),
    )
    search, answer = (done.item for done in got.of(ItemDone))
    assert (search.description, answer.content[0].text) == (
        "tea",
        "It is hot (<https://a.example>)",
    )
    sent = body(searching, user("Tea?"), search, answer, user("Thanks."))
    check_body("anthropic", sent)
    assert sent["messages"][1]["content"][:2] == [use | {"input": {"query": "tea"}}, found]
    assert sent["tools"][-1]["name"] == "web_search"
