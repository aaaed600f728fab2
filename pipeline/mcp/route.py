"""How a server is reached. Sessions with equal routes share one server."""

import re
from collections.abc import Mapping

from msgspec import Struct

from triode.pipeline.config.mcp import McpServer, OAuth
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.headers import checked_headers, configured_headers

_BASICS = ("HOME", "PATH", "SHELL", "USER", "LOGNAME", "LANG", "LC_ALL", "TERM", "TMPDIR", "TZ")
_NETWORK = re.compile(r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS")


class _Route(Struct, frozen=True, kw_only=True):
    name: str
    home: str
    startup_seconds: float
    env: dict[str, str]


class Stdio(_Route, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    cwd: str
    umask: int | None = None


class Http(_Route, frozen=True, kw_only=True):
    url: str
    headers: dict[str, str]
    oauth: OAuth
    scopes: tuple[str, ...] | None
    resource: str | None

    @property
    def has_token(self) -> bool:
        return "authorization" in self.headers


Route = Stdio | Http


def route_to(name: str, server: McpServer, settings: Settings) -> Route:
    """Raises if the settings give no way there, or an administrator allows none."""
    launch, allowed = settings.launch, settings.requirements.mcp_servers
    if bool(server.command) == bool(server.url):
        raise TriodeError("it needs either `command` or `url`")
    if allowed is not None and not (name in allowed and allowed[name].admits(server)):
        raise TriodeError("the administrator's requirements.toml does not allow it")
    env = {key: value for key, value in launch.env.items() if _NETWORK.fullmatch(key)}
    if server.command:
        env |= {key: launch.env[key] for key in (*_BASICS, *server.env_vars) if key in launch.env}
        return Stdio(
            name=name,
            home=str(launch.home),
            startup_seconds=server.startup_timeout_sec,
            env=env | server.env,
            argv=(server.command, *server.args),
            cwd=server.cwd or str(launch.cwd),
            umask=launch.umask,
        )
    return Http(
        name=name,
        home=str(launch.home),
        startup_seconds=server.startup_timeout_sec,
        env=env,
        url=checked_url(server.url or ""),
        headers=_headers(name, server, launch.env),
        oauth=server.oauth,
        scopes=server.scopes,
        resource=server.oauth_resource,
    )


def checked_url(url: str) -> str:
    if not re.fullmatch(r"(?i)https?://[^\s/]+\S*", url):
        raise TriodeError("its `url` must begin with https:// or http://, and hold no space")
    return url


def _headers(name: str, server: McpServer, env: Mapping[str, str]) -> dict[str, str]:
    headers = configured_headers(server.http_headers, server.env_http_headers, env)
    if variable := server.bearer_token_env_var:
        if not env.get(variable):
            raise TriodeError(f"the variable {variable}, which holds its token, is not set")
        headers["authorization"] = f"Bearer {env[variable].strip()}"
    return checked_headers(headers, name)
