"""Code and diffs, with syntax colours and marks on the words that changed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from html import escape
from typing import Any, NamedTuple

from markupsafe import Markup
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String

from triode.pipeline.diffs import HUNK, Extent, changed_words, partners
from triode.pipeline.text import spelled_out
from triode.ui.syntax import tokens_of

_CLASSES: dict[Any, str] = {
    Comment: "t-comment",
    Keyword: "t-keyword",
    Operator.Word: "t-keyword",
    String: "t-string",
    Number: "t-number",
    Name.Function: "t-name",
    Name.Class: "t-name",
    Name.Decorator: "t-name",
    Name.Tag: "t-name",
    Generic.Inserted: "t-added",
    Generic.Deleted: "t-removed",
    Generic.Subheading: "t-comment",
    Generic.Heading: "t-name",
}
# Colours cost several times as much as all the rest, so a huge text goes without them.
_MOST_COLOURED = 250_000

_Spans = list[tuple[str, str]]  # Each has a class, which may be empty, and its text.


class Line(NamedTuple):
    """A line of a hunk."""

    tag: str  # "ins", "del" or "div".
    number: int  # In the old file if it was removed, and otherwise in the new one.
    html: Markup
    unended: bool  # The file ends here without a line end.


class Hunk(NamedTuple):
    header: str
    lines: list[Line]


def code_html(code: str, language: str = "") -> Markup:
    lines = _coloured(spelled_out(code.replace("\r\n", "\n")), language)
    return Markup('<pre class="code"><code>%s</code></pre>') % Markup("\n".join(map(_html, lines)))


def hunks_of(lines: Sequence[str], language: str) -> Iterator[Hunk]:
    """The lines of one file's diff. Those of a whole added or deleted file need no header."""
    language = language if sum(map(len, lines)) <= _MOST_COLOURED else ""
    starts = [at for at, line in enumerate(lines) if at == 0 or line.startswith("@@")]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        header = lines[start] if lines[start].startswith("@@") else ""
        own = [spelled_out(line) for line in lines[start + bool(header) : end]]
        yield Hunk(header, _hunk_lines(own, HUNK.match(header), language))


def _hunk_lines(lines: list[str], header: re.Match[str] | None, language: str) -> list[Line]:
    """Removed lines have no syntax colours, since the lexer reads only the new file."""
    old, new = (int(header[1]), int(header[3])) if header else (1, 1)
    kept = "".join(f"{line[1:]}\n" for line in lines if not line.startswith(("-", "\\")))
    coloured = iter(_coloured(kept, language))
    marks: dict[int, list[Extent]] = {}
    for removed, added in partners(lines).items():
        if removed < added:
            marks[removed], marks[added] = changed_words(lines[removed][1:], lines[added][1:])
    made: list[Line] = []
    for at, line in enumerate(lines):
        if (sign := line[:1]) == "\\":
            made[-1:] = [last._replace(unended=True) for last in made[-1:]]
            continue
        spans = [("", line[1:])] if sign == "-" else next(coloured)
        html = _marked(spans, marks[at]) if at in marks else _html(spans)
        tag = {"+": "ins", "-": "del"}.get(sign, "div")
        made.append(Line(tag, old if sign == "-" else new, Markup(html), False))
        old += sign != "+"
        new += sign != "-"
    return made


def _coloured(code: str, language: str) -> list[_Spans]:
    lines: list[_Spans] = [[]]
    for kind, text in tokens_of(code, language if len(code) <= _MOST_COLOURED else ""):
        name = _class_of(kind)
        if "\n" in text:
            first, *others = text.split("\n")
            lines[-1].append((name, first))
            lines += ([(name, other)] for other in others)
        elif (line := lines[-1]) and line[-1][0] == name:
            line[-1] = name, line[-1][1] + text
        else:
            line.append((name, text))
    return lines[:-1]


@cache
def _class_of(kind: Any) -> str:
    return next((name for parent, name in _CLASSES.items() if kind in parent), "")


def _html(spans: Iterable[tuple[str, str]]) -> str:
    return "".join(
        f'<span class="{name}">{escape(text, False)}</span>' if name else escape(text, False)
        for name, text in spans
        if text
    )


def _marked(spans: _Spans, extents: list[Extent]) -> str:
    parts: list[str] = []
    done = 0
    for start, end in extents:
        parts += _html(_between(spans, done, start)), "<mark>"
        parts += _html(_between(spans, start, end)), "</mark>"
        done = end
    return "".join(parts) + _html(_between(spans, done, sum(len(text) for _, text in spans)))


def _between(spans: _Spans, start: int, end: int) -> Iterator[tuple[str, str]]:
    at = 0
    for name, text in spans:
        if at >= end:
            return
        yield name, text[max(start - at, 0) : end - at]
        at += len(text)
