"""A model's Markdown as HTML. Raw HTML is text, and an image is a link that is never fetched."""

import re
from collections.abc import Iterator
from html import escape
from urllib.parse import unquote

from markdown_it.token import Token
from markupsafe import Markup

from triode.pipeline.text import spelled_line
from triode.ui.html.code import code_html
from triode.ui.markdown import Parser
from triode.ui.text import Prose, printable, printable_prose

_PARSER = Parser()
# Most messages between calls are one plain sentence, for which the parser is not needed.
_PLAIN = re.compile(r"[A-Za-z][^][\n\\`*_~<&]*")
_WEB = re.compile(r"(?i)https?://|mailto:")
_BARE_ADDRESS = re.compile(r"""(\bhttps?://[^\s<>"'()]*[\w/=#])""")


def markdown_html(source: str) -> Markup:
    source = printable_prose(source)
    if _PLAIN.fullmatch(source):
        return Markup(f"<p>{_linked(source)}</p>")
    return Markup("".join(map(_block, _PARSER.blocks(source, {}))))


def _block(token: Token) -> str:
    match token.type:
        case "inline":
            return "".join(_inline(token))
        case "fence" | "code_block":
            return code_html(token.content, token.info.strip().partition(" ")[0])
        case "table_open":
            return '<div class="scrolls"><table>'
        case "table_close":
            return "</table></div>"
        case "th_open" | "td_open" if style := token.attrs.get("style"):
            return f'<{token.tag} class="{str(style).removeprefix("text-align:")}">'
        case "ordered_list_open":
            return f'<ol start="{int(token.attrs.get("start", 1))}">'
        case "heading_open" | "heading_close":
            # The first two levels are the page's own.
            return _tag(token, f"h{min(int(token.tag[1]) + 2, 6)}")
    return "" if token.hidden else _tag(token, token.tag)


def _tag(token: Token, name: str) -> str:
    return f"</{name}>" if token.nesting < 0 else f"<{name}>"


def _inline(inline: Token) -> Iterator[str]:
    link_ends: list[str] = []
    for token in _PARSER.inline_tokens(inline):
        match token.type:
            case "text":
                yield escape(token.content) if link_ends else _linked(token.content)
            case "text_special":  # An entity can stand for any character.
                yield escape(printable(Prose(token.content)))
            case "code_inline":
                yield f"<code>{escape(printable(token.content))}</code>"
            case "softbreak" | "hardbreak":
                yield "<br>"
            case "link_open":
                start, end = _link(str(token.attrs["href"]))
                link_ends.append(end)
                yield start
            case "link_close":
                yield link_ends.pop()
            case "image":
                start, end = ("", "") if link_ends else _link(str(token.attrs["src"]))
                yield f"{start}[image{': ' * bool(token.content)}{escape(token.content)}]{end}"
            case _:
                yield _tag(token, token.tag)


def _link(target: str) -> tuple[str, str]:
    """The tags around a link's text. Only a web or mail address can be followed."""
    if _WEB.match(target):
        address = escape(target)
        opening = f'<a href="{address}" title="{address}" target="_blank" rel="noreferrer">'
        return opening, "</a>"
    path = escape(spelled_line(unquote(target)))
    return f'<span class="path" data-path="{path}" title="{path}">', "</span>"


def _linked(text: str) -> str:
    parts = _BARE_ADDRESS.split(text)
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = (escape(address).join(_link(address)) for address in parts[1::2])
    return "".join(parts)
