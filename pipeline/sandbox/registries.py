"""The package registries that the user's tools are set to use, and the credentials for them.

Only the user's own variables and files count. A project's files do not, since a command can write
them, and could then have a credential sent to a host of its choice.
"""

import base64
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.hosts import is_host, plain_host
from triode.pipeline.sandbox.tool_settings import Kind, certificates_named_in, maven_tree

# Gives the hosts where "python", "npm", "cargo", "go" or "mvn" goes when nothing is set.
PublicHosts = Callable[[str], Sequence[str]]
# Each names a file of the authorities that some tools trust.
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "npm_config_cafile", "NPM_CONFIG_CAFILE", "CARGO_HTTP_CAINFO"),
)
_URL = r"""https?://[^\s,|'"<>]+"""
# Artifactory and npm's own registry answer these with the user's credentials.
_GIVES_CREDENTIAL = r"(?i)/api/npm/([^/]+/auth/(?!-/)|auth)|/-/npm/v1/tokens"
_PACKAGE_FILE = r".*\.(whl|tar\.gz|tgz|zip|crate|jar|pom)(\.metadata)?"


class Registry(Struct, frozen=True, kw_only=True):
    """Where a tool fetches packages."""

    host: str
    port: int
    tls: bool
    path: str = "/"  # It ends with a slash, and holds both the index and the packages.
    authorization: str | None = None  # The header's value.
    is_default: bool = False

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    def __repr__(self) -> str:
        """Without the credential, which must reach no log."""
        return f"Registry({self.authority}{self.path})"


class Registries(Struct, frozen=True):
    """What the user's tools are set to."""

    all: tuple[Registry, ...] = ()
    certificate_files: tuple[str, ...] = ()  # Of the authorities that the tools trust.
    unverified: frozenset[str] = frozenset()  # Hosts whose certificates the tools do not check.

    def at(self, host: str, port: int) -> list[Registry]:
        """A client may have looked `localhost` up already."""
        own = ("localhost",) * (host in ("127.0.0.1", "::1"))
        return [each for each in self.all if each.host in (host, *own) and each.port == port]


def authorization_for(registries: Iterable[Registry], method: str, target: str) -> str | None:
    """The credential for one request to the host of `registries`, if it fetches packages.

    The same credential can often publish, or read all else on that host.
    """
    path = target.partition("?")[0]
    # Servers differ in how they read these, so one could lead out of the registry's path.
    if not path.startswith("/") or re.search(r"/\.\.|[\\;#]|%(2e|25|5c)", unquote(path), re.I):
        return None
    if re.search(_GIVES_CREDENTIAL, re.sub("/(\\.?/)+", "/", unquote(path))):
        return None
    if method not in ("GET", "HEAD") and not (method == "POST" and "/-/npm/v1/security/" in path):
        return None
    known = sorted((r for r in registries if r.authorization), key=lambda r: -len(r.path))
    within = [each for each in known if f"{path}/".startswith(each.path)]
    # Some registries keep their files beside the index, and not below it.
    chosen = within or (known if re.fullmatch(_PACKAGE_FILE, path) else [])
    return chosen[0].authorization if chosen else None


def find_registries(
    env: Mapping[str, str], files: Sequence[tuple[Kind, str]], public_hosts: PublicHosts
) -> Registries:
    """`files` are the texts of the tools' settings. A later one overrides an earlier one."""
    finder = _Finder(env, files, public_hosts)
    found = (finder.pip(), finder.uv(), finder.npm(), finder.cargo(), finder.go(), finder.java())
    logins = _netrc(finder.text("netrc"))
    registries = [
        replace(each, authorization=each.authorization or logins.get(each.host))
        for tool in found
        for each in tool
    ]
    # A public index that is set by name keeps its files on the same other hosts.
    for tool in ("python", "cargo", "go"):
        if any(each.host in public_hosts(tool)[:1] for each in registries):
            registries += finder.defaults(tool)
    certificates = [*filter(None, map(env.get, CERTIFICATE_VARIABLES))]
    certificates += (path for _, text in files for path in certificates_named_in(text))
    unverified = frozenset(finder.unverified)
    return Registries(tuple(dict.fromkeys(registries)), tuple(certificates), unverified)


