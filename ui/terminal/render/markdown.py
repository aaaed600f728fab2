"""Complete Markdown as rows. `markdown_stream.py` handles text that is still arriving."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from functools import cache

from markdown_it.tree import SyntaxTreeNode as Node

from triode.ui.chat.notes import ACCENT, BOLD, FAINT, ITALIC, PLAIN, Row, Span
from triode.ui.markdown import Parser
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.highlight import highlight
from triode.ui.terminal.render.rows import INDENT, prefixed, spaced, table, wrap
from triode.ui.text import Prose, printable_prose

_PARSER = Parser()
_NARROWEST = 12  # Quotes and lists stop indenting here.
_EMPHASIS = {"strong": BOLD, "em": ITALIC, "s": "strikethrough", "link": "underline"}
LISTS = ("bullet_list", "ordered_list")


def markdown_rows(source: str, width: int, targets: dict[str, str] | None = None) -> list[Row]:
    """`targets` holds the links that the rest of the message defines, and is left unchanged."""
    known = ChainMap({}, targets or {})
    return or_plain(lambda: block_rows(parse(printable_prose(source), known), width), source, width)


def parse(source: str, targets: MutableMapping[str, str]) -> list[Node]:
    """The blocks. The parser bounds their depth, so they can be walked by recursion."""
    return Node(_PARSER.blocks(source, targets)).children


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
            return prefixed(block_rows(node.children, width - 2), bar, bar)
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
    return prefixed(rows or [[]], [(FAINT, marker)])


def _table(node: Node, width: int) -> list[Row]:
    head, *body = (row.children for section in node.children for row in section.children)
    records = [[list(_inline(cell, BOLD)) for cell in head]]
    records += ([list(_inline(cell)) for cell in row] for row in body)
    aligns = [str(cell.attrs.get("style", "")).removeprefix("text-align:") for cell in head]
    return table(records, width, aligns, header=True)


def _inline(block: Node, style: str = PLAIN) -> Iterator[Span]:
    styles = [style]  # One for each emphasis or link that is open.
    target = label = ""
    inline = block.children[0].token
    assert inline
    for token in _PARSER.inline_tokens(inline):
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
            if token.type == "code_inline":
                yield _both(styles[-1], ACCENT), label
            else:  # Terminals disagree on the width of a soft hyphen, which is only a hint.
                yield _both(styles[-1], PLAIN), Prose(label.replace("\xad", ""))
            if token.type == "image":
                yield FAINT, f" ({token.attrs['src']})"


@cache
def _both(style: str, added: str) -> str:
    return ",".join(sorted({*style.split(","), added} - {PLAIN}))
