"""Parses a model's Markdown with bounded nesting and in linear time, and sanitizes it."""

import re
from collections.abc import Iterator, Mapping, MutableMapping
from copy import copy
from html import unescape
from itertools import groupby

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.common.utils import normalizeReference, unescapeAll
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from triode.ui.text import Prose, backticks_around, fenced, printable, printable_prose

_MAX_DEPTH = 24  # A quote is one level, and a list with its item is two.
_MAX_BRACKET_DEPTH = 4  # Each level multiplies the cost of a run of brackets.
_MAX_LAZY_LINES = 20
# The cost of some inline rules is quadratic, so a long paragraph is parsed in pieces.
_PIECE = re.compile(r"(?s).{1,4000}\Z|.{1,4000}(?=\n)|.{1,4000} |.{4000}")
# Brackets around a plain word, as in a task list, are no link unless something follows them.
_MARKUP = re.compile(r"(\[[\w ]*\](?![(:]))|[][`\\]|<(?!\s)|&(?=#?\w+;)")
_BLOCK_START = re.compile(r"(?m)^(?:\d+(?=[.)](?:\s|$))|(?=[#>]|~~~|[-+*](?:\s|$)|[-=]+\s*$))")
_TABLE_RULE = re.compile(r"(?m)^(?=.*-)[-:| \t]+$")
_LABEL = r"\[([^][\n]{1,200})\]"
_DEFINED_LABEL = re.compile(f"{_LABEL}:")
_DEFINITION = re.compile(rf"""(?m)^ *{_LABEL}:\s*<?([^\s<>]+)>?(?: +["'(].*)? *$""")
# An index such as `rows[i][j]` follows a word, and is not taken for a link.
_REFERENCE = re.compile(rf"(?<![^\s(*_]){_LABEL}\[([^][\n]{{0,200}})\]")
_FILE_AND_LINE = re.compile(r"([^:/?#]+):\d+(?:[-:]\d+)*")
# Code outside backticks would lose these to emphasis: `__init__.py`, `2*3*4`, `src/*.py`.
_SPECIAL_NAME = re.compile(r"(?<!\w)__[a-z][a-z0-9]*(?:_[a-z0-9]+)*__(?!\w)")
_STAR_IN_CODE = re.compile(r"(?<=[A-Za-z0-9])\*|(?<=/)\*+[./]")


class _References:
    """Looks up targets for the parser, until repeating them would far outgrow the text."""

    def __init__(self, targets: Mapping[str, str], text_size: int) -> None:
        self._targets = targets
        self._room = 4000 + 10 * text_size

    def get(self, label: str, default: None) -> dict[str, str] | None:
        target = self._targets.get(label, "")
        self._room -= len(target)
        return {"href": target, "title": ""} if target and self._room >= 0 else default


class Parser(MarkdownIt):
    """Raw HTML is text, and so are setext headings, which cannot be streamed.

    The definition of a reference link takes effect, but also stays as text, so it hides nothing.
    """

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "maxNesting": _MAX_DEPTH + 4})
        self.enable(["table", "strikethrough"]).disable(["lheading", "reference"])
        self.core.ruler.disable(["inline", "text_join"])
        rules = self.block.ruler
        rules.before("table", "too_deep", _too_deep)
        rules.at("table", _table, {"alt": ["paragraph"]})
        rules.before("table", "short_row", _short_row, {"alt": ["blockquote"]})
        rules.at("blockquote", _quote, {"alt": ["paragraph", "blockquote", "list"]})
        self.inline.ruler.before("link", "defined_label", _defined_label)
        self.inline.ruler.at("emphasis", _emphasis)
        self._for_inline = copy(self)
        self._for_inline.set({**self.options, "maxNesting": _MAX_BRACKET_DEPTH})  # type: ignore[typeddict-item]

    def blocks(self, source: str, targets: MutableMapping[str, str]) -> list[Token]:
        """`targets` holds the links that earlier text defined, by label, and is added to."""
        tokens = self.parse(source)
        references = _References(targets, len(source))
        for token in tokens:
            if token.type == "inline":
                token.meta["references"] = references
                for label, written in _DEFINITION.findall(token.content):
                    target = self.normalizeLink(unescapeAll(written))
                    valid = target if self.validateLink(target) else ""
                    targets.setdefault(normalizeReference(label), valid)
        return tokens

    def inline_tokens(self, inline: Token) -> Iterator[Token]:
        """What is inside one of the blocks, as a flat series."""
        for piece in _PIECE.findall(inline.content):
            yield from self.inline.parse(piece, self._for_inline, inline.meta, [])


