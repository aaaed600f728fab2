"""Which paths a command may change.

triode sends the folders that are writable and the paths in them that are not. One more rule holds
for any repository inside a project's folder, whether it was there before or the command makes it:
a command may use it, but cannot make it run a program when the user later types `git status`.
So it can write neither that repository's hooks nor a file in it that its settings point at.
"""

import os
import re
from functools import lru_cache
from typing import Literal

from triode.actors.supervisor.git_config import git_folders_of, pointed_at, route
from triode.actors.supervisor.messages import Confinement

# "project" is the user's own files, and "scratch" is the temp folder and caches. "git" is the rest
# of a git folder that is nested or granted, "git config" its settings, and "git control" its hooks
# and links and what its settings point at.
Zone = Literal["read-only", "scratch", "project", "git", "git config", "git control"]
PLAIN_ZONES = ("scratch", "project", "git")  # Any change is allowed in these.

MAX_CONFIG_BYTES = 2**20
GIT_SEQUENCES = (b"rebase-merge", b"sequencer")  # Where git keeps the steps that remain.
_MAX_FOLDERS = 20_000
_GIT_CONFIGS = (b"config", b"config.worktree")
_GIT_DATA = {b"refs", b"logs", b"objects"}  # A branch there may have any name.
# Git has too many settings that name a program to list them, so the harmless ones are listed.
_HARMLESS = re.compile(
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    rb"|eol|safecrlf|precomposeunicode|quotepath|sparsecheckout(cone)?|longpaths|untrackedcache)"
    rb"|extensions\.(objectformat|refstorage|worktreeconfig|partialclone)|index\.sparse"
    rb"|user\.(name|email)|init\.defaultbranch|(commit|tag)\.gpgsign"
    rb"|submodule\.(url|active|branch)"
    rb"|remote\.(url|pushurl|fetch|push|tagopt|promisor|partialclonefilter|pushdefault|prune)"
    rb"|branch\.(remote|pushremote|merge|rebase|(vscode|gh)-merge-base)|fetch\.prune"
    rb"|gc\.auto|pull\.(rebase|ff)|push\.(default|autosetupremote)|merge\.(conflictstyle|ff)"
    rb"|rebase\.auto(squash|stash)|diff\.(renames|algorithm|colormoved)|(color|advice|rerere)\.\w+"
    rb"|receive\.denycurrentbranch|uploadpack\.allowfilter"
    rb"|lfs\.(repositoryformatversion|access|locksverify)",
    re.IGNORECASE,
)
_SECTION = re.compile(rb'\s*\[([\w-]+)( "[^"\\]*")?\]\s*')
# No continued lines, and no `helper::address`, which makes a URL name a program.
_SETTING = re.compile(rb"\s*([\w-]+)\s*(=(?!.*::)[^\\]*)?")
_BLANK = re.compile(rb"\s*([#;].*)?")


