"""Tells the model of plan mode and its personality. `within_mode` is what enforces plan mode."""

from typing import TYPE_CHECKING

import trio

from triode.actors.extensions.base import Extension, PromptContribution
from triode.pipeline.config.settings import Settings
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.context import mode_layer

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources


class Modes(Extension):
    async def offer(self, settings: Settings, permissions: Permissions) -> PromptContribution:
        return PromptContribution({"mode": mode_layer(settings.config)})


def wanted(settings: Settings) -> bool:
    return bool(mode_layer(settings.config))


def create(around: "SessionResources", nursery: trio.Nursery) -> Extension:
    return Modes()
