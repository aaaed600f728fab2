"""Reads a shell script as the shell would: its tree, its words and its variables' values.

tree-sitter misreads some scripts without reporting an error, so `parse` repairs the known cases and
checks the tree against the text. Most runs parse no script, so most patterns here are kept as text,
to be compiled on first use.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from math import inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node


MAX_SCRIPT_CHARS = 2**17
MAX_COMMANDS = 2000
RESERVED = {"if", "then", "elif", "else", "fi", "for", "select", "while", "until", "do", "done"}
RESERVED |= {"case", "esac", "function", "{", "}", "[[", "]]", "!"}

_MAX_PASSES = 5
_MAX_LINE_SCANS = 10**8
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


Argv = tuple[str, ...]
# The value of each variable that is known; SOME_TEXT where it comes from the user's environment.
Variables = Mapping[str, str]

# Placeholders for what only running the script would tell. No real argument holds either.
SOME_TEXT = "\0"
SOME_WORDS = "\ud800"
ANY_COMMAND = (SOME_WORDS,)

_BRACES_OR_CLASS = r"\{[^{}]*(?:,|\.\.)|\[[^][]+\]"


_MAX_VALUE_CHARS = 256
_MAX_VARIABLES = 256
_MAX_CASES = 16

_PLAIN_USE = r"\$([A-Za-z]\w*)|\$\{([A-Za-z]\w*)\}"
# Part of a path or an option, as in `/usr/local` and `-d`, names no variable and no built-in.
_NAME = r"(?<![\w./-])"
# With these, a script can set a variable that it does not name, or split a value anywhere.
_SETS_ANY = (
    rf"{_NAME}(read|readarray|mapfile|getopts|declare|typeset|local|unset|eval|printf\s+-v)\b"
    r"|\bIFS\b|\bexport\s+(?!\w+=)|mktemp\s*\(|function\s+mktemp"
)
# The shell fills these from the script's own words.
_SET_BY_THE_SHELL = r"IFS|REPLY|OPTARG|FUNCNAME|(BASH|ZSH)\w*|MATCH|argv"
_MKTEMP = r'("?)\$\(mktemp( -d)?\)\1'


def parse(script: str) -> tuple["Node", bool]:
    """The script's tree, and whether the shell is sure to read it that way."""
    from tree_sitter import Parser

    parser = Parser(_bash())
    # The parser overlooks a line break before a backslash.
    source = re.sub(r"(?<!\\)\n\\(?!\n)", r"\n''\\", script).encode(errors="replace")
    if b"<<" in source and _line_scans(source) > _MAX_LINE_SCANS:
        return parser.parse(b"").root_node, False
    for _ in range(_MAX_PASSES):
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


def is_certain(word: str) -> bool:
    return SOME_TEXT not in word and SOME_WORDS not in word


def read_words(node: "Node", variables: Variables) -> list[str]:
    """The arguments that one written word becomes."""
    if node.type == "command_name":
        return read_words(node.children[0], variables)
    if node.type in ("simple_expansion", "expansion"):
        value = _value_of(node, variables)
        return [SOME_WORDS] if re.search(f"[*?[{SOME_TEXT}]", value) else value.split()
    bare = "".join(text_of(part) for part in node.children if part.type == "word")
    return [SOME_WORDS if re.search(_BRACES_OR_CLASS, bare) else read_value(node, variables)]


def read_value(node: "Node", variables: Variables) -> str:
    """One word without its quotes and escapes."""
    match node.type:
        case "concatenation":
            return "".join(read_value(part, variables) for part in node.children)
        case "raw_string":
            return text_of(node)[1:-1]
        case "ansi_c_string":
            return re.sub(r"\\(x\w\w?|[0-7]{1,3}|[cuU].*|.)", _c_escape, text_of(node)[2:-1])
        case "string":
            return _quoted(node, variables)
        case "simple_expansion" | "expansion":
            value = _value_of(node, variables)
            return SOME_WORDS if re.search(r"[\s*?[]", value) else value
        case "$":  # It may open a translated string, and then vanishes.
            return SOME_TEXT
        case _ if node.child_count == 0:
            return re.sub(r"\\(.)|[*?]", lambda found: found[1] or SOME_TEXT, text_of(node))
    return SOME_WORDS


def unescape_quoted(text: str) -> str:
    """What `text` means between double quotes."""
    return re.sub(r'\\([$`"\\])|\\\n', r"\1", text)


