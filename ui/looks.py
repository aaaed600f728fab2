"""Tells which calls only read, search or list files."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from triode.pipeline.protocol import items

Verb = Literal["Read", "Searched", "Listed"]

_READERS = {"cat", "nl", "head", "tail", "sed", "wc"}
_FILTERS = {"echo", "pwd", "sort", "cut", "tr", "true"}
# The options whose value is the next word.
_WITH_VALUE = {
    "head": "-[nc]",
    "tail": "-[nc]",
    "nl": "-[bnswv]",
    "grep": "-[ABCm]|--(include|exclude|exclude-dir)",
    "rg": "-[ABCmgtTMd]|--(i?glob|type|context|max-count|max-depth|sort)",
}
_DROPPED_ERRORS = re.compile(r" 2> ?(/dev/null|&1)(?![^\s;|&])")
_STAR = "%2A"  # It stands in for `*`, since a script with a glob does not count as plain.


class Look(NamedTuple):
    verb: Verb
    subject: str  # A pattern that was searched for, or else an absolute path.


def looks_of(cell: object) -> tuple[Look, ...]:
    """Empty for whatever did more than look, and for a failure, which the user should see."""
    match cell:
        case items.DynamicToolCall(tool="read_file", arguments={"file_path": str(path)}):
            return () if cell.status in ("failed", "declined") else (Look("Read", path),)
        case items.CommandExecution(source="agent", shell=None, process_id=None):
            looks = _in_script(cell.script, cell.cwd)
            # A search that finds nothing exits with 1.
            is_search = any(look.verb == "Searched" for look in looks[-1:])
            found_none = is_search and cell.exit_code == 1 and not cell.aggregated_output
            return looks if found_none or cell.status in ("inProgress", "completed") else ()
    return ()


@lru_cache(256)
def _in_script(script: str, cwd: str) -> tuple[Look, ...]:
    from triode.pipeline.policy.shell import only_reads, plain_commands

    script = _DROPPED_ERRORS.sub("", script).replace("*", _STAR)
    if not only_reads(script):
        return ()
    looks = []
    for program, *arguments in plain_commands(script) or ():
        operands = [word.replace(_STAR, "*") for word in _operands(program, arguments)]
        paths = [os.path.normpath(os.path.join(cwd, word)) for word in operands]
        if program == "cd":
            cwd = paths[0] if paths else cwd
        elif program in _READERS:
            looks += [Look("Read", path) for path in paths[program == "sed" :]]
        elif program == "grep" and "-v" in arguments and len(operands) == 1:
            pass  # It only drops lines from a pipe.
        elif program in ("grep", "rg") and "--files" not in arguments:
            looks += [Look("Searched", pattern) for pattern in operands[:1]]
        elif program in ("ls", "rg", "find"):
            looks += [Look("Listed", path) for path in paths or [cwd]]
        elif program not in _FILTERS:
            return ()
    return tuple(looks)


def _operands(program: str, arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word == "--":
            yield from words
        elif program == "find" and word.startswith(("-", "(", "!")):
            return
        elif not word.startswith("-"):
            yield word
        elif re.fullmatch(_WITH_VALUE.get(program, ""), word):
            next(words, None)
