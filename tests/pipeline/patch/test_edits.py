"""Replacing a string, and a file's whole text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.patch import PatchError
from triode.pipeline.patch.edits import EditFile, WriteFile, operations_of
from triode.pipeline.patch.rewrite import rewrite

texts = st.text("ab \n", max_size=12)


def applied(data, edit):
    return rewrite(data, operations_of(edit, exists=True)[0].chunks).data


@given(texts, texts.filter(bool), texts, texts, st.sampled_from(["\n", "\r\n"]))
def test_an_edit_replaces_text_in_the_form_that_the_file_has(before, old, after, new, ending):
    def saved(text):
        return text.replace("\n", ending).encode("utf-8-sig")

    text = f"first\n{before}{old}{after}"
    assert applied(saved(text), EditFile("f", old, new, True)) == saved(text.replace(old, new))
    assert applied(saved(text), WriteFile("f", new)) == saved(new)


def test_other_bytes_stay_and_a_spelled_out_ending_counts():
    assert applied(b"\xe9\r\na\nb\nc\r\n", EditFile("f", "a\nb", "a\nd")) == b"\xe9\r\na\nd\nc\r\n"
    assert applied(b"a\r\nb\r\n", EditFile("f", "\r\n", "\n", True)) == b"a\nb\n"
    assert applied(b"a\n", WriteFile("f", "a\r\n")) == b"a\r\n"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (EditFile("f", "one", "1"), "fits at lines 1, 3. Add the text around it"),
        (EditFile("f", "    two", "2"), "not in the file(?s:.*)2:\ttwo"),
        (EditFile("f", "", "1"), "old_string is empty"),
        (WriteFile("f\n*** Delete File: g", ""), "not the path of a file"),
    ],
)
def test_an_edit_that_does_not_fit_says_why(edit, cause):
    with pytest.raises(PatchError, match=cause):
        applied(b"one\n\ttwo\none\n", edit)
