"""Programs that run another command, and how to find that command among their arguments."""

import re
import sys
from collections.abc import Iterator
from itertools import pairwise, takewhile

from triode.pipeline.paths import program_name
from triode.pipeline.policy.shell_syntax import ANY_COMMAND, SOME_TEXT, SOME_WORDS, Argv, is_certain

SHELLS = {"sh", "bash", "zsh", "dash", "ksh", "ash", "fish", "csh", "tcsh"}
# What these run cannot be read in advance.
UNREAD_SHELLS = {"cmd", "pwsh", "powershell", "wsl", "start"} if sys.platform == "win32" else set()

# For each wrapper, its options that take the next word as their value.
WRAPPERS = {
    name: set(options.split())
    for name, options in {
        "-": "",
        "builtin": "",
        "busybox": "",
        "chroot": "--userspec",
        "chrt": "",
        "command": "",
        "coproc": "",
        "doas": "-u -C",
        "env": "-u -C --unset --chdir",
        "exec": "-a",
        "flock": "-w -E --timeout",
        "ionice": "-c -n --class",
        "nice": "-n --adjustment",
        "nocorrect": "",
        "noglob": "",
        "nohup": "",
        "repeat": "",
        "setsid": "",
        "stdbuf": "-i -o -e",
        "strace": "-e -o -p -s",
        "sudo": "-u -g -h -p -C -D -R -T -U --user --group --chdir",
        "taskset": "",
        "time": "-f -o --format --output",
        "timeout": "-k -s --kill-after --signal",
        "unshare": "-S -G -R -w",
        "watch": "-n --interval",
        "xargs": "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs",
    }.items()
}
# These take a duration, a file or the like before the command.
_ONE_OPERAND = {"timeout", "flock", "chroot", "chrt", "taskset", "repeat"}
# These take a script as the value of an option.
_SCRIPT_OPTIONS = {"su": {"-c", "--command"}, "mapfile": {"-C"}, "readarray": {"-C"}}
GIT_OPTIONS = {"-C", "-c", "--git-dir", "--work-tree", "--namespace"}
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}


def program_of(command: Argv) -> str:
    return program_name(command[0].removeprefix("="))  # To zsh, `=name` is name's path.


def run_by(command: Argv, stdin: str) -> Iterator[Argv | str]:
    """The commands, and the scripts as text, that `command` would run in its turn."""
    program, arguments = program_of(command), command[1:]
    if SOME_WORDS in command[0] and len(command) == 1:
        return  # It stands for any command already.
    if not is_certain(program) or (program == "alias" and arguments) or program in UNREAD_SHELLS:
        yield ANY_COMMAND
    elif program in SHELLS:
        yield from _shell_script(arguments, stdin)
    elif program in ("source", ".") and arguments:
        yield from _script_file(arguments[0], stdin)
    elif program in ("eval", "trap"):
        yield " ".join(word for word in arguments if word != "--")
    elif program == "git" and (rest := after_options(arguments, GIT_OPTIONS)) != arguments:
        yield (program, *rest)
    elif program == "find":
        yield from _find_actions(arguments)
    elif program in _SCRIPT_OPTIONS:
        yield from (
            value for word, value in pairwise(arguments) if word in _SCRIPT_OPTIONS[program]
        )
    elif program in WRAPPERS:
        yield from _wrapped(program, arguments)


def _wrapped(program: str, arguments: Argv) -> Iterator[Argv | str]:
    rest = after_options(arguments, WRAPPERS[program])
    options = arguments[: len(arguments) - len(rest)]
    if program in _ONE_OPERAND and rest and SOME_WORDS not in rest[0]:
        rest = rest[1:]
    if program == "command" and {"-v", "-V"} & set(options):
        return
    if program == "flock" and rest[:1] in (("-c",), ("--command",)):
        yield " ".join(rest[1:])
    elif program == "env" and (split := _attached(options, r"-[i0v]*S|--split-string=?")):
        yield " ".join([*split, *rest])
    elif program == "watch":
        yield " ".join(rest)
    elif program == "xargs" and rest:
        yield (*_filled_in(rest, _placeholder(options)), SOME_WORDS)
    elif rest:
        yield rest


def _shell_script(arguments: Argv, stdin: str) -> Iterator[str]:
    operands = after_options(arguments, {"-o", "+o", "-O", "--rcfile"}, assignments=False)
    options = arguments[: len(arguments) - len(operands)]
    letters = "".join(word for word in options if not word.startswith("--"))
    if "c" in letters:
        yield from operands[:1]
    elif operands and "s" not in letters:
        yield from _script_file(operands[0], stdin)
    elif not {"--version", "--help"} & set(options):
        yield stdin


def _script_file(name: str, stdin: str) -> Iterator[str]:
    """A script on the disk is not read, but the name may stand for a pipe or an option."""
    if name == "/dev/stdin":
        yield stdin
    elif name == SOME_TEXT or SOME_WORDS in name or name.startswith(("/dev/", "/proc/")):
        yield SOME_WORDS


def _find_actions(arguments: Argv) -> Iterator[Argv]:
    # Each path that it finds begins with one of these, unless it moves there first.
    starts = list(takewhile(lambda word: not word.startswith(("-", "(", "!")), arguments))
    for place, word in enumerate(arguments):
        if SOME_WORDS in word:
            yield ANY_COMMAND
        elif word in _FIND_ACTIONS or word == SOME_TEXT:
            start = starts[0] if len(starts) == 1 and word in ("-exec", "-ok") else ""
            yield _filled_in(arguments[place + 1 :], "{}", start + SOME_TEXT)


def _placeholder(xargs_options: Argv) -> str:
    named = _attached(xargs_options, r"-[0rtpx]*[Ii]|--replace=?")
    return next(filter(None, named), "{}")


def _filled_in(command: Argv, placeholder: str, value: str = SOME_TEXT) -> Argv:
    return tuple(word.replace(placeholder, value) for word in command)


def _attached(options: Argv, pattern: str) -> Argv:
    """The rest of the first option that begins with `pattern`, and the words after it."""
    for place, word in enumerate(options):
        if found := re.match(pattern, word):
            return (word[found.end() :], *options[place + 1 :])
    return ()


def after_options(arguments: Argv, with_value: set[str], assignments: bool = True) -> Argv:
    place = 0
    while place < len(arguments):
        word = arguments[place]
        if SOME_WORDS in word:  # The command may begin anywhere in it.
            break
        # In a cluster such as -euo, the last letter is the one that may take a value.
        if word in with_value or (re.fullmatch(r"-[a-zA-Z]+", word) and _ends(word, with_value)):
            place += 1 if SOME_WORDS in "".join(arguments[place + 1 : place + 2]) else 2
        elif word.startswith(("-", "+")) or (assignments and re.match(r"[^=/]+=", word)):
            place += 1
        else:
            break
    return arguments[place:]


def _ends(cluster: str, with_value: set[str]) -> bool:
    takers = [f"-{letter}" in with_value for letter in cluster[1:]]
    return takers[-1] and not any(takers[:-1])
