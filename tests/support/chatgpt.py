"""OpenAI's authorization server and the ChatGPT plan's API, as strict as their guide."""

import json
import time
from base64 import urlsafe_b64encode
from functools import cache
from hashlib import sha256
from secrets import token_urlsafe
from urllib.parse import parse_qsl, urlencode, urlsplit
from uuid import UUID

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.model import http_error
from tests.support.web import LocalServer, QuietHandler

SCOPE = "openid profile email offline_access resource.invoke chatgpt.tokens.use.direct"
RESOURCE = "https://api.openai.com/v1"
_UNSUPPORTED = """
    background conversation max_output_tokens max_tool_calls metadata moderation multi_agent prompt
    prompt_cache_retention safety_identifier temperature top_logprobs top_p truncation user
    previous_response_id
""".split()  # noqa: SIM905


@cache
def signing_key(_name="published"):
    return rsa.generate_private_key(65537, 2048)


def visit(url):
    return httpx.get(url, trust_env=False)


class ChatGpt(LocalServer):
    """A refresh token works once, and a second use ends the sign-in."""

    def __init__(self, model):
        super().__init__(_Handler)
        self.model = model
        model.pages["/v1/models"] = {
            "models": [
                {"slug": "gpt-hidden", "visibility": "hide"},
                {"slug": "gpt-6.2-sol", "visibility": "list"},
                {"slug": "gpt-5.5", "visibility": "list"},
            ]
        }
        # What the next sign-in or renewal will give. A test changes these.
        self.claims, self.key, self.scope, self.lifetime = {}, signing_key(), SCOPE, 3600
        self.failures = []  # Statuses and bodies to answer with first.
        self.before_renewal = lambda: None
        self.authorizations, self.clients, self.revoked, self.renewals = [], [], [], 0
        self.access_token = self.refresh_token = None
        self._codes = {}

    @property
    def config(self):
        return (
            f'[model_providers.chatgpt]\nbase_url = "{self.model.url}"\nissuer = "{self.origin}"\n'
        )

    def approve(self, url):
        """The user signs in at `url`. Returns the address that their browser is sent to."""
        assert url.startswith(f"{self.origin}/api/accounts/authorize?")
        self.authorizations.append(asked := dict(parse_qsl(urlsplit(url).query)))
        back = urlsplit(asked["redirect_uri"])
        assert (back.scheme, back.hostname, back.path) == ("http", "127.0.0.1", "/auth/callback")
        assert (asked["response_type"], asked["code_challenge_method"]) == ("code", "S256")
        assert (asked["scope"], asked["resource"]) == (SCOPE, RESOURCE)
        assert UUID(asked["ext_agent_host_id"]).urn == asked["ext_agent_host_id"]
        answer = {"code": token_urlsafe(), "state": asked["state"]}
        if asked["client_id"] == "dynamic_agent_client":
            assert asked["agent_name_hint"] == "triode"
            self.clients.append(f"oaiapp_{len(self.clients)}")
            answer["client_id"] = self.clients[-1]
        else:
            assert asked["client_id"] in self.clients and "agent_name_hint" not in asked
        self._codes[answer["code"]] = asked | answer
        return f"{asked['redirect_uri']}?{urlencode(answer)}"

    def serving(self, reply):
        """A reply for the scripted model, given only to a request that the plan allows."""

        def checked(seen):
            body, kinds = seen.body, {tool["type"] for tool in seen.body.get("tools", ())}
            if seen.headers.get("authorization") != f"Bearer {self.access_token}":
                return http_error(401, "Unknown token.", "subscription_sharing_invalid_user")
            is_stateless = body["stream"] and body["store"] is False
            calls = [item for item in body["input"] if item["type"].endswith("_call")]
            is_grouped = kinds <= {"namespace", "web_search"} and all(
                "namespace" in c for c in calls
            )
            if body.keys() & set(_UNSUPPORTED) or not (is_stateless and is_grouped):
                return http_error(400, "Refused.", "subscription_sharing_unsupported_capability")
            return reply(seen) if callable(reply) else reply

        return checked

    def exchange(self, form):
        asked = self._codes.pop(form.pop("code"))
        proof = urlsafe_b64encode(sha256(form.pop("code_verifier").encode()).digest())
        assert proof.decode().rstrip("=") == asked["code_challenge"]
        assert form == {name: asked[name] for name in ("client_id", "redirect_uri", "resource")}
        claims = {"iss": self.origin, "aud": asked["client_id"], "nonce": asked["nonce"]}
        claims |= {"sub": "user-1", "email": "me@example.com", "exp": time.time() + 60}
        id_token = jwt.encode(claims | self.claims, self.key, "RS256", {"kid": "key-1"})
        return 200, self._new_tokens() | {"id_token": id_token}

    def renew(self, form):
        self.before_renewal()
        if form.pop("refresh_token") != self.refresh_token:
            self.access_token = self.refresh_token = None
            return 401, {"error": {"code": "refresh_token_reused", "message": "Used before."}}
        assert form == {"client_id": self.clients[-1], "resource": RESOURCE}
        self.renewals += 1
        return 200, self._new_tokens()

    def _new_tokens(self):
        self.access_token, self.refresh_token = token_urlsafe(), token_urlsafe()
        tokens = {"access_token": self.access_token, "refresh_token": self.refresh_token}
        return tokens | {"token_type": "Bearer", "scope": self.scope, "expires_in": self.lifetime}


class _Handler(QuietHandler):
    def do_GET(self):
        assert self.path == "/.well-known/jwks.json"
        key = jwt.algorithms.RSAAlgorithm.to_jwk(signing_key().public_key(), as_dict=True)
        self.answer(200, {"keys": [key | {"kid": "key-1"}]})

    def do_POST(self):
        assert self.headers["Content-Type"] == "application/x-www-form-urlencoded"
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        server = self.server
        if server.failures:
            self.answer(*server.failures.pop(0))
        elif self.path == "/api/accounts/oauth/revoke":
            assert (
                form["token_type_hint"] == "refresh_token" and form["client_id"] in server.clients
            )
            server.revoked.append(form["token"])
            self.answer(200, None)
        else:
            assert self.path == "/api/accounts/oauth/token"
            grants = {"authorization_code": server.exchange, "refresh_token": server.renew}
            self.answer(*grants[form.pop("grant_type")](form))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")
