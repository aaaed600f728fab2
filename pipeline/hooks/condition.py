"""A hook's `if`: one of Claude Code's permission rules, such as `Bash(git *)` or `Edit(*.ts)`."""

import os
import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from triode.pipeline.hooks.folders import Folders, normal
from triode.pipeline.hooks.hook import HookToolCall
from triode.pipeline.hooks.patch_files import is_patch, is_read, patched_names
from triode.pipeline.paths import is_absolute, slashed, with_drive
from triode.pipeline.policy.shell import every_command
from triode.pipeline.policy.shell_syntax import SOME_TEXT, SOME_WORDS, Argv

# An answer for each command or file of a call. None where it cannot be told.
Matches = set[bool | None]

_RULE = re.compile(r"([\w*-]+)(?:\(([^()]*)\))?")
_GLOB = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def matches(rule: str, call: HookToolCall, folders: Folders) -> Matches:
    """Whether the rule covers each command or file of the call."""
    if not (parsed := _RULE.fullmatch(rule.strip())):
        return {None}
    tool, pattern = parsed[1].casefold().replace("-", "_"), (parsed[2] or "*").strip()
    # `mcp__SERVER` stands for all of that server's tools.
    names = (name.casefold() for name in call.names)
    if not any(fnmatchcase(name, tool) or name.startswith(f"{tool}__") for name in names):
        return {False}
    if pattern == "*":
        return {True}
    if call.names[-1] == "exec_command" and "command" in call.input:
        return _commands_match(pattern, call)
    if is_patch(call) or is_read(call):
        return _files_match(pattern, patched_names(call), folders)
    # This includes input typed into a job, which may be only part of a command.
    return {None}


def _commands_match(pattern: str, call: HookToolCall) -> Matches:
    usual = "pwsh" if sys.platform == "win32" else "bash"
    shell = os.path.basename(call.input.get("shell") or usual)
    # Quotes and operators are no longer there in the words of a parsed command.
    if shell not in ("bash", "sh", "zsh") or re.search(r"""['"\\$`|&;<>~]|^\w+=""", pattern):
        return {None}
    pattern = re.sub(r":\*$", " *", " ".join(pattern.split()))
    found = {_command_matches(pattern, argv) for argv in every_command(call.input["command"])}
    return found or {False}


def _command_matches(pattern: str, argv: Argv) -> bool | None:
    glob = re.sub(r"[\[?]", r"[\g<0>]", pattern)

    def fits(line: str) -> bool:
        return fnmatchcase(line, glob) or fnmatchcase(line, glob.removesuffix(" *"))

    start = pattern.partition("*")[0]
    # `/usr/bin/git` may or may not be the git that the pattern means.
    for line in (" ".join(argv), " ".join([os.path.basename(argv[0]), *argv[1:]])):
        known, *unknown = re.split(f"[{SOME_TEXT}{SOME_WORDS}]", line, maxsplit=1)
        if not unknown and fits(line):
            return True if line == " ".join(argv) else None
        # An unknown part may complete the pattern, or be empty.
        if unknown and (start.startswith(known.rstrip()) or known.startswith(start)):
            return None
    return False


def _files_match(pattern: str, names: list[str], folders: Folders) -> Matches:
    if re.search(r"[\[{\\]|^!|\.\./", pattern):
        return {None}
    real, (base, glob) = folders.real, _anchored(pattern, folders)
    parts = re.findall(r"\*\*/|\*\*|.", glob.rstrip("/"), re.DOTALL)
    below = "".join(_GLOB.get(part) or re.escape(part) for part in parts) + "(?:/.*)?"

    def fit(paths: Iterable[Path], tops: Iterable[Path], flags: int = 0) -> bool:
        return any(
            re.fullmatch(below, slashed(path.relative_to(top)), flags | re.DOTALL)
            for top in tops
            for path in paths
            if path.is_relative_to(top)
        )

    found: Matches = set()
    for written in map(folders.locate, names):
        paths = [real(written), normal(written)]
        # A pattern for any depth is certain only within the working folder.
        tops = [base, real(base), *(Path(each.anchor) for each in paths if glob.startswith("**/"))]
        may_fit = fit(paths, tops, re.IGNORECASE)
        found.add(True if fit(paths[:1], [real(base)]) else None if may_fit else False)
    return found or {None}


def _anchored(pattern: str, folders: Folders) -> tuple[Path, str]:
    """The folder that a pattern starts from, and the rest of it. A bare name is at any depth."""
    whole = with_drive(pattern[1:]) if pattern.startswith("//") else pattern
    if whole[1:3] == ":/" and is_absolute(whole):
        return Path(whole[:3]), whole[3:]
    for start, folder in {"//": Path("/"), "~/": folders.home, "/": folders.root}.items():
        if pattern.startswith(start):
            return folder, pattern.removeprefix(start)
    return folders.cwd, pattern.removeprefix("./") if "/" in pattern[:-1] else f"**/{pattern}"
