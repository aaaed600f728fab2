"""Sub-agents. Until the first is spawned, only their tools and roles are loaded."""

from typing import TYPE_CHECKING

import trio

from triode.actors.extensions.base import Extension
from triode.actors.subagents.tools import Agents
from triode.pipeline.config.settings import Settings

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources


def wanted(settings: Settings) -> bool:
    return True


def create(around: "SessionResources", nursery: trio.Nursery) -> Extension:
    return Agents(around)
