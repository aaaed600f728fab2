"""Tokens from a provider's `auth.command`, shared by all sessions."""

import math
import subprocess
from collections import defaultdict

import trio

from triode.actors.config.load import find_project
from triode.actors.sandbox.programs import outside_environment
from triode.pipeline.config.providers import AuthCommand
from triode.pipeline.config.settings import Launch
from triode.pipeline.errors import TriodeError

# A token depends on the caller's environment as much as on the command.
_Source = tuple[AuthCommand, frozenset[tuple[str, str]]]


class Tokens:
    def __init__(self) -> None:
        self._fresh: dict[_Source, tuple[str, float]] = {}
        self._running: dict[_Source, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, auth: AuthCommand, launch: Launch, refused: str | None = None) -> str:
        """Runs the command if the last token is too old, or is the one that was refused."""
        source = auth, frozenset(launch.env.items())
        async with self._running[source]:
            token, expires = self._fresh.get(source, ("", -math.inf))
            if token == refused or trio.current_time() >= expires:
                token = await _run(auth, launch)
                lifetime = auth.refresh_interval_ms / 1000 or math.inf
                self._fresh[source] = token, trio.current_time() + lifetime
            return token


async def _run(auth: AuthCommand, launch: Launch) -> str:
    name = f"The provider's auth.command ({auth.command})"
    try:
        with trio.fail_after(auth.timeout_ms / 1000):
            done = await trio.run_process(
                [auth.command, *auth.args],
                capture_stdout=True,
                capture_stderr=True,
                # Never the workspace, whose files the model can write.
                cwd=auth.cwd or launch.user_home,
                env=outside_environment(find_project(launch)),
            )
    except OSError as error:
        raise TriodeError(f"{name} could not start: {error}.") from None
    except trio.TooSlowError:
        raise TriodeError(f"{name} took more than {auth.timeout_ms} ms.") from None
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()[-500:]
        raise TriodeError(f"{name} exited with status {error.returncode}. {said}".strip()) from None
    if token := done.stdout.decode(errors="replace").strip():
        return token
    raise TriodeError(f"{name} printed no token.")