class _Finder:
    def __init__(
        self,
        env: Mapping[str, str],
        files: Sequence[tuple[Kind, str]],
        public_hosts: PublicHosts,
    ) -> None:
        self.unverified: set[str] = set()
        self._env = env
        self._files = files
        self._public_hosts = public_hosts

    def defaults(self, tool: str) -> list[Registry]:
        hosts = filter(is_host, self._public_hosts(tool))
        return [Registry(host=host, port=443, tls=True, is_default=True) for host in hosts]

    def text(self, kind: Kind) -> str:
        return "\n".join(self._texts(kind))

    def pip(self) -> Iterator[Registry]:
        unfolded = re.sub(r"\n[ \t]+(?![\w-]+\s*=)", " ", _without_comments(self.text("pip")))
        values = _assignments(unfolded, "=:") | self._variables("PIP_")
        values = {name.lower().replace("_", "-"): value for name, value in values.items()}
        self.unverified.update(map(plain_host, values.get("trusted-host", "").split()))
        yield from _in(values["index-url"]) if values.get("index-url") else self.defaults("python")
        yield from _in(f"{values.get('extra-index-url')} {values.get('find-links')}")

    def uv(self) -> Iterator[Registry]:
        variables = self._variables("UV_")
        indexes = [
            {"url": url, "name": name, "default": key in ("DEFAULT_INDEX", "INDEX_URL")}
            for key in ("DEFAULT_INDEX", "INDEX_URL", "INDEX", "EXTRA_INDEX_URL")
            for name, url in re.findall(rf"(?:([\w.-]+)=)?({_URL})", variables.get(key, ""))
        ]
        for file in self._tables("uv"):
            indexes += _tables_in(file.get("index"))
            for table in _tables_in([file, file.get("pip")]):
                indexes.append({"url": table.get("extra-index-url")})
                indexes.append({"url": table.get("index-url"), "default": "index-url" in table})
        for index in indexes:
            name = re.sub(r"\W", "_", str(index.get("name"))).upper()
            user, password = (variables.get(f"INDEX_{name}_{k}") for k in ("USERNAME", "PASSWORD"))
            yield from _in(index.get("url"), _basic(user, password))
        if indexes and not any(index.get("default") for index in indexes):
            yield from self.defaults("python")

    def npm(self) -> Iterator[Registry]:
        """Also pnpm, which reads the same settings."""
        text = _without_comments(self.text("npm"))
        text = re.sub(r"\$\{(\w+)\??\}", lambda name: self._env.get(name[1], ""), text)
        values = _assignments(text, "=")
        for name, value in self._variables("npm_config_").items():
            values[name if name.startswith("//") else name.lower()] = value
        main = [*_in(values.get("registry"), _npm_login(values, ""))] or self.defaults("npm")
        scoped = (url for name, url in values.items() if name.endswith(":registry"))
        registries = [*main, *(registry for url in scoped for registry in _in(url))]
        # A credential names its own place, with no scheme. A project may be what uses it.
        for place in dict.fromkeys(n.rpartition(":")[0] for n in values if n.startswith("//")):
            if login := _npm_login(values, f"{place}:"):
                plain = {(r.host, r.port) for r in registries if not r.tls}
                as_plain = [r for r in _in(f"http:{place}", login) if (r.host, r.port) in plain]
                registries += as_plain or _in(f"https:{place}", login)
        if values.get("strict-ssl") == "false":
            self.unverified.update(registry.host for registry in registries)
        yield from registries

    def cargo(self) -> Iterator[Registry]:
        named: dict[str, dict[str, Any]] = {}  # Sources and registries, which share their names.
        for file in self._tables("cargo"):
            for group in _tables_in([file.get("source"), file.get("registries")]):
                for name, table in group.items():
                    named.setdefault(name, {}).update(*_tables_in([table]))
        for variable, value in self._variables("CARGO_REGISTRIES_").items():
            name, _, key = variable.lower().rpartition("_")
            name = next((known for known in named if known.replace("-", "_") == name), name)
            named.setdefault(name, {})[key] = value
        for table in named.values():
            token = table.get("token")
            yield from _in(table.get("index") or table.get("registry"), token and str(token))
        if "replace-with" not in named.get("crates-io", {}):
            yield from self.defaults("cargo")

    def go(self) -> Iterator[Registry]:
        values = _assignments(self.text("go"), "=")
        values |= {f"GO{name}": value for name, value in self._variables("GO").items()}
        yield from _in(values.get("GOPROXY"))
        defaults = zip(("GOPROXY", "GOSUMDB"), self.defaults("go"), strict=False)
        yield from (default for name, default in defaults if not values.get(name))

    def java(self) -> Iterator[Registry]:
        maven = [registry for text in self._texts("maven") for registry in self._maven(text)]
        mirrored = re.search(r"<mirrorOf>[^<]*(\*|central)", self.text("maven")) and maven
        yield from (*maven, *self._gradle(), *(() if mirrored else self.defaults("mvn")))

    def _maven(self, text: str) -> Iterator[Registry]:
        if (root := maven_tree(text)) is None:
            return

        def value(element: Any, path: str) -> str:
            written = element.findtext(path, "").strip()
            return re.sub(r"\$\{env\.(\w+)\}", lambda name: self._env.get(name[1], ""), written)

        secret = re.search(r"<master>([^<]*)", self.text("maven security"))
        master = secret and _decrypted(secret[1], "settings.security")
        logins = {
            value(server, "id"): value(server, ".//property[name='Authorization']/value")
            or _basic(value(server, "username"), _decrypted(value(server, "password"), master))
            for server in root.iter("server")
        }
        for tag in ("mirror", "repository", "pluginRepository"):
            for element in root.iter(tag):
                if value(element, "blocked") != "true":
                    yield from _in(value(element, "url"), logins.get(value(element, "id")))

    def _gradle(self) -> Iterator[Registry]:
        """Its settings are programs, so this goes by the names that they usually have."""
        values = _assignments(_without_comments(self.text("gradle")).replace("\\:", ":"), "=:")
        values |= self._variables("ORG_GRADLE_PROJECT_")
        values = {re.sub(r"[._-]", "", name.lower()): value for name, value in values.items()}
        for name, url in values.items():
            if parts := re.fullmatch(r"(.*?)(?:context|repo)?url", name):
                user = values.get(f"{parts[1]}username") or values.get(f"{parts[1]}user")
                login = _basic(user, values.get(f"{parts[1]}password"))
                if login or re.search("repo|maven|mirror|nexus|artifact", name):
                    yield from _in(url, login)
        for script in self._texts("gradle script"):
            user, password = (
                next(iter(re.findall(rf"""\b{name}[ =(]+["']([^"'$]+)["']""", script)), None)
                for name in ("username", "password")
            )
            urls = re.findall(rf"""\b(?:url|uri|maven|setUrl)[ =(]+["']({_URL})""", script)
            # With several, there is no telling which of them the credential is for.
            login = _basic(user, password) if len({*urls}) == 1 else None
            yield from _in(" ".join(urls), login)

    def _texts(self, kind: Kind) -> list[str]:
        return [text for each, text in self._files if each == kind]

    def _tables(self, kind: Kind) -> Iterator[dict[str, Any]]:
        import tomllib

        for text in self._texts(kind):
            with suppress(tomllib.TOMLDecodeError):  # The tool itself will say what is wrong.
                yield tomllib.loads(text)

    def _variables(self, prefix: str) -> dict[str, str]:
        return {
            name[len(prefix) :]: value
            for name, value in self._env.items()
            if name.upper().startswith(prefix.upper()) and value
        }


