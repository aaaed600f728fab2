"""The MCP client.

pool            the servers of all sessions; each stops with the last one that uses it
└─ server       keeps one running, outside every turn
   └─ link      one connection, on the official SDK, which is imported in a thread
extension       one session's leases on servers, and their tools
"""

from typing import TYPE_CHECKING

import trio

from triode.pipeline.config.settings import Settings

if TYPE_CHECKING:
    from triode.actors.extensions.base import Extension
    from triode.actors.turn.resources import SessionResources


def wanted(settings: Settings) -> bool:
    return any(server.enabled for server in settings.config.mcp_servers.values())


def create(around: "SessionResources", nursery: trio.Nursery) -> "Extension":
    from triode.actors.extensions.mcp.extension import Mcp

    return Mcp(around, nursery)
