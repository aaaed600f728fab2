"""What all sessions of a process share about providers: pauses, list prices and tokens."""

import hashlib
import logging
import os
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from triode.actors.providers import telemetry
from triode.actors.providers.auth import Tokens
from triode.actors.providers.local import LocalEngines, open_local_engines
from triode.actors.system.faults import start_contained
from triode.actors.system.files import locked, open_private, private_folder, replace_file
from triode.actors.system.interpreter import python_command
from triode.pipeline.config.schema import ModelOverrides
from triode.pipeline.config.settings import Caller
from triode.pipeline.models.clouds import BEDROCK, VERTEX
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.models.facts import Tiers
from triode.pipeline.wire.adapt import safe_name
from triode.pipeline.wire.faults import LONGEST_WAIT

_log = logging.getLogger(__name__)

_PRICE_CACHE_SECONDS = 24 * 3600
_LOOKUP_SECONDS = 60
# The providers whose list prices apply, under their names in the price tables.
VENDORS = {
    **{name: name for name in ("openai", "anthropic", "azure", "openrouter", "deepseek")},
    **{name: name for name in ("mistral", "groq")},
    "gemini": "google",
    "xai": "x-ai",
    BEDROCK: "aws",
    VERTEX: "google",
}


class Providers:
    """The shared state. It is one of the server's services, and outlives every session."""

    def __init__(self, nursery: trio.Nursery, engines: LocalEngines) -> None:
        self.engines = engines
        self.tokens = Tokens()
        # What each server has reported about its models, by provider and base URL.
        self.listings: dict[tuple[str, str], dict[str, ModelOverrides]] = {}
        self.nursery = nursery
        self._cool_downs: dict[tuple[str, str | None], CoolDown | SharedCoolDown] = {}
        self._prices: dict[tuple[str, str], ListPrice] = {}

    def cool_down(self, endpoint: Endpoint, caller: Caller) -> "CoolDown | SharedCoolDown":
        fresh = SharedCoolDown(caller.home, endpoint) if caller.shares_pauses else CoolDown()
        return self._cool_downs.setdefault((endpoint.provider.base_url, endpoint.key), fresh)

    def list_price(self, home: Path, model: str, vendor: str) -> "ListPrice":
        if (model, vendor) not in self._prices:
            self._prices[model, vendor] = ListPrice(self.nursery, home, model, vendor)
        return self._prices[model, vendor]


@asynccontextmanager
async def open_providers() -> AsyncIterator[Providers]:
    try:
        async with open_local_engines() as engines, trio.open_nursery() as nursery:
            yield Providers(nursery, engines)
            nursery.cancel_scope.cancel()
    finally:
        await telemetry.flush()


class CoolDown:
    """When one session is told to wait, the others on that account wait too."""

    def __init__(self) -> None:
        self._until = -float("inf")

    def extend(self, seconds: float) -> None:
        self._until = max(self._until, trio.current_time() + seconds)

    @property
    def remaining(self) -> float:
        return max(0.0, self._until - trio.current_time())


class SharedCoolDown:
    """A `CoolDown` that also holds for other processes with the same home.

    The pause ends at a file's modification time, so checking costs one `stat`. Machines share only
    the wall clock, so that is read once for each pause, when it is first seen.
    """

    def __init__(self, home: Path, endpoint: Endpoint) -> None:
        account = repr((endpoint.provider.base_url, endpoint.key)).encode()
        self._file = home / "pauses" / hashlib.sha256(account).hexdigest()[:16]
        self._seen = self._ends = 0.0

    def extend(self, seconds: float) -> None:
        # If the home cannot be written, the pause still holds for this process.
        with suppress(OSError), locked(self._file):
            if seconds > self.remaining:
                open_private(self._file, "ab").close()
                os.utime(self._file, (0, time.time() + seconds))
        self._ends = max(self._ends, time.monotonic() + seconds)

    @property
    def remaining(self) -> float:
        with suppress(OSError):
            if (mtime := self._file.stat().st_mtime) != self._seen:
                self._seen, seconds = mtime, mtime - time.time()
                if seconds <= LONGEST_WAIT:  # A longer one means that the clock was changed.
                    self._ends = max(self._ends, time.monotonic() + seconds)
        return max(self._ends - time.monotonic(), 0)


class ListPrice:
    """A model's list price, looked up offline and cached in the home for a day.

    `tiers` may be empty until `ready` is set, and stays so for a model that the tables lack.
    """

    def __init__(self, nursery: trio.Nursery, home: Path, model: str, vendor: str) -> None:
        self.tiers: Tiers = ()
        self.ready = trio.Event()
        self._path = home / "cache" / "prices-v1" / f"{safe_name(f'{vendor}-{model}', 100)}.json"
        with suppress(OSError, ValueError):
            self.tiers = msgspec.json.decode(self._path.read_bytes(), type=Tiers)
            if time.time() - self._path.stat().st_mtime < _PRICE_CACHE_SECONDS:
                self.ready.set()
        if not self.ready.is_set():
            start_contained(nursery, "Looking up a price", partial(self._look_up, model, vendor))

    async def _look_up(self, model: str, vendor: str) -> None:
        command = python_command("triode.actors.providers.price_lookup", model, vendor)
        try:
            with trio.fail_after(_LOOKUP_SECONDS):
                done = await trio.run_process(
                    command, capture_stdout=True, capture_stderr=True, cwd="/"
                )
            self.tiers = msgspec.json.decode(done.stdout, type=Tiers)
            private_folder(self._path.parent)
            replace_file(self._path, done.stdout)
        except (OSError, ValueError, subprocess.CalledProcessError, trio.TooSlowError) as error:
            _log.warning("Cannot look up the price of %s: %s", model, error)
        finally:
            self.ready.set()
