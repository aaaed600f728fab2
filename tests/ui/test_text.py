import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.text import spelled_out
from triode.ui.text import printable, printable_output, printable_prose, typable


@given(st.text("a1;m[]\\\x1b\x07\x9b\r\n\t\u202e雪"))
def test_no_control_but_newline_and_tab_is_left(text):
    for shown in (spelled_out(text), printable(text), printable_output(text), typable(text)):
        assert all(character.isprintable() or character in "\n\t" for character in shown)


@given(st.text("a雪\r\n\x1b\u200b\u200d\ufe0f\u20e3\U000e0041"))
def test_spelling_out_loses_nothing_and_can_be_repeated(text):
    shown = spelled_out(text)
    assert shown.encode("ascii", "backslashreplace").decode("unicode_escape") == text
    assert spelled_out(shown) == shown


@pytest.mark.parametrize("hidden", "\r\x85\xad\u061c\u200b\u200d\u200f\u2028\u2060\ufeff\U000e0041")
def test_an_invisible_character_is_spelled_out(hidden):
    assert spelled_out(f"r{hidden}m") == ascii(f"r{hidden}m")[1:-1]


def test_emoji_and_joined_scripts_stay_but_cannot_carry_hidden_text():
    wales = "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f"
    ordinary = f"👩\u200d💻 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3 می\u200cرود {wales}"
    assert spelled_out(ordinary) == ordinary
    assert spelled_out("👩\ufe01\ufe02") == r"👩\ufe01\ufe02"


def test_output_loses_its_colours_and_keeps_its_text():
    output = "\x1b[31mred\x1b[0m \x1b]0;title\x07plain\r\n"
    assert printable_output(output) == "red \\x1b]0;title\\x07plain\n"
    assert typable(output) == "red plain\n"


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("\x1b[32m+new\x1b[m\x1b[41m\r\x1b[m\n+tty\r\r\n", "+new\n+tty\n"),
        ("rm -rf important\rall fine     \n", "[1 line overwritten] all fine\n"),
        ("".join(f"\r{n}%" for n in range(101)) + "\r    \r", "[100 lines overwritten] 100%"),
        ("a\x1b[2K\x1b[1Gb\n  \n", "[1 line overwritten] b\n  \n"),
        ("\x1b]8;id=1;http://a.test\x1b\\\x1b[1mdoc\x1b[m\x1b]8;;\x1b\\", "doc (http://a.test)"),
        ("\x1b]8;;http://a.test\x07http://a.test\x1b]8;;\x07", "http://a.test"),
        ("\x1b]8;rm x;a\x07b\x1b]8;;\x07", r"\x1b]8;rm x;a\x07b\x1b]8;;\x07"),
    ],
)
def test_output_says_what_it_overwrote_and_where_its_links_lead(output, shown):
    assert printable_output(output) == shown


def test_the_full_view_has_every_frame():
    assert printable_output("a\rb\r\x1b[m\n", every_frame=True) == "a\\rb\n"


def test_prose_keeps_the_marks_of_its_script_but_not_in_code():
    ordinary = "שלום C++\u200f! ภาษา\u200bไทย Donau\xadschiff"
    assert printable(printable_prose(ordinary)) == ordinary
    for odd in (
        "r\u200bm",
        "a\u200fb",
        "ไ\u200b\u200b\u200bท",
        "`r\xadm`",
        "```\nש\u200f",
        "ש\u202e",
    ):
        assert printable_prose(odd).count("\\"), odd
