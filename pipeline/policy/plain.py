"""Scripts so plain that their commands are known exactly. Only these can be allowed."""

import re

from triode.pipeline.policy.syntax import MAX_COMMANDS, MAX_SCRIPT_CHARS, RESERVED
from triode.pipeline.policy.words import Argv, unescape_quoted

# Words and quotes, joined by list operators and pipes.
_BARE = r"[\w@%+:,./-]"
_QUOTED = r"""'[^']*'|"(?:[^"\\$`]|\\[^\n])*\""""
_WORD = rf"(?:{_BARE}|{_QUOTED})(?:{_BARE}|[=^]|(?<![=:])~|{_QUOTED})*"
_COMMAND = rf"{_WORD}(?:[ \t]+{_WORD})*"
# No text matches in two ways, so a failure takes linear time. Possessive groups would say so
# outright, but Python before 3.11.5 matches them wrongly.
_PLAIN = rf"{_COMMAND}(?:[ \t]*(?:&&|\|\|?|;|\n)[ \t\n]*{_COMMAND})*(?:[ \t]*;)?"
# These change what the commands after them mean.
_ASSIGNS = r"\w+\+?=|(export|declare|typeset|local|readonly|unset)\b"

_READERS = {"cat", "cd", "cut", "echo", "false", "grep", "head", "id", "ls", "nl", "pwd", "seq"}
_READERS |= {"basename", "dirname", "du", "stat", "tail", "tr", "true", "uname", "wc", "which"}
# Readers unless an argument matches: these make them write a file or run a program.
_READERS_UNLESS = {
    "find": r"-(exec|ok|delete|fls|fprint)",
    "rg": r"--(pre|hostname-bin|search-zip)|-\w*z",
    "sort": r"--(o|co)|-\w*o",
    "git": r"--(ou|ext|text|op)|-\w*O",
}
_GIT_READERS = {"status", "log", "diff", "show", "blame", "grep", "ls-files", "rev-parse"}


def plain_commands(script: str) -> list[Argv] | None:
    """Each command's exact arguments, or None if the script expands, redirects or branches."""
    if len(script) > MAX_SCRIPT_CHARS or not re.fullmatch(_PLAIN, script.strip(" \t\n")):
        return None
    written = re.findall(_COMMAND, script)
    if len(written) > MAX_COMMANDS or re.search("[\0\ud800-\udfff]", script):
        return None
    if any(re.match(_ASSIGNS, command) or command.split()[0] in RESERVED for command in written):
        return None
    return [tuple(map(_unquoted, re.findall(_WORD, command))) for command in written]


def only_reads(script: str) -> bool:
    """Whether the script is made of plain commands that are known to change nothing."""
    commands = plain_commands(script)
    return commands is not None and all(map(_only_reads, commands))


def _unquoted(word: str) -> str:
    def inside(quoted: re.Match[str]) -> str:
        return quoted[0][1:-1] if quoted[0][0] == "'" else unescape_quoted(quoted[0][1:-1])

    return re.sub(_QUOTED, inside, word)


def _only_reads(command: Argv) -> bool:
    program, *arguments = command
    if program == "sed":
        script = re.fullmatch(r"-n\0\d+(,(\d+|\$))?p(\0[^-\0][^\0]*)*", "\0".join(arguments))
        return script is not None
    if program == "git" and _GIT_READERS.isdisjoint(arguments[:1]):
        return False
    if program in _READERS_UNLESS:
        return not any(re.match(_READERS_UNLESS[program], word) for word in arguments)
    return program in _READERS
