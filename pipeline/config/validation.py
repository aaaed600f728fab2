"""Checks values against a schema, and says in a user's words what is wrong."""

import re
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from triode.pipeline.config.keys import (
    ConfigError,
    Key,
    alternatives,
    fields_of,
    follow,
    heading,
    join_key,
    match_key,
    show,
)

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOUNDS = {"gt": "above", "ge": "from", "lt": "below", "le": "up to", "pattern": "matching"}
_SECRETS = ("token", "key", "secret", "password", "headers", "set")
_RESTRICTING_WORDS = re.compile(
    r"deny|denied|block|forbid|exclu|restrict|disallow|only|sandbox|permission|approval|guard"
)
_DESTINATIONS = ("model_provider", "openai_base_url", "oss")
# What other programs call them.
_OTHER_DESTINATIONS = r"provider|(openai|anthropic)?((api)?baseurl|apibase)"
_ADDRESSES = ("url", "apiurl", "endpoint", "host")
SANDBOX_TABLES = ("sandbox", "sandbox_workspace_write", "network", "shell_environment_policy")
_STRICT_VALUES = ("read-only", "untrusted", "deny", "none", "core")
STRICTEST: dict[Key, object] = {
    ("sandbox_mode",): "read-only",
    ("approval_policy",): "untrusted",
    ("approvals_reviewer",): "user",
    ("shell_tool",): False,
    ("web_search",): "disabled",
    ("sandbox_workspace_write", "network_access"): False,
}
# Without these, commands could do more, a turn could cost more, or code could go elsewhere.
_BINDING = """
    sandbox sandbox_workspace_write network shell_environment_policy default_permissions
    permissions hooks run_hooks allow_login_shell collaboration_mode profile project_root_markers
    max_steps max_tokens max_cost max_time models.*.price agents.max_depth undo.enabled
    model_provider model_providers openai_base_url oss local_provider
"""
# The exceptions within those tables, and within that of an MCP server.
_DISPENSABLE = """
    sandbox.backend sandbox.allow_read sandbox.glob_skips sandbox_workspace_write.writable_roots
    shell_environment_policy.pass_through shell_environment_policy.ignore_default_excludes
    model_providers.*.name model_providers.*.wire_api model_providers.*.request_*
    model_providers.*.stream_* model_providers.*.first_byte_* model_providers.*.supports_*
    model_providers.*.ask_* model_providers.*.env_key_instructions
    mcp_servers.*.startup_* mcp_servers.*.tool_timeout_sec mcp_servers.*.supports_*
"""


def in_place_of(key: Key) -> dict[Key, Any] | None:
    """What to set instead of a bad value for `key`. None if no choice is sure to be safe."""
    if key in STRICTEST:
        return {key: STRICTEST[key]}
    match key:
        case _ if match_key(_DISPENSABLE, key):
            return {}
        case ("mcp_servers" | "plugins" as table, name, *_):
            return {(table, name, "enabled"): False}
        case ("projects", folder, "trust_level"):
            return {("projects", folder, "trust_level"): "untrusted"}
    return None if match_key(_BINDING, key) else {}


def may_restrict(key: Key, value: object) -> bool:
    """Whether a field reads like a limit on commands, so that ignoring it could widen their rights.

    Switching something on, or choosing a wider mode, is safe to ignore.
    """
    in_table = key[0].lower() in SANDBOX_TABLES
    named = _RESTRICTING_WORDS.search(".".join(key[in_table:]).lower())
    if isinstance(value, list | tuple | dict):
        return bool(value) and bool(in_table or named)
    if value is False:
        return in_table and not named
    if value is True:
        return (
            bool(re.search("deny|block|forbid|disable|restrict|only", key[-1].lower())) and in_table
        )
    return value in _STRICT_VALUES and bool(in_table or named)


