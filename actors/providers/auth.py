"""How a request shows the provider who sent it: by a key, a renewed token or a signature."""

import json
import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.config.load import find_project
from triode.actors.system.interpreter import python_command
from triode.actors.system.programs import folders_on_path, outside_environment, which
from triode.pipeline.config.schema import AuthCommand
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.endpoint import Endpoint

# Returns a valid token. Its argument is the token that the server has just refused, if any.
TokenSource = Callable[[str | None], Awaitable[str]]
# A token depends on the caller's environment as much as on the command.
_Source = tuple[AuthCommand, frozenset[tuple[str, str]]]
# botocore gives out credentials that last at least ten more minutes, and Google's last an hour.
_CLOUD_REFRESH_MS = {"bedrock": 9 * 60_000, "vertex": 45 * 60_000}


class Outgoing(Struct, frozen=True):
    """A request that is about to be sent. Without a body it is a GET."""

    url: str
    body: bytes | None = None


class Authentication:
    """The step before each request of one connection. This base class sends a fixed key."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        # The secret that was last sent, which is kept out of errors, traces and tool results.
        self.key = endpoint.key

    async def headers(self, request: Outgoing) -> dict[str, str]:
        """The provider's headers for this request. Raises `TriodeError` if it has no credential."""
        return self.endpoint.headers(self.key)

    def renew(self) -> bool:
        """Called once for a request whose credential was refused. True if a new one may follow."""
        return False


class RenewedToken(Authentication):
    """Asks a `TokenSource` before each request."""

    def __init__(self, endpoint: Endpoint, source: TokenSource) -> None:
        super().__init__(endpoint)
        self._source = source
        self._token: str | None = None
        self._refused: str | None = None

    async def headers(self, request: Outgoing) -> dict[str, str]:
        self.key = await self._valid_token()
        return await super().headers(request)

    def renew(self) -> bool:
        self._refused = self._token
        return True

    async def _valid_token(self) -> str:
        self._token, self._refused = await self._source(self._refused), None
        return self._token


class AwsSignature(RenewedToken):
    """Signs each request with Signature Version 4. Its token is the credentials, as JSON."""

    async def headers(self, request: Outgoing) -> dict[str, str]:
        provider = self.endpoint.provider
        if not (region := provider.aws and provider.aws.region):
            raise TriodeError(f"{provider.name} needs a region. Set AWS_REGION or its aws.region.")
        keys = json.loads(await self._valid_token())
        self.key = keys[-1]  # Of the secrets, only the session token is sent.
        # The import and the hash of a long history would hold up other sessions.
        signed = await trio.to_thread.run_sync(self._sign, request, region, keys)
        return self.endpoint.headers(None) | signed

    def _sign(self, request: Outgoing, region: str, keys: list[str]) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        hashed = {"x-amz-content-sha256": sha256(request.body or b"").hexdigest()}
        signed = AWSRequest("GET" if request.body is None else "POST", request.url, hashed)
        is_runtime = self.endpoint.host.startswith("bedrock-runtime")
        service = "bedrock" if is_runtime else "bedrock-mantle"
        SigV4Auth(Credentials(*keys), service, region).add_auth(signed)
        return {name.lower(): value for name, value in signed.headers.items()}


def authentication_for(
    endpoint: Endpoint, caller: Caller, tokens: "Tokens", nursery: trio.Nursery
) -> Authentication:
    provider = endpoint.provider

    def from_cloud(label: str, extra: str, *arguments: str) -> TokenSource:
        program, *args = python_command(f"{__package__}.cloud_credentials", extra, *arguments)
        refresh = _CLOUD_REFRESH_MS[extra]
        command = AuthCommand(command=program, args=tuple(args), refresh_interval_ms=refresh)
        return partial(tokens.get, f"The search for {label} credentials", command, caller)

    if provider.issuer:
        from triode.actors.providers.chatgpt.tokens import access_token

        return RenewedToken(endpoint, partial(access_token, nursery, provider, caller))
    if command := provider.auth:
        label = f"The provider's auth.command ({command.command})"
        return RenewedToken(endpoint, partial(tokens.get, label, command, caller))
    if provider.aws and not endpoint.key:
        return AwsSignature(endpoint, from_cloud("AWS", "bedrock", provider.aws.profile or ""))
    if provider.google and not endpoint.key:
        return RenewedToken(endpoint, from_cloud("Google Cloud", "vertex"))
    return Authentication(endpoint)


class Tokens:
    """Caches the tokens that commands print, such as a provider's `auth.command`."""

    def __init__(self) -> None:
        self._cached: dict[_Source, tuple[str, float]] = {}
        self._locks: dict[_Source, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, label: str, auth: AuthCommand, caller: Caller, refused: str | None) -> str:
        """Runs the command if the last token is too old, or is the one that was refused."""
        source = auth, frozenset(caller.env.items())
        async with self._locks[source]:
            token, expires = self._cached.get(source, ("", -math.inf))
            if token == refused or trio.current_time() >= expires:
                token = await _run_auth_command(label, auth, caller)
                lifetime = auth.refresh_interval_ms / 1000 or math.inf
                self._cached[source] = token, trio.current_time() + lifetime
            return token


async def _run_auth_command(name: str, auth: AuthCommand, caller: Caller) -> str:
    # Never the workspace, whose files the model can write.
    cwd, env = Path(auth.cwd or caller.user_home), outside_environment(find_project(caller))
    program = auth.command
    if sys.platform == "win32":  # It would look in this process's folder first.
        program = which(program, folders_on_path(env), cwd) or str(cwd / program)
    try:
        with trio.fail_after(auth.timeout_ms / 1000):
            done = await trio.run_process(
                [program, *auth.args], capture_stdout=True, capture_stderr=True, cwd=cwd, env=env
            )
    except OSError as error:
        raise TriodeError(f"{name} could not start: {error}.") from None
    except trio.TooSlowError:
        raise TriodeError(f"{name} took more than {auth.timeout_ms} ms.") from None
    except subprocess.CalledProcessError as error:
        errors = error.stderr.decode(errors="replace").strip()[-500:]
        raise TriodeError(
            f"{name} exited with status {error.returncode}. {errors}".strip()
        ) from None
    if token := done.stdout.decode(errors="replace").strip():
        return token
    raise TriodeError(f"{name} printed no token.")
