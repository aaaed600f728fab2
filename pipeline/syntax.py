"""Parses source files, to find their definitions and the syntax errors that an edit made.

Each parser is imported when a file of its language is first seen.
"""

import operator
import re
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from itertools import islice, takewhile
from pathlib import PurePath
from typing import TYPE_CHECKING

from msgspec import Struct

from triode.pipeline.errors import TriodeError

if TYPE_CHECKING:
    from tree_sitter import Language, Node

# Parsers hold Python's lock, so these bound how long one can keep every other task waiting.
_MAX_CHECKED_BYTES = 2**19
_MAX_PARSE_SECONDS = 1.0
_CHUNK_BYTES = 2**12

# The tree-sitter grammar of each suffix.
_GRAMMARS = {
    suffix: grammar
    for grammar, suffixes in {
        "python": ".py .pyi",
        "javascript": ".js .jsx .mjs .cjs",
        "typescript.typescript": ".ts .mts .cts",
        "typescript.tsx": ".tsx",
        "go": ".go",
        "rust": ".rs",
        "java": ".java",
        "c": ".c .h",
        "bash": ".sh .bash",
    }.items()
    for suffix in suffixes.split()
}
# These grammars find errors in too much valid code, such as C that uses macros.
_UNRELIABLE = ("c", "bash")
# JSON that may hold comments, and declarations, which use syntax that the grammar lacks.
_UNCHECKED = (
    r"([tj]sconfig|\.vscode/|devcontainer|lintrc|babelrc|/(deno|turbo|biome))[^/]*\.json$"
    r"|\.d\.[cm]?ts$"
)
# Valid code that a grammar rejects, and an equivalent on as many lines that it accepts.
_JAVASCRIPT_GAPS = (
    (rb"&", rb"|"),  # The grammar takes `&` in JSX for an entity. As operators, both parse alike.
    (rb"""(\bfrom ["'][^"'\n]*["']) with \{[^{}\n]*\}""", rb"\1"),
    (rb"\b(export) type(?= \*)|\b(import) defer(?= \*)", rb"\1\2"),
    (rb"""\bimport\(["'][^"'\n]*["']\)""", rb"imported"),
    (rb"([<,]\s*)(?:in out|in|out) (?=[A-Z])", rb"\1"),
    (rb"(?<=\w)<[^<>`\n]*>`", rb"`"),
)
_GAPS = {
    **dict.fromkeys(("javascript", "typescript.typescript", "typescript.tsx"), _JAVASCRIPT_GAPS),
    "go": ((rb"""\bnew\((?!func|struct|interface)(?=["'`\d-]|[\w.]+[({])""", rb"call("),),
    "rust": ((rb"\bsafe (?=fn |static )", rb""), (rb"\b(?:str|try)!", rb"call!")),
    "java": (
        (rb"\b(import) module |\b(case) final ", rb"\1\2 "),
        (rb"@\w+ ?(?=\.\.\.)", rb""),
        (rb"\b(instanceof |case )(?:\w+\.)+(?=\w+\()", rb"\1"),
        (rb"\b(?:super|this)(?=\()", rb"call"),
    ),
}
# A line that may use syntax which came after Python 3.11.
_NEWER_PYTHON = rb"""^\s*(type|except|lazy)\b|\b(def|class) \w+\[|\b(?i:r?[ft]r?)["']"""

# The kinds of node that define a name, in all the grammars.
_FUNCTIONS = {
    *("function_definition", "function_declaration", "generator_function_declaration"),
    *("function_item", "function_signature_item", "method_definition", "method_declaration"),
    *("constructor_declaration", "method_signature", "abstract_method_signature", "method_elem"),
    *("macro_definition", "preproc_function_def"),
}
_C_TYPES = {"struct_specifier", "enum_specifier", "union_specifier"}
_TYPES = _C_TYPES | {
    *("class_definition", "class_declaration", "abstract_class_declaration", "record_declaration"),
    *("interface_declaration", "enum_declaration", "annotation_type_declaration"),
    *("type_alias_declaration", "internal_module", "type_spec", "type_alias", "type_definition"),
    *("struct_item", "enum_item", "union_item", "trait_item", "impl_item", "mod_item", "type_item"),
}
# These count only outside functions.
_VALUES = {
    *("assignment", "variable_declarator", "field_definition", "public_field_definition"),
    *("const_spec", "var_spec", "const_item", "static_item", "preproc_def"),
}
_ANONYMOUS_FUNCTIONS = {
    "arrow_function",
    "function_expression",
    "func_literal",
    "lambda_expression",
}
_DEFINES_A_TEST = r"(\w+\.)?(describe|suite|context|it|test)\b"
_NAME_FIELDS = ("name", "declarator", "left", "property", "type")
# What stands directly above a definition and belongs to it.
_PREFIXES = {"comment", "line_comment", "block_comment", "attribute_item", "decorator"}