def fits(value: object, kind: Any) -> bool:
    try:
        # Encoding finds bytes that were not UTF-8, which would fail much later.
        msgspec.json.encode(msgspec.convert(value, kind))
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def is_known(schema: type, source: str, key: Key, value: object) -> bool:
    """Whether the schema has this key. Raises if it has, and the value does not suit it."""
    known, kind = follow(schema, key)
    if known != key and fields_of(kind):
        return False
    if isinstance(value, int) and value.bit_length() > 63:
        raise ConfigError(
            f"{heading(source)}{join_key(key)} must be a number that fits in 64 bits."
        )
    if known == key and fits(value, kind):
        return True
    found = _found(key, value) if known == key else "a table"
    raise ConfigError(f"{heading(source)}{join_key(known)} must be {describe(kind)}, not {found}.")


def describe(kind: Any) -> str:
    """What a type accepts, in words."""
    plain = [each for each in alternatives(kind) if each is not type(None)]
    return " or ".join(map(_noun, plain)) + _bounds(kind)


def unknown_key(schema: type, source: str, key: Key) -> str:
    known, kind = follow(schema, key)
    name = key[len(known)]
    message = f"{heading(source)}unknown key {join_key((*known, name))}."
    guess = _nearest(name, kind) or _elsewhere(schema, name)
    if guess is None:
        return message
    if guess == (name,) and known:
        return f"{message} {_to_the_top(name)}"
    return f"{message} Did you mean {join_key(guess if guess[-1] == name else known + guess)}?"


def check_destination(schema: type, source: str, key: Key) -> None:
    """Raises for a misplaced or misspelt key that was meant to say where requests go.

    Without it, the user's code and key would go to whichever provider is the default.
    """
    name, (known, kind) = key[-1], follow(schema, key)
    # A table of variables or headers takes any name, so there the line is not even unknown.
    is_taken = known == key and (name != "model_provider" or key[0] == "plugins")
    if key[1:] and name in _DESTINATIONS and not is_taken:
        problem = (
            f"{heading(source)}{name} has no effect in [{join_key(key[:-1])}]. {_to_the_top(name)}"
        )
    elif known == key[:-1] and fields_of(kind) and _names_a_destination(key, kind):
        problem = (
            f"{heading(source)}unknown key {join_key(key)}. Choose a provider with "
            "model_provider, and give its address as base_url under [model_providers.ID]."
        )
    else:
        return
    raise ConfigError(f"{problem} Until then, your code could go to the wrong provider.")


def _names_a_destination(key: Key, table: Any) -> bool:
    if key[1:] and key[0] not in ("model_providers", "models"):
        return False
    letters = re.sub("[^a-z]", "", key[-1].lower())
    if re.fullmatch(_OTHER_DESTINATIONS, letters) or (key[1:] and letters in _ADDRESSES):
        return True
    return _nearest(key[-1], table) in (("model_provider",), ("openai_base_url",), ("base_url",))


def _to_the_top(name: str) -> str:
    return f"Move {name} to the top of the file, above the first [table]."


def _nearest(name: str, kind: Any) -> Key | None:
    from difflib import get_close_matches

    plain = name[:100].lower().replace("-", "_")
    return tuple(get_close_matches(plain, fields_of(kind), n=1, cutoff=0.75)) or None


def _elsewhere(schema: type, name: str) -> Key | None:
    """A right name in the wrong table, as when a line is added at the end of a file."""
    top = fields_of(schema)
    if name in top:
        return (name,)
    return next(((table, name) for table, kind in top.items() if name in fields_of(kind)), None)


def _noun(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(show, get_args(kind)))
    if get_origin(kind) in (tuple, list):
        return f"a list, each item {describe(get_args(kind)[0])}"
    return _NOUNS.get(kind, "a table")


def _bounds(kind: Any) -> str:
    if get_origin(kind) is not Annotated:
        return "" if alternatives(kind) == [kind] else "".join(map(_bounds, get_args(kind)))
    limits = {word: getattr(get_args(kind)[1], name, None) for name, word in _BOUNDS.items()}
    return "".join(f" {word} {limit}" for word, limit in limits.items() if limit is not None)


def _found(key: Key, value: object) -> str:
    if any(part.rpartition("_")[2] in _SECRETS for part in key):
        return _NOUNS.get(type(value), "a list")
    text = show(value)
    return text if len(text) <= 80 else text[:80] + "…"
