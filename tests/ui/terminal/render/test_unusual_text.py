"""No text ends the terminal, acts on it, or costs more than its length warrants."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pygments.lexer import RegexLexer
from pygments.token import Keyword

from tests.support.fuzzing import odd_text
from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import Turn
from triode.ui import syntax
from triode.ui.chat.notes import PLAIN, Choice, TurnEnd, failure
from triode.ui.terminal.dialogs.widgets import Menu, paragraphs
from triode.ui.terminal.pager import Pager
from triode.ui.terminal.render import fallback, highlight, rows
from triode.ui.terminal.render.cells import cell_rows
from triode.ui.terminal.render.markdown import markdown_rows
from triode.ui.terminal.render.markdown_stream import MarkdownStream
from triode.ui.terminal.render.rows import Layout, text_of


def cells_of(text):
    change = items.Change(text, items.ChangeKind("update", text), f"@@ -1 +1 @@\n{text}")
    return [
        items.AgentMessage("a", text),
        items.UserMessage("u", (items.TextInput(text),)),
        items.Reasoning("r", (text,)),
        items.CommandExecution(
            "c", text, "/", (items.CommandAction(text),), aggregated_output=text
        ),
        items.FileChange("f", (change,), status="completed"),
        items.McpToolCall("m", text, text, {text: text}),
        items.WebSearch("w", text),
        failure(text),
    ]


def streamed(text, size, width=80):
    stream, shown = MarkdownStream(), []
    for start in range(0, len(text), size):
        stream.feed(text[start : start + size])
        shown += stream.take_final(width)
        stream.open_rows(width)
    return shown + stream.close(width)


def joined(shown):
    return "".join(map(text_of, shown))


@given(odd_text, st.integers(12, 90), st.booleans())
def test_odd_text_is_rendered_without_a_control_or_a_failure(text, width, full):
    fallback._logged.clear()
    cells, layout = cells_of(text), Layout(width, "/", full)
    shown = [row for cell in cells for row in cell_rows(cell, layout)] + streamed(text, 17, width)
    shown += Menu(text, [Choice(text, 1, text)], paragraphs(text)).rows(width, 20, True)
    assert not fallback._logged
    shown += cell_rows(TurnEnd(Turn("t", "completed", ()), text), layout)
    assert joined(shown).replace("\xa0", "").replace("\u200d", "").isprintable()


@pytest.mark.parametrize(
    "text",
    [
        "*" * 500 + "W" + "*" * 500,
        "> " * 900 + "W",
        "- " * 900 + "W",
        "![" * 500 + "W" + "](x)" * 500,
    ],
    ids=["emphasis", "quotes", "lists", "images"],
)
def test_deep_nesting_keeps_its_text(text):
    fallback._logged.clear()
    assert "W" in joined(markdown_rows(text, 80)) and "W" in joined(streamed(text, 400))
    assert not fallback._logged


def test_what_cannot_be_rendered_is_plain_text_and_is_logged(monkeypatch, caplog):
    fallback._logged.clear()
    monkeypatch.setattr(rows, "_escaped", None)
    text = "kept\x1b[2J\n\nend\n"
    views = [cell_rows(cell, Layout(80)) for cell in cells_of(text)] + [streamed(text, 6)]
    views.append(Menu("Title", [Choice("Yes", 1)], paragraphs(text)).rows(80, 20, True))
    assert all("kept\\x1b[2J" in joined(view) for view in views)
    assert "› 1. Yes" in joined(views[-1])
    assert "Traceback" in caplog.text


def test_the_pager_shows_and_finds_deeply_nested_arguments():
    arguments = "needle"
    for _ in range(20_000):
        arguments = [arguments]
    pager = Pager(
        "Transcript", [items.DynamicToolCall("d", "look", arguments)], Layout(60, full=True)
    )
    for key in ("/", *"needle", "enter"):
        pager.press(key)
    assert "needle" in joined(pager.rows(60, 20)[:-1])


def test_a_lexer_that_backtracks_without_end_is_given_up(monkeypatch):
    class Endless(RegexLexer):
        name = "Endless"
        tokens = {"root": [(r"(a+)+b", Keyword)]}

    monkeypatch.setattr(syntax, "_lexer", lambda language: Endless())
    assert highlight.highlight("a" * 99, "python")[0] == [(PLAIN, "a" * 99)]


def calls_made(action):
    """A measure of cost that does not depend on the machine's load."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", "*a* and "), ("- ", "`a` word "), ("a ", "x"), ("", "> a quoted line\n")],
)
def test_cost_grows_with_the_length(start, unit):
    def cost(size, render):
        return calls_made(lambda: render(start + unit * (size // len(unit))))

    for render in (lambda text: markdown_rows(text, 80), lambda text: streamed(text, 2000)):
        assert cost(30_000, render) < 5 * cost(10_000, render)


def test_short_rows_are_not_filled_up_to_a_wide_header():
    table = "|a" * 60 + "\n" + "|-" * 60 + "\n" + "b\n" * 200
    assert joined(markdown_rows(table, 80)).count("a") == 60


@given(
    st.lists(st.sampled_from(["a", "word ", " ", "\n", "山", "e\u0301", "x" * 30]), max_size=200)
)
def test_wrapping_a_long_text_keeps_every_character_in_order(pieces):
    text = "".join(pieces * 3)
    shown = rows.wrap([(PLAIN, piece) for piece in pieces * 3], 6)
    assert "".join(joined(shown).split()) == "".join(text.split())
    assert all(rows.width_of(row) <= 6 for row in shown)
