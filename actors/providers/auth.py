"""How a request shows the provider who sent it: by a fixed key, or a token that is renewed."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Struct

from triode.actors.config.load import find_project
from triode.actors.system.programs import outside_environment
from triode.pipeline.config.schema import AuthCommand
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.endpoint import Endpoint

# Returns a valid token. Its argument is the token that the server has just refused, if any.
TokenSource = Callable[[str | None], Awaitable[str]]
# A token depends on the caller's environment as much as on the command.
_Source = tuple[AuthCommand, frozenset[tuple[str, str]]]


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
        """Called once for a request that got a 401. True if the next try may send something new."""
        return False


class RenewedToken(Authentication):
    """Asks a `TokenSource` before each request."""

    def __init__(self, endpoint: Endpoint, source: TokenSource) -> None:
        super().__init__(endpoint)
        self._source = source
        self._refused: str | None = None

    async def headers(self, request: Outgoing) -> dict[str, str]:
        self.key = await self._source(self._refused)
        self._refused = None
        return await super().headers(request)

    def renew(self) -> bool:
        self._refused = self.key
        return True


def authentication_for(endpoint: Endpoint, caller: Caller, tokens: "Tokens") -> Authentication:
    if command := endpoint.provider.auth:
        return RenewedToken(endpoint, partial(tokens.get, command, caller))
    return Authentication(endpoint)


class Tokens:
    """Caches the tokens that providers' `auth.command`s print."""

    def __init__(self) -> None:
        self._cached: dict[_Source, tuple[str, float]] = {}
        self._locks: dict[_Source, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, auth: AuthCommand, caller: Caller, refused: str | None = None) -> str:
        """Runs the command if the last token is too old, or is the one that was refused."""
        source = auth, frozenset(caller.env.items())
        async with self._locks[source]:
            token, expires = self._cached.get(source, ("", -math.inf))
            if token == refused or trio.current_time() >= expires:
                token = await _run_auth_command(auth, caller)
                lifetime = auth.refresh_interval_ms / 1000 or math.inf
                self._cached[source] = token, trio.current_time() + lifetime
            return token


async def _run_auth_command(auth: AuthCommand, caller: Caller) -> str:
    name = f"The provider's auth.command ({auth.command})"
    try:
        with trio.fail_after(auth.timeout_ms / 1000):
            done = await trio.run_process(
                [auth.command, *auth.args],
                capture_stdout=True,
                capture_stderr=True,
                # Never the workspace, whose files the model can write.
                cwd=auth.cwd or caller.user_home,
                env=outside_environment(find_project(caller)),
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
