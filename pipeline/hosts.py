"""Which hosts a command may reach, by name and then by address."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

from msgspec import Struct

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([^:]*):\d+")
_NAT64 = ip_network("64:ff9b::/96")


class Hosts(Struct, frozen=True, kw_only=True):
    """Patterns: `name`, `*.name` (below it), `**.name` (it and below), `*`, an address, a range."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()

    def judge(self, host: str) -> Literal["allow", "deny", "ask"]:
        """Judge a host before it is looked up: the look-up alone could carry data out."""
        host = plain_host(host)
        if not is_host(host) or _any_match(self.deny, host):
            return "deny"
        return "allow" if _any_match(self.allow, host) else "ask"

    def admits(self, address: str) -> bool:
        """Judge an address that an allowed host resolved to."""
        parsed = _address(address)
        if parsed is None or _any_match(self.deny, str(parsed)):
            return False
        return (parsed.is_global and not parsed.is_multicast) or self.lists(address)

    def lists(self, address: str) -> bool:
        """Whether an address is allowed explicitly, not merely by `*`."""
        listed = [plain_host(pattern) for pattern in self.allow if pattern != "*"]
        if "localhost" in listed:
            listed += ["127.0.0.1", "::1"]
        return _any_match(listed, address)

    def allowing(self, hosts: Iterable[str]) -> "Hosts":
        return Hosts(allow=tuple(dict.fromkeys([*self.allow, *hosts])), deny=self.deny)


def plain_host(text: str) -> str:
    """A host without its port, brackets, capitals or final dot."""
    if parts := _WITH_PORT.fullmatch(text):
        text = parts[1] or parts[2] or ""
    return text.lower().removesuffix(".")


def is_host(host: str) -> bool:
    return _address(host) is not None or (len(host) < 254 and bool(_NAME.fullmatch(host)))


def check_pattern(pattern: str) -> None:
    name = plain_host(pattern).removeprefix("**.").removeprefix("*.")
    if name == "*" or is_host(name):
        return
    try:
        ip_network(name, strict=False)
    except ValueError:
        raise ValueError(
            f"{pattern!r} is not a host. Write example.com, *.example.com, **.example.com, "
            "an address or a range such as 10.0.0.0/8"
        ) from None


def _address(text: str) -> Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    # These IPv6 forms lead to an IPv4 address, which is the one to judge.
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _any_match(patterns: Iterable[str], host: str) -> bool:
    return any(_matches(plain_host(pattern), host) for pattern in patterns)


def _matches(pattern: str, host: str) -> bool:
    if pattern == "*":
        return True
    if (address := _address(host)) is not None:
        try:
            return address in ip_network(pattern, strict=False)
        except ValueError:
            return False
    if pattern.startswith("*") and host.endswith(pattern.lstrip("*")):
        return True
    return host == pattern.removeprefix("**.")
