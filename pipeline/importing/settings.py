"""Decides which of another agent's settings join the user's own."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from triode.pipeline.config.keys import Key, join_key
from triode.pipeline.config.layers import DENIALS
from triode.pipeline.known_secrets import looks_secret

Values = Mapping[Key, Any]

# Each entry of these tables is taken whole or not at all, so no key goes to the wrong address.
_NAMED = ("mcp_servers", "model_providers", "models", "profiles", "permissions", "projects")
_TOGETHER = {
    **dict.fromkeys(("model", "model_provider", "openai_base_url", "oss", "review_model"), "model"),
    **dict.fromkeys(("sandbox_mode", "default_permissions", "sandbox_workspace_write"), "sandbox"),
}
_MAPS_OF_VALUES = {"env", "set", "query_params"}
_LITERAL_KEYS = {"experimental_bearer_token", "http_headers", "client_secret"}
_ADDRESSES_AND_ARGUMENTS = {"url", "base_url", "openai_base_url", "args", "notify", "source"}
_NAMED_VALUE = re.compile(r"(?:^|\s)--?([\w-]+)[= ]|([\w-]+)[=:] ?[^/\s]")
_KEY_LIKE = re.compile(r"\b(sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|hf_)[\w-]{12,}")


class Merge(Struct):
    """The settings to add, and the names of those that are left out."""

    added: dict[Key, Any] = {}
    # By name: those that the user has set otherwise, and those that hold a key.
    kept: list[str] = []
    withheld: list[str] = []


def merge(theirs: Values, own: Values, with_keys: bool) -> Merge:
    """Adds their settings where they do not conflict with the user's own."""
    # No denial or hook is lost because the user has some too.
    joined = {
        key: [*own[key], *(each for each in value if each not in own[key])]
        for key, value in theirs.items()
        if (key in DENIALS or key[0] == "hooks" or key[::2] == ("mcp_servers", "disabled_tools"))
        and isinstance(own.get(key), list)
    }
    theirs, written = {**theirs, **joined}, own
    own = {key: value for key, value in own.items() if joined.get(key, value) == value}
    differing = {_unit(key) for key, value in own.items() if theirs.get(key) != value}
    # A default profile would override what the user has set.
    differing |= {("profile",)} if differing else set()
    secret = set() if with_keys else {_secret_unit(key) for key in keys_with_secrets(theirs)}
    result = Merge()
    for key, value in theirs.items():
        if own.get(key) == value:
            continue
        if _restricts_server(key, value) and any(each[:2] == key[:2] for each in written):
            if key in joined or key not in own:
                result.added[key] = value
            else:
                result.kept.append(join_key(key))
        elif _unit(key) in differing or _clashes(key, own) or _names_other(key, value, differing):
            result.kept.append(join_key(key[:2]))
        elif _secret_unit(key) in secret:
            result.withheld.append(join_key(_secret_unit(key)))
        else:
            result.added[key] = value
    return Merge(result.added, sorted(set(result.kept)), sorted(set(result.withheld)))


def _restricts_server(key: Key, value: Any) -> bool:
    """Such a setting also applies to the user's own MCP server of that name."""
    match key:
        case "mcp_servers", _, "disabled_tools":
            return True
        case "mcp_servers", _, "enabled_tools":
            return not value
    return key[0] == "mcp_servers" and key[-1].endswith("approval_mode") and value == "prompt"


def _unit(key: Key) -> Key:
    """The group of settings that `key` belongs to, which is imported whole or not at all."""
    if key[0] in _TOGETHER:
        return ("", _TOGETHER[key[0]])
    return key[:2] if key[0] in _NAMED else key


def _secret_unit(key: Key) -> Key:
    """What is withheld along with a secret. An MCP server goes whole, as it could not start."""
    return key[: key.index("mcp_servers") + 2] if "mcp_servers" in key else key


def _clashes(key: Key, own: Values) -> bool:
    return any(key[:depth] in own for depth in range(1, len(key)))


def _names_other(key: Key, value: Any, differing: set[Key]) -> bool:
    """Whether it would choose a profile of permissions that is the user's own, not Codex's."""
    return key == ("default_permissions",) and ("permissions", value) in differing


def keys_with_secrets(values: Values) -> Iterator[Key]:
    return (key for key, value in values.items() if _holds_secret(key, value))


def has_known_key(text: str) -> bool:
    return bool(_KEY_LIKE.search(text))


def without_known_keys(text: str) -> str:
    return _KEY_LIKE.sub("(a key)", text)


def _holds_secret(key: Key, value: Any) -> bool:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    if _LITERAL_KEYS.intersection(key) or has_known_key(text):
        return True
    names = [key[-1]] if _MAPS_OF_VALUES.intersection(key[-2:-1]) else []
    if key[-1] in _ADDRESSES_AND_ARGUMENTS:
        names = ["", *(flag or name for flag, name in _NAMED_VALUE.findall(text))]
    return any(looks_secret(name.replace("-", "_"), text) for name in names)
