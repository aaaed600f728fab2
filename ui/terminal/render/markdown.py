"""Markdown as rows."""

import re
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from markdown_it.tree import SyntaxTreeNode as Node
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, Text

from triode.ui.markdown import Parser
from triode.ui.terminal.render.fallback import or_plain, plain_rows
from triode.ui.terminal.render.rows import (
    ACCENT,
    BAD,
    BOLD,
    FAINT,
    GOOD,
    INDENT,
    ITALIC,
    KEYWORD,
    PLAIN,
    WARN,
    Row,
    Span,
    led,
    spaced,
    table,
    wrap,
)
from triode.ui.text import printable

# MERGED ui/terminal/look/code: Syntax colours.
_STYLES: dict[Any, str] = {
    Comment: FAINT,
    Keyword: KEYWORD,
    Operator.Word: KEYWORD,
    String: GOOD,
    Number: WARN,
    Name.Function: ACCENT,
    Name.Class: ACCENT,
    Name.Decorator: ACCENT,
    Name.Tag: ACCENT,
    Generic.Inserted: GOOD,
    Generic.Deleted: BAD,
    Generic.Subheading: FAINT,
    Generic.Heading: BOLD,
}
_SPANNING_LINES: tuple[Any, ...] = (String, Comment.Multiline)
_LONGEST_LINE = 2000
# Ordinary code needs well under this time.
_SPARE_SECONDS, _SECONDS_PER_CHARACTER = 0.3, 20e-6
_too_slow: set[str] = set()


def highlight(code: str, language: str) -> list[Row]:
    """A row for each line of `code`."""
    lines: list[Row] = [[]]
    for kind, text in _tokens(code, language):
        style = _style(kind)
        first, *others = text.split("\n")
        lines[-1].append((style, first))
        lines += ([(style, other)] for other in others)
    return lines[:-1]


def separable_lines(code: str, language: str) -> int:
    """How many lines can go from the front without changing the colours of the rest."""
    line = separable = 0
    for kind, text in _tokens(code, language):
        line += text.count("\n")
        if "\n" in text and not any(kind in parent for parent in _SPANNING_LINES):
            separable = line
    return separable


@cache
def _style(kind: Any) -> str:
    return next((style for parent, style in _STYLES.items() if kind in parent), PLAIN)


def _tokens(code: str, language: str) -> list[tuple[Any, str]]:
    """Code stays uncoloured if it is minified, or if its lexer is too slow or would change it."""
    code = code.removesuffix("\n") + "\n"
    lexer = _lexer(language.lower()) if language.lower() in _languages() else None
    if lexer and lexer.name not in _too_slow and max(map(len, code.split("\n"))) <= _LONGEST_LINE:
        try:
            with _cpu_limit(_SPARE_SECONDS + _SECONDS_PER_CHARACTER * len(code)):
                tokens = list(lexer.get_tokens(code))
            if "".join(text for _, text in tokens) == code:
                return tokens
        except TimeoutError:
            _too_slow.add(lexer.name)
    return [(Text, code)]


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """A lexer can backtrack without end in one regular expression, which only a signal stops."""
    deadline = time.thread_time() + seconds

    def check(*_: object) -> None:
        # The timer also counts the work of other threads.
        if time.thread_time() > deadline:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise TimeoutError

    signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)


@cache
def _languages() -> set[str]:
    """For any other name, Pygments would search every installed package."""
    return {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False)


# MERGED ui/terminal/look/markdown: Markdown as rows.
_PARSER = Parser()
_NARROWEST = 12  # Quotes and lists stop indenting here.
_EMPHASIS = {"strong": BOLD, "em": ITALIC, "s": "strikethrough", "link": "underline"}
LISTS = ("bullet_list", "ordered_list")


def parse(source: str) -> list[Node]:
    """The blocks. The parser bounds their depth, so they can be walked by recursion."""
    return Node(_PARSER.parse(source)).children


def markdown_rows(source: str, width: int) -> list[Row]:
    return or_plain(lambda: block_rows(parse(printable(source)), width), source, width)


