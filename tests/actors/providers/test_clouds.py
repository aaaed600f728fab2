"""Bedrock and Vertex, with the vendors' libraries and credentials that the tests make up.

The libraries' metadata look-ups are switched off, and their proxy is a stub on loopback.
"""

import hashlib
import hmac
import json
import re

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.model import ScriptedModel, http_error
from tests.support.official import check_body
from tests.support.sampling import open_model, sample, settings_with
from tests.support.web import LocalServer, QuietHandler, web_server
from triode.actors.providers.keys import has_key, provider_for
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import origin_of, provider_named

SECRET, SESSION = "made-up-secret", "made-up-session-token"
VERTEX_PATH = "/v1/projects/p/locations/global"


@pytest.fixture
def server():
    with ScriptedModel() as server:
        server.always("Hello.")
        yield server


@pytest.fixture
def on(server, tmp_path):
    with web_server({}) as stub:
        offline = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        offline |= {"HTTPS_PROXY": stub.origin, "HTTP_PROXY": stub.origin, "NO_PROXY": "127.0.0.1"}

        def settings(provider_id, env=None, model=None, **table):
            path = VERTEX_PATH if provider_id == "google-vertex" else ""
            tables = {provider_id: {"base_url": server.url.removesuffix("/v1") + path, **table}}
            price = {"price": {"input": 0, "output": 0}}
            config = {"model_provider": provider_id, "model": model, "models": {model: price}}
            return settings_with(tmp_path, offline | (env or {}), model_providers=tables, **config)

        yield settings
    assert stub.seen == []


