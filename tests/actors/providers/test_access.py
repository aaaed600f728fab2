"""Keys, headers, proxies and certificates, and that a key goes nowhere else."""

import json
import logging
import re
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import pytest
import trustme

from tests.support.model import ScriptedModel, delay, http_error, say
from tests.support.sampling import TRANSPORTS, open_link, open_model, sample, settings_for
from tests.support.trees import mode_of
from triode.actors.providers.attempt import trace_path
from triode.actors.providers.keys import StoredKey, store_key
from triode.pipeline.errors import TriodeError
from triode.pipeline.sampling import Retrying

KEY = "sk-0123456789"


@pytest.fixture
def server():
    with ScriptedModel() as server:
        server.always("Hello.")
        yield server


@pytest.fixture
def ask(server, tmp_path):
    async def ask(transport="responses", env=None, **provider):
        async with open_model(settings_for(server, tmp_path, transport, provider, env)) as model:
            return await sample(model)

    return ask


async def refusal_of(settings):
    async with open_link() as link:
        with pytest.raises(TriodeError) as refusal:
            await link.choose(settings)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("transport", "provider", "name", "value"),
    [
        ("chat", {}, "authorization", f"Bearer {KEY}"),
        ("anthropic", {}, "x-api-key", KEY),
        ("anthropic", {"key_header": "Authorization"}, "authorization", f"Bearer {KEY}"),
        ("websocket", {"key_header": "api-key"}, "api-key", KEY),
    ],
)
async def test_the_key_goes_in_one_header(ask, server, transport, provider, name, value):
    await ask(transport, {"K": f" {KEY}\r\n"}, env_key="K", **provider)
    assert {n: v for n, v in server.requests[0].headers.items() if KEY in v} == {name: value}


async def test_a_provider_never_gets_another_providers_key(ask, server, tmp_path):
    store_key(tmp_path, "openai", StoredKey(KEY, server.url.removesuffix("/v1")))
    await ask(env={"OPENAI_API_KEY": KEY})
    assert KEY not in str(server.requests[0].headers)


async def test_a_stored_key_goes_only_to_the_host_it_was_stored_for(ask, server, tmp_path):
    for origin in "https://earlier.example", server.url.removesuffix("/v1"):
        store_key(tmp_path, "scripted", StoredKey(KEY, origin))
        await ask()
    assert [KEY in str(seen.headers) for seen in server.requests] == [False, True]


async def test_a_redirect_is_not_followed(ask, server):
    with ScriptedModel("Elsewhere.") as other:
        server.script(http_error(307, headers={"Location": f"{other.url}/responses"}))
        got = await ask(experimental_bearer_token=KEY)
    assert other.connections == []
    assert f"redirects to {other.url}" in got.ending.message


@pytest.mark.parametrize("transport", ["responses", "websocket"])
async def test_extra_headers_and_query_parameters_are_sent(ask, server, transport):
    await ask(
        transport,
        {"TEAM": "blue"},
        base_url=f"{server.url}/",
        http_headers={"X-Fixed": "1"},
        env_http_headers={"X-Team": "TEAM", "X-Unset": "UNSET"},
        query_params={"api-version": "a&b c"},
    )
    [seen] = server.requests
    assert seen.path == "/v1/responses?api-version=a%26b+c"
    extra = {name: value for name, value in seen.headers.items() if name.startswith("x-")}
    assert extra == {"x-fixed": "1", "x-team": "blue"}