def block_rows(blocks: Sequence[Node], width: int) -> list[Row]:
    return spaced(_block(block, width) for block in blocks)[1:]


def language_of(fence: Node) -> str:
    return fence.info.strip().partition(" ")[0]


def _block(node: Node, width: int) -> list[Row]:
    match node.type:
        case "heading":
            return wrap(_inline(node, BOLD), width)
        case "fence" | "code_block":
            lines = highlight(node.content, language_of(node)) if node.content else []
            return [row for line in lines for row in wrap(line, width, INDENT)]
        case "bullet_list" | "ordered_list":
            return [row for item in node.children for row in _item(item, width)]
        case "blockquote" if width < _NARROWEST:
            return block_rows(node.children, width)
        case "blockquote":
            bar = [(FAINT, "│ ")]
            return led(block_rows(node.children, width - 2), bar, bar)
        case "table":
            return _table(node, width)
        case "hr":
            return [[(FAINT, "─" * min(width, 24))]]
    return wrap(_inline(node), width)


def _item(item: Node, width: int) -> list[Row]:
    marker = f"{item.info}. " if item.info else "- "
    if width - len(marker) < _NARROWEST - 2:
        return wrap([(FAINT, marker)], width) + block_rows(item.children, width)
    rows = [row for child in item.children for row in _block(child, width - len(marker))]
    return led(rows or [[]], [(FAINT, marker)])


def _table(node: Node, width: int) -> list[Row]:
    head, *body = (row.children for section in node.children for row in section.children)
    records = [[list(_inline(cell, BOLD)) for cell in head]]
    records += ([list(_inline(cell)) for cell in row] for row in body)
    aligns = [str(cell.attrs.get("style", "")).removeprefix("text-align:") for cell in head]
    return table(records, width, aligns, header=True)


def _inline(block: Node, style: str = PLAIN) -> Iterator[Span]:
    styles = [style]  # One for each emphasis or link that is open.
    target = label = ""
    for token in _PARSER.inline_tokens(block.children[0].content):
        if token.nesting > 0:
            styles.append(_both(styles[-1], _EMPHASIS[token.type.removesuffix("_open")]))
            if token.type == "link_open":
                target, label = str(token.attrs["href"]), ""
        elif token.nesting < 0:
            styles.pop()
            if token.type == "link_close" and target not in ("", label):
                yield FAINT, f" ({target})"
        elif token.type in ("softbreak", "hardbreak"):
            yield PLAIN, "\n"
        else:
            label = token.content
            yield _both(styles[-1], ACCENT if token.type == "code_inline" else PLAIN), label
            if token.type == "image":
                yield FAINT, f" ({token.attrs['src']})"


@cache
def _both(style: str, added: str) -> str:
    return ",".join(sorted({*style.split(","), added} - {PLAIN}))


# MERGED ui/terminal/look/stream: Markdown that is still arriving. What can no longer change settles, and is never parsed again.
# An open block that outgrows these settles in parts.
OPEN_LINES = 6
OPEN_CHARACTERS = 2000
# Cutting a table, or a string in code, shows. So these stay open for longer.
OPEN_LINES_AT_MOST = 60
# Open text that cannot settle is parsed again only once it has doubled, which keeps the cost
# linear. Meanwhile the end of what has come since is shown as plain text.
COSTLY_CHARACTERS = 8000
LIVE_ROWS = 200