class Tracer:
    """Tracks the values that a script's variables can have, where its text determines them.

    A value is known only if nothing else in the script so much as names its variable.
    """

    def __init__(self, script: str, root: "Node", traceable: bool) -> None:
        # Each combination of values that is possible at the node that was last visited.
        self.cases: list[Variables] = [{}]
        self._mentions = Counter(re.findall(rf"{_NAME}\w+", re.sub(_PLAIN_USE, " ", script)))
        self._traceable = traceable and not re.search(_SETS_ANY, script)
        self._assignments = dict(_assignments(root))
        self._loops: dict[int, Node] = {}
        self._known_until: dict[str, float] = {}
        if self._traceable:
            # Variables that the script only uses are the user's, and are taken to hold no command.
            used = (bare or braced for bare, braced in re.findall(_PLAIN_USE, script))
            self.cases = [{name: SOME_TEXT for name in used if self._is_named(name, times=0)}]

    def visit(self, node: "Node") -> None:
        """To be called for each node, in the order of the text."""
        if not self._traceable:
            return
        if node.type in ("command", "variable_assignment", "do_group"):
            self._forget_before(node.start_byte)
        if node.type == "for_statement" and node.children[0].type == "for":
            self._loops[node.children[-1].id] = node
        elif loop := self._loops.get(node.id):
            self._learn(loop, text_of(loop.children[1]), node.end_byte)
        elif node.id in self._assignments and node.children[1].type == "=":
            self._learn(node, text_of(node.children[0]), self._assignments[node.id])

    def _is_named(self, name: str, times: int) -> bool:
        return self._mentions[name] == times and not re.fullmatch(_SET_BY_THE_SHELL, name)

    def _learn(self, setter: "Node", name: str, until: float) -> None:
        given = setter.children_by_field_name("value")
        if len(self.cases[0]) >= _MAX_VARIABLES or not self._is_named(name, times=1):
            return
        if any(node.end_byte - node.start_byte > _MAX_VALUE_CHARS for node in given):
            return
        if any(name in use for node in given for use in re.findall(_PLAIN_USE, text_of(node))):
            return  # That use would be read with the value that it is only about to make.
        found = [(case, value) for case in self.cases for value in _values(setter, given, case)]
        if 0 < len(found) <= _MAX_CASES and all(len(v) <= _MAX_VALUE_CHARS for _, v in found):
            # Unlike the user's own text, an unknown part here may be split into any words.
            self.cases = [{**case, name: v.replace(SOME_TEXT, SOME_WORDS)} for case, v in found]
            self._known_until[name] = until

    def _forget_before(self, place: int) -> None:
        for name in [name for name, until in self._known_until.items() if until <= place]:
            del self._known_until[name]
            rests = (tuple(pair for pair in case.items() if pair[0] != name) for case in self.cases)
            self.cases = [dict(rest) for rest in dict.fromkeys(rests)]


def _line_scans(source: bytes) -> int:
    """In a here-document, the parser reads a line again from its start at each `$`."""
    return sum(line.count(b"$") * len(line) for line in source.split(b"\n"))


def _repairs(node: "Node", source: bytes) -> Iterator[_Repair]:
    """Edits that change no command, but make the parser read the script correctly."""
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


def _quoted(node: "Node", variables: Variables) -> str:
    def text_between(start: int, end: int) -> str:
        return unescape_quoted(source[start:end].decode(errors="replace"))

    # The parser leaves line breaks out of a string's parts, so cut the text around expansions.
    source, start, pieces = node.text or b"", 1, []
    for part in node.named_children:
        if part.type != "string_content":
            pieces.append(text_between(start, part.start_byte - node.start_byte))
            # Even in quotes, `$@` and `${list[@]}` are many words.
            many = part.type in ("simple_expansion", "expansion") and "@" in text_of(part)
            value = _value_of(part, variables).replace(SOME_WORDS, SOME_TEXT)
            pieces.append(SOME_WORDS if many else value)
            start = part.end_byte - node.start_byte
    return "".join(pieces) + text_between(start, -1)


def _value_of(node: "Node", variables: Variables) -> str:
    found = node.child_count <= 3 and re.fullmatch(r"(\s*)\$\{?(\w+)\}?", text_of(node))
    return found[1] + variables.get(found[2], SOME_WORDS) if found else SOME_WORDS


def _c_escape(found: re.Match[str]) -> str:
    if re.fullmatch(r"x[0-9a-fA-F]+", escape := found[1]):
        return chr(int(escape[1:], 16))
    if escape[0] in "01234567":
        return chr(int(escape, 8))
    return {"n": "\n", "t": "\t", "'": "'", '"': '"', "\\": "\\"}.get(escape, SOME_TEXT)


def _values(setter: "Node", given: list["Node"], variables: Variables) -> list[str]:
    if setter.type == "for_statement":
        words = [word for node in given for word in read_words(node, variables)]
        return words if words and SOME_WORDS not in "".join(words) else [SOME_WORDS]
    if given and re.fullmatch(_MKTEMP, text_of(given[0])):
        return [f"{SOME_TEXT}/tmp.{SOME_TEXT}", ""]  # The second if it fails.
    return [read_value(given[0], variables) if given else ""]


def _assignments(root: "Node") -> Iterator[tuple[int, float]]:
    """Those at the top level, each with the place up to which it is sure to have run."""
    for statement, after in zip(root.children, [*root.children[1:], root], strict=False):
        until = 0
        for operator, node in _last_first(statement):
            until = until or node.end_byte
            if node.type == "declaration_command" and node.child_count == 2:
                node = node.children[1] if node.children[0].type == "export" else node
            if node.type == "variable_assignment" and operator in ("", "&&"):
                yield node.id, until if operator or after.type == "&" else inf
            if operator != "&&":
                until = 0


def _last_first(node: "Node") -> Iterator[tuple[str, "Node"]]:
    """The parts of a list, each with the `&&` or `||` before it."""
    while True:
        if node.type == "redirected_statement" and node.children[0].type == "list":
            node = node.children[0]
        if node.type != "list":
            break
        yield node.children[1].type, node.children[-1]
        node = node.children[0]
    yield "", node
