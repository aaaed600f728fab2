"""Parses a shell script, and checks the parser, which misreads some scripts without an error."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_SCRIPT_CHARS = 2**17
MAX_COMMANDS = 2000
RESERVED = {"if", "then", "elif", "else", "fi", "for", "select", "while", "until", "do", "done"}
RESERVED |= {"case", "esac", "function", "{", "}", "[[", "]]", "!"}

_MOST_PASSES = 5
_MOST_LINE_SCANS = 10**8
# After these, the parser takes the keyword of a compound command for a program.
_BEFORE_COMPOUND = re.compile(
    rb"(?:(?:!|time(?:[ \t]+-p)?|coproc(?:[ \t]+\w+)??)[ \t]+)+"
    rb"(?=\(|(?:[{!]|\[\[|if|for|select|while|until|case|function)\s)"
)
# After a here-document's name, the parser fails on this.
_ERRORS_TO_PIPE = re.compile(rb" 2>&1(?= \|)")
_ON_ONE_LINE = {"command", "declaration_command", "unset_command", "redirected_statement"}
_ON_ONE_LINE |= {"variable_assignment", "variable_assignments", "concatenation"}
_ON_ONE_LINE |= {"file_redirect", "herestring_redirect"}
# Between the parts of these lies text. Between those of any other node, only blanks.
_HOLDS_TEXT = {"string", "heredoc_body", "expansion"}
_CONTINUATION = b"\\\n"

# Where to cut the source, and what to put there.
_Repair = tuple[int, int, bytes]


def parse(script: str) -> tuple["Node", bool]:
    """The script's tree, and whether the shell is sure to read it that way."""
    from tree_sitter import Parser

    parser = Parser(_bash())
    # The parser overlooks a line break before a backslash.
    source = re.sub(r"(?<!\\)\n\\(?!\n)", r"\n''\\", script).encode(errors="replace")
    if b"<<" in source and _line_scans(source) > _MOST_LINE_SCANS:
        return parser.parse(b"").root_node, False
    for _ in range(_MOST_PASSES):
        root = parser.parse(source).root_node
        nodes = list(walk(root))
        repairs = sorted({repair for node in nodes for repair in _repairs(node, source)})
        if not repairs:
            skipped = source[: root.start_byte].replace(_CONTINUATION, b"").strip(b" \t\n")
            return root, not (root.has_error or skipped or any(_misread(n, source) for n in nodes))
        source = _repaired(source, repairs)
    return root, False


def walk(root: "Node") -> Iterator["Node"]:
    """Every node in the order of the text, at any depth."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.children)


def text_of(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def expands(heredoc_start: "Node") -> bool:
    """Whether the shell expands the here-document's text, as it does unless the name is quoted."""
    return not re.search(r"""['"\\]""", text_of(heredoc_start))


def _line_scans(source: bytes) -> int:
    """In a here-document, the parser reads a line again from its start at each `$`."""
    return sum(line.count(b"$") * len(line) for line in source.split(b"\n"))


def _repairs(node: "Node", source: bytes) -> Iterator[_Repair]:
    """Edits that change no command, and set the parser right."""
    is_command = node.type in ("command", "negated_command")
    if is_command and (prefix := _BEFORE_COMPOUND.match(source, node.start_byte)):
        yield prefix.start(), prefix.end(), b""
    if node.type == "heredoc_start" and (merge := _ERRORS_TO_PIPE.match(source, node.end_byte)):
        yield merge.start(), merge.end(), b""
    for start, end in _gaps(node):
        blanks = source[start:end].replace(_CONTINUATION, b"")
        if start < end and not blanks:  # The shell joins the two sides.
            yield start, end, b""
        elif blanks.strip(b" ") == b"-":  # The parser drops the dash of `python - <<END`.
            yield start, end, b" '-' "
    if node.type in _ON_ONE_LINE:
        # After a long pipeline, the parser may run on into the next line.
        parts = (part for part in node.children if part.type != "comment")
        for left, right in pairwise(parts):
            if b"\n" in source[left.end_byte : right.start_byte].replace(_CONTINUATION, b""):
                yield left.end_byte, left.end_byte, b";"


def _repaired(source: bytes, repairs: list[_Repair]) -> bytes:
    pieces, done = [], 0
    for start, end, text in repairs:
        if start >= done:
            pieces += [source[done:start], text]
            done = end
    return b"".join([*pieces, source[done:]])


def _gaps(node: "Node") -> Iterator[tuple[int, int]]:
    if node.type not in _HOLDS_TEXT:
        for left, right in pairwise(node.children):
            if right.type not in ("heredoc_body", "heredoc_end"):
                yield left.end_byte, right.start_byte


def _misread(node: "Node", source: bytes) -> bool:
    if any(source[a:b].replace(_CONTINUATION, b"").strip(b" \t\n") for a, b in _gaps(node)):
        return True
    match node.type:
        case "command_name":
            return node.children[0].type == "word" and text_of(node) in RESERVED
        case "comment":
            return source[node.start_byte - 1 : node.start_byte] not in b" \t\n;&|("
        case "string_content":  # The next line may go on with `(`.
            return (
                source.find(b"$" + _CONTINUATION, max(node.start_byte - 1, 0), node.end_byte) >= 0
            )
        case "heredoc_redirect":
            return not _ends_as_in_the_shell(node, source)
        case "concatenation":  # `{name}>file` is a redirection, not a word.
            return source[node.end_byte - 1 : node.end_byte + 1] in (b"}<", b"}>")
    return False


def _ends_as_in_the_shell(heredoc: "Node", source: bytes) -> bool:
    parts = {part.type: part for part in heredoc.children}
    if not {"heredoc_start", "heredoc_body", "heredoc_end"} <= parts.keys():
        return False
    start, end = parts["heredoc_start"], parts["heredoc_end"]
    name = re.fullmatch(rb"""\\?([\w.-]+)|'([^'\n]+)'|"([\w. -]+)\"""", start.text or b"")
    if not name or source[start.end_byte : start.end_byte + 1] not in b" \t\n;&|<>)":
        return False
    text = source[source.find(b"\n", start.end_byte) + 1 : end.end_byte + 1]
    lines = (text.replace(_CONTINUATION, b"") if expands(start) else text).removesuffix(b"\n")
    *body, last = (line.lstrip(b"\t" if "<<-" in parts else b"") for line in lines.split(b"\n"))
    return last == name[name.lastindex or 0] and last not in body


@cache
def _bash() -> "Language":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())