class MarkdownStream:
    def __init__(self) -> None:
        self.begun = False  # Some rows have settled.
        self._open = ""
        self._fresh: list[str] = []  # What has come since the open text was parsed.
        self._fresh_size = 0
        self._wanted_size = 1  # How much of that is worth parsing again.
        self._fresh_end = ""
        self._continues = False  # The open text goes on with the block that settled last.
        self._shown: tuple[int, list[Row]] | None = None

    def feed(self, delta: str) -> None:
        self._fresh.append(delta)
        self._fresh_size += len(delta)
        self._fresh_end = (self._fresh_end + delta)[-OPEN_CHARACTERS:]

    def settle(self, width: int) -> list[Row]:
        """The rows that have become final since the last call."""
        if self._fresh_size < self._wanted_size:
            return []
        text = self._take_open()
        rows = or_plain(lambda: self._settle(text, width), text, width)
        self.begun |= bool(rows)
        last_line = self._open.rpartition("\n")[2]
        costly = len(self._open) > COSTLY_CHARACTERS or len(last_line) > OPEN_CHARACTERS
        self._wanted_size = len(self._open) if costly else 1
        return rows

    def open_rows(self, width: int) -> list[Row]:
        """The end of what has not settled."""
        if self._shown is None or self._shown[0] != width:
            self._shown = width, self._after_settled(markdown_rows(self._open, width))[-LIVE_ROWS:]
        return self._shown[1] + (plain_rows(self._fresh_end, width) if self._fresh_end else [])

    def close(self, width: int) -> list[Row]:
        """All that has not settled, once the text is whole."""
        self._wanted_size = 1
        rows = self.settle(width)
        return rows + self._after_settled(markdown_rows(self._take_open(), width))

    def _take_open(self) -> str:
        text = self._open + "".join(self._fresh)
        self._open, self._fresh, self._fresh_size, self._fresh_end = "", [], 0, ""
        self._shown = None
        return text

    def _settle(self, text: str, width: int) -> list[Row]:
        """Sets the open text last, so that after a failure none of it is shown twice."""
        # The last line is not whole, and may yet join any block.
        whole, newline, partial = text.rpartition("\n")
        lines = [line + "\n" for line in printable(whole + newline).split("\n")[:-1]]
        closed = parse("".join(lines))
        last = closed.pop() if closed else None
        rows = self._take(block_rows(closed, width), continues=False) if closed else []
        if last:
            done, lines = _split(last, lines)
            if done:
                rows += self._take(markdown_rows("".join(done), width), continues=True)
        rest = "".join(lines) + partial
        in_prose = len(partial) > OPEN_CHARACTERS and (last is None or last.type == "paragraph")
        # The rest starts with a letter, so that it cannot be taken for another kind of block.
        if in_prose and (head := re.match(r"(?s).* (?=[^\W\d_])", rest)):
            rows += self._take(markdown_rows(head[0], width), continues=True)
            rest = rest[head.end() :]
        self._open = rest
        return rows

    def _take(self, rows: list[Row], continues: bool) -> list[Row]:
        rows = self._after_settled(rows)
        self.begun |= bool(rows)
        self._continues = continues
        return rows

    def _after_settled(self, rows: list[Row]) -> list[Row]:
        return [[], *rows] if rows and self.begun and not self._continues else rows


def _split(block: Node, lines: list[str]) -> tuple[list[str], list[str]]:
    """The lines of the open block that are final, and those that stay open."""
    start, end = _extent(block)
    cut = start
    # Each part of a table or of fenced code repeats its header.
    repeatable = len("".join(lines[start : start + 1 + (block.type == "table")])) < OPEN_CHARACTERS
    if block.type in LISTS:
        cut = _extent(block.children[-1])[0]
    elif block.type == "paragraph" and end - start > OPEN_LINES:
        # The last line may become a table's header. Others may only look like a block's start.
        cut = end - 1 if [each.type for each in parse(lines[end - 1])] == ["paragraph"] else start
    elif block.type == "table" and repeatable and end - start > OPEN_LINES_AT_MOST:
        return lines[start : end - 1], lines[start : start + 2] + lines[end - 1 :]
    elif block.type == "fence" and repeatable and (size := block.content.count("\n")) > OPEN_LINES:
        code = block.content[: block.content.rindex("\n", 0, -1) + 1]
        long = size > OPEN_LINES_AT_MOST
        if final := size - 1 if long else separable_lines(code, language_of(block)):
            cut = start + 1 + final
            return lines[start:cut], [lines[start], *lines[cut:]]
    return lines[start:cut], lines[cut:]


def _extent(block: Node) -> tuple[int, int]:
    assert block.map
    return block.map
