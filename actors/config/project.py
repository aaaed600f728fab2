"""Finds a project's settings folders, and whether the user trusts it."""

import os
import re
from hashlib import sha256
from itertools import takewhile
from pathlib import Path

from triode.actors.config.spelling import as_saved
from triode.actors.system.files import read_text, resolved
from triode.actors.system.project_root import (
    copied_from,
    main_checkout,
    marked_root,
    original_by_entry,
    original_of,
    project_span,
    project_top,
)
from triode.pipeline.config.environments import SSH, chosen_environment
from triode.pipeline.config.keys import Table, leaves
from triode.pipeline.config.layers import Layer, file_layer, parse_toml, resolve
from triode.pipeline.config.schema import Config, Project
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import USER_ONLY
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import folders_up_to, is_within


def read_table(file: Path) -> Table | None:
    text = read_text(file)
    return None if text is None else parse_toml(str(file), text)


def locate(caller: Caller, config: Config) -> Settings:
    """Settings that describe the project around the caller. The nearest entry decides trust."""
    cwd = resolved(caller.cwd)
    folders = project_span(cwd, config, resolved(caller.user_home))
    entries = _entries_for(folders, caller, config)
    decided = [each for each in folders if entries[each].trust_level]
    # Trusting a subfolder too must not switch off the guards of the trusted folders above it.
    trusted = list(takewhile(lambda each: entries[each].trust_level == "trusted", decided))
    top = trusted[-1] if trusted else decided[0] if decided else folders[-1]
    inside = [_settings_folder(each, caller) for each in folders[folders.index(top) :: -1]]
    if not inside[0] and (main := main_checkout(top)):
        # Git leaves an ignored `.triode` out of a new worktree.
        is_trusted = _entries(caller, config).get(main, Project()).trust_level == "trusted"
        inside[0] = _settings_folder(main, caller) if is_trusted else None
    return Settings(
        caller=caller,
        config=config,
        project_root=marked_root(caller.cwd, config.project_root_markers),
        trust=entries[top].trust_level or "unknown",
        trust_folder=top,
        project_folders=tuple(filter(None, inside)),
    )


def check_in_project(path: Path, folder: Path, settings: Settings) -> None:
    """Raise unless `path`, which was found from a project's `folder`, leads to one of its files.

    Whoever wrote the project chose its links, and what triode reads may go to the provider.
    """
    if resolved(path) != resolved(folder) / os.path.relpath(path, folder):
        check_target(path, folder, settings)


def check_target(path: Path, folder: Path, settings: Settings) -> None:
    """Raises unless a link or an import in a project's `folder` may lead to `path`."""
    real, base = resolved(path), resolved(folder)
    top = project_top(settings.caller.cwd, settings)
    top = top if is_within(base, top) else project_top(base, settings)
    if not is_within(real, top):
        raise TriodeError(f"{path} leads out of the project, to {real}. Use a copy instead.")
    names = [name.lower() for name in real.relative_to(top).parts]
    if any(name in (".git", ".env") or name.startswith(".env.") for name in names):
        raise TriodeError(f"{path} leads to {real}, which may hold secrets.")


def restricting_folders(settings: Settings) -> list[Path]:
    """The settings folders whose restrictions apply, whatever the user's trust in them."""
    caller, cwd = settings.caller, resolved(settings.caller.cwd)
    spans = [project_span(cwd, settings.config, resolved(caller.user_home))]
    if original := original_of(root := spans[0][-1], settings):
        spans.insert(0, folders_up_to(original / cwd.relative_to(root), original))
    found = (_settings_folder(folder, caller) for span in spans for folder in reversed(span))
    return list(dict.fromkeys(filter(None, [*found, *settings.project_folders])))


def trust_entry(settings: Settings) -> Project:
    """What the user's config says of this project, from its top down to the working folder."""
    caller = settings.caller
    folders = project_span(resolved(caller.cwd), settings.config, resolved(caller.user_home))
    entries = _entries_for(folders, caller, settings.config)
    top = settings.trust_folder or folders[0]
    return _joined([entry for folder, entry in entries.items() if folder.is_relative_to(top)][::-1])


