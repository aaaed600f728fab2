"""Which hosts a command may reach, by name and then by address."""

import re
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_WITH_PORT = re.compile(r"\[(.*)\](?::([0-9]+))?|([^:]*):([0-9]+)")
_NAT64 = ip_network("64:ff9b::/96")
_LOCALHOST = ("127.0.0.1", "::1", "0.0.0.0", "::")
# The last labels of names that the public DNS does not have.
_LOCAL_ENDINGS = ("corp", "home", "home.arpa", "internal", "lan", "local", "localhost", "test")


class Hosts(Struct, frozen=True, kw_only=True):
    """Patterns: `name`, `*.name` (below it), `**.name` (it and below), `*`, an address, a range.

    `localhost:PORT` is that one port of the user's machine. For other hosts a port is ignored.
    """

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    any_port: bool = False  # Plain TCP may reach every port of the user's machine.

    def judge(self, host: str, port: int | None = None) -> Literal["allow", "deny", "ask"]:
        """Judge a host before it is looked up: the look-up alone could carry data out."""
        host, port = plain_host(host), port or port_in(host)
        if not is_host(host) or _any_match(self.deny, host, port):
            return "deny"
        return "allow" if _any_match(self.allow, host, port) else "ask"

    def admits(self, address: str, port: int | None = None) -> bool:
        """Judge an address that an allowed host resolved to."""
        parsed = _address(address)
        if parsed is None or _any_match(self.deny, str(parsed), port):
            return False
        return (parsed.is_global and not parsed.is_multicast) or self.lists(address, port)

    def lists(self, address: str, port: int | None = None) -> bool:
        """Whether an address is allowed explicitly, not merely by `*`."""
        return _any_match((pattern for pattern in self.allow if pattern != "*"), address, port)

    def lacking(self, host: str, port: int, addresses: Sequence[str]) -> list[str]:
        """The patterns to allow so that `host` can be reached at one of its `addresses`.

        A link-local address is never among them, since that is where clouds hand out credentials.
        """
        name = [] if is_localhost(host) or self.judge(host, port) != "ask" else [host]
        if any(self.admits(address, port) for address in addresses):
            return name
        by_port = is_localhost(host) or not _address(host)
        private = (
            f"localhost:{port}" if by_port and is_loopback(text) else str(address)
            for text in addresses
            if (address := _address(text)) and not (address.is_link_local or address.is_multicast)
            if self.judge(text, port) != "deny"
        )
        return list(dict.fromkeys([*name, *private]))

    def only_ports(self) -> "Hosts":
        """For plain TCP: the ports that are named, and loopback addresses such as 127.0.0.2."""
        named = (
            pattern
            for pattern in self.allow
            if local_port(pattern) or (is_loopback(pattern) and not is_localhost(pattern))
        )
        return Hosts(allow=(*named, *["localhost"] * self.any_port), deny=self.deny)

    def allowing(self, hosts: Iterable[str]) -> "Hosts":
        return replace(self, allow=tuple(dict.fromkeys([*self.allow, *hosts])))


def plain_host(text: str) -> str:
    """A host without its port, brackets, capitals or final dot."""
    if parts := _WITH_PORT.fullmatch(text):
        text = parts[1] or parts[3] or ""
    return text.lower().removesuffix(".")


def port_in(text: str) -> int | None:
    digits = (parts := _WITH_PORT.fullmatch(text)) and (parts[2] or parts[4])
    return int(digits) if digits else None


def local_port(text: str) -> int | None:
    """The port, if `text` names one on this machine's loopback."""
    return port_in(text) if is_loopback(plain_host(text)) else None


def is_socket_path(entry: str) -> bool:
    """Whether an entry of `network.allow` is the path of a unix socket, and not a host."""
    return entry.startswith(("/", "~/"))


def is_host(host: str) -> bool:
    return _address(host) is not None or (len(host) < 254 and bool(_NAME.fullmatch(host)))


def is_loopback(host: str) -> bool:
    """Also true of the unspecified address, since a connection to it stays on this machine."""
    if address := _address(host):
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def is_localhost(host: str) -> bool:
    """The other loopback addresses, such as 127.0.0.2, are hosts of their own."""
    return is_loopback(host) and str(_address(host) or "::1") in _LOCALHOST


def is_local_name(host: str, hosts_file: str, resolver_file: str) -> bool:
    """Whether looking it up tells no outsider the name. The texts are the files in /etc."""
    if _address(host) or "." not in host:
        return True
    listed = (line.partition("#")[0].split()[1:] for line in hosts_file.lower().splitlines())
    searched = re.findall(r"(?m)^(?:search|domain)\s(.*)", resolver_file.lower())
    endings = (*_LOCAL_ENDINGS, *map(plain_host, " ".join(searched).split()))
    return any(host in names for names in listed) or host.endswith(tuple(f".{e}" for e in endings))


def check_pattern(pattern: str) -> None:
    if (port := port_in(pattern)) is not None and not 0 < port < 2**16:
        raise ValueError(f"{pattern!r} has a port that is not between 1 and 65535")
    name = plain_host(pattern).removeprefix("**.").removeprefix("*.")
    if name == "*" or is_host(name):
        return
    try:
        ip_network(name, strict=False)
    except ValueError:
        raise ValueError(
            f"{pattern!r} is not a host. Write example.com, *.example.com, **.example.com, "
            "localhost:5432, an address or a range such as 10.0.0.0/8"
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


def _any_match(patterns: Iterable[str], host: str, port: int | None) -> bool:
    return any(_matches(pattern, host, port) for pattern in patterns)


def _matches(pattern: str, host: str, port: int | None) -> bool:
    if only_port := local_port(pattern):
        return port == only_port and is_loopback(host)
    if (pattern := plain_host(pattern)) == "*":
        return True
    if pattern == "localhost":
        return is_localhost(host)
    if (address := _address(host)) is not None:
        try:
            return address in ip_network(pattern, strict=False)
        except ValueError:
            return False
    if pattern.startswith("*") and host.endswith(pattern.lstrip("*")):
        return True
    return host == pattern.removeprefix("**.")
