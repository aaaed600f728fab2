"""What single providers refuse or add, replayed by a server that holds requests to their rules."""

import re

import pytest

from tests.support.model import call, http_error, raw
from tests.support.official import check_body
from tests.support.sampling import (
    PIXEL,
    body,
    open_model,
    request,
    result,
    sample,
    settings_for,
    settings_with,
    target,
    user,
)
from triode.pipeline.config.schema import Config
from triode.pipeline.history import Image, Message, Text, ToolCall
from triode.pipeline.models.built_in import provider_named
from triode.pipeline.models.choice import target_of
from triode.pipeline.models.endpoint import endpoint_of
from triode.pipeline.models.facts import facts_of
from triode.pipeline.sampling import Notice, ToolSpec
from triode.pipeline.wire import anthropic
from triode.pipeline.wire.encoder import Encoder

LOOK = ToolCall("call_from_elsewhere", "shell", "{}")
STEERED = (user("hi"), LOOK, result(LOOK, "ok", Image(PIXEL)), user("And the tests."))
SPEAK_OF_ROLES = "Jinja Exception: conversation roles must alternate user and assistant roles"


@pytest.fixture
def server(model):
    return model


@pytest.fixture
def on(server, tmp_path):
    def open_vendor(provider_id, model, **config):
        config["model_providers"] = {provider_id: {"base_url": server.url}}
        config["models"] = {model: {"price": {"input": 0, "output": 0}}}
        return open_model(
            settings_with(tmp_path, model_provider=provider_id, model=model, **config)
        )

    return open_vendor


def chunk(delta, finish=None, **more):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}


def as_mistrals_template(seen):
    messages = seen.body["messages"][1:]
    roles = [m["role"] for m in messages if m["role"] != "tool" and not m.get("tool_calls")]
    if any((role == "user") != (place % 2 == 0) for place, role in enumerate(roles)):
        return http_error(500, SPEAK_OF_ROLES)
    if not all(re.fullmatch("[a-zA-Z0-9]{9}", made.call_id) for made in seen.calls):
        return http_error(400, "Tool call id must be a-z, A-Z, 0-9, with a length of 9.")
    return "Hello."


@pytest.mark.parametrize(("name", "tries"), [("Devstral-Small-2", 1), ("renamed", 2)])
async def test_roles_alternate_for_a_template_that_needs_it(server, tmp_path, name, tries):
    server.always(as_mistrals_template)
    async with open_model(settings_for(server, tmp_path, "chat", model=name)) as model:
        assert [(await sample(model, request(*STEERED))).text for _ in range(2)] == ["Hello."] * 2
    assert len(server.requests) == tries + 1
    assert "And the tests." in server.requests[-1].texts("user")[-1]


