"""Every method of the protocol by name, and the whole protocol as one JSON Schema."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec

from triode.pipeline.protocol import (
    account,
    apps,
    batches,
    best_of,
    commands,
    diffs,
    environments,
    extensions,
    files,
    goals,
    handshake,
    importing,
    labels,
    plugins,
    providers,
    questions,
    queue,
    requests,
    settings,
    voice,
    worktrees,
)
from triode.pipeline.protocol import notifications as notification_messages
from triode.pipeline.protocol.base import Notification, Request
from triode.pipeline.protocol.questions import ServerRequest

# The modules that define messages. A struct in one of them that sets `method` is in the protocol.
MODULES = (
    account,
    apps,
    batches,
    best_of,
    commands,
    diffs,
    environments,
    extensions,
    files,
    goals,
    handshake,
    importing,
    labels,
    notification_messages,
    plugins,
    providers,
    questions,
    queue,
    requests,
    settings,
    voice,
    worktrees,
)

Kind = TypeVar("Kind", bound=type)


_ID = {"type": ["integer", "string"]}


@cache
def client_requests() -> dict[str, type[Request[Any]]]:
    return {
        m: kind for m, kind in _by_method(Request).items() if not issubclass(kind, ServerRequest)
    }


@cache
def server_requests() -> dict[str, type[ServerRequest[Any]]]:
    return _by_method(ServerRequest)


@cache
def notifications() -> dict[str, type[Notification]]:
    return _by_method(Notification)


def protocol_schema() -> dict[str, Any]:
    """`results` gives, by method, the schema of each request's result."""
    all_requests = {**client_requests(), **server_requests()}
    kinds = [*all_requests.values(), *notifications().values()]
    kinds += [kind.result_type() for kind in all_requests.values()]
    references, definitions = msgspec.json.schema_components(kinds)
    schemas = dict(zip(kinds, references, strict=True))

    def envelopes(table: Mapping[str, type], **more: Any) -> dict[str, Any]:
        return {"oneOf": [_envelope(m, schemas[table[m]], more) for m in sorted(table)]}

    messages = {
        "ClientRequest": envelopes(client_requests(), id=_ID),
        "ServerRequest": envelopes(server_requests(), id=_ID),
        "ServerNotification": envelopes(notifications()),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "The app-server protocol of triode",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in messages],
        "results": {
            method: schemas[all_requests[method].result_type()] for method in sorted(all_requests)
        },
        "$defs": messages | definitions,
    }


def _by_method(base: Kind) -> dict[str, Kind]:
    members = (member for module in MODULES for member in vars(module).values())
    kinds: list[Any] = [m for m in members if isinstance(m, type) and issubclass(m, base)]
    return {kind.method: kind for kind in kinds if "method" in vars(kind)}


def _envelope(method: str, params: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    properties = {**more, "method": {"const": method}, "params": params}
    return {"type": "object", "properties": properties, "required": [*more, "method"]}
