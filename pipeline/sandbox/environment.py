"""How a command's shell is started: its variables, its arguments and its script.

The shell reads its script from a descriptor. An argument has a size limit, other users can see it,
and `pkill -f NAME` in the script would match the shell itself.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import translate
from functools import lru_cache
from itertools import takewhile

from triode.pipeline.config.choices import DEFAULT_COLLECTOR, LOCAL_URLS
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hosts import Hosts, local_port
from triode.pipeline.known_secrets import (
    KnownSecret,
    assignments,
    known_secret,
    looks_secret,
    secrets_in_variables,
)
from triode.pipeline.models.built_in import BUILT_IN, local_url
from triode.pipeline.paths import program_name
from triode.pipeline.secrets import is_random

Env = Mapping[str, str]

_CORE = ("PATH", "SHELL", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR", "TMP", "TEMP")
PYTHON_TEXT: dict[str, str] = {}
if sys.platform == "win32":
    _CORE += ("USERPROFILE", "USERNAME", "*APPDATA", "PROGRAM*", "WINDIR", "PSMODULEPATH")
    # There Python ignores LANG, and reads and writes a pipe in the code page.
    PYTHON_TEXT["PYTHONIOENCODING"] = "utf-8"
_TEXT = {"LANG": "C.UTF-8"} | PYTHON_TEXT
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_OWN_SERVERS = (
    *_PROXIES,
    "OLLAMA_HOST",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)
# Nobody is there to page through output, close an editor or type a password.
_UNATTENDED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "GIT_TERMINAL_PROMPT": "0",
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    # Their checks for updates would make `npm test` or `pip list` ask the user for the network.
    "npm_config_update_notifier": "false",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}

# The last byte of a message. A script that was cut short on its way never runs.


def with_login(env: Env, login: Env) -> dict[str, str]:
    """Add what a login profile sets, without undoing what the user has set since.

    The user's PATH keeps its order, so an activated environment stays first. What the profile puts
    before the system's folders goes just before them, and the rest goes last.
    """
    own, theirs = ([*filter(None, each.get("PATH", "").split(os.pathsep))] for each in (env, login))
    first, early = ([*takewhile(_is_added, entries)] for entries in (own, theirs))
    path = [*first, *(entry for entry in early if entry not in own), *own, *theirs]
    merged = {"PATH": os.pathsep.join(dict.fromkeys(path))} if {*theirs} - {*own} else {}
    return {**login, **env, **merged}


def with_exports(env: dict[str, str], exports: Mapping[str, str | None]) -> dict[str, str]:
    """Applies what an earlier command exported or unset. PATH keeps what only `env` has."""
    if not exports:
        return env
    changed = {name: value for name, value in {**env, **exports}.items() if value is not None}
    return with_login(changed, {"PATH": env.get("PATH", "")})


def command_environment(env: Env, config: Config, *, unattended: bool) -> dict[str, str]:
    """Apply `shell_environment_policy`."""
    policy = config.shell_environment_policy
    only = [*policy.include_only, *(key for key, to in policy.filters.items() if to == "include")]
    withheld = withheld_variables(env, config)
    kept = {name: env[name] for name in _inherited(env, config) if name not in withheld}
    chosen = kept | policy.set
    chosen = {name: value for name, value in chosen.items() if _matches(name, only or ["*"])}
    overrides = {name: value for name, value in _UNATTENDED.items() if name not in policy.set}
    return _TEXT | chosen | (overrides if unattended else {})


def withheld_variables(env: Env, config: Config) -> list[str]:
    """The variables that commands would inherit if they were not secret."""
    policy, held = config.shell_environment_policy, key_variables(config)

    def is_secret(name: str) -> bool:
        # Without its password a proxy is of no use, and the sandbox replaces it with its own.
        judged = not (policy.ignore_default_excludes or name.lower().endswith("_proxy"))
        return name in held or (judged and looks_secret(name, env[name]))

    names = (name for name in _inherited(env, config) if name not in policy.pass_through)
    return sorted(filter(is_secret, names))


def withheld_warning(withheld: set[str], config: Config) -> str | None:
    """Tell the user of withheld variables, except for the keys that are meant for triode."""
    own = {name for each in BUILT_IN.values() for name in each.key_variables}
    own |= key_variables(config)
    if names := sorted(name for name in withheld - own if not name.startswith("TRIODE_")):
        return (
            f"Commands do not get these secret variables: {', '.join(names)}. To pass one on, "
            "list it in shell_environment_policy.pass_through. To end this warning, list them in "
            "shell_environment_policy.exclude."
        )
    return None


def key_variables(config: Config) -> set[str]:
    """The variables that hold triode's keys for the configured providers and MCP servers."""
    names = {name for each in config.model_providers.values() for name in each.secret_variables}
    for server in config.mcp_servers.values():
        names.update(filter(None, [server.bearer_token_env_var, *server.env_http_headers.values()]))
    if config.search_service and config.search_service.key_variable:
        names.add(config.search_service.key_variable)
    return names


