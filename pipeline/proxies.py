"""The proxy that the environment names for an address."""

from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit


def proxy_for(address: str, env: Mapping[str, str]) -> str | None:
    """A variable in lower case wins over the same in capitals. Loopback is never proxied."""

    def variable(name: str) -> str:
        return env.get(f"{name}_proxy") or env.get(f"{name}_proxy".upper(), "")

    url = urlsplit(address)
    proxy = variable(url.scheme) or variable("all")
    if not proxy or _is_loopback(url.hostname or ""):
        return None
    from urllib import request

    if request.proxy_bypass_environment(url.netloc, {"no": variable("no")}):  # type: ignore[attr-defined]
        return None
    proxy = proxy.replace("socks://", "socks5://")  # As GNOME spells it.
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
