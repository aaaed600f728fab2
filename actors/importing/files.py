"""Instructions, prompts, skills, agents, rules, hooks and plugins."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from triode.actors.config.hooks import hooks_in_file
from triode.actors.config.project import read_table
from triode.actors.config.rules import read_rules
from triode.actors.config.spelling import as_saved, files_ending
from triode.actors.files import private_folder, read_text
from triode.actors.importing.settings import codex_layer, has_hook_off
from triode.actors.importing.step import (
    HOOK_OFF,
    KEPT,
    WITHHELD,
    ImportJob,
    ImportStep,
    LeftOut,
    PlanEntry,
    guarded,
)
from triode.actors.paths import resolved
from triode.actors.plugins import install, plugins_folder
from triode.actors.trees import files_under, scratch_folder
from triode.pipeline.config.keys import leaves
from triode.pipeline.config.layers import combine
from triode.pipeline.errors import TriodeError
from triode.pipeline.importing.settings import has_known_key, keys_with_secrets
from triode.pipeline.plugins import Plugin, checked_name
from triode.pipeline.policy.rule_files import widening_lines

# Says what a file would widen or run. It raises for one that must stay behind.
_Review = Callable[[Path], tuple[str, ...]]
_INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md")


def plan_files(job: ImportJob) -> Iterator[PlanEntry]:
    kinds: list[tuple[str, Callable[[], list[Path]], _Review]] = [
        *(("instructions", partial(_named, job, name), _plain) for name in _INSTRUCTIONS),
        ("prompts", partial(files_ending, job.codex / "prompts", ".md"), _plain),
        # Codex's own are in `.system`.
        ("skills", lambda: sorted(job.codex.glob("skills/[!.]*/")), _plain),
        ("agents", partial(files_ending, job.codex / "agents", ".toml"), _plain),
        ("rules", partial(files_ending, job.codex / "rules", ".rules"), _rules),
        ("hooks", partial(_named, job, "hooks.json"), partial(_hooks, job)),
    ]
    for kind, find, review in kinds:
        yield from guarded(kind, _plan_kind(kind, find, review, job))
    if os.path.exists(job.codex / "memories" / "memory_summary.md"):
        yield LeftOut("memories", "Codex's are for all projects, and triode's are for one")


def _named(job: ImportJob, name: str) -> list[Path]:
    file = as_saved(job.codex / name)
    return [file] if os.path.lexists(file) else []


def _plan_kind(
    kind: str, find: Callable[[], list[Path]], review: _Review, job: ImportJob
) -> Iterator[PlanEntry]:
    for name in (source.relative_to(job.codex) for source in find()):
        yield from guarded(name, _plan_file(kind, name, review, job))


def _plan_file(kind: str, name: Path, review: _Review, job: ImportJob) -> Iterator[PlanEntry]:
    source, home = job.codex / name, job.launch.home
    # Rules add up, so these go beside the user's own default.rules.
    target = as_saved(home / (name.with_name(f"codex-{name.name}") if kind == "rules" else name))
    rivals = [as_saved(home / n) for n in _INSTRUCTIONS] if kind == "instructions" else [target]
    if _same(source, target):
        return
    if any(_is_users_own(rival, job) for rival in rivals):
        yield LeftOut(str(name), KEPT)
    elif not job.with_keys and _holds_key(source):
        yield LeftOut(str(name), WITHHELD)
    else:
        yield ImportStep(kind, source.name, partial(_copy, source, target), review(source))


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


def _plain(file: Path) -> tuple[str, ...]:
    return ()


def _rules(file: Path) -> tuple[str, ...]:
    return widening_lines(read_rules(file))


def _hooks(job: ImportJob, file: Path) -> tuple[str, ...]:
    if has_hook_off(file, job):
        raise TriodeError(HOOK_OFF)
    hooks, warnings = hooks_in_file(file)
    return (*(hook.summary for hook in hooks), *warnings)


def _copy(source: Path, target: Path) -> None:
    """All of it or none. A link stays one, so that what it leads to is not copied into view."""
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
            yield from guarded(f"plugin {id}", _plan_plugin(id, job))


def _plan_plugin(id: str, job: ImportJob) -> Iterator[PlanEntry]:
    name, _, market = id.partition("@")
    cache = job.codex / "plugins" / "cache" / checked_name(market) / checked_name(name)
    if not (versions := list(cache.glob("[!.]*/"))):
        raise TriodeError("Codex has no copy of it")
    plugin = install.examine(max(versions, key=os.path.getmtime), name, job.launch)
    if os.path.lexists(plugins_folder(job.launch) / plugin.name):
        return
    if not job.with_keys and any(keys_with_secrets(_literal(plugin))):
        raise TriodeError(WITHHELD)
    yield ImportStep("plugins", plugin.name, partial(_install, plugin, job), tuple(plugin.runs))


def _literal(plugin: Plugin) -> dict[tuple[str, ...], object]:
    """A value that names a variable holds no key itself."""
    return {key: value for key, value in leaves(plugin.servers) if "${" not in str(value)}


def _install(shown: Plugin, job: ImportJob) -> None:
    if os.path.lexists(plugins_folder(job.launch) / shown.name):
        raise TriodeError(KEPT)
    installed = install.install(shown.root, shown.name, job.launch)
    if installed.runs and installed.runs == shown.runs:
        install.trust(shown.name, job.launch)
