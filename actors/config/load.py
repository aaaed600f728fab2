"""Finds every layer of settings and combines them.

Three values take part. A `Caller` is what whoever started the work brings: a folder, an
environment and flags. A `Config` has one field for each setting in the manual. `Settings` is what
`load_settings` returns: the caller, the `Config` that follows from it, the project and its trust,
and where each value came from. Nothing is cached, so an edited file counts from the next load.

A `Layer` holds the values from one source. A later layer wins, key by key:

1. the MCP servers and hooks of trusted plugins
2. the defaults, which depend on whether the folder is trusted
3. /etc/triode/config.toml, the user's config.toml, and the chosen profile
4. the project's files: the restrictions in any of them, then what the user trusts and approved
5. environment variables, what a resumed thread remembers, and flags
6. the bounds in the administrator's requirements.toml

A permission profile goes just below the layer that chose it.

Some layers depend on the settings themselves, so the layers are combined more than once. Layers 3
and 5 alone decide where the project is and whether it is trusted, so a project cannot trust itself.
The result without the project's files is the baseline against which a project's value counts as
a restriction, which needs no approval.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from triode.actors.config.project import (
    check_in_project,
    locate,
    name_outside_batch,
    project_layer,
    read_table,
    restricting_folders,
    trust_entry,
)
from triode.actors.config.spelling import as_saved, files_ending
from triode.actors.system.project_root import project_top
from triode.pipeline.config.environments import LOCAL, chosen_environment
from triode.pipeline.config.keys import GIVEN, ConfigError, Table, leaves, show
from triode.pipeline.config.layers import (
    THREAD,
    Layer,
    check_destinations,
    check_together,
    combine,
    dotted_values,
    file_layer,
    follow_provider,
    make_layer,
    variable_values,
)
from triode.pipeline.config.permission_profiles import profile_layer
from triode.pipeline.config.requirements import bounding_layer, parse_requirements
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import as_approved, restrictions
from triode.pipeline.errors import TriodeError

SYSTEM = Path("/etc/triode")
_PROFILE = ".config.toml"
_FILES_READ = ("model_instructions_file", "config_file")


def load_settings(
    caller: Caller, remembered: Mapping[str, Any] = {}, *, system: Path = SYSTEM
) -> Settings:
    """`remembered` is what a resumed thread restores. `system` must never come from a client."""
    given = _given_layers(caller, remembered)
    files = _file_layers(caller, system, given)
    settings = replace(locate(caller, combine(files + given)[0]), system_folder=system)
    own = [_defaults(settings), *files]
    baseline = combine(_with_permissions(own + given, caller))[0]
    project = list(_project_layers(settings, baseline))
    if any(layer.values for layer in project):
        settings = replace(settings, without_project=baseline)
    layers = [*own, *project, *_image_layers(baseline, caller), *given]
    layers = _plugin_layers(layers, settings) + layers
    return _with_requirements(settings, _with_permissions(follow_provider(layers), caller), system)


def find_project(caller: Caller) -> Settings:
    """Settings without the project's own files, so that a broken one is no obstacle."""
    given = _given_layers(caller, {})
    return locate(caller, combine(_file_layers(caller, SYSTEM, given) + given)[0])


def profile_files(home: Path) -> dict[str, Path]:
    return {file.name[: -len(_PROFILE)]: file for file in files_ending(home, _PROFILE)}


def plugins_folder(caller: Caller) -> Path:
    return caller.home / "plugins"


def plugin_roots(caller: Caller) -> list[Path]:
    """The folder of each installed plugin."""
    folder = plugins_folder(caller)
    if caller.ignore_user_config or not os.path.isdir(folder):
        return []
    return sorted(root for root in folder.iterdir() if root.name[0] != "." and root.is_dir())


def _given_layers(caller: Caller, remembered: Mapping[str, Any]) -> list[Layer]:
    given = dotted_values(caller.defaults | caller.overrides)
    sources: list[tuple[str, Any]] = [
        *((name, [(key, value)]) for name, key, value in variable_values(caller.env)),
        (THREAD, list(dotted_values(remembered))),
        (GIVEN, [*given, *leaves({"profile": caller.profile})]),
    ]
    for name, values in sources:
        check_destinations(name, values)
    return [make_layer(name, values, caller.cwd, caller) for name, values in sources if values]


def _file_layers(caller: Caller, system: Path, given: list[Layer]) -> list[Layer]:
    """The system's file, the user's, and the profile that any of them or `given` chooses."""
    files = [system / "config.toml", *([] if caller.ignore_user_config else [caller.config_file])]
    tables = {
        file: table for file in map(as_saved, files) if (table := read_table(file)) is not None
    }
    inline = {file: table.pop("profiles", {}) for file, table in tables.items()}
    layers = [_table_layer(str(file), table, file, caller) for file, table in tables.items()]
    if choice := _last_to_set("profile", layers + given):
        layers += _profile_layers(choice, inline, caller)
    return layers


