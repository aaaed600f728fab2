"""Pure judgements: nothing here connects to anything."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.config.schema import Network
from triode.pipeline.hosts import Hosts, is_local_name
from triode.pipeline.sandbox.proxy_requests import BadRequest, parse_request


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("Example.com:443", ["example.com", "EXAMPLE.com."], ["a.example.com", "example.com.evil"]),
        ("*.example.com", ["a.example.com", "a.b.example.com"], ["example.com", "anexample.com"]),
        ("**.example.com", ["example.com", "a.example.com"], ["anexample.com"]),
        ("10.0.0.0/8", ["10.1.2.3", "::ffff:10.1.2.3"], ["11.0.0.1", "10.example.com"]),
        ("[::1]", ["::1", "0:0::1", "[::1]:80"], ["::2"]),
    ],
)
def test_patterns(pattern, matched, unmatched):
    Network(allow=(pattern,))
    assert {Hosts(allow=(pattern,)).judge(host) for host in matched} == {"allow"}
    assert {Hosts(allow=(pattern,)).judge(host) for host in unmatched} == {"ask"}
    assert {Hosts(allow=("*", *matched), deny=(pattern,)).judge(host) for host in matched} == {
        "deny"
    }


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.0.0.1", "192.168.1.1", "100.64.0.1", "169.254.1.1", "::1"),
        *("fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "224.0.0.1"),
    ],
)
def test_a_private_address_needs_listing(address):
    assert not Hosts(allow=("*", "example.com")).admits(address)
    assert Hosts(allow=("0.0.0.0/0", "::/0")).admits(address)


@pytest.mark.parametrize("pattern", ["localhost:5432", "127.0.0.1:5432", "[::1]:5432"])
def test_a_port_on_loopback_stands_for_that_port_alone(pattern):
    allowed, denied = Hosts(allow=(pattern,)), Hosts(allow=("localhost",), deny=(pattern,))
    for address in ("127.0.0.1", "::1"):
        assert [allowed.admits(address, port) for port in (5432, 5433)] == [True, False]
        assert [denied.admits(address, port) for port in (5432, 5433)] == [False, True]
    assert not allowed.admits("10.0.0.1", 5432)


def test_a_private_address_is_asked_for_unless_it_is_denied_or_link_local():
    addresses = ["10.0.0.1", "10.0.0.2", "169.254.1.1"]
    assert Hosts(deny=("10.0.0.2",)).lacking("a.test", 443, addresses) == ["a.test", "10.0.0.1"]
    assert Hosts().lacking("a.test", 443, [*addresses, "11.1.1.1"]) == ["a.test"]


def test_only_names_that_no_outsider_would_hear_of_are_local():
    files = "10.0.0.1 listed.example # unlisted.example", "search office.example ."
    names = ["listed.example", "a.office.example", "a.internal", "unlisted.example", "a.example"]
    assert [is_local_name(name, *files) for name in names] == [True, True, True, False, False]


def test_a_public_address_is_admitted_unless_denied():
    assert Hosts().admits("11.1.1.1")
    assert not Hosts(allow=("11.1.1.1",), deny=("11.0.0.0/8",)).admits("11.1.1.1")


@pytest.mark.parametrize("pattern", ["https://example.com", "a*.com", "", "example.com/path"])
def test_a_bad_pattern_is_refused_at_load(pattern):
    with pytest.raises(msgspec.ValidationError, match="is not a host"):
        msgspec.convert({"deny": [pattern]}, Network)


def test_a_request_cannot_name_a_second_host():
    request = parse_request(b"GET http://a.test@B.test:81/x HTTP/1.1\r\nHost: c.test\r\nA: b")
    expected = b"GET /x HTTP/1.1\r\nHost: b.test:81\r\nA: b\r\nConnection: close\r\n\r\n"
    assert (request.host, request.for_server()) == ("b.test", expected)


@pytest.mark.parametrize(
    "head",
    [
        b"GET http://a.test/ HTTP/1.1\r\nA: b\nHost: b.test",
        b"GET\thttp://b.test/\tHTTP/1.1 http://a.test/ HTTP/1.1",
        b"GET http://a.test/ HTTP/1.1\r\nHost : b.test",
    ],
)
def test_a_head_that_a_server_could_read_in_another_way_is_refused(head):
    with pytest.raises(BadRequest):
        parse_request(head)


PIECES = [
    "GET ",
    "CONNECT ",
    "http://",
    "a.test",
    ":",
    "[",
    "]",
    "9",
    "/",
    " HTTP/1.1",
    "\r\n",
    "\xff",
]


@given(st.lists(st.sampled_from([*PIECES, "Proxy-Authorization: Basic "])))
def test_any_head_is_parsed_or_refused(pieces):
    try:
        request = parse_request("".join(pieces).encode("latin-1"))
    except BadRequest as error:
        assert error.status == 400
    else:
        assert Hosts().judge(request.host) == "ask"
