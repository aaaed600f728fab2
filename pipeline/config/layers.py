"""Layers of settings: how each is read and checked alone, and how they are combined.

A layer holds the values of one source: a file, the environment or the flags. It is flat, with one
entry for each dotted key, so a stronger layer replaces single values and never a whole table. An
unknown key, or a bad value in a file, is only a warning, unless going on without it could widen
what commands may do (see `validation.py`).
"""

import os
import re
import sys
import tomllib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config import codex
from triode.pipeline.config.choices import LocalProvider
from triode.pipeline.config.keys import (
    ConfigError,
    Key,
    Table,
    fields_of,
    follow,
    heading,
    join_key,
    leaves,
    nest,
    show,
    split_key,
)
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller
from triode.pipeline.config.validation import (
    SANDBOX_TABLES,
    check_destination,
    fits,
    in_place_of,
    is_known,
    may_restrict,
    unknown_key,
)
from triode.pipeline.paths import slashed, with_home

# The name of a source that is not a file.
THREAD = "the resumed thread"
_PATHS = {
    ("model_instructions_file",),
    ("skills", "extra_roots"),
    ("sandbox", "deny_read"),
    ("sandbox", "deny_write"),
    ("sandbox", "allow_read"),
    ("sandbox_workspace_write", "writable_roots"),
    ("agent_roles", "*", "config_file"),
    ("model_providers", "*", "ca_file"),
    ("model_providers", "*", "auth", "cwd"),
    ("mcp_servers", "*", "cwd"),
}
# A higher layer adds to these lists, so that it never lifts a denial by accident.
DENIALS = {
    ("sandbox", "deny_read"),
    ("sandbox", "deny_write"),
    ("network", "deny"),
    ("shell_environment_policy", "exclude"),
}
_CUMULATIVE = {
    *DENIALS,
    ("sandbox", "allow_read"),
    ("sandbox", "glob_skips"),
    ("sandbox_workspace_write", "writable_roots"),
}


# The time and memory that tomllib spends on a dotted key grow with the square of its length.
_ENDLESS_KEY = r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){200}"""
_QUOTING = r"In double quotes a backslash starts an escape. Use single ones, as in 'C:\src'."
_PREFIX = "TRIODE_"
# These variables are not settings: triode's home, a likely `env_key`, and two that triode sets for
# the commands that it runs.
_NOT_SETTINGS = {"HOME", "API_KEY", "THREAD_ID", "SANDBOX"}
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


_PROVIDER_KEYS = {("model_provider",), ("oss",)}


class Layer(Struct, frozen=True):
    """The checked values of one source, such as a file, the environment or the flags."""

    source: str
    values: dict[Key, Any]
    warnings: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()

    def without(self, keys: Container[Key]) -> "Layer":
        kept = {key: value for key, value in self.values.items() if key not in keys}
        return replace(self, values=kept)

    def under(self, table: str) -> list[Key]:
        return [key for key in self.values if key[0] == table]

    def warning(self, text: str) -> "Layer":
        return replace(self, warnings=(*self.warnings, f"{heading(self.source)}{text}"))


def make_layer(
    source: str, values: Iterable[tuple[Key, Any]], folder: Path, caller: Caller
) -> Layer:
    """Checks one source's values, and raises for a bad one. Relative paths start at `folder`."""
    ours, warnings = codex.translate(source, dict(values))
    return _checked(Layer(source, ours, tuple(warnings)), folder, caller)


def file_layer(
    source: str, values: Iterable[tuple[Key, Any]], folder: Path, caller: Caller
) -> Layer:
    """Like `make_layer`, but a bad value costs only itself wherever that is safe."""
    ours, warnings = codex.translate(source, dict(values))
    valid: dict[Key, Any] = {}
    instead: dict[Key, Any] = {}
    for key, value in ours.items():
        try:
            is_known(Config, source, key, value)
            valid[key] = value
        except ConfigError as error:
            safe = in_place_of(follow(Config, key)[0])
            if safe is None or caller.strict_config or (safe and _is_required(key, ours)):
                raise
            instead |= safe
            using = [f"Using {join_key(name)} = {show(each)}." for name, each in safe.items()]
            warnings.append(f"{error} {' '.join(using) or 'It is left out.'}")
    return _checked(Layer(source, valid | instead, tuple(warnings)), folder, caller)