def awaits_definition(content: str, targets: Mapping[str, str]) -> bool:
    """Whether a block has a reference link whose target is yet to come."""
    labels = (label or text for text, label in _REFERENCE.findall(content))
    return any(normalizeReference(label) not in targets for label in labels)


def _defined_label(state: StateInline, silent: bool) -> bool:
    """The label that starts a definition is text, and not a use of that definition."""
    starts_line = state.pos == 0 or state.src[state.pos - 1] == "\n"
    if not (starts_line and (label := _DEFINED_LABEL.match(state.src, state.pos, state.posMax))):
        return False
    if not silent:
        state.pending += "["
    state.pos = label.start(1)
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Marks that belong to code open no emphasis."""
    start, known = state.pos, len(state.delimiters)
    if not silent and (name := _SPECIAL_NAME.match(state.src, start, state.posMax)):
        state.pending += name[0]
        state.pos = name.end()
        return True
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    if _STAR_IN_CODE.match(state.src, start):
        for delimiter in state.delimiters[known:]:
            delimiter.open = False
    return True


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Deeper blocks stay text. The parser's own limit would drop them."""
    return state.level >= _MAX_DEPTH and rules_block.paragraph(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if not silent:
        state.env["header_pipes"] = _pipes(state, start)
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    inlines = (token for token in state.tokens[first:] if token.type == "inline" and token.map)
    for line, cells in groupby(inlines, lambda token: token.map and token.map[0]):
        _keep_extra_cells(getLine(state, line or 0), list(cells))
    return True


def _keep_extra_cells(row: str, cells: list[Token]) -> None:
    """The parser drops what is beyond the last column, as after the pipe of `int | None`."""
    pieces = escapedSplit(row.strip())
    pieces = pieces[not pieces[0] : len(pieces) - (not pieces[-1])]
    spare = len(pieces) - len(cells)
    if spare <= 0:
        return
    joined: list[list[str]] = []
    is_in_code = False
    for piece in pieces:
        if len(joined) == len(cells) or (is_in_code and spare):
            joined[-1].append(piece)
            spare -= 1
        else:
            joined.append([piece])
        is_in_code ^= piece.count("`") % 2 == 1
    for cell, parts in zip(cells, joined, strict=True):
        cell.content = "|".join(parts).strip()


def _short_row(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Ends a table. Otherwise each letter on a line of its own could cost a whole row of cells."""
    in_table = silent and state.parentType == "table"
    return in_table and state.env["header_pipes"] > 4 * (_pipes(state, start) + 1)


def _pipes(state: StateBlock, line: int) -> int:
    return state.src.count("|", state.bMarks[line], state.eMarks[line])


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Each quote would otherwise look for its unmarked lines up to the end of the text."""
    if silent or not rules_block.blockquote(state, start, end, True):
        return silent and rules_block.blockquote(state, start, end, True)
    line, lazy = start, 0
    while line < end and lazy < _MAX_LAZY_LINES:
        marked = state.src.startswith(">", state.bMarks[line] + state.tShift[line])
        lazy += not marked or state.sCount[line] < state.blkIndent
        line += 1
    return rules_block.blockquote(state, start, line, False)


class _ExportParser(Parser):
    """Emphasis and tables pass through as text, since neither can load or run anything."""

    def __init__(self) -> None:
        super().__init__()
        self.disable(["table", "emphasis", "strikethrough", "image"])

    def normalizeLink(self, url: str) -> str:
        """`Makefile:2` has the form of `tel:2`, so a name with no dot is marked as a path."""
        place = _FILE_AND_LINE.fullmatch(url := super().normalizeLink(url))
        return f"./{url}" if place and "." not in place[1] else url

    def validateLink(self, url: str) -> bool:
        web_or_relative = re.match(r"(?i)https?:|mailto:|[^:/?#]*(?:[/?#]|\Z)", url)
        return bool(web_or_relative or _FILE_AND_LINE.fullmatch(url))


_EXPORT_PARSER = _ExportParser()


def sanitized(source: str) -> str:
    """The same Markdown with no HTML, image, script link or heading, and with every block closed.

    It is written again from its tokens, so that no viewer can read it in another way.
    """
    source = printable_prose(source)
    blank = [not line.strip("> \t") for line in source.split("\n")]
    lines: list[str] = []
    markers: list[str] = []  # What each open quote and list item puts before its next line.

    def write(text: str) -> None:
        for line in text.split("\n"):
            lines.append("".join(markers) + line if line else "".join(markers).rstrip())
            markers[:] = [each if each == "> " else " " * len(each) for each in markers]

    previous = Token("", "", 0)
    for token in _EXPORT_PARSER.blocks(source, {}):
        if token.map and previous.nesting <= 0 and lines:
            # Lines that were adjacent stay so, except where they would now join one paragraph.
            tight = token.type == "list_item_open" or token.type.endswith("list_open")
            if not tight or blank[token.map[0] - 1] or previous.type == "heading_close":
                write("")
        match token.type:
            case "blockquote_open":
                markers.append("> ")
            case "list_item_open":
                markers.append(f"{token.info}{token.markup} ")
            case "blockquote_close" | "list_item_close":
                if previous.nesting > 0:
                    write("")
                markers.pop()
            case "inline":
                text = _sanitized_inline(token)
                heading = previous.type == "heading_open"
                write(f"**{text or '#'}**" if heading else _BLOCK_START.sub(r"\g<0>\\", text))
            case "fence" | "code_block":
                language = re.split(r"[^\w+#.-]", token.info.strip())[0]
                write(fenced(token.content.removesuffix("\n"), language))
            case "hr":
                write("___")
        previous = token
    return "\n".join(lines)


def _sanitized_inline(inline: Token) -> str:
    in_table = bool(_TABLE_RULE.search(inline.content))
    parts = [""]
    link_end = ""
    after_url = False
    for kind, group in groupby(_EXPORT_PARSER.inline_tokens(inline), lambda token: token.type):
        if kind == "text":
            text = "".join(token.content for token in group)
            parts.append(_MARKUP.sub(_escaped, text))
            word = re.split(r"\s", text)[-1].lower()
            after_url = (after_url and word == text.lower()) or "://" in word or "www." in word
            continue
        for token in group:
            if kind == "text_special":
                parts.append(_special(token))
            elif kind == "code_inline":
                # A viewer would take its backticks for more of a URL, or of the span before it.
                gap = " " * (after_url or parts[-1].endswith("`"))
                parts.append(gap + code_span(printable(token.content), in_table))
            elif kind == "link_open":
                escape = "\\" * parts[-1].endswith("!")  # An image stays text.
                target = str(token.attrs["href"]).replace("(", "%28").replace(")", "%29")
                parts.append(f"{escape}[")
                link_end = f"{escape}]({_MARKUP.sub(_escaped, target)})"
                after_url = after_url or bool(escape)
            elif kind == "link_close":
                parts.append(link_end)
                after_url = after_url or link_end.startswith("\\")
            else:
                parts.append("  \n" if kind == "hardbreak" else "\n")
                after_url = False
    return "\n".join(line.lstrip() for line in "".join(parts).split("\n") if line.strip())


def _escaped(found: re.Match[str]) -> str:
    return found[1] or {"<": "&lt;", "&": "&amp;"}.get(found[0], f"\\{found[0]}")


def _special(token: Token) -> str:
    """An entity or a backslash escape. A viewer would turn `&#x202e;` into the character."""
    if token.info == "entity":
        shown = printable(Prose(token.content))
        return token.markup if shown == unescape(token.markup) else shown.replace("\\", "\\\\")
    return "&lt;" if token.content == "<" else token.markup


def code_span(code: str, in_table: bool) -> str:
    if in_table:  # A bare pipe would end the cell, and with it the span.
        code = re.sub(r"\\.|\|", lambda found: "\\|" if found[0] == "|" else found[0], code)
    ticks = backticks_around(code, at_least=1)
    space = " " * (code[0] in "` " or code[-1] == "`")
    return f"{ticks}{space}{code}{space}{ticks}"
