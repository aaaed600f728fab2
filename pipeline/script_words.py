"""Which files a command line may run, going by its words alone."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_INTERPRETER = re.compile(r"(ba|z|da)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|source|\.")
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
_LEADING_VARIABLE = re.compile(r"^(\$\w+|\$\{[^}]*\}|\$\(.*\))(?=/)")
_HOME = re.compile(r"^(~|\$HOME|\$\{HOME\})(?=/)")
_UNQUOTED = re.compile(r"[^\s'\"`;|&()<>=]+")


def named_paths(line: str, cwd: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """Each path that a word may stand for, and whether the line shows it to be a script.

    A variable or a substitution before a slash is taken for the project's root, as it mostly is.
    """
    for words in _readings(line):
        plain = [word for word in words if word and word[0] != "-" and "\0" not in word]
        for before, word in zip(["", *plain], plain, strict=False):
            if _HOME.match(word):
                continue
            name = _LEADING_VARIABLE.sub("", word)
            interpreted = _INTERPRETER.fullmatch(before.rpartition("/")[2]) is not None
            for path in (cwd / name, root / name.lstrip("/")):
                yield path, interpreted or path.suffix in SCRIPT_SUFFIXES


def absolute_paths(line: str, user_home: Path) -> Iterator[Path]:
    """The paths that mean the same in every folder."""
    for word in (word for words in _readings(line) for word in words):
        for part in dict.fromkeys([word, *word.split(":")]):
            path = _HOME.sub(lambda _: str(user_home), part)
            if path.startswith("/") and "\0" not in path:
                yield Path(path)


def _readings(line: str) -> list[list[str]]:
    readings = [_UNQUOTED.findall(line)]  # This sees into `sh -c "..."`.
    with suppress(ValueError):
        readings.append([word.rstrip(";") for word in shlex.split(line)])
    return readings
