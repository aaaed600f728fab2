"""Reads plugins, and turns their MCP servers and hooks into layers. Nothing of theirs is run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from triode.actors.config.spelling import as_saved, spellings
from triode.actors.system.files import private_folder, read_text, resolved
from triode.pipeline.config.keys import Table, leaves, show
from triode.pipeline.config.layers import Layer, combine, file_layer
from triode.pipeline.config.schema import Config, Handler, HookTable, PluginSwitch
from triode.pipeline.config.settings import Caller
from triode.pipeline.config.validation import fits
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import data_folder_of, hooks_in, path_variables, table_in
from triode.pipeline.json_text import parse_json, parse_table
from triode.pipeline.plugins import (
    MANIFESTS,
    UNUSED_PARTS,
    Plugin,
    PluginManifest,
    expanded,
    manifest_from,
    unused_fields,
)
from triode.pipeline.skills import fill_variables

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


def plugin_layers(
    roots: list[Path], caller: Caller, config: Config, project: Path
) -> Iterator[Layer]:
    """The servers and hooks of the plugins that the user trusts."""
    plugins, warnings = read_plugins(roots, config)
    warnings += (text for plugin in plugins if plugin.enabled for text in plugin.warnings)
    yield Layer("plugins", {}, tuple(warnings))
    taken = set(config.mcp_servers)
    for plugin in (each for each in plugins if each.enabled and each.runs):
        empty = Layer(plugin.source, {})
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
            yield layer_of(replace(plugin, servers=own), caller, project)
            with suppress(OSError):
                private_folder(_server_data(plugin, caller))
        except TriodeError as error:
            yield Layer(empty.source, {}, (f"Skipped the servers and hooks of {error}",))


def layer_of(plugin: Plugin, caller: Caller, project: Path) -> Layer:
    """Raises if anything in it would stop a run."""
    options = plugin.option_values(with_sensitive=True)
    exported = plugin.variables | path_variables(project, _server_data(plugin, caller))
    known = caller.env | plugin.placeholders(caller.home, project) | exported | options
    unset: set[str] = set()
    servers = {
        name: _anchored(expanded(table, known, unset), plugin.root)
        for name, table in plugin.servers.items()
    }
    hooks = msgspec.json.decode(msgspec.json.encode(plugin.hooks))
    for handler in (h for groups in hooks.values() for group in groups for h in _handlers(group)):
        handler["env"] = handler.get("env", {}) | plugin.variables
        if "args" in handler:  # In a shell line, a value could run as code.
            handler["command"] = fill_variables(handler.get("command", ""), options)
            handler["args"] = [fill_variables(word, options) for word in handler["args"]]
    values = dict(leaves({"mcp_servers": servers, "hooks": hooks}))
    for name in (name for name, server in servers.items() if "command" in server):
        values = {("mcp_servers", name, "env", k): v for k, v in exported.items()} | values
    layer = file_layer(plugin.source, values.items(), plugin.root, caller)
    combine([layer])
    for name in sorted(unset):
        where = name.replace("user_config.", f"plugins.{plugin.name}.options.")
        layer = layer.warning(f"its MCP servers use {where}, which is not set.")
    return layer


def _handlers(group: Table) -> list[Table]:
    """Those that are well formed. The others are reported when the hooks are read."""
    written = group.get("hooks")
    return [each for each in _listed(written) if fits(each, Handler)]


def is_plugin(root: Path) -> bool:
    usual = ("skills", "SKILL.md", "commands", "agents", "hooks/hooks.json", ".mcp.json")
    return any(os.path.exists(root / name) for name in (*MANIFESTS, *usual))


def read_plugin(root: Path) -> Plugin:
    manifest, warnings = manifest_from(root, first_json(root, MANIFESTS, dict) or {})
    files = _tables(root, manifest.mcp_servers, ".mcp.json")
    skills = _paths(root, manifest.skills, *["skills"] * manifest.strict)
    for file in (each for each in files if "mcpServers" in each):
        warnings += unused_fields(root, file, ["mcpServers"])
    agents = _paths(root, manifest.agents, "agents")
    return Plugin(
        name=manifest.name or "",
        version=manifest.version or "",
        description=manifest.description or "",
        root=root,
        skills=skills or ((root,) if spellings(root, "SKILL.md") else ()),
        prompts=_paths(root, manifest.commands, "commands"),
        agents=tuple(dict.fromkeys(p.parent if p.is_file() else p for p in agents)),
        servers={
            name: server
            for file in files
            for table in [file.get("mcpServers", file)]
            for name, server in _converted(table, dict[str, Table], root).items()
        },
        hooks=_hooks(root, manifest),
        warnings=(*warnings, *_unusable_parts(root, manifest)),
        declared_options=manifest.user_config,
    )


def first_json(root: Path, names: tuple[str, ...], kind: type[Kind]) -> Kind | None:
    return next(filter(None, (_json(inside(root, name), kind) for name in names)), None)


def inside(root: Path, name: str) -> Path:
    if "\0" in name or not resolved(root / name).is_relative_to(resolved(root)):
        raise TriodeError(f"the path {name!r} leads out of {root}.")
    return Path(os.path.normpath(root / name))


def _server_data(plugin: Plugin, caller: Caller) -> Path:
    """Servers run outside the sandbox, so they share a folder with the hooks that do."""
    return data_folder_of(plugin.source, resolved(caller.home), sandboxed=False)


def _unusable_parts(root: Path, manifest: PluginManifest) -> Iterator[str]:
    parts = [f"{what} ({name})" for name, what in UNUSED_PARTS.items() if (root / name).exists()]
    if parts:
        yield f"{root}: triode cannot use its {', '.join(parts)}."
    for entries in (
        manifest.skills,
        manifest.commands,
        manifest.agents,
        manifest.mcp_servers,
        manifest.hooks,
    ):
        for name in _listed(entries):
            if isinstance(name, str) and not os.path.exists(root / name):
                yield f"{root}: its manifest names {show(name)}, which is not there."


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


def _paths(root: Path, named: str | list[str], *usual: str) -> tuple[Path, ...]:
    paths = dict.fromkeys(inside(root, name) for name in (*usual, *_listed(named)))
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