async def test_mistral_gets_its_thinking_back_in_its_own_form(on, server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    said = {"type": "text", "text": "Yes."}
    server.script(raw(chunk({"content": [thinking]}), chunk({"content": "Yes."}, "stop")))
    server.script(as_mistrals_template)
    async with on("mistral", "zai-glm-5", model_reasoning_effort="high") as model:
        first = await sample(model, request(*STEERED))
        second = await sample(model, request(*first.continuing(*STEERED), user("Go on.")))
    assert (first.items[0].text, first.text, second.text) == ("Hm.", "Yes.", "Hello.")
    assert server.requests[1].body["messages"][-2]["content"] == [thinking, said]
    check_body("mistral", server.requests[1].body)


async def test_groq_is_asked_again_after_a_malformed_call_and_its_usage_is_read(on, server):
    usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    server.script(http_error(400, "Failed to call a function.", "tool_use_failed"))
    server.script(
        raw(chunk({"reasoning": "Hm."}), chunk({"content": "Yes."}, "stop", x_groq=usage))
    )
    server.script("Hello.")
    async with on("groq", "openai/gpt-oss-120b", model_reasoning_effort="max") as model:
        first = await sample(model, request(*STEERED))
        await sample(model, request(*first.continuing(*STEERED), user("Go on.")))
    assert (first.text, first.ending.usage.total) == ("Yes.", 9)
    check_body("groq", server.requests[-1].body)


async def test_xai_is_never_sent_the_name_that_it_reserves(on, server):
    old, spec = ToolCall("c", "tool_search", "{}"), ToolSpec("tool_search", "A client's.", {})
    server.script(lambda seen: call(next(iter(seen.tools))))
    async with on("xai", "grok-4.7") as model:
        got = await sample(model, request(user("hi"), old, result(old), tools=(spec,)))
    assert [made.name for made in got.calls] == ["tool_search"]
    check_body("responses", server.requests[0].body)


async def test_a_model_without_reasoning_is_asked_for_none_under_any_name(server, tmp_path):
    def reply(seen):
        if "include" in seen.body:
            return http_error(400, "Encrypted content is not supported with this model.")
        if "reasoning" in seen.body:
            return http_error(400, "Unsupported parameter: 'reasoning.effort'.")
        return "Hello."

    server.always(reply)
    async with open_model(settings_for(server, tmp_path, model_reasoning_effort="high")) as model:
        first, second = await sample(model), await sample(model)
    assert (first.text, len(first.of(Notice))) == ("Hello.", 1)
    assert (second.text, len(server.requests)) == ("Hello.", 4)


@pytest.mark.parametrize(
    ("status", "said", "advice"),
    [
        (400, "Function tools with reasoning_effort: use /v1/responses", 'wire_api = "responses"'),
        (429, "Quota exceeded for metric: a, limit: 0. Please retry in 25s.", "gemini-flash"),
    ],
)
async def test_what_no_retry_can_mend_fails_at_once(server, tmp_path, status, said, advice):
    server.always(http_error(status, said))
    async with open_model(settings_for(server, tmp_path, "chat", model="gpt-5.6-sol")) as model:
        assert advice in (await sample(model)).ending.message
    assert len(server.requests) == 1


async def test_too_many_bytes_cost_the_oldest_images_or_else_are_an_overflow(server, tmp_path):
    server.always(lambda seen: http_error(413) if len(seen.raw) > 100_000 else "Hello.")
    images = [Image(f"data:image/png;base64,{letter * 20_000}") for letter in "ABCDEFGH"]
    async with open_model(settings_for(server, tmp_path, "anthropic")) as model:
        got = await sample(model, request(user("Compare these.", *images)))
        assert (got.text, server.requests[-1].images) == ("Hello.", [i.url for i in images[4:]])
        got = await sample(model, request(user("word " * 30_000, images[0])))
        assert (got.ending.kind, got.of(Notice)) == ("overflow", [])


def claude_at(base_url):
    env = {"ANTHROPIC_BASE_URL": base_url}
    endpoint = endpoint_of("anthropic", provider_named("anthropic", Config(), env), env, "k", "")
    return target_of(endpoint, "claude-opus-5-6", facts_of("claude-opus-5-6"), Config(), "t")


def test_only_anthropics_own_address_gets_its_extensions():
    own = Encoder(claude_at(""))
    sent = body(own.target)
    check_body("anthropic-beta", sent)
    assert sent["thinking"]["block_binding"] and anthropic.beta(own.target)
    assert [tool.get("eager_input_streaming") for tool in sent["tools"]] == [None, True]
    assert own.leave_out("extensions", request())
    for plain in own.target, claude_at("https://gateway.example"):
        assert not re.search("block_binding|eager", str(body(plain))) and not anthropic.beta(plain)


def test_deepseek_has_its_own_way_to_switch_thinking_off_and_wants_no_empty_reasoning():
    deepseek = target("chat", "deepseek-v4-pro", effort="none", service="deepseek")
    sent = body(deepseek, user("hi"), Message("assistant", (Text("Yes?"),)), user("Go."))
    assert (sent["thinking"], sent.get("reasoning_effort")) == ({"type": "disabled"}, None)
    assert sent["messages"][2]["reasoning_content"] == " "
