"""Plans an import of Codex's settings, key, files and plugins. `sessions.py` adds its sessions."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from triode.actors.config.hooks import hooks_in_file, table_in_file
from triode.actors.config.load import profile_files
from triode.actors.config.project import read_table
from triode.actors.config.rules import read_rules
from triode.actors.config.spelling import as_saved, files_ending
from triode.actors.importing.additions import (
    INSTRUCTIONS,
    Describe,
    check_folders,
    is_same,
    no_details,
    place_for_rules,
    plan_copy,
    plan_plugin,
    plan_values,
)
from triode.actors.importing.sessions import plan_sessions
from triode.actors.importing.steps import (
    HOOK_OFF,
    KEPT,
    WITHHELD,
    ImportJob,
    ImportStep,
    LeftOut,
    PlanEntry,
    left_out_on_error,
)
from triode.actors.providers.keys import StoredKey, store_key, stored_keys
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.keys import ConfigError, Key, Table, leaves
from triode.pipeline.config.layers import Layer, combine, file_layer, resolve
from triode.pipeline.config.permission_profiles import profile_layer
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import switched_off
from triode.pipeline.models.built_in import origin_of, provider_named
from triode.pipeline.plugins import checked_name
from triode.pipeline.policy.rules import widening_lines

_RESTRICTING = ("rules", "hooks")  # Without such a file, commands could do more than before.


def plan_import(job: ImportJob) -> list[PlanEntry]:
    """Everything that an import would do or leave out. Planning writes nothing."""
    check_folders(job, "Codex")
    parts = {
        "config.toml": plan_settings,
        "auth.json": plan_key,
        "files": plan_files,
        "plugins": plan_plugins,
        "sessions": plan_sessions,
    }
    return [
        planned
        for name, plan in parts.items()
        for planned in left_out_on_error(name, plan(job), is_failure=plan is plan_settings)
    ]


def plan_settings(job: ImportJob) -> Iterator[PlanEntry]:
    values, left_out = _codex_values(job)
    yield from left_out
    yield from plan_values(values, job)


class _Auth(Struct):
    key: str | None = field(default=None, name="OPENAI_API_KEY")


def codex_layer(job: ImportJob) -> Layer:
    table, file = _codex_config(job)
    return _layer({name: value for name, value in table.items() if name != "profiles"}, file, job)


def has_hook_off(file: Path, job: ImportJob) -> bool:
    """Whether Codex has switched off a hook of this file. Such switches are not imported."""
    return any(resolved(off) == resolved(file) for off, _ in switched_off(_codex_config(job)[0]))


def _codex_config(job: ImportJob) -> tuple[Table, Path]:
    file = as_saved(job.source / "config.toml")
    return read_table(file) or {}, file


def _codex_values(job: ImportJob) -> tuple[dict[Key, Any], list[LeftOut]]:
    """Codex's settings under triode's names, and what is not. Plugins are planned separately."""
    layer = codex_layer(job)
    config = combine([layer])[0]
    values, warnings = layer.without(layer.under("plugins")).values, list(layer.warnings)
    if layer.passed_over:
        warnings.append(f"Codex's own, with no effect here: {', '.join(layer.passed_over)}")
    if layer.under("hooks") and has_hook_off(Path(layer.source), job):
        values = {key: value for key, value in values.items() if key[0] != "hooks"}
        warnings.append(f"{layer.source} [hooks]: {HOOK_OFF}")
    if name := config.default_permissions:
        warnings += profile_layer(layer.source, name, config.permissions, job.caller).warnings
    broken = []
    for name, (table, file) in _profiles(job).items():
        try:
            profile = _layer(table, file, job)
        except ConfigError as error:
            if name == config.profile:  # The other settings may rely on its restrictions.
                raise
            broken.append(LeftOut(f"profile {name}", str(error), is_failure=True))
            continue
        values |= {("profiles", name, *key): value for key, value in profile.values.items()}
        warnings += profile.warnings
    if switches := values.get(("skills", "config")):
        values["skills", "config"] = [_with_new_path(switch, job) for switch in switches]
    # A default profile with nothing to import would not be found, which would stop every run.
    if not any(key[:2] == ("profiles", values.get(("profile",))) for key in values):
        values.pop(("profile",), None)
    return values, [*broken, *(LeftOut("settings", warning) for warning in warnings)]


def _layer(table: Table, file: Path, job: ImportJob) -> Layer:
    return file_layer(str(file), leaves(table), file.parent, job.caller)


def _profiles(job: ImportJob) -> dict[str, tuple[Table, Path]]:
    config, main = _codex_config(job)
    inline = config.get("profiles")
    tables = inline.items() if isinstance(inline, dict) else ()
    profiles = {name: (table, main) for name, table in tables if isinstance(table, dict)}
    for name, file in sorted(profile_files(job.source).items()):
        profiles[name] = read_table(file) or {}, file
    return profiles


def _with_new_path(switch: Table, job: ImportJob) -> Table:
    """A skill that was off stays off in its new place."""
    path = Path(resolve(switch.get("path", ""), job.source, job.caller))
    if not path.is_relative_to(job.source / "skills"):
        return switch
    return switch | {"path": str(job.caller.home / path.relative_to(job.source))}


def plan_key(job: ImportJob) -> Iterator[PlanEntry]:
    file = job.source / "auth.json"
    if not (text := read_text(file)) or "openai" in stored_keys(job.caller.home):
        return
    try:
        key = msgspec.json.decode(text, type=_Auth).key
    except msgspec.DecodeError:
        raise TriodeError("it is not valid JSON") from None
    if not key:
        yield LeftOut(file.name, "this sign-in works only in Codex; run `triode login chatgpt`")
    elif not job.with_keys:
        yield LeftOut(file.name, WITHHELD)
    else:
        provider = provider_named("openai", combine([codex_layer(job)])[0], {})
        stored = StoredKey(key, origin_of("openai", provider))
        store = partial(store_key, job.caller.home, "openai", stored)
        yield ImportStep("key", f"for {stored.origin}", store)


def plan_files(job: ImportJob) -> Iterator[PlanEntry]:
    """Plans instructions, prompts, skills, agents, rules and hooks."""
    kinds: list[tuple[str, Callable[[], list[Path]], Describe]] = [
        *(("instructions", partial(_named, job, name), no_details) for name in INSTRUCTIONS),
        ("prompts", partial(files_ending, job.source / "prompts", ".md"), no_details),
        # This skips Codex's built-in skills, which are in `.system`.
        ("skills", lambda: sorted(job.source.glob("skills/[!.]*/")), no_details),
        ("agents", partial(files_ending, job.source / "agents", ".toml"), no_details),
        ("rules", partial(files_ending, job.source / "rules", ".rules"), _rule_details),
        ("hooks", partial(_named, job, "hooks.json"), partial(_hook_details, job)),
    ]
    for kind, find, describe in kinds:
        yield from left_out_on_error(kind, _plan_kind(kind, find, describe, job))
    if os.path.exists(job.source / "memories" / "memory_summary.md"):
        yield LeftOut("memories", "Codex's are for all projects, and triode's are for one")


def _named(job: ImportJob, name: str) -> list[Path]:
    file = as_saved(job.source / name)
    return [file] if os.path.lexists(file) else []


def _plan_kind(
    kind: str, find: Callable[[], list[Path]], describe: Describe, job: ImportJob
) -> Iterator[PlanEntry]:
    for name in (source.relative_to(job.source) for source in find()):
        yield from left_out_on_error(
            name, _plan_file(kind, name, describe, job), kind in _RESTRICTING
        )


def _plan_file(kind: str, name: Path, describe: Describe, job: ImportJob) -> Iterator[PlanEntry]:
    own = (as_saved(job.target / each) for each in INSTRUCTIONS if kind == "instructions")
    if any(_is_users_own(file, job) for file in own):
        yield LeftOut(str(name), KEPT)
        return
    source, target = job.source / name, as_saved(job.target / name)
    if kind == "rules":  # They go beside the user's own default.rules.
        target = place_for_rules(target.with_name(f"codex-{name.name}"), partial(is_same, source))
    if kind == "hooks" and os.path.lexists(target) and not is_same(source, target):
        yield from _plan_further_hooks(source, target, job)
    else:
        yield from plan_copy(kind, source, target, job, describe)


def _plan_further_hooks(source: Path, own: Path, job: ImportJob) -> Iterator[PlanEntry]:
    """The user has a hooks.json already, so the hooks that it lacks go into config.toml."""
    _hook_details(job, source)  # Raises if they must stay behind.
    theirs, had = table_in_file(source), table_in_file(own)
    values: dict[Key, Any] = {}
    for event, groups in theirs.items():
        if new := [_without_nulls(group) for group in groups if group not in had.get(event, ())]:
            values["hooks", event] = new
    yield from plan_values(values, job)


def _without_nulls(value: Any) -> Any:
    """TOML has none."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _is_users_own(file: Path, job: ImportJob) -> bool:
    return os.path.lexists(file) and not is_same(as_saved(job.source / file.name), file)


def _rule_details(file: Path) -> tuple[str, ...]:
    return widening_lines(read_rules(file))


def _hook_details(job: ImportJob, file: Path) -> tuple[str, ...]:
    if has_hook_off(file, job):
        raise TriodeError(HOOK_OFF)
    hooks, warnings = hooks_in_file(file)
    return (*(hook.summary for hook in hooks), *warnings)


def plan_plugins(job: ImportJob) -> Iterator[PlanEntry]:
    table, file = _codex_config(job)
    switches = _layer({"plugins": table.get("plugins")}, file, job)
    for id, switch in combine([switches])[0].plugins.items():
        if switch.enabled:
            yield from left_out_on_error(f"plugin {id}", _plan_plugin(id, job))


def _plan_plugin(id: str, job: ImportJob) -> Iterator[PlanEntry]:
    name, _, market = id.partition("@")
    cache = job.source / "plugins" / "cache" / checked_name(market) / checked_name(name)
    if not (versions := list(cache.glob("[!.]*/"))):
        raise TriodeError("Codex has no copy of it")
    yield from plan_plugin(max(versions, key=os.path.getmtime), name, job)
