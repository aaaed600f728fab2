import json
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from triode.pipeline import protocol
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import InternalError, TriodeError
from triode.pipeline.json_text import MAX_DEPTH
from triode.pipeline.protocol import catalog, jsonrpc, requests
from triode.pipeline.protocol.address import WebAddress, parse_address
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.catalog import protocol_schema
from triode.pipeline.protocol.handshake import caller_from, caller_info
from triode.pipeline.protocol.notifications import ThreadWarning

KEYS = st.sampled_from(["id", "method", "params", "threadId", "input", "type", "text", "cwd"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@given(st.binary(max_size=30) | VALUES.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_are_a_message_or_a_refusal_that_can_be_sent(data):
    try:
        assert isinstance(jsonrpc.parse(data), jsonrpc.Envelope)
    except jsonrpc.Unreadable as error:
        assert json.loads(jsonrpc.failure(error.id, error))["error"]["code"] in (-32700, -32600)


@given(st.sampled_from(sorted(catalog.client_requests())), VALUES)
def test_any_params_are_a_request_that_survives_the_wire_or_a_refusal(method, params):
    kind = catalog.client_requests()[method]
    with suppress(ProtocolError):
        request = jsonrpc.typed(params, kind)
        assert jsonrpc.parse(jsonrpc.request(1, request)).params == json.loads(
            msgspec.json.encode(request)
        )


def test_null_means_unset_except_where_it_is_data():
    schema = {"const": None, "enum": [None]}
    policy = {"type": "workspaceWrite", "writableRoots": None}
    given = {"threadId": "t", "input": [], "model": None, "outputSchema": schema}
    turn = jsonrpc.typed(given | {"sandboxPolicy": policy}, requests.TurnStart)
    assert (turn.output_schema, turn.sandbox_policy.writable_roots) == (schema, ())
    assert jsonrpc.typed(None, requests.ThreadList) == requests.ThreadList()


def test_half_an_emoji_costs_only_itself_in_both_directions():
    assert jsonrpc.parse(rb'{"params": "a\ud83d \ud83d\ude00"}').params == "a? 😀"
    told = jsonrpc.notification(ThreadWarning("t", "caf\udce9 😀"))
    assert json.loads(told)["params"]["message"] == "caf? 😀"


def test_the_limits_are_exact_and_the_refusal_keeps_the_id(monkeypatch):
    def nested(depth):
        return b'{"jsonrpc":"2.0","id":"a-1","params":%s%s}' % (b"[" * depth, b"]" * depth)

    assert jsonrpc.parse(nested(MAX_DEPTH - 1)).id == "a-1"
    with pytest.raises(jsonrpc.Unreadable, match="128 deep") as deep:
        jsonrpc.parse(nested(MAX_DEPTH))
    monkeypatch.setattr(jsonrpc, "MAX_MESSAGE_BYTES", 2**20)
    with pytest.raises(jsonrpc.Unreadable, match="1 MiB") as large:
        jsonrpc.parse(nested(1) + b" " * 2**20)
    assert deep.value.id == large.value.id == "a-1"


@pytest.mark.parametrize(
    ("error", "code"), [(TriodeError("no"), -32600), (InternalError("oops"), -32603)]
)
def test_a_failure_says_whose_fault_it_is(error, code):
    with pytest.raises(ProtocolError, match=str(error)) as raised:
        jsonrpc.parse(jsonrpc.failure(1, error)).outcome(str)
    assert raised.value.code == code


def test_the_schema_is_valid_and_names_every_method():
    Draft202012Validator.check_schema(schema := protocol_schema())
    assert set(schema["results"]) == {*catalog.client_requests(), *catalog.server_requests()}
    # Two structs of one name would be told apart by their modules, which code generators mangle.
    assert [name for name in schema["$defs"] if "." in name] == []
    assert not Draft202012Validator(schema).is_valid(
        {"id": 1, "method": "thread/read", "params": {}}
    )


def test_every_message_can_be_decoded_by_a_client():
    asked = [*catalog.client_requests().values(), *catalog.server_requests().values()]
    for kind in (*asked, *catalog.notifications().values(), *(k.result_type() for k in asked)):
        assert msgspec.json.Decoder(kind).type == kind


def test_only_the_daemon_is_given_the_environment(tmp_path):
    server = Caller(cwd=Path("/"), env={"KEY": "theirs"}, overrides={"a": 1}, profile="theirs")
    local = Caller(cwd=tmp_path, env={"ODD": "\udcff=\n"}, overrides={"b": 2})
    far = msgspec.structs.replace(local, server="unix:///forwarded")

    assert caller_from(caller_info(local, True), server) == local
    assert caller_info(far, True).environment is None
    assert caller_from(caller_info(far, True), server).overrides == {"a": 1, "b": 2}


def test_addresses():
    assert parse_address("unix://", Path("/h")) == Path("/h/server/socket")
    assert parse_address("ws://[::1]:9", Path("/h")) == WebAddress("::1", 9, tls=False)
    assert parse_address("wss://box/a", Path("/h")) == WebAddress("box", 443, True, "/a")
    for bad in ("box:1", "http://localhost", "ws://localhost:x", "ws://:1", "wss://me:pw@box"):
        with pytest.raises(TriodeError, match="is not an address"):
            parse_address(bad, Path("/h"))


def test_the_catalog_misses_no_message_of_any_module():
    defined = [
        kind
        for found in iter_modules(protocol.__path__)
        for kind in vars(import_module(f"{protocol.__name__}.{found.name}")).values()
        if isinstance(kind, type) and isinstance(vars(kind).get("method"), str)
    ]
    tables = catalog.client_requests(), catalog.server_requests(), catalog.notifications()
    assert {kind for table in tables for kind in table.values()} == set(defined)