@pytest.mark.parametrize(
    ("provider", "env", "words"),
    [
        ({"env_key": "K", "env_key_instructions": "Ask IT."}, {}, "Set K, or run .* Ask IT."),
        ({"env_key": "K"}, {"K": f"{KEY}\nX-Evil: 1"}, "line break"),
        ({"base_url": "localhost:8000"}, {}, "base_url to an http"),
        ({"base_url": "http://host:port"}, {}, "base_url to an http"),
        ({"base_url": f"http://me:{KEY}@host"}, {}, "no user name or password"),
        ({"base_url": "https://127.0.0.1:1", "ca_file": "/no/such.pem"}, {}, "/no/such.pem"),
        ({"base_url": "http://a.invalid"}, {"ALL_PROXY": f"socks4://u:{KEY}@p"}, "must be http"),
    ],
)
async def test_a_bad_setting_is_named_before_any_request(server, tmp_path, provider, env, words):
    message = await refusal_of(settings_for(server, tmp_path, provider=provider, env=env))
    assert re.search(words, message)
    assert KEY not in message


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_trace_has_the_exchange_and_no_secret(server, tmp_path, transport, caplog):
    server.script(http_error(500, f"Bad {KEY} team-secret", headers={"retry-after": "0"}))
    server.script(say(f"I read {KEY}\u2028"), http_error(401, f"Wrong key {KEY}"))
    provider = {"experimental_bearer_token": KEY, "query_params": {"key": "team-secret"}}
    settings = settings_for(server, tmp_path, transport, provider, trace=True)
    with caplog.at_level(logging.DEBUG, "triode"):
        async with open_model(settings) as model:
            first, second = await sample(model), await sample(model)
    path = trace_path(tmp_path, "thread-1")
    told = f"{path.read_text()} {caplog.text} {first.of(Retrying)} {second.ending}"
    assert KEY not in told
    assert "team-secret" not in told
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    bodies = [line["body"] for line in lines if line["kind"] == "request"]
    assert bodies == [seen.body for seen in server.requests]
    assert any("I read [redacted]" in "".join(line.get("data", [])) for line in lines)
    assert mode_of(path) == 0o600


async def test_nothing_is_traced_by_default(ask, tmp_path):
    await ask()
    assert list(tmp_path.iterdir()) == []


def counting_command(tmp_path, **more):
    script = f"echo >> {tmp_path}/runs; echo token-$(($(wc -l < {tmp_path}/runs)))"
    return {"auth": {"command": "sh", "args": ["-c", script], **more}}


async def test_a_commands_token_is_kept_until_it_is_refused(server, tmp_path):
    server.script("One.", "Two.", http_error(401), "Three.", http_error(401), http_error(401))
    settings = settings_for(server, tmp_path, provider=counting_command(tmp_path))
    async with open_model(settings) as model:
        got = [await sample(model) for _ in range(4)]
    assert [seen.headers["authorization"][-1] for seen in server.requests] == list("111223")
    assert (got[2].text, got[3].ending.kind) == ("Three.", "auth")


async def test_a_commands_token_is_renewed_when_it_is_old(server, tmp_path):
    server.script([say("One."), delay(0.01)])
    provider = counting_command(tmp_path, refresh_interval_ms=1)
    async with open_model(settings_for(server, tmp_path, provider=provider)) as model:
        await sample(model)
        await sample(model)
    assert server.requests[1].headers["authorization"] == "Bearer token-2"


@pytest.mark.parametrize(
    ("auth", "words"),
    [
        ({"command": "sh", "args": ["-c", "echo Log in. >&2; exit 3"]}, "status 3. Log in."),
        ({"command": "true"}, "printed no token"),
        ({"command": "no-such-program"}, "could not start"),
        ({"command": "sleep", "args": ["60"], "timeout_ms": 20}, "more than 20 ms"),
    ],
)
async def test_a_token_command_that_fails_is_explained(ask, server, auth, words):
    got = await ask(auth=auth)
    assert words in got.ending.message
    assert server.requests == []


def tls_server(tmp_path, *hosts):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*hosts).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return ScriptedModel("Hello.", "Hello.", tls=context), str(tmp_path / "ca.pem")


@pytest.mark.parametrize("transport", ["responses", "websocket"])
async def test_a_private_authority_is_trusted_only_when_named(tmp_path, transport):
    server, ca = tls_server(tmp_path, "127.0.0.1")
    endings = []
    with server:
        for provider, env in ({}, {}), ({"ca_file": ca}, {}), ({}, {"SSL_CERT_FILE": ca}):
            settings = settings_for(server, tmp_path, transport, provider, env)
            async with open_model(settings) as model:
                endings.append((await sample(model)).events)
    assert len(endings[0]) == 1
    assert "ca_file" in endings[0][0].message
    assert [seen.websocket for seen in server.requests] == [transport == "websocket"] * 2