def check_destinations(source: str, values: Iterable[tuple[Key, Any]]) -> None:
    """For a source that may choose the provider, which a project's file may not."""
    for key, value in codex.translate(source, dict(values))[0].items():
        if value and key[0] != "profiles" and (key[1:] or not codex.is_ignored_silently(key)):
            check_destination(Config, source, key)


def _checked(written: Layer, folder: Path, caller: Caller) -> Layer:
    source, ours, warnings = written.source, written.values, list(written.warnings)
    checked, unused, passed_over = {}, set(), []
    refused: dict[Key, Any] = {}
    for key, value in ours.items():
        if is_known(Config, source, key, value):
            checked[key] = _with_paths(key, value, folder, caller)
        elif codex.is_ignored_silently(key):
            passed_over.append(join_key(key[:3]))
        elif _is_misplaced(key, value) and not caller.strict_config:
            warnings.append(unknown_key(Config, source, key))
        elif switch := _switch_for(key, value):
            refused[switch] = False
            problem = unknown_key(Config, source, key)
            if caller.strict_config or _is_required(key, ours):
                raise ConfigError(problem)
            warnings.append(f"{problem} It could limit what runs, so {key[1]} is switched off.")
        elif name := codex.ignored_with_notice(key):
            unused.add(name)
        elif caller.strict_config:
            raise ConfigError(unknown_key(Config, source, key))
        elif value == "read-only":  # Refusing to write is the one safe reading of it.
            refused["sandbox_mode",] = value
            warnings.append(f"{unknown_key(Config, source, key)} The sandbox is read-only.")
        elif may_restrict(key, value) or key[:3:2] == ("model_providers", "auth"):
            raise ConfigError(
                f"{unknown_key(Config, source, key)} Ignoring it could change what runs or what "
                "commands may do, so correct it or remove it."
            )
        else:
            warnings.append(unknown_key(Config, source, key))
    if unused:
        warnings.append(f"{heading(source)}no effect in triode: {', '.join(sorted(unused))}.")
    return Layer(source, checked | refused, tuple(dict.fromkeys(warnings)), tuple(passed_over))


def combine(layers: Iterable[Layer]) -> tuple[Config, dict[str, str]]:
    """The settings that layers give, weakest first, and where each key was set."""
    values: dict[Key, Any] = {}
    origins = {}
    for layer in layers:
        for key, value in layer.values.items():
            if key[0] == "hooks":
                value = [*values.get(key, ()), *({**g, "source": layer.source} for g in value)]
            elif key in _CUMULATIVE:
                value = list(dict.fromkeys([*values.get(key, ()), *value]))
            values[key] = value
            origins[join_key(key)] = layer.source
    try:
        return msgspec.convert(nest(values.items()), Config), origins
    except msgspec.ValidationError as error:
        problem, _, table = str(error).partition(" - at `$.")
        table = table.rstrip("`").partition("[")[0]
        sources = dict.fromkeys(source for key, source in origins.items() if key.startswith(table))
        raise ConfigError(f"{', '.join(sources)}: {table}: {problem}") from None


def resolve(path: str, folder: Path, caller: Caller) -> str:
    """The path made absolute from `folder`, with `~` as the caller's home."""
    _check_characters(path)
    return os.path.normpath(folder / with_home(path, caller.user_home))


