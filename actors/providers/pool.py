"""What all sessions of a process share about providers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from triode.actors import telemetry
from triode.actors.providers.local import LocalEngines, open_local_engines
from triode.actors.providers.pauses import SharedCoolDown
from triode.actors.providers.prices import ListPrice
from triode.actors.providers.tokens import Tokens
from triode.pipeline.config.providers import ModelOverrides
from triode.pipeline.config.settings import Launch
from triode.pipeline.models.endpoint import Endpoint


class CoolDown:
    """When one session is told to wait, the others on that account wait too."""

    def __init__(self) -> None:
        self._until = -float("inf")

    def extend(self, seconds: float) -> None:
        self._until = max(self._until, trio.current_time() + seconds)

    @property
    def remaining(self) -> float:
        return max(0.0, self._until - trio.current_time())


class Providers:
    def __init__(self, nursery: trio.Nursery, engines: LocalEngines) -> None:
        self.engines = engines
        self.tokens = Tokens()
        # What each server has told of its models, by base URL.
        self.listings: dict[str, dict[str, ModelOverrides]] = {}
        self.nursery = nursery
        self._cool_downs: dict[tuple[str, str | None], CoolDown | SharedCoolDown] = {}
        self._prices: dict[tuple[str, str], ListPrice] = {}

    def cool_down(self, endpoint: Endpoint, launch: Launch) -> CoolDown | SharedCoolDown:
        fresh = SharedCoolDown(launch.home, endpoint) if launch.shares_pauses else CoolDown()
        return self._cool_downs.setdefault((endpoint.provider.base_url, endpoint.key), fresh)

    def list_price(self, home: Path, model: str, vendor: str) -> ListPrice:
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
