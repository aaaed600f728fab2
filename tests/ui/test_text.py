import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.text import spelled_out
from triode.ui.text import printable, printable_output, typable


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
