"""Where a provider's requests go, by which route, and with which headers."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from string import punctuation
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from msgspec import Struct

from triode.pipeline.config.schema import Provider, Wire
from triode.pipeline.headers import checked_headers, configured_headers
from triode.pipeline.hosts import is_loopback
from triode.pipeline.models.built_in import origin_of
from triode.version import __version__

_ANTHROPIC_VERSION = "2023-06-01"
# Shorter values are placeholders and settings, and hiding them would garble ordinary text.
_SHORTEST_SECRET = 6


class Endpoint(Struct, frozen=True, kw_only=True):
    """A provider with its address, key, proxy and certificates resolved for one caller."""

    provider_id: str
    provider: Provider
    origin: str
    key: str | None
    # How to name the key to the user.
    key_source: str
    extra_headers: dict[str, str]
    proxy: str | None
    ca_file: str | None
    ca_folder: str | None

    def __repr__(self) -> str:
        return f"<Endpoint {self.provider_id} at {self.origin}>"

    @property
    def wire(self) -> Wire:
        return self.provider.wire_api or "responses"

    @property
    def host(self) -> str:
        """With its port, where the address names one."""
        return self.origin.partition("//")[2]

    def resource(self, path: str) -> str:
        base = urlsplit(self.provider.base_url)
        path, _, own_query = path.partition("?")
        query = "&".join(
            filter(None, [own_query, base.query, urlencode(self.provider.query_params)])
        )
        root = base.path.rstrip("/") or ("/v1" if self.wire == "anthropic" else "")
        return quote(f"{root}/{path}?{query}".removesuffix("?"), safe=punctuation)

    def url(self, path: str) -> str:
        return self.origin + self.resource(path)

    def headers(self, key: str | None) -> dict[str, str]:
        headers = {"user-agent": f"triode/{__version__}"}
        key_header = self.provider.key_header
        if self.wire == "anthropic":
            headers["anthropic-version"] = _ANTHROPIC_VERSION
            is_token = self.provider.auth or self.provider.google
            key_header = key_header or (None if is_token else "x-api-key")
        if key and (key_header or "authorization").lower() == "authorization":
            headers["authorization"] = f"Bearer {key}"
        elif key and key_header:
            headers[key_header.lower()] = key
        return checked_headers(headers | self.extra_headers, self.provider.name)

    def redact(self, text: str, key: str | None) -> str:
        """Any header or parameter that the user added may be a secret too."""
        values = [*self.extra_headers.values(), *self.provider.query_params.values()]
        values += [value for _, value in parse_qsl(urlsplit(self.provider.base_url).query)]
        secrets = [key, urlsplit(self.proxy or "").password, *(v.split(" ")[-1] for v in values)]
        for secret in secrets:
            if secret and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[redacted]")
        return text


def endpoint_of(
    provider_id: str, provider: Provider, env: Mapping[str, str], key: str | None, key_source: str
) -> Endpoint:
    origin = origin_of(provider_id, provider)
    endpoint = Endpoint(
        provider_id=provider_id,
        provider=provider,
        origin=origin,
        key=key,
        key_source=key_source,
        extra_headers=configured_headers(provider.http_headers, provider.env_http_headers, env),
        proxy=proxy_for(origin, env),
        ca_file=env.get("SSL_CERT_FILE") or None,
        ca_folder=env.get("SSL_CERT_DIR") or None,
    )
    # Built once here, so that a bad header is reported before any request.
    endpoint.headers(key)
    return endpoint


def proxy_for(address: str, env: Mapping[str, str]) -> str | None:
    """A variable in lower case wins over the same in capitals. Loopback is never proxied."""

    def variable(name: str) -> str:
        return env.get(f"{name}_proxy") or env.get(f"{name}_proxy".upper(), "")

    url = urlsplit(address)
    proxy = variable(url.scheme) or variable("all")
    if not proxy or is_loopback(url.hostname or ""):
        return None
    if _is_in_networks(url.hostname or "", variable("no").split(",")):
        return None
    from urllib import request

    if request.proxy_bypass_environment(url.netloc, {"no": variable("no")}):  # type: ignore[attr-defined]
        return None
    proxy = proxy.replace("socks://", "socks5://")  # As GNOME spells it.
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_in_networks(host: str, entries: list[str]) -> bool:
    """As in curl, a range such as 10.0.0.0/8 matches addresses only. No name is looked up."""
    for entry in entries:
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip().strip("[]"), strict=False):
                return True
    return False