def _profile_layers(choice: Layer, inline: dict[Path, Any], caller: Caller) -> list[Layer]:
    name = choice.values["profile",]
    tables = {
        (each, file): table
        for file, profiles in inline.items()
        if isinstance(profiles, dict)
        for each, table in profiles.items()
        if isinstance(table, dict)
    }
    files = profile_files(caller.home)
    layers = [
        _table_layer(f"{file} [profiles.{name}]", table, file, caller)
        for (each, file), table in tables.items()
        if each == name
    ]
    if name in files:
        layers.append(
            _table_layer(str(files[name]), read_table(files[name]) or {}, files[name], caller)
        )
    if not layers:
        known = ", ".join(sorted({*files, *(each for each, _ in tables)})) or "none"
        raise ConfigError(
            f"{choice.source}: there is no profile {show(name)} (found: {known}). "
            f"A profile is a file {caller.home}/NAME.config.toml."
        )
    return layers


def _defaults(settings: Settings) -> Layer:
    if settings.trust == "trusted":
        return Layer("the folder's trust", {("sandbox_mode",): "workspace-write"})
    return Layer("defaults", {})


def _project_layers(settings: Settings, baseline: Config) -> Iterator[Layer]:
    trusted = settings.project_folders if settings.trust == "trusted" else ()
    approved: list[Layer] = []
    for folder in restricting_folders(settings):
        try:
            file = as_saved(folder / "config.toml")
            check_in_project(file, folder.parent, settings)
        except TriodeError as error:
            if folder in trusted and isinstance(error, ConfigError):
                raise
            yield Layer(str(folder), {}, (f"Settings skipped: {error}",))
            continue
        if folder not in trusted:
            yield _restrictions_in(file, settings, baseline)
        elif layer := project_layer(folder, settings.caller):
            kept = as_approved(layer, trust_entry(settings), baseline)
            withheld = layer.without(kept.values).values
            yield restrictions(str(file), withheld, folder, baseline, settings.caller)
            approved.append(_without_outside_links(kept, folder.parent, settings))
    yield from approved


def _restrictions_in(file: Path, settings: Settings, baseline: Config) -> Layer:
    """A broken file in an untrusted project gives a warning, and does not stop triode."""
    try:
        written = dict(leaves(read_table(file) or {}))
    except TriodeError as error:
        return Layer(str(file), {}, (f"Settings skipped: {error}",))
    layer = restrictions(str(file), written, file.parent, baseline, settings.caller)
    is_pending = settings.trust == "unknown" and file.parent in settings.project_folders
    if is_pending and written.keys() - layer.values.keys():
        if name := name_outside_batch(str(file), settings):
            warning = f"{name}: only its restrictions apply in a batch."
            return replace(layer, warnings=(*layer.warnings, warning))
        return layer.warning("only its restrictions apply until you run `triode trust` here.")
    return layer


def _without_outside_links(layer: Layer, folder: Path, settings: Settings) -> Layer:
    """The user approved the name of a file in the project, not where a link would take it."""
    top = project_top(folder, settings)
    for key, value in layer.values.items():
        if key[-1] in _FILES_READ and Path(str(value)).is_relative_to(top):
            try:
                check_in_project(Path(value), top, settings)
            except TriodeError as error:
                layer = layer.without({key}).warning(f"{key[-1]} is left out: {error}")
    return layer


def _plugin_layers(layers: list[Layer], settings: Settings) -> list[Layer]:
    if not (roots := plugin_roots(settings.caller)):
        return []
    from triode.actors.config.plugins import plugin_layers

    return list(plugin_layers(roots, settings.caller, combine(layers)[0], settings.project))


def _image_layers(config: Config, caller: Caller) -> list[Layer]:
    """An environment that is only an image is a name for two of the sandbox's settings."""
    if config.environment == LOCAL or (chosen := chosen_environment(config)).ssh:
        return []
    values = leaves({"sandbox": {"image": chosen.image, "workdir": chosen.cwd}})
    return [make_layer(f"the environment {config.environment}", values, caller.cwd, caller)]


def _with_permissions(layers: list[Layer], caller: Caller) -> list[Layer]:
    """Put the chosen permission profile just below the layer that chose it."""
    if not (choice := _last_to_set("default_permissions", layers)):
        return layers
    name, place = choice.values["default_permissions",], layers.index(choice)
    profile = profile_layer(choice.source, name, combine(layers)[0].permissions, caller)
    return [*layers[:place], profile, *layers[place:]]


def _with_requirements(settings: Settings, layers: list[Layer], system: Path) -> Settings:
    """Combines the layers under the administrator's bounds, and collects their warnings."""
    config, origins = combine(layers)
    file = as_saved(system / "requirements.toml")
    if (table := read_table(file)) is not None:
        settings = replace(settings, requirements=parse_requirements(str(file), table))
        top = bounding_layer(file, settings.requirements, config, origins, settings.caller)
        layers = [*layers, top]
        config, origins = combine(layers)
    warnings = [warning for layer in layers for warning in layer.warnings]
    return replace(
        settings,
        config=config,
        origins=origins,
        sources=tuple(layer.source for layer in layers if layer.values),
        warnings=(*warnings, *check_together(config, origins)),
        passed_over=tuple(dict.fromkeys(key for layer in layers for key in layer.passed_over)),
    )


def _table_layer(source: str, table: Table, file: Path, caller: Caller) -> Layer:
    check_destinations(source, leaves(table))
    return file_layer(source, leaves(table), file.parent, caller)


def _last_to_set(name: str, layers: list[Layer]) -> Layer | None:
    return next((layer for layer in reversed(layers) if (name,) in layer.values), None)