def signed_by(seen, secret):
    """Checks a Signature Version 4 as a server would, and returns its key and scope."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    access_key, scope, names, signature = re.fullmatch(
        pattern, seen.headers["authorization"]
    ).groups()
    headers = "".join(f"{name}:{seen.headers[name]}\n" for name in names.split(";"))
    request = f"POST\n{seen.path}\n\n{headers}\n{names}\n{hashlib.sha256(seen.raw).hexdigest()}"
    hashed = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in [
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{seen.headers['x-amz-date']}\n{scope}\n{hashed}",
    ]:
        key = hmac.digest(key, part.encode(), "sha256")
    assert (key.hex(), "host" in names) == (signature, True)
    return access_key, *scope.split("/")[1:3]


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("openai.gpt-5.6-sol", "/openai/v1/responses"),
        ("anthropic.claude-opus-5-5", "/anthropic/v1/messages"),
        ("qwen.qwen3-coder-next", "/v1/chat/completions"),
    ],
)
async def test_bedrock_serves_each_model_at_its_own_path(on, server, model, path):
    async with open_model(on("amazon-bedrock", {"AWS_BEARER_TOKEN_BEDROCK": "k"}, model)) as chosen:
        assert (await sample(chosen)).text == "Hello."
    [seen] = server.requests
    assert (seen.path, seen.headers["authorization"]) == (path, "Bearer k")
    check_body(seen.wire, seen.body)


async def test_a_profile_signs_and_is_read_again_once_it_has_expired(on, server, tmp_path):
    def write_profile(key):
        keys = f"aws_access_key_id={key}\naws_secret_access_key={SECRET}"
        (tmp_path / "aws").write_text(f"[work]\n{keys}\naws_session_token={SESSION}\n")

    write_profile("OLD")
    expired = http_error(403, f"The security token {SESSION} is expired")
    server.script("One.", expired, "Two.", expired, expired)
    env = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws"), "AWS_REGION": "eu-west-1"}
    settings = on("amazon-bedrock", env, "openai.gpt-5.5", aws={"profile": "work"})
    async with open_model(settings) as model:
        await sample(model)
        write_profile("NEW")
        assert (await sample(model)).text == "Two."
        failure = (await sample(model)).ending.message
    assert [signed_by(seen, SECRET)[0] for seen in server.requests[:3]] == ["OLD", "OLD", "NEW"]
    assert signed_by(server.requests[0], SECRET)[1:] == ("eu-west-1", "bedrock-mantle")
    assert server.requests[0].headers["x-amz-security-token"] == SESSION
    assert "your AWS credentials" in failure and SESSION not in failure


@pytest.mark.parametrize(
    ("provider_id", "words"),
    [("amazon-bedrock", "aws configure"), ("google-vertex", "gcloud auth")],
)
async def test_with_no_credentials_the_way_to_get_some_is_named(on, server, provider_id, words):
    async with open_model(on(provider_id, {"AWS_REGION": "us-east-1"}, "m")) as model:
        assert words in (await sample(model)).ending.message
    assert server.requests == []


class TokenEndpoint(QuietHandler):
    def do_POST(self):
        self.server.grants.append(self.rfile.read(int(self.headers["Content-Length"])))
        token = {"access_token": f"token-{len(self.server.grants)}", "expires_in": 3600}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(token).encode())


async def test_a_service_accounts_token_is_kept_until_it_is_refused(on, server, tmp_path):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048).private_bytes(*form, serialization.NoEncryption())
    server.script("One.", http_error(401))
    with LocalServer(TokenEndpoint) as tokens:
        tokens.grants = []
        account = {"type": "service_account", "client_email": "a@p.invalid", "project_id": "p"}
        account |= {"private_key": key.decode(), "token_uri": tokens.origin}
        (tmp_path / "account.json").write_text(json.dumps(account))
        env = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json")}
        async with open_model(on("google-vertex", env, "gemini-3.8-flash")) as model:
            assert [(await sample(model)).text for _ in range(2)] == ["One.", "Hello."]
    assert [seen.headers["authorization"][-1] for seen in server.requests] == list("112")
    assert server.requests[0].path == f"{VERTEX_PATH}/endpoints/openapi/chat/completions"
    assert server.requests[0].body["model"] == "google/gemini-3.8-flash"


async def test_claude_on_vertex_is_asked_where_anthropics_own_client_asks(on, server):
    from anthropic import AnthropicVertex

    name = "claude-haiku-4-5@20251001"
    async with open_model(on("google-vertex", model=name, experimental_bearer_token="t")) as model:
        assert (await sample(model)).text == "Hello."
    options = {"region": "global", "project_id": "p", "access_token": "t", "base_url": server.url}
    with AnthropicVertex(**options) as client:
        hi = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
        list(client.messages.create(model=name, max_tokens=9, messages=hi, stream=True))
    ours, theirs = server.requests
    assert (ours.path, ours.headers["authorization"]) == (theirs.path, "Bearer t")
    assert "model" not in ours.body and ours.body.pop("anthropic_version")
    check_body("anthropic", ours.body | {"model": name})


@pytest.mark.parametrize(
    ("provider_id", "env", "address"),
    [
        ("amazon-bedrock", {"AWS_REGION": "us-west-2"}, "bedrock-mantle.us-west-2.api.aws/v1"),
        ("google-vertex", {"GOOGLE_CLOUD_PROJECT": "p"}, f"aiplatform.googleapis.com{VERTEX_PATH}"),
        (
            "google-vertex",
            {"ANTHROPIC_VERTEX_PROJECT_ID": "p", "CLOUD_ML_REGION": "us-east5"},
            "us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5",
        ),
    ],
)
def test_a_region_gives_the_address_but_does_not_choose_the_cloud(
    tmp_path, provider_id, env, address
):
    settings = settings_with(tmp_path, env)
    assert provider_named(provider_id, settings.config, env).base_url == f"https://{address}"
    assert not has_key(provider_id, settings)


@pytest.mark.parametrize(
    ("env", "aws", "region"),
    [
        ({}, {}, "us-east-2"),
        ({"AWS_PROFILE": "work"}, {}, "eu-west-1"),
        ({"AWS_PROFILE": "other"}, {"profile": "work"}, "eu-west-1"),
        ({"AWS_REGION": "us-west-2"}, {"profile": "work"}, "us-west-2"),
    ],
)
def test_the_profiles_region_is_used_where_no_other_is_named(tmp_path, env, aws, region):
    file = tmp_path / "aws"
    file.write_text(
        "[default]\nregion=us-east-2\n[profile work]\ns3 =\n  a = b\nregion = eu-west-1"
    )
    tables = {"amazon-bedrock": {"aws": aws}}
    settings = settings_with(tmp_path, env | {"AWS_CONFIG_FILE": str(file)}, model_providers=tables)
    provider = provider_for("amazon-bedrock", settings)
    assert provider.aws.region == region and f".{region}." in provider.base_url


@pytest.mark.parametrize("env", [{}, {"AWS_REGION": "a.example/"}])
def test_without_a_usable_region_there_is_no_address(tmp_path, env):
    provider = provider_named("amazon-bedrock", settings_with(tmp_path).config, env)
    with pytest.raises(TriodeError, match="Set AWS_REGION"):
        origin_of("amazon-bedrock", provider)
