"""One source of settings is a layer. Layers are checked alone, then laid over each other."""

import os
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.config import codex
from triode.pipeline.config.check import SANDBOX_TABLES, is_known, may_restrict, unknown_key
from triode.pipeline.config.keys import ConfigError, Key, fields_of, join_key, nest, show
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Launch

# By flags, by a call of the Python API, or in a client's request.
GIVEN = "the given settings"
THREAD = "the resumed thread"
_PATHS = {
    ("model_instructions_file",),
    ("sandbox", "deny_read"),
    ("sandbox_workspace_write", "writable_roots"),
    ("agent_roles", "*", "config_file"),
    ("model_providers", "*", "ca_file"),
    ("model_providers", "*", "auth", "cwd"),
    ("mcp_servers", "*", "cwd"),
}
# A higher layer adds to these lists, so that it never lifts a denial by accident.
DENIALS = {
    ("sandbox", "deny_read"),
    ("network", "deny"),
    ("shell_environment_policy", "exclude"),
}
_ADDED_UP = {*DENIALS, ("sandbox_workspace_write", "writable_roots")}


class Layer(Struct, frozen=True):
    source: str
    values: dict[Key, Any]
    warnings: tuple[str, ...] = ()

    def without(self, keys: Container[Key]) -> "Layer":
        kept = {key: value for key, value in self.values.items() if key not in keys}
        return Layer(self.source, kept, self.warnings)

    def under(self, table: str) -> list[Key]:
        return [key for key in self.values if key[0] == table]

    def warning(self, text: str) -> "Layer":
        return Layer(self.source, self.values, (*self.warnings, f"{self.source}: {text}"))


def make_layer(
    source: str, values: Iterable[tuple[Key, Any]], folder: Path, launch: Launch
) -> Layer:
    """Check one source's values. Its relative paths start at `folder`."""
    ours, warnings = codex.translate(source, dict(values))
    checked, unused = {}, set()
    refused: dict[Key, Any] = {}
    for key, value in ours.items():
        if is_known(Config, source, key, value):
            checked[key] = _with_paths(key, value, folder, launch)
        elif codex.is_quiet(key):
            continue
        elif _is_misplaced(key, value) and not launch.strict_config:
            warnings.append(unknown_key(Config, source, key))
        elif switch := _switch_for(key, value):
            refused[switch] = False
            problem = unknown_key(Config, source, key)
            if launch.strict_config or ours.get((*key[:2], "required")) is True:
                raise ConfigError(problem)
            warnings.append(f"{problem} It could limit what runs, so {key[1]} is switched off.")
        elif name := codex.missed(key):
            unused.add(name)
        elif launch.strict_config:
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
        warnings.append(f"{source}: no effect in triode: {', '.join(sorted(unused))}.")
    return Layer(source, checked | refused, tuple(dict.fromkeys(warnings)))


def _is_misplaced(unknown: Key, value: object) -> bool:
    """A line that is added at the end of a file lands in its last table, and says nothing of it."""
    if unknown[0] not in ("mcp_servers", "plugins", *SANDBOX_TABLES):
        return False
    name = unknown[-1:]
    if name == ("network_access",):
        return value is True
    return (name[0] in fields_of(Config) or codex.is_quiet(name)) and not may_restrict(name, value)


def _switch_for(unknown: Key, value: object) -> Key | None:
    """The switch of the server or plugin that must not run while this key is ignored."""
    if unknown[0] == "mcp_servers" and not codex.missed(unknown):
        return (*unknown[:2], "enabled")
    if unknown[0] == "plugins" and value not in (True, "approve", "auto"):
        return (*unknown[:2], "enabled")
    return None


def resolve(path: str, folder: Path, launch: Launch) -> str:
    if "\0" in path:
        raise ConfigError(f"The path {show(path)} holds a NUL character.")
    if path.partition("/")[0] == "~":
        path = f"{launch.user_home}{path[1:]}"
    return os.path.normpath(folder / path)


def combine(layers: Iterable[Layer]) -> tuple[Config, dict[str, str]]:
    """The settings that layers give, weakest first, and where each key was set."""
    values: dict[Key, Any] = {}
    origins = {}
    for layer in layers:
        for key, value in layer.values.items():
            if key[0] == "hooks":
                value = [*values.get(key, ()), *({**g, "source": layer.source} for g in value)]
            elif key in _ADDED_UP:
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


def _with_paths(key: Key, value: Any, folder: Path, launch: Launch) -> Any:
    is_model_file = key == ("model",) and value.startswith(("./", "../", "~/"))
    if not (is_model_file or key in _PATHS or (key[0], "*", *key[2:]) in _PATHS):
        return value
    if key == ("sandbox", "deny_read"):  # Nobody means the `.env` beside their config file.
        if folder.name not in (".triode", ".codex") or folder == launch.home:
            return value  # Placed for each run, by `places.denied`.
        folder = folder.parent
    if isinstance(value, str):
        return resolve(value, folder, launch)
    return [resolve(path, folder, launch) for path in value]
