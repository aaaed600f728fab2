"""Syntax colours for code."""

from functools import cache
from typing import Any

from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String

from triode.ui.chat.notes import ACCENT, BAD, BOLD, FAINT, GOOD, KEYWORD, PLAIN, WARN, Row
from triode.ui.syntax import tokens_of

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


def highlight(code: str, language: str) -> list[Row]:
    """A row for each line of `code`."""
    lines: list[Row] = [[]]
    for kind, text in tokens_of(code, language):
        style = _style(kind)
        first, *others = text.split("\n")
        lines[-1].append((style, first))
        lines += ([(style, other)] for other in others)
    return lines[:-1]


def separable_lines(code: str, language: str) -> int:
    """How many lines can go from the front without changing the colours of the rest."""
    line = separable = 0
    for kind, text in tokens_of(code, language):
        line += text.count("\n")
        if "\n" in text and not any(kind in parent for parent in _SPANNING_LINES):
            separable = line
    return separable


@cache
def _style(kind: Any) -> str:
    return next((style for parent, style in _STYLES.items() if kind in parent), PLAIN)