class Definition(Struct, frozen=True):
    """`first` and `last` are its lines, with comments and decorators. `heading` has its name."""

    path: tuple[str, ...]
    first: int
    last: int
    heading: int

    def is_named(self, symbol: str) -> bool:
        """`symbol` is its name, perhaps after those of the definitions around it."""
        names = tuple(re.split(r"\.|::", symbol))
        return self.path[-len(names) :] == names or self.path[-1] == symbol


class Problem(Struct, frozen=True):
    line: int
    message: str


def definitions_in(name: str, source: bytes) -> list[Definition]:
    if not (grammar := _GRAMMARS.get(PurePath(name).suffix.lower())):
        raise TriodeError(
            f"Definitions are known only in {' '.join(_GRAMMARS)} files. Search, or read by lines."
        )
    if not (root := _parse(grammar, source)):
        raise TriodeError(f"{name} takes too long to parse. Search, or read by lines.")
    return list(_definitions(root, source))


def new_syntax_error(path: PurePath, old: bytes | None, new: bytes) -> Problem | None:
    """The first error that `new` has and `old` had not. None if there is no telling."""
    suffix, old = path.suffix.lower(), old or b""
    if max(len(old), len(new)) > _MAX_CHECKED_BYTES:
        return None
    if re.search(_UNCHECKED, path.as_posix()):
        return None
    # Parsing all of a long file would take several times as long as the rest of the step.
    parts = _changed_statements(old, new) if suffix == ".py" else None
    if parts and not any(_checked(_python, part) for part in parts):
        return None
    if check := _STRICT_PARSERS.get(suffix):
        if not (problem := _checked(check, new)):
            return None
        if not (old and _checked(check, old)):
            return problem
    # Unlike those parsers, tree-sitter goes on after an error that the file had already.
    if (grammar := _GRAMMARS.get(suffix)) is None or grammar in _UNRELIABLE:
        return None
    if not (errors := _errors(grammar, new)):
        return None
    earlier = _errors(grammar, old)
    if earlier is None or len(errors) <= len(earlier):
        return None
    old_lines, new_lines = old.split(b"\n"), new.split(b"\n")
    known = {old_lines[each.line - 1].strip() for each in earlier}
    return next((each for each in errors if new_lines[each.line - 1].strip() not in known), None)


@cache
def _language(grammar: str) -> "Language":
    from tree_sitter import Language

    package, _, dialect = grammar.partition(".")
    module = import_module(f"tree_sitter_{package}")
    return Language(getattr(module, f"language_{dialect}" if dialect else "language")())


def _parse(grammar: str, source: bytes) -> "Node | None":
    """None if it takes too long, as recovering from many errors can."""
    from tree_sitter import Parser

    parser, deadline = Parser(_language(grammar)), time.thread_time() + _MAX_PARSE_SECONDS

    def read(offset: int, _: object) -> bytes:
        return source[offset : offset + _CHUNK_BYTES] if time.thread_time() < deadline else b""

    root = parser.parse(read).root_node
    return root if time.thread_time() < deadline else None


def _definitions(root: "Node", source: bytes) -> Iterator[Definition]:
    def text(node: "Node") -> str:
        return source[node.start_byte : node.end_byte].decode(errors="replace")

    waiting: list[tuple[Node, tuple[str, ...], bool]] = [(root, (), False)]
    while waiting:
        node, path, in_function = waiting.pop()
        kind = node.type
        defines = kind in _FUNCTIONS or kind in _TYPES or (kind in _VALUES and not in_function)
        only_used = kind in _C_TYPES and not node.child_by_field_name("body")
        if defines and not only_used and (name := _name_of(node)):
            if receiver := node.child_by_field_name("receiver"):  # The type of a method in Go.
                path += tuple(re.findall(r"(\w+)(?:\[.*\])?\s*\)$", text(receiver)))
            path += (text(name),)
            yield Definition(path, *_extent(node), name.start_point[0] + 1)
        elif kind == "call_expression" and (title := _title_of_test(node, text)):
            path += (title,)
            yield Definition(path, *_extent(node), node.start_point[0] + 1)
        in_function |= kind in _FUNCTIONS or kind in _ANONYMOUS_FUNCTIONS
        waiting += ((child, path, in_function) for child in reversed(node.named_children))


def _title_of_test(call: "Node", text: Callable[["Node"], str]) -> str | None:
    """JavaScript defines a test by a call, such as `it("adds", () => {})`."""
    callee, arguments = map(call.child_by_field_name, ("function", "arguments"))
    if not (callee and arguments and arguments.named_child_count > 1):
        return None
    title, *rest = arguments.named_children
    is_titled = title.type in ("string", "template_string")
    if is_titled and any(each.type in _ANONYMOUS_FUNCTIONS for each in rest):
        return text(title)[1:-1] if re.match(_DEFINES_A_TEST, text(callee)) else None
    return None