def _in(text: object, authorization: str | None = None) -> Iterator[Registry]:
    """A registry for each URL in the text."""
    for written in re.findall(_URL, str(text)):
        with suppress(ValueError):
            url = urlsplit(written)
            login = _basic(unquote(url.username or ""), unquote(url.password or ""))
            login = login or authorization
            if is_host(host := plain_host(url.hostname or "")):
                yield Registry(
                    host=host,
                    port=url.port or (443 if url.scheme == "https" else 80),
                    tls=url.scheme == "https",
                    path=re.sub(r"/(\+?simple|index)$", "", url.path.rstrip("/")) + "/",
                    # Only what a header can hold.
                    authorization=login if re.fullmatch(r"[!-~]+( [!-~]+)*", login or "") else None,
                )


def _basic(user: str | None, password: str | None) -> str | None:
    pair = f"{user or ''}:{password or ''}".encode(errors="surrogateescape")
    return f"Basic {base64.b64encode(pair).decode()}" if user or password else None


def _npm_login(values: Mapping[str, str], prefix: str) -> str | None:
    if token := values.get(f"{prefix}_authToken"):
        return f"Bearer {token}"
    if pair := values.get(f"{prefix}_auth"):
        return f"Basic {pair}"
    with suppress(KeyError, ValueError):
        password = base64.b64decode(values[f"{prefix}_password"]).decode()
        return _basic(values[f"{prefix}username"], password)
    return None


def _decrypted(value: str, key: str | None) -> str | None:
    """A password from `mvn --encrypt-password`. One that is not in braces is plain."""
    if not (key and (braces := re.search(r"\{([\w+/=]+)\}", value))):
        return value
    from hashlib import sha256

    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    with suppress(ValueError, IndexError):
        data = base64.b64decode(braces[1])
        salt, filling = data[:8], data[8]
        digest = sha256(key.encode() + salt).digest()
        cipher = Cipher(algorithms.AES(digest[:16]), modes.CBC(digest[16:])).decryptor()
        plain = cipher.update(data[9 : len(data) - filling]) + cipher.finalize()
        return plain[: -plain[-1]].decode()
    return None


def _netrc(text: str) -> dict[str, str | None]:
    try:
        words = shlex.split(_without_comments(text))
    except ValueError:  # A password holds a quote.
        words = text.split()
    machines: dict[str, dict[str, str]] = {}
    entry: dict[str, str] = {}
    for key, value in pairwise(words):
        if key in ("machine", "default"):
            entry = machines.setdefault(value.lower(), {}) if key == "machine" else {}
        elif key in ("login", "password"):
            entry[key] = value
    return {host: _basic(e.get("login"), e.get("password")) for host, e in machines.items()}


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)


def _assignments(text: str, separators: str) -> dict[str, str]:
    lines = re.findall(rf"(?m)^[ \t]*([^\s{separators}]+)[ \t]*[{separators}](.*)", text)
    return {name: value.strip().strip("\"'") for name, value in lines}


def _tables_in(values: object) -> list[dict[str, Any]]:
    """Those of a list's values that are tables. A file can hold anything."""
    listed = values if isinstance(values, list) else []
    return [each for each in listed if isinstance(each, dict)]
