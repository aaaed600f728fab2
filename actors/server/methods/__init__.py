"""The handlers of the protocol's requests, in one module for each subject.

Each module ends with `HANDLERS`, its table from request type to handler. A `SessionRequest` is in
none of them, since the session of its thread answers it.
"""

from collections.abc import Iterator
from typing import Any

from triode.actors.server.connection import Handler, Handlers
from triode.pipeline.protocol.base import ProtocolError, Request


def handler_for(request: Request[Any]) -> Handler:
    for table in handler_tables():
        if handler := table.get(type(request)):
            return handler
    raise ProtocolError(f"unknown method {request.method}")


def import_all_handlers() -> None:
    """For a long-lived server, so that no client has to wait for an import."""
    list(handler_tables())


def handler_tables() -> Iterator[Handlers]:
    """Imports modules only as their tables are reached. Taking turns needs just the first two."""
    from triode.actors.server.methods import lifecycle, opening

    yield from (lifecycle.HANDLERS, opening.HANDLERS)

    from triode.actors.server.methods import settings, threads

    yield from (settings.HANDLERS, threads.HANDLERS)

    from triode.actors.server.methods import account, commands, extensions, mcp

    yield from (account.HANDLERS, commands.HANDLERS, extensions.HANDLERS, mcp.HANDLERS)

    from triode.actors.server.methods import diffs

    yield diffs.HANDLERS

    from triode.actors.server.methods import worktrees

    yield worktrees.HANDLERS

    from triode.actors.server.methods import best_of

    yield best_of.HANDLERS
