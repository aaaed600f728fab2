"""The extensions that one session has in use."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import TYPE_CHECKING

import trio

from triode.actors import extensions
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.system.faults import contained
from triode.pipeline.config.settings import Settings
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.context import room_beside
from triode.pipeline.sampling import ToolSpec

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources


@cache
def _packages() -> list[ModuleType]:
    found = (module.name for module in iter_modules(extensions.__path__) if module.ispkg)
    return [import_module(f"{extensions.__name__}.{name}") for name in found]


class Extensions:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._active: dict[str, Extension] = {}

    def __iter__(self) -> Iterator[Extension]:
        return iter([extension for _, extension in sorted(self._active.items())])

    async def offer(
        self, around: "SessionResources", settings: Settings, permissions: Permissions
    ) -> PromptContribution:
        """Starts those that the settings now want, and gathers what all of them offer."""
        for package in _packages():
            if package.__name__ not in self._active and package.wanted(settings):
                self._active[package.__name__] = package.create(around, self._nursery)
        offers = [await extension.offer(settings, permissions) for extension in self]
        layers = {topic: text for offer in offers for topic, text in offer.layers.items()}
        for extension in self:
            layers |= extension.catalogue(room_beside(layers))
        return PromptContribution(
            layers, tuple(warning for offer in offers for warning in offer.warnings)
        )

    def listed(self, offer: PromptContribution) -> tuple[ToolSpec, ...]:
        specs = (spec for each in self for spec in each.listed(room_beside(offer.layers)))
        return tuple(sorted(specs, key=lambda spec: spec.name))


@asynccontextmanager
async def open_extensions() -> AsyncIterator[Extensions]:
    async with trio.open_nursery() as nursery:
        active = Extensions(nursery)
        try:
            yield active
        finally:
            with trio.CancelScope(shield=True):
                for extension in active:
                    async with contained("Closing an extension"):
                        await extension.close()
            nursery.cancel_scope.cancel()
