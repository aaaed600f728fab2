"""Which paths a command may change.

triode sends the folders that are writable and the paths in them that are not. One more rule holds
for any repository inside a project's folder, whether it was there before or the command makes it:
a command may use it, but cannot make it run a program when the user later types `git status`.
"""

import re
from functools import lru_cache
from typing import Literal

from triode.actors.supervisor.messages import Confinement

# "project" is the user's own files, and "scratch" is the temp folder and caches. "git" is the rest
# of an inner repository's `.git`, "git config" its settings, and "git control" its hooks and links.
Zone = Literal["read-only", "scratch", "project", "git", "git config", "git control"]

_GIT_CONFIGS = (b"config", b"config.worktree")
_GIT_DATA = {b"refs", b"logs", b"objects"}  # A branch there may have any name.
# Git has too many settings that name a program to list them, so the harmless ones are listed.
_HARMLESS = re.compile(
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    rb"|eol|precomposeunicode|quotepath|sparsecheckout(cone)?)"
    rb"|extensions\.(objectformat|refstorage)|user\.(name|email)|init\.defaultbranch"
    rb"|remote\.(url|pushurl|fetch|push|tagopt|promisor|partialclonefilter)"
    rb"|branch\.(remote|merge|rebase)|submodule\.(url|active)|(commit|tag)\.gpgsign"
    rb"|pull\.(rebase|ff)|push\.(default|autosetupremote)|gc\.auto|(color|advice)\.\w+",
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
        # These match in any letter case, since many file systems take `.GIT` for `.git`.
        self._read_only = {_folded(path) for path in confinement.read_only}
        self._above_read_only = {
            path[:end] for path in self._read_only for end in range(len(path)) if path[end] == "/"
        }
        self._of_folder = lru_cache(maxsize=4096)(self._look_up)

    def zone(self, path: bytes) -> Zone:
        """`path` is absolute, and has no link, `.` or `..` before its last name."""
        zone, start = self._entry(path) or self._of_folder(path.rpartition(b"/")[0])
        if zone == "project" and b"/.git" in (rest := path[start:].lower() + b"/"):
            _, git, inside = rest.partition(b"/.git/")
            return _zone_in_git(inside.split(b"/")[:-1]) if git else zone
        return zone

    def holds_read_only(self, path: bytes) -> bool:
        """Whether renaming this, or making it a link, would move a read-only path."""
        return _folded(path) in self._above_read_only

    def _look_up(self, folder: bytes) -> tuple[Zone, int]:
        while not (entry := self._entry(folder)):
            if not folder:
                return "read-only", 0
            folder = folder.rpartition(b"/")[0]
        return entry

    def _entry(self, path: bytes) -> tuple[Zone, int] | None:
        """The zone that begins at `path`, and where in it the rule for repositories begins."""
        if zone := self._writable.get(path or b"/"):
            return zone, len(path.removesuffix(b"/.git"))
        return ("read-only", 0) if _folded(path) in self._read_only else None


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


def _zone_in_git(names: list[bytes]) -> Zone:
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
    return "git control" if is_hook or not own or names[-1] == b"commondir" else "git"


def _folded(path: bytes) -> str:
    return path.decode(errors="surrogateescape").lower()