def name_outside_batch(file: str, settings: Settings) -> str | None:
    """The name by which the user knows a file of a batch's copy. None if this is no such copy.

    It is the same in every run, so a batch prints a warning about the file only once.
    """
    caller = settings.caller
    root = project_span(resolved(caller.cwd), settings.config, resolved(caller.user_home))[-1]
    original = settings.config.projects.get(str(root), Project()).copy_of
    if not (original or is_within(root, resolved(caller.home) / "batch")):
        return None
    return os.path.join(original or "", os.path.relpath(file, root))


def project_layer(folder: Path, caller: Caller) -> Layer | None:
    """The project's settings without its hooks, which are approved separately."""
    layer = whole_project_layer(folder, caller)
    return layer and layer.without(layer.under("hooks"))


def whole_project_layer(folder: Path, caller: Caller) -> Layer | None:
    file = as_saved(folder / "config.toml")
    if (table := read_table(file)) is None:
        return None
    own = {name: value for name, value in table.items() if name not in USER_ONLY}
    layer = file_layer(str(file), leaves(own), folder, caller)
    if barred := sorted(table.keys() - own.keys()):
        return layer.warning(f"a project cannot set {', '.join(barred)}. Use {caller.config_file}.")
    return layer


def memory_root(folder: Path, settings: Settings) -> Path:
    """The project whose notes and past threads a folder has. A copy has those of its original."""
    top = project_top(folder, settings)
    return copied_from(top, settings.caller.home) or top


def notes_file(settings: Settings) -> Path:
    """Where the memory tools keep this project's notes."""
    top = memory_root(settings.caller.cwd, settings)
    if (place := chosen_environment(settings.config)).ssh:  # The local folder is not the project.
        top = Path(f"ssh:{place.ssh.removeprefix(SSH)}:{place.cwd}")
    name = re.sub(r"[^\w-]+", "-", top.name).strip("-")[:40] or "root"
    return (
        settings.caller.home / "memories" / f"{name}-{sha256(os.fsencode(top)).hexdigest()[:12]}.md"
    )


def _entries_for(folders: list[Path], caller: Caller, config: Config) -> dict[Path, Project]:
    """A linked worktree has its repository's trust and approvals, and a copy has the approvals."""
    entries, root = _entries(caller, config), folders[-1]
    own = {folder: entries.get(folder, Project()) for folder in folders}
    if original := copied_from(root, caller.home):  # That may be a linked worktree in its turn.
        entries = _entries_for([original / f.relative_to(root) for f in folders], caller, config)
    elif not (original := original_by_entry(root, own[root])):
        return own

    def inherited(folder: Path) -> Project:
        theirs = entries.get(original / folder.relative_to(root), Project())
        here = {
            str(root / Path(file).relative_to(original)): digest
            for file, digest in theirs.approved.items()
            if Path(file).is_relative_to(original)
        }
        level = None if own[root].copy_of else theirs.trust_level
        return Project(trust_level=level, approved=theirs.approved | here)

    return {folder: _joined([entry, inherited(folder)]) for folder, entry in own.items()}


def _joined(entries: list[Project]) -> Project:
    """Keeps the first trust level that is set, and every approval."""
    approved: dict[str, str] = {}
    for file, digest in (pair for entry in entries for pair in entry.approved.items()):
        approved[file] = f"{approved.get(file, '')} {digest}".lstrip()
    level = next((entry.trust_level for entry in entries if entry.trust_level), None)
    return Project(trust_level=level, approved=approved)


def _entries(caller: Caller, config: Config) -> dict[Path, Project]:
    named = config.projects
    real = {resolved(resolve(name, caller.home, caller)): entry for name, entry in named.items()}
    # Answers are saved under the real path, so that spelling is the most recent.
    return {path: named.get(str(path), entry) for path, entry in real.items()}


def _settings_folder(folder: Path, caller: Caller) -> Path | None:
    found = next((p for p in (folder / ".triode", folder / ".codex") if os.path.isdir(p)), None)
    if found is None or folder == resolved(caller.user_home):
        return None
    homes = (caller.home, caller.env.get("CODEX_HOME") or caller.home)
    return None if resolved(found) in map(resolved, homes) else found
