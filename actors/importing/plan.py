"""Plans an import of Codex's settings, key, files and plugins. `sessions.py` adds its sessions."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from triode.actors.config.edit import write_values
from triode.actors.config.hooks import hooks_in_file
from triode.actors.config.load import profile_files
from triode.actors.config.project import read_table
from triode.actors.config.rules import read_rules
from triode.actors.config.spelling import as_saved, files_ending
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
from triode.actors.plugins import install, plugins_folder
from triode.actors.providers.keys import StoredKey, store_key, stored_keys
from triode.actors.system.files import private_folder, read_text, resolved
from triode.actors.system.trees import files_under, scratch_folder
from triode.pipeline.config.keys import Key, Table, join_key, leaves, show
from triode.pipeline.config.layers import Layer, combine, make_layer, resolve
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import switched_off
from triode.pipeline.importing.settings import has_known_key, keys_with_secrets, merge
from triode.pipeline.models.built_in import origin_of, provider_named
from triode.pipeline.plugins import Plugin, checked_name
from triode.pipeline.policy.rules import widening_lines

# Returns what a file would allow or run, for the preview. It raises if the file must be left out.
_Describe = Callable[[Path], tuple[str, ...]]
_INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md")


def plan_import(job: ImportJob) -> list[PlanEntry]:
    """Everything that an import would do or leave out. Planning writes nothing."""
    if not os.path.isdir(job.codex):
        raise TriodeError(f"There is no folder {job.codex}. Name Codex's home with --from.")
    if resolved(job.caller.home).is_relative_to(resolved(job.codex)):
        raise TriodeError(f"triode's home is in {job.codex}, which an import must not change.")
    parts = {
        "config.toml": plan_settings,
        "auth.json": plan_key,
        "files": plan_files,
        "plugins": plan_plugins,
        "sessions": plan_sessions,
    }
    return [
        planned for name, plan in parts.items() for planned in left_out_on_error(name, plan(job))
    ]


def plan_settings(job: ImportJob) -> Iterator[PlanEntry]:
    values, warnings = _codex_values(job)
    yield from (LeftOut("settings", warning) for warning in warnings)
    merged = merge(values, _own_values(job), job.with_keys)
    yield from (LeftOut(name, KEPT) for name in merged.kept)
    yield from (LeftOut(name, WITHHELD) for name in merged.withheld)
    if merged.added:
        secret = set(keys_with_secrets(merged.added))
        lines = (
            f"{join_key(key)} = {'(a key)' if key in secret else show(value)}"
            for key, value in merged.added.items()
        )
        write = partial(_write_missing, job, merged.added)
        yield ImportStep("settings", job.caller.config_file.name, write, tuple(lines))


class _Auth(Struct):
    key: str | None = field(default=None, name="OPENAI_API_KEY")


def _write_missing(job: ImportJob, shown: dict[Key, Any]) -> None:
    """Merges again before it writes, as the user may have edited their file since the preview."""
    still = merge(_codex_values(job)[0], _own_values(job), job.with_keys).added
    write_values(job.caller, {key: value for key, value in shown.items() if key in still})


def codex_layer(job: ImportJob) -> Layer:
    table, file = _codex_config(job)
    return _layer({name: value for name, value in table.items() if name != "profiles"}, file, job)


def has_hook_off(file: Path, job: ImportJob) -> bool:
    """Whether Codex has switched off a hook of this file. Such switches are not imported."""
    return any(resolved(off) == resolved(file) for off, _ in switched_off(_codex_config(job)[0]))


def _codex_config(job: ImportJob) -> tuple[Table, Path]:
    file = as_saved(job.codex / "config.toml")
    return read_table(file) or {}, file


def _codex_values(job: ImportJob) -> tuple[dict[Key, Any], list[str]]:
    """Codex's settings under triode's names, and warnings. Plugins are planned separately."""
    layer = codex_layer(job)
    combine([layer])
    values, warnings = layer.without(layer.under("plugins")).values, list(layer.warnings)
    if layer.under("hooks") and has_hook_off(Path(layer.source), job):
        values = {key: value for key, value in values.items() if key[0] != "hooks"}
        warnings.append(f"{layer.source} [hooks]: {HOOK_OFF}")
    for name, (table, file) in _profiles(job).items():
        profile = _layer(table, file, job)
        values |= {("profiles", name, *key): value for key, value in profile.values.items()}
        warnings += profile.warnings
    if switches := values.get(("skills", "config")):
        values["skills", "config"] = [_with_new_path(switch, job) for switch in switches]
    # A default profile with nothing to import would not be found, which would stop every run.
    if not any(key[:2] == ("profiles", values.get(("profile",))) for key in values):
        values.pop(("profile",), None)
    return values, warnings


def _own_values(job: ImportJob) -> dict[Key, Any]:
    file = as_saved(job.caller.config_file)
    table = read_table(file) or {}
    written = dict(leaves(table))
    # Under their present names too, in case the user wrote an older one.
    values = _layer(table, file, job).values | written
    return values | {("profiles", name): True for name in profile_files(job.caller.home)}


def _layer(table: Table, file: Path, job: ImportJob) -> Layer:
    return make_layer(str(file), leaves(table), file.parent, job.caller)


def _profiles(job: ImportJob) -> dict[str, tuple[Table, Path]]:
    config, main = _codex_config(job)
    inline = config.get("profiles")
    tables = inline.items() if isinstance(inline, dict) else ()
    profiles = {name: (table, main) for name, table in tables if isinstance(table, dict)}
    for name, file in sorted(profile_files(job.codex).items()):
        profiles[name] = read_table(file) or {}, file
    return profiles


def _with_new_path(switch: Table, job: ImportJob) -> Table:
    """A skill that was off stays off in its new place."""
    path = Path(resolve(switch.get("path", ""), job.codex, job.caller))
    if not path.is_relative_to(job.codex / "skills"):
        return switch
    return switch | {"path": str(job.caller.home / path.relative_to(job.codex))}


def plan_key(job: ImportJob) -> Iterator[PlanEntry]:
    file = job.codex / "auth.json"
    if not (text := read_text(file)) or "openai" in stored_keys(job.caller.home):
        return
    try:
        key = msgspec.json.decode(text, type=_Auth).key
    except msgspec.DecodeError:
        raise TriodeError("it is not valid JSON") from None
    if not key:
        yield LeftOut(
            file.name, "a ChatGPT sign-in works only in Codex; `triode login` takes a key"
        )
    elif not job.with_keys:
        yield LeftOut(file.name, WITHHELD)
    else:
        provider = provider_named("openai", combine([codex_layer(job)])[0], {})
        stored = StoredKey(key, origin_of("openai", provider))
        store = partial(store_key, job.caller.home, "openai", stored)
        yield ImportStep("key", f"for {stored.origin}", store)


def plan_files(job: ImportJob) -> Iterator[PlanEntry]:
    """Plans instructions, prompts, skills, agents, rules and hooks."""
    kinds: list[tuple[str, Callable[[], list[Path]], _Describe]] = [
        *(("instructions", partial(_named, job, name), _no_details) for name in _INSTRUCTIONS),
        ("prompts", partial(files_ending, job.codex / "prompts", ".md"), _no_details),
        # This skips Codex's built-in skills, which are in `.system`.
        ("skills", lambda: sorted(job.codex.glob("skills/[!.]*/")), _no_details),
        ("agents", partial(files_ending, job.codex / "agents", ".toml"), _no_details),
        ("rules", partial(files_ending, job.codex / "rules", ".rules"), _rule_details),
        ("hooks", partial(_named, job, "hooks.json"), partial(_hook_details, job)),
    ]
    for kind, find, describe in kinds:
        yield from left_out_on_error(kind, _plan_kind(kind, find, describe, job))
    if os.path.exists(job.codex / "memories" / "memory_summary.md"):
        yield LeftOut("memories", "Codex's are for all projects, and triode's are for one")


def _named(job: ImportJob, name: str) -> list[Path]:
    file = as_saved(job.codex / name)
    return [file] if os.path.lexists(file) else []


def _plan_kind(
    kind: str, find: Callable[[], list[Path]], describe: _Describe, job: ImportJob
) -> Iterator[PlanEntry]:
    for name in (source.relative_to(job.codex) for source in find()):
        yield from left_out_on_error(name, _plan_file(kind, name, describe, job))


def _plan_file(kind: str, name: Path, describe: _Describe, job: ImportJob) -> Iterator[PlanEntry]:
    source, home = job.codex / name, job.caller.home
    # Rules add up, so these go beside the user's own default.rules.
    target = as_saved(home / (name.with_name(f"codex-{name.name}") if kind == "rules" else name))
    existing = [as_saved(home / n) for n in _INSTRUCTIONS] if kind == "instructions" else [target]
    if _same(source, target):
        return
    if any(_is_users_own(file, job) for file in existing):
        yield LeftOut(str(name), KEPT)
    elif not job.with_keys and _holds_key(source):
        yield LeftOut(str(name), WITHHELD)
    else:
        yield ImportStep(kind, source.name, partial(_copy, source, target), describe(source))


def _is_users_own(file: Path, job: ImportJob) -> bool:
    return os.path.lexists(file) and not _same(as_saved(job.codex / file.name), file)


def _holds_key(source: Path) -> bool:
    if source.is_dir():  # A link to a folder copies nothing.
        return not source.is_symlink() and any(f.name == ".env" for f in files_under(source))
    if source.suffix.lower() == ".toml":
        return any(keys_with_secrets(dict(leaves(read_table(source) or {}))))
    return has_known_key(read_text(source) or "")


def _same(source: Path, target: Path) -> bool:
    if source.is_dir():
        files = (path for path in files_under(source) if path.is_file())
        return target.is_dir() and all(_same(f, target / f.relative_to(source)) for f in files)
    return source.is_file() and target.is_file() and filecmp.cmp(source, target, shallow=False)


def _no_details(file: Path) -> tuple[str, ...]:
    return ()


def _rule_details(file: Path) -> tuple[str, ...]:
    return widening_lines(read_rules(file))


def _hook_details(job: ImportJob, file: Path) -> tuple[str, ...]:
    if has_hook_off(file, job):
        raise TriodeError(HOOK_OFF)
    hooks, warnings = hooks_in_file(file)
    return (*(hook.summary for hook in hooks), *warnings)


def _copy(source: Path, target: Path) -> None:
    """Copies all or nothing. A link stays a link, so that its target's contents are not exposed."""
    with scratch_folder(".", private_folder(target.parent)) as scratch:
        waiting = [(source, draft := scratch / target.name)]
        while waiting:
            waiting += _copy_entry(*waiting.pop(), source)
        if os.path.lexists(target):
            raise TriodeError(KEPT)
        draft.rename(target)