def secrets_in_settings(settings: Settings) -> Iterator[KnownSecret]:
    """The keys and tokens that the settings hold or name, so that they can be redacted."""
    config, caller = settings.config, settings.caller
    for name in filter(None, [*key_variables(config), caller.server_token_variable]):
        value = re.sub(r"(?i)^(bearer|basic|token) ", "", caller.env.get(name, ""))
        yield from known_secret(value, *assignments(name))
    keys: list[str | None] = []
    tables, headers = [config.shell_environment_policy.set], list[tuple[str, str]]()
    for provider in config.model_providers.values():
        keys.append(provider.experimental_bearer_token)
        tables += provider.query_params, {"url": provider.base_url}
        headers += provider.http_headers.items()
    for server in config.mcp_servers.values():
        keys.append(server.oauth.client_secret)
        tables += server.env, {"url": server.url or ""}
        for option, value in zip(("", *server.args), server.args, strict=False):
            tables.append({option if option.startswith("-") and "=" not in option else "": value})
        headers += server.http_headers.items()
    # A header's secret may follow a scheme, such as `Bearer`.
    keys += (v.split(" ")[-1] for name, v in headers if looks_secret(name, v) or is_random(v))
    for key in filter(None, keys):
        yield from known_secret(key)
    for table in tables:
        yield from secrets_in_variables(table)


def without_proxies(env: Env) -> dict[str, str]:
    """Drop the user's proxies, which the sandbox cannot reach and which may hold a password."""

    def names_one(name: str, value: str) -> bool:
        return name in _PROXIES or (name.endswith("_proxy") and "://" in value)

    return {name: value for name, value in env.items() if not names_one(name.lower(), value)}


def own_ports(settings: Settings) -> set[int]:
    """The ports on this machine that triode may connect to.

    A job's server on one of them would be sent prompts and keys, and could answer with calls.
    """
    config, env = settings.config, settings.caller.env
    urls = [*LOCAL_URLS.values(), config.openai_base_url, settings.caller.server]
    urls += (local_url(provider_id, env) for provider_id in LOCAL_URLS)
    urls += (provider.base_url for provider in config.model_providers.values())
    urls += (server.url for server in config.mcp_servers.values())
    if chosen := BUILT_IN.get(config.model_provider or ""):
        urls.append(chosen.provider.base_url)
    names = [*(each.url_variable for each in BUILT_IN.values()), *_OWN_SERVERS]
    urls += (env.get(spelled) for name in names for spelled in (name, name.upper()))
    urls.append(DEFAULT_COLLECTOR if config.telemetry else None)
    places = (re.sub(r"^(\w+://)?([^/]*@)?|/.*", "", url) for url in urls if url)
    return set(filter(None, map(local_port, places)))


def proxy_variables(url: str, hosts: Hosts) -> dict[str, str]:
    # Loopback means the sandbox's own, unless the user has listed the host's.
    direct = "" if hosts.allow and hosts.lists("127.0.0.1") else "localhost,127.0.0.1,::1,0.0.0.0"
    lower = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
    return lower | {name.upper(): value for name, value in lower.items()}


def speaks_bash(shell: str) -> bool:
    return program_name(shell) in ("bash", "zsh")


def shell_arguments(shell: str, script_fd: int, env: Env) -> list[str]:
    source = f"/dev/fd/{script_fd}"
    if not speaks_bash(shell):
        return [shell, source]
    # With `eval`, errors name the shell and not a file, and programs do not get the descriptor.
    run, name = f'eval "$(<{source})" {script_fd}<&-', os.path.basename(shell)
    if name == "bash" and "BASH_ENV" not in env:
        return [shell, "-c", run, name]
    # This shell reads a start-up file, which must not bury an activated environment.
    restore = '[[ $PATH == "$1"* ]] || PATH=$1:$PATH; shift'
    return [shell, "-c", f"{restore}; {run}", name, env["PATH"]]


def encoded_script(script: str) -> bytes:
    if "\0" in script:
        raise TriodeError("A shell script cannot hold a NUL character. Write it as printf '\\0'.")
    try:
        return _encoded(script)
    except UnicodeEncodeError as error:
        raise TriodeError(f"The script is not valid text: {error.reason}.") from None


def _is_added(folder: str) -> bool:
    """Whether a folder on PATH is not one of the system's own."""
    return not re.fullmatch(r"(/usr(/local)?)?/s?bin/?", folder)


def _inherited(env: Env, config: Config) -> list[str]:
    policy = config.shell_environment_policy
    wanted = {"all": ("*",), "core": _CORE, "none": ()}[policy.inherit]
    excluded = [*policy.exclude, *(key for key, to in policy.filters.items() if to == "exclude")]
    return [
        name
        for name in env
        if name in policy.pass_through or (_matches(name, wanted) and not _matches(name, excluded))
    ]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return bool(_any_of(*patterns)(name))


@lru_cache(maxsize=16)
def _any_of(*patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, patterns)) or "(?!)", re.IGNORECASE).match


def _encoded(script: str) -> bytes:
    try:
        return os.fsencode(script)
    except UnicodeEncodeError:  # A program that embeds triode may not be running in UTF-8.
        return script.encode()
