"""Built-in providers are checked here as data. No test contacts their addresses."""

import msgspec
import pytest

from tests.support.sampling import body, request, result, target, user
from triode.pipeline.config.schema import Config, Provider
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.models.built_in import BUILT_IN, needs_key, pick_provider, provider_named
from triode.pipeline.models.choice import default_model, facts_on, target_of
from triode.pipeline.models.endpoint import endpoint_of, proxy_for
from triode.pipeline.models.facts import UNKNOWN, facts_of, models_in
from triode.pipeline.models.truncation import TruncationWatch
from triode.pipeline.wire.encoder import CODECS


def picked(env, **config):
    config = msgspec.convert(config, Config)
    provider_id = pick_provider(
        config, env, lambda i: provider_named(i, config, env).env_key in env
    )
    return provider_id, provider_named(provider_id, config, env)


@pytest.mark.parametrize(
    ("variable", "url"),
    [
        ("OPENAI_API_KEY", "https://api.openai.com/v1/responses"),
        ("CODEX_API_KEY", "https://api.openai.com/v1/responses"),
        ("ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages"),
        (
            "GEMINI_API_KEY",
            "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
        ),
        ("OPENROUTER_API_KEY", "https://openrouter.ai/api/v1/chat/completions"),
        ("DEEPSEEK_API_KEY", "https://api.deepseek.com/chat/completions"),
        ("XAI_API_KEY", "https://api.x.ai/v1/responses"),
        ("MISTRAL_API_KEY", "https://api.mistral.ai/v1/chat/completions"),
        ("GROQ_API_KEY", "https://api.groq.com/openai/v1/chat/completions"),
        ("ANTHROPIC_AUTH_TOKEN", "https://api.anthropic.com/v1/messages"),
    ],
)
def test_one_key_picks_its_provider_and_a_known_model(variable, url):
    provider_id, provider = picked({variable: "k"})
    endpoint = endpoint_of(provider_id, provider, {}, "k", "")
    assert endpoint.url(CODECS[endpoint.wire].path(target(endpoint.wire))) == url
    assert provider.env_key == variable
    assert facts_of(default_model(provider_id)) != UNKNOWN


@pytest.mark.parametrize(
    ("model", "provider_id"),
    [(None, "openai"), ("claude-opus-5-6", "anthropic"), ("qwen/qwen3", "openrouter")],
)
def test_among_several_keys_the_models_name_decides(model, provider_id):
    env = {variable: "k" for known in BUILT_IN.values() for variable in known.key_variables}
    assert picked(env, model=model)[0] == provider_id


def test_with_no_key_four_lines_say_how_to_start():
    with pytest.raises(TriodeError, match=r"(?s)triode login.*--oss") as error:
        picked({})
    assert len(str(error.value).split("\n")) == 4


def test_an_unknown_provider_lists_the_choices():
    with pytest.raises(TriodeError, match="mine, chatgpt, openai, anthropic"):
        picked({}, model_provider="nope", model_providers={"mine": {}})


def test_azure_without_its_address_names_the_variable():
    with pytest.raises(TriodeError, match="AZURE_OPENAI_ENDPOINT"):
        endpoint_of(*picked({"AZURE_OPENAI_API_KEY": "k"}), {}, "k", "")


def test_a_table_changes_only_what_it_names():
    tables = {"anthropic": {"stream_max_retries": 1}}
    _, provider = picked({"ANTHROPIC_API_KEY": "k"}, model_providers=tables)
    assert (provider.wire_api, provider.stream_max_retries) == ("anthropic", 1)


def test_openai_at_another_address_needs_no_key():
    provider_id, provider = picked({}, openai_base_url="https://gateway.example/v1")
    assert provider.base_url == "https://gateway.example/v1"
    assert not needs_key(provider_id, provider)


@pytest.mark.parametrize(
    ("env", "proxy"),
    [
        ({"HTTPS_PROXY": "p:3128", "HTTP_PROXY": "other"}, "http://p:3128"),
        ({"all_proxy": "https://p"}, "https://p"),
        ({"HTTPS_PROXY": "p", "NO_PROXY": "x, .example"}, None),
        ({"HTTPS_PROXY": "p", "no_proxy": "*"}, None),
        ({"HTTPS_PROXY": "p", "NO_PROXY": "0.0.0.0/0"}, "http://p"),
        ({"HTTPS_PROXY": "p", "NO_PROXY": "ample"}, "http://p"),
    ],
)
def test_the_proxy_comes_from_the_callers_environment(env, proxy):
    assert endpoint_of("p", Provider(base_url="https://a.example"), env, None, "").proxy == proxy


@pytest.mark.parametrize(
    ("model", "wanted", "sent"),
    [
        ("gpt-5.5", "max", "xhigh"),
        ("gpt-5.6-terra", "none", "none"),
        ("gpt-5.6-terra", "minimal", "low"),
        ("gpt-daybreak-blue-latest", None, "low"),
        ("us.openai.gpt-5.5", None, "medium"),
        ("devstral-small", "low", "high"),
        ("grok-4.20", "high", None),
        ("OpenAI/GPT-5.5", None, "medium"),
        ("gpt-6.3-astra", "minimal", "low"),
        ("gpt-4.1", "high", None),
        ("claude-opus-4-6", "max", "max"),
        ("claude-opus-4-6", "xhigh", "high"),
        ("anthropic/claude-opus-4.8", "xhigh", "xhigh"),
        ("unknown", "minimal", "minimal"),
        ("unknown", None, None),
    ],
)
def test_the_effort_is_the_nearest_that_the_model_accepts(model, wanted, sent):
    assert facts_of(model).effort_for(wanted) == sent


