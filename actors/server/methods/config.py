"""Requests that read and change the user's config.toml, and that switch features and skills."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.config.edit import version_of, write_values
from triode.actors.config.load import load_settings
from triode.actors.config.project import read_table
from triode.actors.config.spelling import as_saved
from triode.actors.providers.local import LOCAL_PROVIDERS
from triode.actors.server.connection import Connection, Handlers
from triode.actors.system.files import checked_path, read_text, resolved
from triode.pipeline.config import codex
from triode.pipeline.config.keys import ConfigError, Key, join_key, leaves, nest, split_key
from triode.pipeline.config.layers import make_layer
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.simple import simple_settings
from triode.pipeline.models.built_in import BUILT_IN
from triode.pipeline.protocol import settings as protocol
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.extensions import SkillRootsSet, SkillSwitched, SkillSwitchWrite
from triode.pipeline.protocol.requests import Page

# Those of Codex's `features` that switch something in triode.
_FEATURES = {
    "hooks": "Run your hooks.",
    "image_generation": "Let the model make images, where the provider can.",
    "memories": "Keep notes on each project between threads.",
    "shell_tool": "Let the model run commands.",
    "undo": "Save what each turn changes, so that it can be undone.",
}


async def read_config(
    connection: Connection, request: protocol.ConfigRead
) -> protocol.Configuration:
    settings = connection.settings(request.cwd)
    return protocol.configuration(settings, request.include_layers, _version(connection.caller))


async def write_config(
    connection: Connection, request: protocol.ConfigValueWrite | protocol.ConfigBatchWrite
) -> protocol.Saved:
    file = connection.caller.config_file
    if request.file_path and resolved(checked_path(request.file_path)) != resolved(file):
        raise ConfigError(f"Only {file} can be changed this way.")
    values = dict(pair for edit in request.edits for pair in _values_of(edit))
    return await save(connection, values, request.cwd, request.expected_version)


async def save(
    connection: Connection,
    values: Mapping[Key, Any],
    cwd: str | None = None,
    version: str | None = None,
) -> protocol.Saved:
    """Refuses a key that would have no effect, or that would cost a warning at every start."""
    caller = connection.caller
    layer = make_layer("Nothing was saved", leaves(nest(values.items())), caller.home, caller)
    if layer.warnings:
        raise ConfigError(layer.warnings[0])
    _check_provider(layer.values, caller)
    connection.settings(cwd)  # A bad folder must fail before anything is saved.
    await trio.to_thread.run_sync(write_values, caller, values, None, version)
    removed = {key: None for key, value in values.items() if value is None}
    overridden = _overridden(removed | layer.values, connection.settings(cwd))
    status: Any = "okOverridden" if overridden else "ok"
    return protocol.Saved(status, str(caller.config_file), _version(caller), overridden)


async def list_features(
    connection: Connection, request: protocol.FeatureList
) -> Page[protocol.Feature]:
    config = connection.thread_settings(request.thread_id).config
    return Page(
        tuple(
            protocol.Feature(
                name,
                description,
                display_name=name.replace("_", " ").capitalize(),
                enabled=_value_at(_feature_key(name), config),
                default_enabled=_value_at(_feature_key(name), Config()),
            )
            for name, description in _FEATURES.items()
        )
    )


async def set_features(
    connection: Connection, request: protocol.FeaturesSet
) -> protocol.Enablement:
    if unknown := sorted(request.enablement.keys() - _FEATURES):
        raise ConfigError(f"triode has no feature {unknown[0]}. It has {', '.join(_FEATURES)}.")
    set_defaults(
        connection, {join_key(_feature_key(n)): on for n, on in request.enablement.items()}
    )
    return protocol.Enablement(request.enablement)


async def set_skill_roots(connection: Connection, request: SkillRootsSet) -> Empty:
    set_defaults(connection, {"skills.extra_roots": list(request.extra_roots)})
    return Empty()


async def switch_skill(connection: Connection, request: SkillSwitchWrite) -> SkillSwitched:
    chosen = {key: value for key in ("name", "path") if (value := getattr(request, key))}
    if len(chosen) != 1:
        raise ConfigError("Give either the skill's name or its path.")
    version = _version(caller := connection.caller)
    own = dict(leaves(read_table(as_saved(caller.config_file)) or {})).get(("skills", "config"), [])
    others = [each for each in own if each != chosen | {"enabled": not request.enabled}]
    switch = chosen | {"enabled": request.enabled}
    values: dict[Key, Any] = {("skills", "config"): [*(e for e in others if e != switch), switch]}
    if overridden := (await save(connection, values, version=version)).overridden_metadata:
        raise ConfigError(overridden.message)
    return SkillSwitched(request.enabled)


def _values_of(edit: protocol.ConfigEdit) -> Iterator[tuple[Key, Any]]:
    key = split_key(edit.key_path)
    if key[0] == "plugins" and key[1:]:  # Clients name a plugin by its id, NAME@MARKETPLACE.
        key = (key[0], key[1].partition("@")[0], *key[2:])
    if key[0] == "features" and key[-1] in _FEATURES:  # In a file, triode's own spelling would win.
        yield key, None
        key = _feature_key(key[-1])
    if _has_null(edit.value):
        raise ConfigError(f"{edit.key_path}: TOML has no null to put in a list.")
    if isinstance(edit.value, dict) and edit.merge_strategy == "upsert":
        yield from leaves(edit.value, key)
    else:
        yield key, edit.value


def _has_null(value: object, in_list: bool = False) -> bool:
    if isinstance(value, dict):
        return any(_has_null(each, in_list) for each in value.values())
    if isinstance(value, list):
        return any(_has_null(each, True) for each in value)
    return in_list and value is None


def _check_provider(values: Mapping[Key, Any], caller: Caller) -> None:
    """A provider that only a flag or a profile defines would stop every later start."""
    if (chosen := values.get(("model_provider",))) is None:
        return
    tables = load_settings(replace(caller, overrides={}, profile=None)).config.model_providers
    added = (key[1] for key in values if key[0] == "model_providers" and key[1:])
    if chosen not in (*BUILT_IN, *LOCAL_PROVIDERS, *tables, *added):
        raise ConfigError(
            f"Nothing was saved, since {caller.config_file} has no [model_providers.{chosen}]."
        )


def _overridden(values: Mapping[Key, Any], now: Settings) -> protocol.Overridden | None:
    """The first of the saved keys that another source still gives another value."""
    harmless = {("model",), ("model_provider",), *(s.key for s in simple_settings(now.config))}
    for key, value in values.items():
        source = now.origins.get(name := join_key(key))
        if source not in (None, str(now.caller.config_file)):
            assert source
            if (effective := _value_at(key, now.config)) != value:
                layer = protocol.origin(source, now, "")
                shown = effective if key in harmless else None
                return protocol.Overridden(f"{source} still decides {name}.", layer, shown, source)
    return None


def _value_at(key: Key, config: Config) -> Any:
    return reduce(lambda table, name: table[name], key, msgspec.to_builtins(config))


def _feature_key(name: str) -> Key:
    [key] = codex.translate("", {("features", name): True})[0]
    return key


def set_defaults(connection: Connection, values: dict[str, Any]) -> None:
    caller = replace(connection.caller, defaults=connection.caller.defaults | values)
    load_settings(caller)  # Raises, so that no bad setting is kept.
    connection.caller = caller


def _version(caller: Caller) -> str:
    return version_of(read_text(as_saved(caller.config_file)) or "")


HANDLERS: Handlers = {
    protocol.ConfigRead: read_config,
    protocol.ConfigValueWrite: write_config,
    protocol.ConfigBatchWrite: write_config,
    protocol.FeatureList: list_features,
    protocol.FeaturesSet: set_features,
    SkillRootsSet: set_skill_roots,
    SkillSwitchWrite: switch_skill,
}