def follow_provider(layers: Sequence[Layer]) -> list[Layer]:
    """Drop the model and provider of each layer whose provider a stronger layer replaces."""
    kept: list[Layer] = []
    for layer in layers:
        if layer.values.keys() & _PROVIDER_KEYS:
            _check_one_provider(layer)
            kept = [_below(layer, weaker) for weaker in kept]
        kept.append(layer)
    return kept


def check_together(config: Config, origins: dict[str, str]) -> Iterator[str]:
    """Warns of each setting that another leaves without effect."""
    window, limit = config.model_context_window, config.model_auto_compact_token_limit
    if window and limit and limit >= window:
        yield (
            f"{origins['model_auto_compact_token_limit']}: model_auto_compact_token_limit "
            f"({limit}) has no effect, as it is not below model_context_window "
            f"({window}, from {origins['model_context_window']})."
        )
    if config.approvals_reviewer == "auto_review" and config.approval_policy == "never":
        yield (
            f"{origins['approvals_reviewer']}: approvals_reviewer has nothing to review, "
            'since approval_policy is "never".'
        )
    if config.sandbox_mode == "danger-full-access":
        for key, paths in (
            ("sandbox.deny_read", config.sandbox.deny_read),
            ("sandbox.deny_write", config.sandbox.deny_write),
            ("network.deny", config.network.deny),
        ):
            if paths:
                yield f'{origins[key]}: {key} is not enforced under "danger-full-access".'


def parse_toml(source: str, text: str) -> Table:
    if text.count(".") >= 200 and re.search(_ENDLESS_KEY, text):
        raise ConfigError(f"{source} nests too deeply.")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        has_escape = re.search("hex value|Unescaped|Escaped", str(error)) and "\\" in text
        advice = f" {_QUOTING}" * bool(has_escape)
        raise ConfigError(f"{source} is not valid TOML: {error}.{advice}") from None
    except RecursionError:
        raise ConfigError(f"{source} nests too deeply.") from None


