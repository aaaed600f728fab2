"""Tells from a failed check's output whether the set-up may be at fault, and not the diff."""

import os
import re

from msgspec import Struct

from triode.pipeline.batch.grading import file_patches
from triode.pipeline.protocol.commands import TIMED_OUT

_NOT_FOUND, _BROKEN_PIPE = 127, 141
_CANNOT_START = {126: "a program cannot be run", _NOT_FOUND: "a program was not found"}
_ENDING_CHARS = 4000
# What programs say when they lack something before any test has run. Each ends the output.
_MISSING = {
    "module": (
        r"python[\d.]*: No module named ([\w.]+)",
        r"^(?:E +)?ModuleNotFoundError: No module named '(\w+)'",
        r"^E +ModuleNotFoundError: No module named '(\w+)'(?:\n.*)*\n.* during collection.*\n.*",
    ),
    "file": (
        r"python[\d.]*: can't open file '(.+)': .*",
        r"^ERROR: file or directory not found: ([^\n:]+).*(?:(?:\n.*)*no tests ran.*)?",
        r"^make: \*\*\* No targets specified and no (makefile) found.*",
    ),
    "program": (r"^(?:make|\S*sh)\S*: (?:(?:line )?\d+: )?(\S+): .*\n.*\*\*\* .* Error 127",),
    "target": (r"^make: \*\*\* No rule to make target .([^\s']+)'\.  Stop\.",),
    "script": (r'^npm (?:error|ERR!) Missing script: "(.+)"(?:\nnpm .*)*',),
    "option": (r"error: unrecognized arguments: (--[\w-]+).*\n +inifile: .*\n +rootdir: .*",),
}
_COLOURS_OR_MAKES_LAST_LINE = r"\x1b\[[\d;]*m|\nmake\S*: \*\*\* .* Error [1-5]\s*\Z"
_NO_SUCH_PROGRAM = r"(?m)sh: (?:line \d+: )?([^/\n].*): No such file or directory\Z"
# Prompts and tests name these in passing, so a mention does not ask for them.
_OF_THE_CHECK = re.compile(
    r"pytest|nose2?|[tn]ox|coverage|mypy|ruff|flake8|pylint|python3?|node|go|cargo|makefile"
    r"|(run[_-]?)?(tests?|check|verify|grade|eval)(\.sh)?"
)
_ABOUT_IMPORTS = re.compile(r"\b(imports?|ImportError|ModuleNotFoundError|dependenc(y|ies))\b")


class Suspicion(Struct, frozen=True):
    """Why a check failed, where that is not simply a failing test."""

    reason: str  # It follows "since".
    is_fault: bool  # Of the set-up. Otherwise the diff may as well be to blame.


def suspect(code: int, output: str, patch: bytes, prompt: str) -> Suspicion | None:
    """The diff may be to blame for what it touches, and for what the prompt asks for by name."""
    ending = re.sub(_COLOURS_OR_MAKES_LAST_LINE, "", output[-_ENDING_CHARS:]).rstrip()
    if code == TIMED_OUT:
        return Suspicion("it ran out of time", is_fault=False)
    if code == _BROKEN_PIPE:
        return Suspicion("`grep -q` or `head` closed a pipe, which fails under pipefail", True)
    if ending.count("INTERNALERROR> ") > 1:
        return Suspicion("pytest crashed", is_fault=not _names_a_file_of(patch, ending))
    if missing := _what_is_missing(code, ending):
        kind, name = missing
        is_fault = not _may_be_the_tasks(kind, name, patch, prompt)
        return Suspicion(f"the {kind} {name} is missing", is_fault)
    if code in _CANNOT_START and not _names_a_file_of(patch, ending.rpartition("\n")[2]):
        named = re.search(r"(\S+): (?:command )?not found\Z", ending)
        reason = f"the program {named[1]} was not found" if named else _CANNOT_START[code]
        return Suspicion(reason, is_fault=True)
    return None


def _what_is_missing(code: int, ending: str) -> tuple[str, str] | None:
    if code == _NOT_FOUND and (found := re.search(_NO_SUCH_PROGRAM, ending)):
        return "program", os.path.basename(found[1])
    for kind, patterns in _MISSING.items():
        for pattern in patterns:
            if found := re.search(rf"(?m){pattern}\Z", ending):
                return kind, os.path.basename(found[1].rstrip("/"))
    return None


def _may_be_the_tasks(kind: str, name: str, patch: bytes, prompt: str) -> bool:
    """Whether the task was to provide it, or the diff removed it or began to need it."""
    if _OF_THE_CHECK.fullmatch(name):
        touched = {os.path.basename(part.path).lower() for part in file_patches(patch)}
        return not touched.isdisjoint({name, "makefile", "package.json"})
    if kind == "module" and _ABOUT_IMPORTS.search(prompt):
        return True
    changed_lines = b"\n".join(re.findall(rb"(?m)^(?:[+-]|diff ).*", patch))
    text = f"{prompt}\n{changed_lines.decode(errors='replace')}"
    return bool(re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", text))


def _names_a_file_of(patch: bytes, text: str) -> bool:
    named = {os.path.basename(word) for word in re.split(r""": |["'\n]""", text)}
    return any(os.path.basename(part.path) in named for part in file_patches(patch))
