"""What is stored about a worktree, and how paths into its project become paths into it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode

ORIGIN = ".origin.json"  # It lies beside the checkout.
ATTEMPT = ".attempt.json"  # So does this, if the worktree was made for a best of N.
MAX_ATTEMPTS = 16

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,59}")
_HINT_WORDS = 4
_HINT_LENGTH = 32
_NAMED_PATHS = 5


class Origin(Struct, frozen=True):
    """Where a worktree came from. It is stored, so its fields' names can never change."""

    source: str  # The root of the checkout that was copied.
    root: str
    prefix: str  # The working folder, from the root.
    made_at: int = 0  # In nanoseconds, when the last file had been copied.
    copied: tuple[str, ...] = ()  # The ignored files and folders that it got.
    left_out: tuple[str, ...] = ()  # Those that were too large, or unreadable.
    # Each environment that lay outside the project, and its copy.
    environments: dict[str, str] = {}
    # The folders that an environment which was not copied imports from the project.
    python_path: tuple[str, ...] = ()

    @property
    def moves(self) -> dict[str, str]:
        return {self.source: self.root} | self.environments

    def variables(self, env: Mapping[str, str], exists: Callable[[str], bool]) -> dict[str, str]:
        """Aims PATH, VIRTUAL_ENV and the like at the copy, except at what it has not got."""
        moved = mover(self.moves)

        def entry(old: str) -> str:
            new = os.fsdecode(moved(os.fsencode(old)))
            return new if new == old or exists(new) or not exists(old) else old

        aimed = {
            name: os.pathsep.join(map(entry, value.split(os.pathsep)))
            for name, value in env.items()
        }
        if self.python_path:
            own = filter(None, [aimed.get("PYTHONPATH")])
            aimed["PYTHONPATH"] = os.pathsep.join([*own, *self.python_path])
        return aimed


def mover(moves: Mapping[str, str]) -> Callable[[bytes], bytes]:
    """Replaces these folders in a text, but not `/a/b` in `/a/b2` or in `/c/a/b`."""
    table = {os.fsencode(old): os.fsencode(new) for old, new in moves.items()}
    folders = b"|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = re.compile(rb"(?<![\w.-])(?:%s)(?![\w.+@~\x80-\xff-])" % folders)
    return lambda text: pattern.sub(lambda found: table[found[0]], text)


def checked_name(name: str) -> str:
    """It must do for a folder and for a branch, also where letter case counts for nothing."""
    if not _NAME.fullmatch(name := name.lower()):
        raise TriodeError(
            f"{name!r} cannot name a worktree. Use up to 60 letters, digits, - and _."
        )
    return name


def name_from(hint: str) -> str:
    words = re.findall(r"[a-z0-9]+", hint[:1000].lower())[:_HINT_WORDS]
    return "-".join(words)[:_HINT_LENGTH].rstrip("-") or "work"


def some_of(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMED_PATHS
    return valid_unicode(", ".join(paths[:_NAMED_PATHS])) + f" and {more:,} more" * (more > 0)


def kept_work_text(paths: tuple[str, ...]) -> str:
    return (
        "Sub-agents left work that is not in your files as they wrote it, so it is kept. "
        f"Take a patch with `git apply`, copy from a folder, or delete it: {', '.join(paths)}"
    )
