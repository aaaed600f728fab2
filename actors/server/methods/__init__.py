"""The handlers of the protocol's requests, in one module for each subject.

Each module ends with `HANDLERS`, its table from request type to handler. A `SessionRequest` is in
none of them, since the session of its thread answers it.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from triode.actors.server.connection import Handler, Handlers
from triode.pipeline.protocol.base import ProtocolError, Request

# Those that are needed most come first. Taking turns needs just the first two.
_MODULES = (
    *("lifecycle", "opening", "settings", "threads", "account", "commands", "extensions", "mcp"),
    *("files", "apps", "config", "diffs", "worktrees", "best_of", "batches"),
    *("commits", "labels", "providers", "plugins", "importing", "voice", "environments"),
)


def handler_for(request: Request[Any]) -> Handler:
    for table in handler_tables():
        if handler := table.get(type(request)):
            return handler
    raise ProtocolError(f"unknown method {request.method}")


def import_all_handlers() -> None:
    """For a long-lived server, so that no client has to wait for an import."""
    list(handler_tables())


def handler_tables() -> Iterator[Handlers]:
    """Imports modules only as their tables are reached."""
    return (import_module(f"{__name__}.{name}").HANDLERS for name in _MODULES)
