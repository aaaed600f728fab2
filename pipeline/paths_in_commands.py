"""Guesses from a command's words, without running it, which paths it touches or runs."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from triode.pipeline.protocol.items import (
    CommandExecution,
    DynamicToolCall,
    FileChange,
    ImageView,
    ThreadItem,
)

_WORD = re.compile(r"""'([^'\n]*)'|"([^"\n]*)"|([^\s'"`|&;<>()=:,]+)""")
_MOST_WORDS = 200
# Instruction files in these folders were written for work on the dependency itself.
_THIRD_PARTY = {"node_modules", "site-packages", "vendor", "third_party", ".git"}


_INTERPRETER = r"(ba|z|da)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|source|\."
SCRIPT_SUFFIXES = {
    ".sh",
    ".bash",
    ".zsh",
    ".py",
    ".js",
    ".mjs",
    ".cjs",
    ".ts",
    ".rb",
    ".pl",
    ".php",
}
_LEADING_VARIABLE = r"^(\$\w+|\$\{[^}]*\}|\$\(.*\))(?=/)"
_HOME = r"^(~|\$HOME|\$\{HOME\})(?=/)"
_UNQUOTED = r"[^\s'\"`;|&()<>=]+"


def paths_named(item: ThreadItem | None) -> list[str]:
    """The paths that a tool call may have touched.

    A wrong guess costs only a check of the disk. Each path's folder is included, since that exists
    even if the file is a pattern or was deleted.
    """
    match item:
        case CommandExecution():
            paths = [os.path.join(item.cwd, ""), *_in_script(item.script, item.cwd)]
        case FileChange():
            paths = [path for c in item.changes for path in (c.path, c.kind.move_path) if path]
        case DynamicToolCall(tool="read_file", arguments={"file_path": str(path)}):
            paths = [path]
        case ImageView():
            paths = [item.path]
        case _:
            return []
    return list({each for path in paths for each in (path, os.path.dirname(path))})


def is_third_party(path: Path) -> bool:
    return not _THIRD_PARTY.isdisjoint(path.parts)


def named_paths(line: str, cwd: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """Each path that a word may stand for, and whether the line shows it to be a script.

    A variable or a substitution before a slash is taken for the project's root, as it mostly is.
    """
    for words in _readings(line):
        plain = [word for word in words if word and word[0] != "-" and "\0" not in word]
        for before, word in zip(["", *plain], plain, strict=False):
            if re.match(_HOME, word):
                continue
            name = re.sub(_LEADING_VARIABLE, "", word)
            interpreted = re.fullmatch(_INTERPRETER, before.rpartition("/")[2]) is not None
            for path in (cwd / name, root / name.lstrip("/")):
                yield path, interpreted or path.suffix in SCRIPT_SUFFIXES


def absolute_paths(line: str, user_home: Path) -> Iterator[Path]:
    """The paths that mean the same in every folder."""
    for word in (word for words in _readings(line) for word in words):
        for part in dict.fromkeys([word, *word.split(":")]):
            path = re.sub(_HOME, lambda _: str(user_home), part)
            if path.startswith("/") and "\0" not in path:
                yield Path(path)


def _in_script(script: str, cwd: str) -> Iterator[str]:
    previous = ""
    for found in islice(_WORD.finditer(script), _MOST_WORDS):
        word = found[found.lastindex or 0]
        yield (path := os.path.join(cwd, word))
        cwd, previous = path if previous == "cd" else cwd, word


def _readings(line: str) -> list[list[str]]:
    readings = [re.findall(_UNQUOTED, line)]  # This sees into `sh -c "..."`.
    with suppress(ValueError):
        readings.append([word.rstrip(";") for word in shlex.split(line)])
    return readings
