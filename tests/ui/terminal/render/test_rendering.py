import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.diffs import changed_files
from triode.pipeline.protocol import items
from triode.ui.chat.notes import GOOD, KEYWORD, PLAIN
from triode.ui.terminal.render.calls import FileDiff
from triode.ui.terminal.render.cells import cell_rows
from triode.ui.terminal.render.markdown import markdown_rows
from triode.ui.terminal.render.markdown_stream import MarkdownStream
from triode.ui.terminal.render.rows import Layout, text_of, width_of, wrap

BLOCKS = [
    "# A heading",
    "Some *stress*, **weight** and `code`, with [a link](http://example.test).",
    "\n".join(f"line {number}" for number in range(15)),
    "- one\n- two\n  - nested\n\n- three",
    "1. first\n2. second\n\n   ```sh\n   ls\n   ```\n3. third",
    "```python\ndef f():\n    '''\n"
    + "    if in a string\n" * 9
    + "    '''\n\n"
    + "    x = 1\n" * 9
    + "```",
    "| name | 数 |\n|---|--:|\n| 山川 | 1 |\n| b | 200 |",
    "> quoted\n> twice",
    "---",
    "山川草木" * 20,
    "before \x1b]0;title\x07 after",
]


def lines(rows):
    return [text_of(row).rstrip() for row in rows]


def styled(rows):
    return [[(style, letter) for style, text in row for letter in text] for row in rows]


def streamed(source, size, width):
    stream, rows, tallest = MarkdownStream(), [], 0
    for start in range(0, len(source), size):
        stream.feed(source[start : start + size])
        rows += stream.take_final(width)
        tallest = max(tallest, len(stream.open_rows(width)))
    return rows + stream.close(width), tallest


@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=4), st.integers(5, 90))
def test_streamed_markdown_looks_like_the_whole(blocks, size):
    source = "\n\n".join(blocks)
    assert styled(streamed(source, size, 38)[0]) == styled(markdown_rows(source, 38))


@given(
    st.lists(
        st.sampled_from(["\n", "\n", "\n\n", "- ", "2. ", "  ", "    ", "> ", "*", "`", "# ", "W"]),
        max_size=80,
    ),
    st.integers(1, 9),
)
def test_streaming_never_loses_or_repeats_a_word(pieces, size):
    source = "".join(f"w{n}w" if piece == "W" else piece for n, piece in enumerate(pieces))
    source = source.replace("```", "```\n")
    shown = "\n".join(lines(streamed(source, size, 500)[0]))
    assert re.findall(r"w\d+w", shown) == re.findall(r"w\d+w", source)


@pytest.mark.parametrize(
    "source",
    ["word " * 4000, "a line\n" * 500, "- item\n" * 500, "```python\n" + "x = 1\n" * 500],
    ids=["one line", "paragraph", "list", "code"],
)
def test_little_of_a_long_block_stays_open(source):
    assert streamed(source, 200, 100)[1] < 25


def test_a_long_table_settles_in_parts_that_each_have_its_header():
    rows, tallest = streamed("| n |\n|---|\n" + "".join(f"| {n} |\n" for n in range(300)), 50, 40)
    assert [int(line) for line in lines(rows) if line.isdigit()] == list(range(300))
    assert lines(rows).count("n") > 1
    assert tallest < 70


def test_code_is_highlighted():
    [row] = markdown_rows("```python\nreturn 'yes'\n```", 40)
    assert (KEYWORD, "return") in row
    assert (GOOD, "yes") in row


def test_a_table_aligns_by_cell_width():
    assert lines(markdown_rows(BLOCKS[6], 40)) == [
        "name   数",
        "────  ───",
        "山川    1",
        "b     200",
    ]


def test_a_table_too_wide_for_the_screen_is_listed_by_field():
    table = "|" + "heading |" * 6 + "\n|" + "-|" * 6 + "\n|" + "value |" * 6
    assert lines(markdown_rows(table, 30)) == ["heading: value"] * 6


@given(st.text("ab 山é\u0301👍\t\n\x1b\x07\r[2J", max_size=80), st.integers(6, 40))
def test_wrapped_rows_fit_and_hold_no_control(text, width):
    for row in wrap([(PLAIN, text)], width, [(PLAIN, "› ")]):
        assert width_of(row) <= width
        assert text_of(row).isprintable()


def test_deeply_nested_markdown_keeps_its_text():
    assert "deep" in "".join(
        line.strip("│ ") for line in lines(markdown_rows("> " * 10 + "deep", 40))
    )


def test_a_git_diff_is_split_by_file_and_numbered():
    diff = (
        "diff --git a/a b/x.py b/a b/x.py\n--- a/a b/x.py\n+++ b/a b/x.py\n"
        "@@ -9,2 +9,2 @@\n same\n--- old\n+++ new\n"
        'diff --git "a/\\345\\261\\261\\033.png" "b/\\345\\261\\261\\033.png"\n'
        "diff --git a/old b/newer\nrename from old\nrename to newer\n"
    )
    edit_externally, binary, renamed = map(FileDiff.of_file, changed_files(diff))
    assert (edit_externally.name, binary.name, renamed.name) == ("a b/x.py", "山\\x1b.png", "newer")
    assert text_of(edit_externally.counts()) == " +1 -1"
    assert lines(edit_externally.rows(40)) == ["   9   same", "  10 - -- old", "  10 + ++ new"]


def test_a_long_prompt_is_folded_except_in_the_full_view():
    prompt = items.UserMessage("1", (items.TextInput("line\n" * 599 + "last"),))
    assert lines(cell_rows(prompt, Layout(40)))[-1] == "  … 592 more lines (ctrl+t)"
    assert len(cell_rows(prompt, Layout(40, full=True))) == 600


@pytest.mark.parametrize("size", [1, 7, 500])
def test_a_reference_link_shows_its_target_wherever_it_is_defined(size):
    source = "[a]: http://a.test\n\nSee [one][a].\n\nAnd [two][b].\n\nMore.\n\n[b]: http://b.test\n"
    shown = lines(streamed(source, size, 80)[0])
    assert shown == lines(markdown_rows(source, 80))
    assert {"See one (http://a.test).", "And two (http://b.test)."} <= set(shown)


def test_invisible_marks_are_spelled_out_in_code_but_not_in_prose():
    source = "שלום\u200f ภาษา\u200bไทย Donau\xadschiff `ש\u200f`\n"
    for rows in (markdown_rows(source, 80), streamed(source, 3, 80)[0]):
        assert lines(rows) == ["שלום\u200f ภาษา\u200bไทย Donauschiff ש\\u200f"]


@pytest.mark.parametrize(
    "text",
    [
        "See tests/__init__.py and self.__class__, or __init_subclass__.",
        "2*3*4 is not a*b + c*d or 2**3**4",
        "src/*.py, lib/*.js and docs/**/*.md",
    ],
)
def test_code_outside_backticks_keeps_its_marks(text):
    assert lines(markdown_rows(text, 80)) == [text]


def test_emphasis_beside_code_marks_still_works():
    text = "**U**nix, **a**/**b**, *__init__*, __two words__ and 山**川**草"
    assert lines(markdown_rows(text, 80)) == ["Unix, a/b, __init__, two words and 山川草"]
