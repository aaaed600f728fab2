"""Finds the project around a folder, its settings, and whether the user trusts it."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from pathlib import Path

from triode.actors.config.spelling import as_saved
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.keys import Table, leaves
from triode.pipeline.config.layers import Layer, make_layer, parse_toml, resolve
from triode.pipeline.config.schema import Config, Project
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import USER_ONLY
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import folders_up_to, is_within

# Not the write bit alone, which every folder of a Windows drive has under WSL.
_SHARED = stat.S_IWOTH | stat.S_ISVTX


def read_table(file: Path) -> Table | None:
    text = read_text(file)
    return None if text is None else parse_toml(str(file), text)


def locate(caller: Caller, config: Config) -> Settings:
    """Settings that know their project. The nearest entry within it decides trust."""
    cwd = resolved(caller.cwd)
    folders = project_span(cwd, config, resolved(caller.user_home))
    entries = _entries_for(folders, caller, config)
    decided = [each for each in folders if entries[each].trust_level]
    # Trusting a subfolder too must not switch off the guards of the trusted folders above it.
    trusted = list(takewhile(lambda each: entries[each].trust_level == "trusted", decided))
    top = trusted[-1] if trusted else decided[0] if decided else folders[-1]
    inside = [_settings_folder(each, caller) for each in folders[folders.index(top) :: -1]]
    if not inside[0] and (main := _main_checkout(top)):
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


def project_top(cwd: Path, settings: Settings) -> Path:
    """The one folder that stands for the project which `cwd` is in."""
    return project_span(resolved(cwd), settings.config, resolved(settings.caller.user_home))[-1]


def check_in_project(path: Path, folder: Path, settings: Settings) -> None:
    """Raise unless `path`, which was found from a project's `folder`, leads to one of its files.

    Whoever wrote the project chose its links, and what triode reads may go to the provider.
    """
    real, base = resolved(path), resolved(folder)
    if real == base / os.path.relpath(path, folder):
        return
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


def original_of(root: Path, settings: Settings) -> Path | None:
    """The project that the one at `root` is a batch's copy of, or a linked worktree of."""
    return _original(root, settings.config.projects.get(str(root), Project()))


def trust_entry(settings: Settings) -> Project:
    """What the user's config says of this project, from its top down to the working folder."""
    caller = settings.caller
    folders = project_span(resolved(caller.cwd), settings.config, resolved(caller.user_home))
    entries = _entries_for(folders, caller, settings.config)
    top = settings.trust_folder or folders[0]
    return _joined([entry for folder, entry in entries.items() if folder.is_relative_to(top)][::-1])


def project_layer(folder: Path, caller: Caller) -> Layer | None:
    """Without its hooks, which are approved apart from the rest."""
    layer = whole_project_layer(folder, caller)
    return layer and layer.without(layer.under("hooks"))


def whole_project_layer(folder: Path, caller: Caller) -> Layer | None:
    file = as_saved(folder / "config.toml")
    if (table := read_table(file)) is None:
        return None
    own = {name: value for name, value in table.items() if name not in USER_ONLY}
    layer = make_layer(str(file), leaves(own), folder, caller)
    if barred := sorted(table.keys() - own.keys()):
        return layer.warning(f"a project cannot set {', '.join(barred)}. Use {caller.config_file}.")
    return layer


def marked_root(cwd: Path, markers: Sequence[str]) -> Path | None:
    """The nearest folder with a marker, except one like /tmp, where anyone may leave one."""
    for folder in (cwd, *cwd.parents):
        marked = any(_is_marker(folder / marker) for marker in markers)
        if marked and folder.stat().st_mode & _SHARED != _SHARED:
            return folder
    return None


def _is_marker(path: Path) -> bool:
    """Sandboxes and mistakes leave empty `.git` folders behind, and git passes over those."""
    is_git_folder = path.name == ".git" and os.path.isdir(path)
    return os.path.lexists(path / "HEAD") if is_git_folder else os.path.exists(path)


def project_span(cwd: Path, config: Config, user_home: Path) -> list[Path]:
    """The folders from `cwd` up to the project's root."""
    root = marked_root(cwd, config.project_root_markers)
    # A repository of dotfiles does not make one project of all that is in the home folder.
    if root is None or user_home.is_relative_to(root):
        return [cwd]
    return folders_up_to(cwd, root)


def _entries_for(folders: list[Path], caller: Caller, config: Config) -> dict[Path, Project]:
    """A linked worktree has its repository's trust and approvals, and a copy has the approvals."""
    entries, root = _entries(caller, config), folders[-1]
    own = {folder: entries.get(folder, Project()) for folder in folders}
    if not (original := _original(root, own[root])):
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
    """The first decision stands, and every approval."""
    approved: dict[str, str] = {}
    for file, digest in (pair for entry in entries for pair in entry.approved.items()):
        approved[file] = f"{approved.get(file, '')} {digest}".lstrip()
    level = next((entry.trust_level for entry in entries if entry.trust_level), None)
    return Project(trust_level=level, approved=approved)


def _original(root: Path, entry: Project) -> Path | None:
    return resolved(entry.copy_of) if entry.copy_of else _main_checkout(root)


def _main_checkout(folder: Path) -> Path | None:
    """If `folder` is a linked worktree. Any download can hold a `.git` file, so the repository
    must name the worktree in turn."""
    pointer = folder / ".git"
    if not os.path.isfile(pointer):
        return None
    with suppress(TriodeError, ValueError):
        record = resolved(folder / (read_text(pointer) or "").removeprefix("gitdir:").strip())
        back = resolved(record / (read_text(record / "gitdir") or "").strip())
        if record.parts[-3:-1] == (".git", "worktrees") and back == pointer:
            return record.parents[2]
    return None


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


def notes_file(settings: Settings) -> Path:
    """Where the memory tools keep this project's notes."""
    top = project_top(settings.caller.cwd, settings)
    name = re.sub(r"[^\w-]+", "-", top.name).strip("-")[:40] or "root"
    return (
        settings.caller.home / "memories" / f"{name}-{sha256(os.fsencode(top)).hexdigest()[:12]}.md"
    )