def parse_override(text: str) -> tuple[str, Any]:
    """The key and value of `-c key=value`."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ConfigError(f"-c takes key=value, and {text!r} has no equals sign.")
    return key, _parse_value(split_key(key), value)


def dotted_values(overrides: Mapping[str, Any]) -> Iterator[tuple[Key, Any]]:
    """The values of a mapping whose keys may be dotted and whose values may be tables."""
    for dotted, value in overrides.items():
        *above, name = split_key(dotted)
        yield from leaves({name: value}, tuple(above))


def variable_values(env: Mapping[str, str]) -> Iterator[tuple[str, Key, Any]]:
    """The name, key and value of each variable that is a setting. An empty one is not set."""
    for variable, text in env.items():
        name = variable.removeprefix(_PREFIX)
        if name != variable and text and _is_setting(name):
            key = _variable_key(name)
            yield variable, key, _parse_value(key, text)


def _is_required(key: Key, values: dict[Key, Any]) -> bool:
    """Whether the key belongs to an MCP server without which no turn may start."""
    return values.get((*key[:2], "required")) is True


def _is_misplaced(unknown: Key, value: object) -> bool:
    """Whether this is a harmless setting that was meant for the top level.

    A line that is added at the end of a TOML file lands in the file's last table.
    """
    if unknown[0] not in ("mcp_servers", "plugins", *SANDBOX_TABLES):
        return False
    name = unknown[-1:]
    if name == ("network_access",):
        return value is True
    return (name[0] in fields_of(Config) or codex.is_ignored_silently(name)) and not may_restrict(
        name, value
    )


def _switch_for(unknown: Key, value: object) -> Key | None:
    """The switch of the server or plugin that must not run while this key is ignored."""
    if unknown[0] == "mcp_servers" and not codex.ignored_with_notice(unknown):
        return (*unknown[:2], "enabled")
    if unknown[0] == "plugins" and value not in (True, "approve", "auto"):
        return (*unknown[:2], "enabled")
    return None


def _with_paths(key: Key, value: Any, folder: Path, caller: Caller) -> Any:
    may_be_file = key in (("model",), ("sandbox", "image"))
    is_file = may_be_file and slashed(value).startswith(("./", "../", "~/"))
    if not (is_file or key in _PATHS or (key[0], "*", *key[2:]) in _PATHS):
        return value
    # A denial of `.env` is meant for the workspace, not for the folder of the config file.
    if key in DENIALS:
        for path in value:
            _check_no_variable(path)
            _check_characters(path)
        if folder.name not in (".triode", ".codex") or folder == caller.home:
            # It stays relative, and is resolved against the workspace of each run.
            return value
        folder = folder.parent
    if isinstance(value, str):
        return resolve(value, folder, caller)
    return [resolve(path, folder, caller) for path in value]


def _check_characters(path: str) -> None:
    if "\0" in path:
        raise ConfigError(f"The path {show(path)} holds a NUL character.")
    # No name on Windows has one, so it comes from an escape, as in "C:\temp\new".
    if sys.platform == "win32" and re.search(r"[\x00-\x1f]", path):
        raise ConfigError(f"The path {show(path)} holds a control character. {_QUOTING}")


def _check_no_variable(path: str) -> None:
    """Taken as it stands, a denial of `$HOME/x` would protect nothing."""
    if re.match(r"(\$\w+|\$\{\w+\}|%\w+%)([/\\]|$)", path):
        raise ConfigError(
            f"The path {show(path)} in your settings starts with a variable, which triode does "
            "not expand. Write it in full, or with ~ for your home folder."
        )


def _is_setting(name: str) -> bool:
    is_notice = name.startswith("SANDBOX") and name.endswith("_DISABLED")
    return not (name in _NOT_SETTINGS or name.startswith("TEST_") or is_notice)


def _variable_key(name: str) -> Key:
    *above, last = name.split("__")
    table = tuple(part.lower() for part in above)
    # The names in a map of variables or headers are the user's own, and keep their case.
    is_map = fields_of(follow(Config, table)[1]).get("*") is str
    return (*table, last if is_map else last.lower())


def _parse_value(key: Key, text: str) -> Any:
    """The reading that suits the key, so that `model=4.1` is text and `oss=1` is true."""
    readings: list[Any] = [text]
    with suppress(ConfigError):
        if len(table := parse_toml("", f"value = {text}")) == 1:
            readings.insert(0, table["value"])
    if text.lower() in _SWITCHES:
        readings.append(_SWITCHES[text.lower()])
    kind = follow(Config, key)[1]
    suited = (each for each in readings if isinstance(each, dict) or fits(each, kind))
    return next(suited, readings[0])


def _below(stronger: Layer, weaker: Layer) -> Layer:
    """What is left of `weaker` once `stronger` has chosen a provider."""
    if not weaker.values.keys() & _PROVIDER_KEYS and weaker.source != THREAD:
        return weaker
    new, old = _provider(stronger.values), _provider(weaker.values)
    moved = _is_local(stronger.values) != _is_local(weaker.values)
    renamed = new is not None and new != old
    # Two gateways often serve the same model, so a file's model outlives a change between them.
    if moved or (renamed and weaker.source == THREAD):
        return weaker.without({*_PROVIDER_KEYS, ("model",)})
    return weaker.without(_PROVIDER_KEYS) if renamed else weaker


def _check_one_provider(layer: Layer) -> None:
    named = layer.values.get(("model_provider",))
    if named and named not in get_args(LocalProvider) and _is_local(layer.values):
        raise ConfigError(
            f"{heading(layer.source)}model_provider = {named!r} cannot go with oss. "
            "Keep one of them."
        )


def _provider(values: dict[Key, Any]) -> str | None:
    preferred = values.get(("local_provider",)) if values.get(("oss",)) else None
    return preferred or values.get(("model_provider",))


def _is_local(values: dict[Key, Any]) -> bool:
    return bool(values.get(("oss",))) or _provider(values) in get_args(LocalProvider)
