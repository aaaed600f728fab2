"""Every method of the protocol, found from the structs that define them."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

import msgspec

from triode.pipeline import protocol
from triode.pipeline.protocol.base import Notification, Request
from triode.pipeline.protocol.questions import ServerRequest

# MERGED pipeline/protocol/catalog: Every method of the protocol, found from the structs that define them.
Kind = TypeVar("Kind", bound=type)


@cache
def client_requests() -> dict[str, type[Request[Any]]]:
    return {m: kind for m, kind in _named(Request).items() if not issubclass(kind, ServerRequest)}


@cache
def server_requests() -> dict[str, type[ServerRequest[Any]]]:
    return _named(ServerRequest)


@cache
def notifications() -> dict[str, type[Notification]]:
    return _named(Notification)


def _named(base: Kind) -> dict[str, Kind]:
    for module in iter_modules(protocol.__path__):
        import_module(f"{protocol.__name__}.{module.name}")
    return {vars(kind)["method"]: kind for kind in _family(base) if "method" in vars(kind)}


def _family(base: Any) -> list[Any]:
    return [base, *(kind for child in base.__subclasses__() for kind in _family(child))]


# MERGED pipeline/protocol/json_schema: The whole protocol as one JSON Schema, made from its structs.
_ID = {"type": ["integer", "string"]}


def protocol_schema() -> dict[str, Any]:
    """`results` gives, by method, the schema of each request's result."""
    requests = {**client_requests(), **server_requests()}
    kinds = [*requests.values(), *notifications().values()]
    kinds += [kind.result_type() for kind in requests.values()]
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
        "results": {method: schemas[requests[method].result_type()] for method in sorted(requests)},
        "$defs": messages | definitions,
    }


def _envelope(method: str, params: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    properties = {**more, "method": {"const": method}, "params": params}
    return {"type": "object", "properties": properties, "required": [*more, "method"]}