def test_each_servers_list_gives_its_windows():
    entries = [
        {"id": "a", "context_length": 1},
        {"id": "b", "max_input_tokens": 2},
        {"id": "models/c", "meta": {"n_ctx": 3}},
        {"id": "d", "max_model_len": None},
        {"id": 5},
    ]
    told = models_in({"data": entries})
    assert {n: f.context_window for n, f in told.items()} == {"a": 1, "b": 2, "c": 3, "d": None}


def test_a_prompt_that_shrinks_as_the_turn_grows_was_truncated():
    watch, made = TruncationWatch("ollama", None), ToolCall("c", "shell", "{}")
    assert watch.problem(request(user("hi")), 4000) is None
    assert "3,000 tokens" in watch.problem(request(user("hi"), made, result(made)), 3000)


def test_long_runs_of_one_character_are_not_taken_for_truncation():
    assert (
        TruncationWatch("ollama", None).problem(request(user("=" * 9000 + " " * 9000)), 200) is None
    )


@pytest.mark.parametrize(
    ("base_url", "model", "sent"),
    [
        ("https://openrouter.ai/api/v1", "anthropic/claude-opus-5.6", {"type": "ephemeral"}),
        ("https://openrouter.ai/api/v1", "openai/gpt-5.5", None),
        ("https://gateway.example/v1", "anthropic/claude-opus-5.6", None),
    ],
)
def test_openrouter_is_asked_to_cache_what_it_would_not_by_itself(base_url, model, sent):
    endpoint = endpoint_of("p", Provider(base_url=base_url, wire_api="chat"), {}, None, "")
    target = target_of(endpoint, model, facts_of(model), Config(), "t")
    assert body(target, user("hi")).get("cache_control") == sent


def test_no_usual_model_has_the_window_of_an_unknown_one():
    usual = [model for known in BUILT_IN.values() for model in known.models]
    assert [m for m in usual if facts_of(m).context_window == UNKNOWN.context_window] == []


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [("10.1.2.3:8000", True), ("11.0.0.1", False), ("[fd00::5]", True), ("10.example", False)],
)
def test_no_proxy_takes_ranges_of_addresses(host, is_direct):
    env = {"HTTP_PROXY": "p", "NO_PROXY": "a.example,bad/99, 10.0.0.0/8,fd00::/8"}
    assert (proxy_for(f"http://{host}", env) is None) == is_direct


@pytest.mark.parametrize(
    ("env", "headers"),
    [
        ({"ANTHROPIC_AUTH_TOKEN": "k"}, {"authorization": "Bearer k", "x-api-key": None}),
        ({"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_API_KEY": "k"}, {"x-api-key": "k"}),
        ({"GOOGLE_API_KEY": "k"}, {"authorization": "Bearer k"}),
        ({"GOOGLE_API_KEY": "for maps", "DEEPSEEK_API_KEY": "k"}, {"authorization": "Bearer k"}),
        (
            {"OPENAI_API_KEY": "k", "OPENAI_ORGANIZATION": "o", "OPENAI_PROJECT_ID": "p"},
            {"openai-organization": "o", "openai-project": "p"},
        ),
    ],
)
def test_the_variables_of_the_vendors_own_clients_are_read(env, headers):
    provider_id, provider = picked(env)
    sent = endpoint_of(provider_id, provider, env, None, "").headers(env[provider.env_key])
    assert {name: sent.get(name) for name in headers} == headers


@pytest.mark.parametrize(
    "path",
    ["", "/", "/openai", "/openai/v1/", "/openai/responses?api-version=1", "?api-version=1"],
)
def test_azures_address_may_be_given_in_any_form_that_its_portal_shows(path):
    env = {"AZURE_OPENAI_API_KEY": "k", "AZURE_OPENAI_ENDPOINT": f"https://openai.example{path}"}
    assert picked(env)[1].base_url == "https://openai.example/openai/v1"


def test_a_servers_list_gives_efforts_but_raises_no_limit_that_saves_money():
    yes, no = {"supported": True}, {"supported": False}
    claude = {"thinking": {"types": {"adaptive": yes}}, "effort": {"low": yes, "max": no}}
    entries = [
        {"id": "claude-next", "max_tokens": 128_000, "capabilities": claude},
        {
            "id": "claude-short",
            "max_tokens": 8000,
            "capabilities": claude | {"thinking": {"types": {}}},
        },
        {"id": "openai/gpt-6.3-astra", "context_length": 1_050_000},
        {"id": "m", "max_context_length": 9, "reasoning_efforts": ["high"]},
    ]
    new, short, gpt, mistral = (
        facts_on("p", Provider(), name, Config(), told) for name, told in models_in(entries).items()
    )
    assert (new.efforts, new.max_output_tokens) == (("low",), 64_000)
    assert (short.thinking, short.max_output_tokens) == ("none", 8000)
    assert (gpt.context_window, mistral.context_window) == (272_000, 9)
    assert mistral.efforts == ("high",)


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("http://gateway", "ANTHROPIC_AUTH_TOKEN"),
        ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("", "ANTHROPIC_API_KEY"),
    ],
)
def test_a_gateway_with_a_token_of_its_own_does_not_get_anthropics_key(url, variable):
    env = {"ANTHROPIC_API_KEY": "k", "ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_BASE_URL": url}
    assert picked(env)[1].env_key == variable
