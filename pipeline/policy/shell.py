"""Finds the commands in a shell script, in two ways that err in opposite directions.

`plain_commands` never guesses, and is used to allow. It accepts only literal words and quotes,
joined by `&&`, `||`, `|`, `;` and line breaks. For anything else, such as a variable, a glob or a
redirection, it returns None. It is a regular expression, so it loads no parser.

`every_command` over-estimates, and is used to restrict. It parses the script with tree-sitter, and
follows substitutions, here-documents, nested shells and wrappers such as `sudo` and `xargs` (see
`wrappers.py`). It does not read script files, or code in other languages. What only running the
script would reveal becomes a placeholder:

    SOME_TEXT     unknown text within one word, as from "$NAME" or a glob
    SOME_WORDS    any number of unknown words, as from an unquoted $(...)
    ANY_COMMAND   a whole unknown command

A variable is replaced by its value where the script's text determines that (`Tracer`). If the
parser may have misread the script, or the script is past a limit on size or depth, the result
includes `ANY_COMMAND`, so that failing to understand a script never gets it past a rule.
"""

import re
from collections.abc import Iterator
from itertools import count, repeat
from typing import TYPE_CHECKING

from triode.pipeline.policy.shell_syntax import (
    ANY_COMMAND,
    MAX_COMMANDS,
    MAX_SCRIPT_CHARS,
    RESERVED,
    SOME_TEXT,
    SOME_WORDS,
    Argv,
    Tracer,
    Variables,
    expands,
    is_certain,
    parse,
    read_value,
    read_words,
    text_of,
    unescape_quoted,
    walk,
)
from triode.pipeline.policy.wrappers import run_by

if TYPE_CHECKING:
    from tree_sitter import Node


# Scripts and wrappers inside one another are followed until this much has been read.
_MAX_TOTAL_CHARS = 4 * MAX_SCRIPT_CHARS
_MAX_DEPTH = 32

# A script that is only a call of a shell cannot set variables for the script inside it.
_ONLY_A_SHELL = re.compile(r"(/bin/)?(ba|z)?sh -l?c '[^']*'\s*")

# A command or a nested script, and its standard input.
_Found = tuple[Argv | str, str]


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


def every_command(script: str) -> Iterator[Argv]:
    """Every command that the script may run, with placeholders for the unknown parts."""
    waiting: list[Iterator[_Found]] = [iter([(script, SOME_WORDS)])]
    allowance, commands = _MAX_TOTAL_CHARS, count()
    outer_depth = 3 if _ONLY_A_SHELL.fullmatch(script) else 1
    while waiting:
        if (found := next(waiting[-1], None)) is None:
            waiting.pop()
            continue
        item, stdin = found
        allowance -= len(item)
        too_much = allowance < 0 or len(item) > MAX_SCRIPT_CHARS or next(commands) > MAX_COMMANDS
        if too_much or len(waiting) > _MAX_DEPTH:
            yield ANY_COMMAND
            return
        if isinstance(item, str):
            waiting.append(_read_script(item, traceable=len(waiting) <= outer_depth))
        elif item:
            yield item
            waiting.append(zip(run_by(item, stdin), repeat(stdin)))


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


def _read_script(script: str, traceable: bool) -> Iterator[_Found]:
    root, understood = parse(re.sub(f"[{SOME_TEXT}{SOME_WORDS}]", "${_0}", script))
    if not (understood and is_certain(script)):
        yield ANY_COMMAND, SOME_WORDS
    tracer = Tracer(script, root, traceable)
    redirects: dict[int, list[Node]] = {}
    for node in walk(root):
        tracer.visit(node)
        if node.type == "redirected_statement":
            redirects.setdefault(_last_command(node).id, []).extend(_redirects(node))
        elif node.type == "command":
            its_redirects = [*_redirects(node), *redirects.get(node.id, [])]
            found = (
                (_arguments(node, its_redirects, c), _stdin(its_redirects, c)) for c in tracer.cases
            )
            yield from dict.fromkeys(found)
    yield from ((inner, SOME_WORDS) for inner in _missed_substitutions(root))


