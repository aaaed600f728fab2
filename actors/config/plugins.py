"""Reads plugins, and turns their MCP servers and hooks into layers. Nothing of theirs is run."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from triode.actors.config.spelling import as_saved
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.keys import Table, fields_of, leaves
from triode.pipeline.config.layers import Layer, combine, make_layer
from triode.pipeline.config.schema import Config, HookTable, PluginSwitch
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import hooks_in, table_in
from triode.pipeline.json_text import parse_json, parse_table
from triode.pipeline.plugins import (
    MANIFESTS,
    Plugin,
    PluginManifest,
    server_settings,
    unused_fields,
)

Kind = TypeVar("Kind")


def read_plugins(roots: list[Path], config: Config) -> tuple[list[Plugin], list[str]]:
    """Also returns a warning for each plugin that is broken and not switched off."""
    plugins, warnings = [], []
    for root in roots:
        switch = config.plugins.get(root.name, PluginSwitch())
        try:
            plugin = read_plugin(root)
        except TriodeError as error:
            warnings += [f"Plugin {root.name} skipped: {error}"] if switch.enabled else []
        else:
            plugins.append(replace(plugin, name=root.name, **msgspec.structs.asdict(switch)))
    return plugins, warnings


def plugin_layers(roots: list[Path], caller: Caller, config: Config) -> Iterator[Layer]:
    """The servers and hooks of the plugins that the user trusts."""
    plugins, warnings = read_plugins(roots, config)
    warnings += (text for plugin in plugins if plugin.enabled for text in plugin.warnings)
    yield Layer("plugins", {}, tuple(warnings))
    taken = set(config.mcp_servers)
    for plugin in (each for each in plugins if each.enabled and each.runs):
        empty = Layer(f"plugin {plugin.name}", {})
        if not plugin.trusted:
            advice = f"`triode plugin trust {plugin.name}`"
            yield empty.warning(f"its servers and hooks are off until you run {advice}.")
            continue
        # Two servers of one name are never mixed: one's key could go to the other's address.
        for name in sorted(taken & plugin.servers.keys()):
            yield empty.warning(f"its MCP server {name} is left out, as another has that name.")
        own = {name: table for name, table in plugin.servers.items() if name not in taken}
        taken |= own.keys()
        try:
            yield layer_of(replace(plugin, servers=own), caller)
        except TriodeError as error:
            yield Layer(empty.source, {}, (f"Skipped the servers and hooks of {error}",))


def layer_of(plugin: Plugin, caller: Caller) -> Layer:
    """Raises if anything in it would stop a run."""
    source, env = f"plugin {plugin.name}", caller.env | plugin.variables
    servers = {
        name: _anchored(server_settings(table, env), plugin.root)
        for name, table in plugin.servers.items()
    }
    hooks = msgspec.json.decode(msgspec.json.encode(plugin.hooks))
    for handler in (h for groups in hooks.values() for group in groups for h in group["hooks"]):
        handler["env"] = handler.get("env", {}) | plugin.variables
    values = leaves({"mcp_servers": servers, "hooks": hooks})
    layer = make_layer(source, values, plugin.root, caller)
    combine([layer])
    return layer


def is_plugin(root: Path) -> bool:
    return any(os.path.exists(root / name) for name in (*MANIFESTS, "skills", ".mcp.json"))


def read_plugin(root: Path) -> Plugin:
    manifest = first_json(root, MANIFESTS, PluginManifest) or PluginManifest()
    files = _tables(root, manifest.mcp_servers, ".mcp.json")
    warnings = unused_fields(
        root, first_json(root, MANIFESTS, dict) or {}, fields_of(PluginManifest)
    )
    for file in (each for each in files if "mcpServers" in each):
        warnings += unused_fields(root, file, ["mcpServers"])
    agents = _paths(root, manifest.agents, "agents")
    return Plugin(
        name=manifest.name or "",
        version=manifest.version or "",
        description=manifest.description or "",
        root=root,
        skills=_paths(root, manifest.skills, "skills"),
        prompts=_paths(root, manifest.commands, "commands"),
        agents=tuple(dict.fromkeys(p.parent if p.is_file() else p for p in agents)),
        servers={
            name: server
            for file in files
            for table in [file.get("mcpServers", file)]
            for name, server in _converted(table, dict[str, Table], root).items()
        },
        hooks=_hooks(root, manifest),
        warnings=tuple(warnings),
    )


def first_json(root: Path, names: tuple[str, ...], kind: type[Kind]) -> Kind | None:
    return next(filter(None, (_json(inside(root, name), kind) for name in names)), None)


def inside(root: Path, name: str) -> Path:
    if "\0" in name or not resolved(root / name).is_relative_to(resolved(root)):
        raise TriodeError(f"the path {name!r} leads out of {root}.")
    return Path(os.path.normpath(root / name))


def _anchored(server: Table, root: Path) -> Table:
    """`node server.js` means the plugin's file, never one that the workspace happens to have."""

    def anchor(word: Any) -> Any:
        if isinstance(word, list):
            return list(map(anchor, word))
        is_own = isinstance(word, str) and {*word} & {*"./"} and os.path.isfile(root / word)
        return os.path.normpath(root / word) if is_own else word

    return server | {key: anchor(server[key]) for key in ("command", "args") if key in server}


def _json(file: Path, kind: type[Kind]) -> Kind | None:
    text = (read_text(file) or "").rstrip()
    return parse_json(text, kind, f"{file} is not valid") if text else None


def _listed(entries: Any) -> list[Any]:
    return entries if isinstance(entries, list) else [entries]


def _paths(root: Path, named: str | list[str], usual: str) -> tuple[Path, ...]:
    paths = dict.fromkeys(inside(root, name) for name in (usual, *_listed(named)))
    return tuple(path for path in paths if os.path.exists(path))


def _tables(root: Path, entries: Any, usual: str) -> list[Any]:
    """The tables in the usual file, in the files that the manifest names, and in the manifest."""
    names = [entry for entry in _listed(entries) if isinstance(entry, str)]
    saved = str(as_saved(root / usual).relative_to(root))
    texts = {file: (read_text(file) or "").rstrip() for file in _paths(root, names, saved)}
    stored = [parse_table(text, f"{file} is not valid") for file, text in texts.items() if text]
    inline = [entry for entry in _listed(entries) if isinstance(entry, dict)]
    return stored + inline


def _hooks(root: Path, manifest: PluginManifest) -> HookTable:
    hooks: HookTable = {}
    for table in _tables(root, manifest.hooks, "hooks/hooks.json"):
        file = table if "hooks" in table else {"hooks": table}
        for event, groups in table_in(file, str(root)).items():
            hooks[event] = (*hooks.get(event, ()), *groups)
    hooks_in(hooks, str(root), "user")  # It raises if they are not valid.
    return hooks


def _converted(value: object, kind: type[Kind], root: Path) -> Kind:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise TriodeError(f"the servers in {root} are not valid: {error}.") from None