class WritePolicy:
    """Looks up the zone that a path is in."""

    def __init__(self, confinement: Confinement) -> None:
        self._writable: dict[bytes, Zone] = dict.fromkeys(confinement.scratch_folders, "scratch")
        self._writable |= dict.fromkeys(confinement.project_folders, "project")
        self._writable |= dict.fromkeys(confinement.git_folders, "git")
        # These match in any letter case, since many file systems take `.GIT` for `.git`.
        self._read_only = {_folded(path) for path in confinement.read_only}
        self._above_read_only = {
            path[:end] for path in self._read_only for end in range(len(path)) if path[end] == "/"
        }
        self._git_configs = [*map(os.fsdecode, confinement.git_configs)]
        self._home = os.fsdecode(confinement.home)
        self._dot_files = confinement.home.rstrip(b"/") + b"/."
        # By folder: what the nested repositories around it point at, each with a slash at its end.
        self._targets: dict[bytes, tuple[str, ...]] = {}
        self._of_folder = lru_cache(maxsize=4096)(self._look_up)

    def zone(self, path: bytes) -> Zone:
        """`path` is absolute, and has no link, `.` or `..` before its last name."""
        folder = path.rpartition(b"/")[0]
        zone, start = self._entry(path) or self._of_folder(folder)
        if zone == "git":
            return zone_in_git(path[start:].lower().split(b"/")[1:])
        if zone != "project":
            return zone
        # With it the top folder could become a bare repository, whose config nobody has checked.
        if path[start:] == b"/HEAD" and not os.path.lexists(path):
            return "git control"
        zone = _zone_by_name(path[start:])
        if zone in PLAIN_ZONES and self._is_target(path, folder, start):
            self.forget()  # The repository may be gone, and a clone be taking its place.
            return "git control" if self._is_target(path, folder, start) else zone
        return zone

    def is_read_only(self, path: bytes) -> bool:
        """By the listed paths alone. Each hidden path is among those."""
        return (self._entry(path) or self._of_folder(path.rpartition(b"/")[0]))[0] == "read-only"

    def holds_read_only(self, path: bytes) -> bool:
        """Whether renaming this, or making it a link, would move a read-only path."""
        if (name := _folded(path)) in self._above_read_only:
            return True
        zone, start = self._of_folder(folder := path.rpartition(b"/")[0])
        targets = self._targets_around(folder, start) if zone == "project" else ()
        return any(target.startswith(f"{name}/") for target in targets if target != f"{name}/")

    def holds_writable(self, path: bytes) -> bool:
        """Whether this folder has to exist before a granted path can be written."""
        return any(writable.startswith(path + b"/") for writable in self._writable)

    def forget(self, folder: bytes | None = None) -> None:
        """Call this when `folder`, or any folder, may have come to hold another repository."""
        if folder is None or folder in self._targets:
            self._targets.clear()

    def _is_target(self, path: bytes, folder: bytes, start: int) -> bool:
        targets = self._targets_around(folder, start)
        return bool(targets) and f"{_folded(path)}/".startswith(targets)

    def _targets_around(self, folder: bytes, start: int) -> tuple[str, ...]:
        """Looks for a `.git` once in each folder that is written in, so nothing is searched."""
        if len(self._targets) > _MAX_FOLDERS:
            self.forget()
        unknown = []
        while len(folder) > start and folder not in self._targets:
            unknown.append(folder)
            folder = folder.rpartition(b"/")[0]
        targets = self._targets[folder] if len(folder) > start else ()
        for folder in reversed(unknown):
            if os.access(folder + b"/.git", os.F_OK):
                targets += self._targets_of(os.fsdecode(folder))
            self._targets[folder] = targets
        return targets

    def _targets_of(self, checkout: str) -> tuple[str, ...]:
        found = pointed_at(checkout, git_folders_of(checkout), self._git_configs, self._home)
        paths = map(os.fsencode, found | {*route(f"{checkout}/.git")[:-1]})
        return tuple(f"{_folded(path)}/" for path in paths if _zone_by_name(path) in PLAIN_ZONES)

    def _look_up(self, folder: bytes) -> tuple[Zone, int]:
        while not (entry := self._entry(folder)):
            if not folder:
                return "read-only", 0
            folder = folder.rpartition(b"/")[0]
        return entry

    def _entry(self, path: bytes) -> tuple[Zone, int] | None:
        """The zone that begins at `path`, and where in it the rule for repositories begins."""
        if zone := self._writable.get(path or b"/"):
            return zone, len(path if zone == "git" else path.removesuffix(b"/.git"))
        # The home's dot-files cannot all be listed, since a new one such as .zshenv counts too.
        is_dot_file = path.startswith(self._dot_files) and b"/" not in path[len(self._dot_files) :]
        return ("read-only", 0) if is_dot_file or _folded(path) in self._read_only else None


def risky_settings(config: bytes) -> set[tuple[bytes, bytes]]:
    """The lines of a git config that are not plainly harmless, each with its section's header."""
    risky, header, section = set(), b"", b""
    for line in config.split(b"\n"):
        if b"[" in line.partition(b"=")[0] and not _BLANK.fullmatch(line):
            header, plain = line, _SECTION.fullmatch(line)
            section, harmless = plain[1] if plain else b"", bool(plain)
        elif setting := _SETTING.fullmatch(line):
            harmless = bool(_HARMLESS.fullmatch(b"%s.%s" % (section, setting[1])))
        else:
            harmless = bool(_BLANK.fullmatch(line))
        if not harmless:
            risky.add((header, line))
    return risky


def _zone_by_name(path: bytes) -> Zone:
    _, git, inside = (path.lower() + b"/").partition(b"/.git/")
    return zone_in_git(inside.split(b"/")[:-1]) if git else "project"


def zone_in_git(names: list[bytes]) -> Zone:
    """`names` lead from a `.git` to the path. The `.git` itself could point at other settings."""
    if not names:
        return "git control"
    of_submodule = names[0] in (b"modules", b"worktrees")
    own = names[2:] if of_submodule else names
    if _GIT_DATA.intersection(own[:-1] if of_submodule else own[:1]):
        return "git"
    if names[-1] in _GIT_CONFIGS:
        return "git config"
    is_hook = b"hooks" in own and not names[-1].endswith(b".sample")
    is_control = is_hook or not own or names[-1] in (b"commondir", *GIT_SEQUENCES)
    return "git control" if is_control else "git"


def _folded(path: bytes) -> str:
    return path.decode(errors="surrogateescape").lower()