def _last_command(statement: "Node") -> "Node":
    node = statement.child_by_field_name("body") or statement
    while node.type in ("list", "pipeline", "negated_command", "redirected_statement"):
        node = node.child_by_field_name("body") or node.named_children[-1]
    return node


def _redirects(node: "Node") -> Iterator["Node"]:
    # Those that follow a here-document's name are filed under it.
    for part in node.children:
        if part.type.endswith("_redirect"):
            yield part
            yield from _redirects(part)


def _arguments(command: "Node", redirects: list["Node"], variables: Variables) -> Argv:
    words = command.children_by_field_name("name") + command.children_by_field_name("argument")
    for redirect in redirects:
        # The parser files the words after `>file` under the redirection.
        closes = any(part.type in (">&-", "<&-") for part in redirect.children)
        words += redirect.children_by_field_name("destination")[0 if closes else 1 :]
        words += redirect.children_by_field_name("argument")
    words.sort(key=lambda word: word.start_byte)
    arguments: list[str] = []
    for place, node in enumerate(words):
        read = read_words(node, variables)
        # The parser starts a new word at a backslash after a quote.
        if place and arguments and read and words[place - 1].end_byte == node.start_byte:
            read[0] = arguments.pop() + read[0]
        arguments += read
    return tuple(arguments)


def _stdin(redirects: list["Node"], variables: Variables) -> str:
    inputs = [each for each in redirects if any("<" in part.type for part in each.children)]
    if len(inputs) != 1 or inputs[0].child_by_field_name("descriptor"):
        return SOME_WORDS
    if inputs[0].type == "herestring_redirect":
        return read_value(inputs[0].children[-1], variables)
    text, expanded = _here_document(inputs[0]) or (SOME_WORDS, False)
    return f"{text}\n{SOME_WORDS}" if expanded and re.search(r"[$`\\]", text) else text


def _here_document(node: "Node") -> tuple[str, bool] | None:
    """Its text, and whether the shell expands that."""
    parts = {part.type: part for part in node.children}
    start, body = parts.get("heredoc_start"), parts.get("heredoc_body")
    return (text_of(body), expands(start)) if start and body else None


def _missed_substitutions(root: "Node") -> Iterator[str]:
    """Those that the parser may take for text, found again in the text around them."""
    searched_to = 0
    for node in walk(root):
        if node.start_byte >= searched_to and (scripts := _scripts_in(node)) is not None:
            yield from scripts
            searched_to = node.start_byte if node.type == "heredoc_redirect" else node.end_byte


def _scripts_in(node: "Node") -> list[str] | None:
    match node.type:
        case "heredoc_redirect":
            text, expanded = _here_document(node) or ("", False)
            return _substitutions(text) if expanded else []
        case "command_substitution" if node.children[0].type.endswith("`"):
            return _backticked(text_of(node))
        case "expansion" | "word" | "regex" | "extglob_pattern":
            return _substitutions(re.sub(r"[<>]\(", "$(", text_of(node)))
        case "raw_string" if re.search(r"\w\[[^][]*(\$\(|`)", text_of(node)):
            return _substitutions(text_of(node))  # Arithmetic on it would run the subscript.
    return None


def _substitutions(text: str) -> list[str]:
    """Each as a whole `$(...)`. If counting brackets has cut one short, it will not parse."""
    text = re.sub(r"(\\\\)|\\\n", r"\1", text)
    scripts, depth, start = _backticked(text), 0, 0
    for mark in re.finditer(r"\\.|\$\(|[()]", text):
        if mark[0] == "$(" and not depth:
            depth, start = 1, mark.start()
        elif depth and mark[0][0] != "\\":
            depth += -1 if mark[0] == ")" else 1
            if not depth:
                scripts.append(f": {text[start : mark.end()]}")
    return [*scripts, f": {text[start:]}"] if depth else scripts


def _backticked(text: str) -> list[str]:
    found = re.findall(r"\\.|`((?:\\.|[^`\\])*)`", text, re.DOTALL)
    return [re.sub(r"\\([`\\$])", r"\1", inner) for inner in found if inner]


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