@contextmanager
def tunnel_to(port, socks=False):
    """A proxy that leads its one client to this port, whatever host the client names."""
    heads = []

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve(listener):
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as far:
            socks_replies = [b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6)]
            for reply in socks_replies if socks else [b"HTTP/1.1 200 OK\r\n\r\n"]:
                heads.append(client.recv(65536).decode("latin-1"))
                client.sendall(reply)
            threading.Thread(target=copy, args=(far, client), daemon=True).start()
            copy(client, far)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        yield listener.getsockname()[1], heads


async def test_a_proxy_tunnels_https_and_never_sees_the_key(tmp_path):
    server, ca = tls_server(tmp_path, "model.invalid")
    provider = {"base_url": "https://model.invalid/v1", "ca_file": ca, "env_key": "K"}
    with server, tunnel_to(server.port) as (port, heads):
        env = {"HTTPS_PROXY": f"http://me:p%40ss@127.0.0.1:{port}", "K": KEY}
        async with open_model(settings_for(server, tmp_path, "websocket", provider, env)) as model:
            assert (await sample(model)).text == "Hello."
    assert heads[0].startswith("CONNECT model.invalid:443 ")
    assert "Basic bWU6cEBzcw==" in heads[0]
    assert KEY not in heads[0]
    assert "proxy-authorization" not in server.requests[0].headers


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
async def test_a_socks_proxy_gets_the_login_and_looks_up_the_host(tmp_path, scheme):
    server, ca = tls_server(tmp_path, "model.invalid")
    provider = {"base_url": "https://model.invalid/v1", "ca_file": ca}
    with server, tunnel_to(server.port, socks=True) as (port, heads):
        env = {"ALL_PROXY": f"{scheme}://me:p%40ss@127.0.0.1:{port}"}
        async with open_model(settings_for(server, tmp_path, "websocket", provider, env)) as model:
            assert (await sample(model)).text == "Hello."
    assert "p@ss" in heads[1]
    assert "model.invalid" in heads[2]


async def test_an_http_proxy_that_is_named_as_socks_is_a_network_failure(server, tmp_path):
    provider = {"base_url": "http://model.invalid/v1", "request_max_retries": 0}
    with tunnel_to(server.port) as (port, _):
        env = {"ALL_PROXY": f"socks5://127.0.0.1:{port}"}
        async with open_model(settings_for(server, tmp_path, "responses", provider, env)) as model:
            assert "through the proxy" in (await sample(model)).ending.message


async def test_loopback_never_goes_through_a_proxy(ask):
    with ScriptedModel() as proxy:
        got = await ask(env={"http_proxy": proxy.url.removesuffix("/v1")})
    assert (got.text, proxy.connections) == ("Hello.", [])


async def test_a_web_page_in_place_of_a_stream_points_at_the_address(ask, server):
    server.script(http_error(200, body=b"<html>Hi</html>", headers={"Content-Type": "text/html"}))
    assert "Check base_url" in (await ask()).ending.message


async def test_steps_share_one_connection(server, tmp_path):
    server.always(http_error(400))
    async with open_model(settings_for(server, tmp_path)) as model:
        for _ in range(3):
            await sample(model)
    assert len(server.connections) == 1


@pytest.mark.parametrize("written", [KEY, "gsk_0123456789abcdefghijklmnop", "$MY_KEY"])
async def test_a_key_that_was_written_as_env_key_is_not_shown(server, tmp_path, written):
    refusal = await refusal_of(settings_for(server, tmp_path, "chat", {"env_key": written}))
    assert "must be the name of the variable" in refusal and written not in refusal


@pytest.mark.parametrize(
    ("path", "advice"), [("", "ends in /v1"), ("/v1/chat/completions", "Remove /chat/completions")]
)
async def test_a_404_names_the_likely_mistake_in_the_address(server, ask, path, advice):
    server.script(http_error(404, "Not Found"))
    got = await ask("chat", base_url=server.url.removesuffix("/v1") + path)
    assert advice in got.ending.message