def _name_of(node: "Node") -> "Node | None":
    """Follows fields down to a word, since C and Rust wrap names in declarators and types."""
    while inner := next(filter(None, map(node.child_by_field_name, _NAME_FIELDS)), None):
        node = inner
    if node.type == "parenthesized_declarator":
        return _name_of(node.named_children[0])
    return node if node.type.endswith(("identifier", "word", "primitive_type")) else None


def _extent(node: "Node") -> tuple[int, int]:
    last = _last_line(node)
    if node.parent and node.parent.type == "decorated_definition":
        node = node.parent
    # Comments stand beside the outermost node of the line, such as an `export` statement.
    while (
        (parent := node.parent) and parent.parent and parent.start_point[0] == node.start_point[0]
    ):
        if node.prev_named_sibling or _last_line(parent) != last:
            break
        node = parent
    while (above := node.prev_named_sibling) and above.type in _PREFIXES:
        further = above.prev_sibling
        ends_a_line = further and _last_line(further) == above.start_point[0] + 1
        if ends_a_line or _last_line(above) < node.start_point[0]:
            break
        node = above
    return node.start_point[0] + 1, last


def _last_line(node: "Node") -> int:
    row, column = node.end_point
    return row + 1 if column else row


def _errors(grammar: str, source: bytes) -> list[Problem] | None:
    for gap, equivalent in _GAPS.get(grammar, ()):
        source = re.sub(gap, equivalent, source)
    if not (root := _parse(grammar, source)):
        return None
    found, waiting = [], [root]
    while waiting:
        node = waiting.pop()
        if faulty := [child for child in node.children if child.has_error or child.is_missing]:
            waiting += reversed(faulty)
        elif node.has_error or node.is_missing:
            message = f"a missing {node.type}" if node.is_missing else "invalid syntax"
            # A grammar can lag behind its language.
            found.append(Problem(node.start_point[0] + 1, f"probably {message}"))
    return found


def _changed_statements(old: bytes, new: bytes) -> tuple[bytes, bytes] | None:
    """Both versions of the top-level statements that differ, with one more on each side.

    None if that is most of the file. If both parse, the rest means what it did before.
    """
    olds, news = old.splitlines(keepends=True), new.splitlines(keepends=True)
    head = _shared_start(olds, news)
    tail = _shared_start(olds[head:][::-1], news[head:][::-1])
    above = (n for n in range(head - 1, -1, -1) if news[n][:1].isalpha())
    below = (n for n in range(len(news) - tail, len(news)) if news[n][:1].isalpha())
    start, rest = (
        next(islice(above, 1, None), 0),
        len(news) - next(islice(below, 1, None), len(news)),
    )
    if start + rest < len(news) / 2:
        return None
    return b"".join(olds[start : len(olds) - rest]), b"".join(news[start : len(news) - rest])


def _shared_start(some: list[bytes], others: list[bytes]) -> int:
    return sum(takewhile(bool, map(operator.eq, some, others)))


def _checked(check: Callable[[bytes], Problem | None], source: bytes) -> Problem | None:
    try:
        return check(source)
    except (ValueError, RecursionError, MemoryError):  # Another encoding, or very deep nesting.
        return None


def _python(source: bytes) -> Problem | None:
    import ast

    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except SyntaxError as error:
        # The project's Python may be newer than ours. The grammar knows the newer syntax, but it
        # is lax, so it is asked only about the lines that may use some.
        line = source.splitlines()[(error.lineno or 1) - 1 :][:1]
        may_be_newer = "f-string" in error.msg or re.search(_NEWER_PYTHON, b"".join(line))
        if may_be_newer and not isinstance(error, IndentationError):
            return next(iter(_errors("python", source) or ()), None)
        return Problem(error.lineno or 1, error.msg)
    return None


def _json(source: bytes) -> Problem | None:
    import json

    try:
        json.loads(source if source.strip() else b"{}")
    except json.JSONDecodeError as error:
        return Problem(error.lineno, error.msg)
    return None


def _toml(source: bytes) -> Problem | None:
    import tomllib

    try:
        tomllib.loads(source.decode("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        line = re.match(r"line (\d+)", place)
        return Problem(int(line[1]) if line else len(source.splitlines()), message)
    return None


def _yaml(source: bytes) -> Problem | None:
    import yaml

    if re.search(rb"(?<!\$)\{[{%]", source):  # A template is YAML only once it is filled in.
        return None
    try:
        for _ in yaml.parse(source, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            pass
    except yaml.YAMLError as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            return Problem(error.problem_mark.line + 1, error.problem or "invalid syntax")
    return None


# The parsers that stop at the first error, and say what is wrong.
_STRICT_PARSERS = {
    **dict.fromkeys((".py", ".pyi"), _python),
    **dict.fromkeys((".yaml", ".yml"), _yaml),
    ".json": _json,
    ".toml": _toml,
}
