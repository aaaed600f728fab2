"""Tells from a script which repositories its git commands will change, before it runs.

This only decides what the user is asked in advance. The sandbox refuses a write that it misses.
"""

import re
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import PurePath
from typing import NamedTuple

from triode.pipeline.policy.shell import every_command, plain_commands
from triode.pipeline.policy.shell_syntax import Argv, is_certain
from triode.pipeline.policy.wrappers import GIT_OPTIONS, after_options, program_of, run_by

_LISTS = r"-[alrv]*l\w*|--(list|contains|no-contains|merged|no-merged|points-at|verify|sort|format)"
# By subcommand, what its arguments must match if it is to write, with a space before each.
_WRITES = dict.fromkeys(
    (
        *("add", "am", "bisect", "checkout", "cherry-pick", "commit", "fetch", "gc", "merge", "mv"),
        *("pull", "push", "rebase", "reset", "restore", "revert", "rm", "sparse-checkout"),
        *("switch", "update-index", "update-ref"),
    ),
    "",
) | {
    "apply": r".* (--index|--cached|--3way|-3)\b",
    "branch": rf"(?!.* ({_LISTS})\b).* ([^-]|--set-upstream|--unset-upstream)",
    "config": r"( set| --add| --local)* (--unset|[\w.-]+\.[\w-]+ .)",
    "init": r"( (-b|--initial-branch) \S+| -\S+| \.)*$",
    "lfs": r" (checkout|fetch|prune|pull)",
    "notes": r" (add|append|copy|remove)",
    "remote": r" (add|prune|remove|rename|rm|set-|update)",
    "stash": r"(?! list| show)",
    "submodule": r"( -\S+)* (add|deinit|init|set-|sync|update)",
    "tag": rf"(?!.* ({_LISTS}|-n\d*|-v)\b).* [^-]",
    "worktree": r" (?!list)",
}
_USE_THE_NETWORK = {"clone", "fetch", "lfs", "ls-remote", "pull", "push", "remote", "submodule"}
_ACCOMPANY_GIT = {"cat", "cd", "echo", "head", "printf", "tail", "true"}
_NEW_BRANCH_OPTIONS = {"-b", "-B", "-c", "-C", "--create", "-m"}


class GitWrite(NamedTuple):
    """A git command that changes its repository."""

    folder: PurePath  # Where it runs, from the script's own working folder.
    subcommand: str
    arguments: Argv

    @property
    def checked_out(self) -> str | None:
        """The range whose changes it brings into the files, for `git diff`, if it names one."""
        rest = after_options(self.arguments, _NEW_BRANCH_OPTIONS, assignments=False)
        revision = "@{-1}" if self.arguments[-1:] == ("-",) else rest[0] if len(rest) == 1 else ""
        if not revision or not is_certain(revision) or "--" in self.arguments:
            return None
        if self.subcommand in ("switch", "checkout", "rebase") or "--hard" in self.arguments:
            return f"HEAD..{revision}"
        return f"HEAD...{revision}" if self.subcommand == "merge" else None


def git_writes(script: str) -> Iterator[GitWrite]:
    """In order, up to the first whose folder only running the script would tell."""
    if "git" not in script or _WRITES.keys().isdisjoint(re.findall(r"[\w-]+", script)):
        return  # Most scripts are spared the parser.
    if re.search(r"GIT_DIR=|--git-dir", script):
        return
    folder = PurePath()
    for command in _commands(script):
        program, arguments = program_of(command), command[1:]
        if program in ("cd", "pushd", "popd"):
            if len(arguments) != 1 or arguments == ("-",) or not is_certain(arguments[0]):
                return
            folder /= arguments[0]
        elif program == "git":
            rest = after_options(arguments, GIT_OPTIONS)
            options = arguments[: len(arguments) - len(rest)]
            moves = [options[n + 1] for n, option in enumerate(options[:-1]) if option == "-C"]
            if rest and all(map(is_certain, moves)) and _writes(rest[0], rest[1:]):
                yield GitWrite(folder.joinpath(*moves), rest[0], rest[1:])


def is_local_git(script: str) -> bool:
    """Whether the script only uses git, and without the network."""
    return all(
        _USE_THE_NETWORK.isdisjoint(after_options(command[1:], GIT_OPTIONS)[:1])
        if program_of(command) == "git"
        else program_of(command) in _ACCOMPANY_GIT
        for command in _commands(script)
    )


def _commands(script: str) -> Iterator[Argv]:
    if plain := plain_commands(script):
        yield from plain
        return
    for before, command in pairwise(chain([("",)], every_command(script))):
        # A git command with options is followed by itself without them.
        if not (program_of(before) == "git" and command in run_by(before, "")):
            yield command


def _writes(subcommand: str, arguments: Argv) -> bool:
    if subcommand not in _WRITES or not {"-h", "--help"}.isdisjoint(arguments):
        return False
    words = "".join(f" {word[:100]}" for word in arguments[:20])
    return re.match(_WRITES[subcommand], words, re.DOTALL) is not None
