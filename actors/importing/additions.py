"""Plans the adding of settings, files and plugins to the user's own, whatever agent had them."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from triode.actors.config.edit import write_values
from triode.actors.config.load import profile_files
from triode.actors.config.project import read_table
from triode.actors.config.spelling import as_saved
from triode.actors.importing.steps import KEPT, WITHHELD, ImportJob, ImportStep, LeftOut, PlanEntry
from triode.actors.plugins import install, plugins_folder
from triode.actors.system.files import private_folder, read_prose, replace_file, resolved
from triode.actors.system.trees import files_under, scratch_folder
from triode.pipeline.config.keys import Key, join_key, leaves, show
from triode.pipeline.config.layers import file_layer
from triode.pipeline.errors import TriodeError
from triode.pipeline.importing.settings import has_known_key, keys_with_secrets, merge
from triode.pipeline.plugins import Plugin

INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md")
# Returns what a file would allow or run, for the preview. It raises if the file must be left out.
Describe = Callable[[Path], tuple[str, ...]]


def check_folders(job: ImportJob, agent: str) -> None:
    if not os.path.isdir(job.source):
        raise TriodeError(f"There is no folder {job.source}. Name {agent}'s home with --from.")
    if resolved(job.target).is_relative_to(resolved(job.source)):
        raise TriodeError(f"triode's home is in {job.source}, which an import must not change.")


def plan_values(values: dict[Key, Any], job: ImportJob) -> Iterator[PlanEntry]:
    merged = merge(values, _own_values(job), job.with_keys)
    yield from (LeftOut(name, KEPT) for name in merged.kept)
    yield from (LeftOut(name, WITHHELD) for name in merged.withheld)
    if merged.added:
        secret = set(keys_with_secrets(merged.added))
        lines = (
            f"{join_key(key)} = {'(a key)' if key in secret else show(value)}"
            for key, value in merged.added.items()
        )
        write = partial(_write_missing, values, set(merged.added), job)
        yield ImportStep("settings", "config.toml", write, tuple(lines))


def _write_missing(values: dict[Key, Any], shown: set[Key], job: ImportJob) -> None:
    """Merges again before it writes, as the user may have edited their file since the preview."""
    still = merge(values, _own_values(job), job.with_keys).added
    write_values(job.caller, {key: still[key] for key in still if key in shown}, job.target)


def _own_values(job: ImportJob) -> dict[Key, Any]:
    file = as_saved(job.target / "config.toml")
    written = dict(leaves(read_table(file) or {}))
    # Under their present names too, in case the user wrote an older one.
    values = file_layer(str(file), written.items(), file.parent, job.caller).values | written
    return values | {("profiles", name): True for name in profile_files(job.target)}


def no_details(file: Path) -> tuple[str, ...]:
    return ()


def plan_copy(
    kind: str, source: Path, target: Path, job: ImportJob, describe: Describe = no_details
) -> Iterator[PlanEntry]:
    name, target = str(source.relative_to(job.source)), as_saved(target)
    if is_same(source, target):
        return
    if os.path.lexists(target):
        yield LeftOut(name, KEPT)
    elif not job.with_keys and _holds_key(source):
        yield LeftOut(name, WITHHELD)
    else:
        yield ImportStep(kind, source.name, partial(_copy, source, target), describe(source))


def plan_text(
    kind: str, text: str, target: Path, job: ImportJob, details: tuple[str, ...] = ()
) -> Iterator[PlanEntry]:
    """Plans a file that was translated from the other agent's form."""

    def write() -> None:
        if os.path.lexists(private_folder(target.parent) / target.name):
            raise TriodeError(KEPT)
        replace_file(target, text.encode(), private=False)

    if (existing := read_prose(as_saved(target))) is not None:
        yield from [LeftOut(target.name, KEPT)] * (existing != text)
    elif not job.with_keys and has_known_key(text):
        yield LeftOut(target.name, WITHHELD)
    else:
        yield ImportStep(kind, target.name, write, details)


def place_for_rules(wanted: Path, has_them: Callable[[Path], bool]) -> Path:
    """Rules add up, so those that changed since an earlier import get a file beside the first."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
    files = map(as_saved, chain([wanted], numbered))
    return next(file for file in files if not os.path.lexists(file) or has_them(file))


def _holds_key(source: Path) -> bool:
    if source.is_dir():  # A link to a folder copies nothing.
        return not source.is_symlink() and any(f.name == ".env" for f in files_under(source))
    if source.suffix.lower() == ".toml":
        return any(keys_with_secrets(dict(leaves(read_table(source) or {}))))
    return has_known_key(read_prose(source) or "")


def is_same(source: Path, target: Path) -> bool:
    if source.is_dir():
        files = (path for path in files_under(source) if path.is_file())
        return target.is_dir() and all(is_same(f, target / f.relative_to(source)) for f in files)
    return source.is_file() and target.is_file() and filecmp.cmp(source, target, shallow=False)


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


def plan_plugin(folder: Path, name: str, job: ImportJob) -> Iterator[PlanEntry]:
    plugin = install.examine(folder, name, job.caller)
    if os.path.lexists(plugins_folder(job.caller) / plugin.name):
        return
    if not job.with_keys and any(keys_with_secrets(_literal_values(plugin))):
        raise TriodeError(WITHHELD)
    details = (*plugin.runs, *plugin.warnings)
    yield ImportStep("plugins", plugin.name, partial(_install, plugin, job), details)


def _literal_values(plugin: Plugin) -> dict[tuple[str, ...], object]:
    """The servers' settings, without those that name a variable and so hold no key themselves."""
    return {key: value for key, value in leaves(plugin.servers) if "${" not in str(value)}


def _install(shown: Plugin, job: ImportJob) -> None:
    if os.path.lexists(plugins_folder(job.caller) / shown.name):
        raise TriodeError(KEPT)
    installed = install.install(shown.root, shown.name, job.caller)
    if installed.runs and installed.runs == shown.runs:
        install.trust(shown.name, job.caller)