def _copy_entry(source: Path, target: Path, top: Path) -> list[tuple[Path, Path]]:
    """Returns what a folder holds, which is still to be copied."""
    if source.is_symlink():
        goal = resolved(source)
        is_inside = source != top and goal.is_relative_to(resolved(top))
        target.symlink_to(os.path.relpath(goal, resolved(source.parent)) if is_inside else goal)
    elif source.is_dir():
        target.mkdir()
        return [(entry, target / entry.name) for entry in source.iterdir()]
    elif source.is_file():
        shutil.copy(source, target)
    return []


def plan_plugins(job: ImportJob) -> Iterator[PlanEntry]:
    for id, switch in combine([codex_layer(job)])[0].plugins.items():
        if switch.enabled:
            yield from left_out_on_error(f"plugin {id}", _plan_plugin(id, job))


def _plan_plugin(id: str, job: ImportJob) -> Iterator[PlanEntry]:
    name, _, market = id.partition("@")
    cache = job.codex / "plugins" / "cache" / checked_name(market) / checked_name(name)
    if not (versions := list(cache.glob("[!.]*/"))):
        raise TriodeError("Codex has no copy of it")
    plugin = install.examine(max(versions, key=os.path.getmtime), name, job.caller)
    if os.path.lexists(plugins_folder(job.caller) / plugin.name):
        return
    if not job.with_keys and any(keys_with_secrets(_literal_values(plugin))):
        raise TriodeError(WITHHELD)
    yield ImportStep("plugins", plugin.name, partial(_install, plugin, job), tuple(plugin.runs))


def _literal_values(plugin: Plugin) -> dict[tuple[str, ...], object]:
    """The servers' settings, without those that name a variable and so hold no key themselves."""
    return {key: value for key, value in leaves(plugin.servers) if "${" not in str(value)}


def _install(shown: Plugin, job: ImportJob) -> None:
    if os.path.lexists(plugins_folder(job.caller) / shown.name):
        raise TriodeError(KEPT)
    installed = install.install(shown.root, shown.name, job.caller)
    if installed.runs and installed.runs == shown.runs:
        install.trust(shown.name, job.caller)
