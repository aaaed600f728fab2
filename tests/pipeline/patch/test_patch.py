import itertools
from codecs import BOM_UTF8

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triode.pipeline.patch import (
    Add,
    Delete,
    PatchError,
    PatchParser,
    diff_stats,
    heredoc_patch,
    parse_patch,
    parser,
)
from triode.pipeline.patch.parser import Chunk
from triode.pipeline.patch.rewrite import rewrite

seeded = settings(max_examples=200)

TWINS = b"def a():\n    return 0\n\ndef b():\n    return 0\n"


def patch(body):
    return f"*** Begin Patch\n{body}\n*** End Patch"


def edit(data, body):
    [update] = parse_patch(patch(f"*** Update File: f\n{body}"))
    return rewrite(data, update.chunks)


@pytest.mark.parametrize(
    ("before", "body", "after"),
    [
        (b"red\r\nblue\r\n", "-blue\n+green\n+pink", b"red\r\ngreen\r\npink\r\n"),
        (b"a\r\nb\nc\nd\r\n", "-c\n+C", b"a\r\nb\nC\nd\r\n"),
        (b"a\r\nb", "-b\n+B", b"a\r\nB\r\n"),
        (BOM_UTF8 + b"size=3\n", "-size=3\n+size=4", BOM_UTF8 + b"size=4\n"),
        (BOM_UTF8 + b"size=3\n", "-\ufeffsize=3\n+\ufeffsize=4", BOM_UTF8 + b"size=4\n"),
        (b"caf\xe9\nn=1\n", "-n=1\n+n=2", b"caf\xe9\nn=2\n"),
        (b"caf\xe9\nn=1\n", " caf\ufffd\n-n=1\n+n=2", b"caf\xe9\nn=2\n"),
        (b"p\nq", "-p\n+P\n q", b"P\nq"),
        (b"p\nq\n\n", "-p\n+P", b"P\nq\n\n"),
        (b"p\nq", "+r", b"p\nq\nr\n"),
        (b"p\nq", "-q\n+Q\n@@\n+r", b"p\nQ\nr\n"),
        (b"p\nq\n", "+r\n@@\n-p\n+P", b"P\nq\nr\n"),
        (b"", "+a", b"a\n"),
        (b"a\n", "-a", b""),
        (b"a\n", "-a\n+b\n\n", b"b\n"),
        (b"x\nx\n", "-x\n+y\n*** End of File\n", b"x\ny\n"),
        (b"x\nx\n", "-x\n+1\n@@\n-x\n+2", b"1\n2\n"),
        (b"a\nb\n", "@@ -9,1 +9,1 @@\n-b\n+B", b"a\nB\n"),
        (b"a\nb\n", "@@ a\n a\n-b\n+B", b"a\nB\n"),
        (b"*** End Patch\na\n", "@@\n *** End Patch\n-a\n+b", b"*** End Patch\nb\n"),
        (
            "a\fb\u2028c\x85\nd\n".encode(),
            " a\fb\u2028c\x85\n-d\n+e\u2029f",
            "a\fb\u2028c\x85\ne\u2029f\n".encode(),
        ),
    ],
)
def test_only_what_the_patch_names_changes(before, body, after):
    assert edit(before, body).data == after


@pytest.mark.parametrize(
    ("before", "body", "reason"),
    [
        (b"caf\xe9\nn=1\n", "-n=1\n+n=é", "not UTF-8"),
        ("a\n".encode("utf-16"), "+b", "UTF-16"),
        (TWINS, "-    return 0\n+    return 1", "chunk 1 fits at lines 2, 5"),
        (TWINS + TWINS, "@@ def b():\n-    return 0", "lines 5, 10"),
        (TWINS + TWINS, "@@ def b():\n+    pass", "lines 4, 9"),
        (TWINS, "-def b():\n@@\n-def a():", "chunk 2 fits at line 1, which is too early"),
        (TWINS, "-def a():\n*** End of File", "too early"),
        (TWINS, " def b():\n-    return 7", "expects:\n    return 7\n(.|\n)*5:    return 0"),
        (TWINS, "@@ def b(x):\n-    return 0", "'@@' line of chunk 1(.|\n)*4:def b"),
        (b"", "-a", "nor anything like: a"),
    ],
)
def test_a_chunk_that_does_not_fit_is_explained(before, body, reason):
    with pytest.raises(PatchError, match=reason):
        edit(before, body)


def test_anchors_decide():
    assert edit(TWINS, "@@ def a():\n-    return 0\n+ 1").data == TWINS.replace(
        b"   return 0", b"1", 1
    )
    assert edit(TWINS, "@@ def b():\n-    return 0").data == TWINS.removesuffix(b"    return 0\n")
    assert edit(TWINS, "@@ def a():\n+    x").data == TWINS.replace(b"a():\n", b"a():\n    x\n")


@pytest.mark.parametrize(
    ("line", "overlooked"),
    [
        ("a-b", ()),
        ("a-b  ", ("trailing whitespace",)),
        ("\ta-b", ("indentation",)),
        ("a\u2014b", ("typographic characters",)),
    ],
)
def test_a_loose_match_is_reported_and_context_keeps_its_bytes(line, overlooked):
    result = edit(f"{line}\n".encode(), " a-b\n+c")
    assert (result.data, result.overlooked) == (f"{line}\nc\n".encode(), overlooked)


def test_the_diff_has_line_numbers_and_marks_a_missing_newline():
    lines = b"\n".join(b"%d" % number for number in range(1, 21))
    diff = edit(lines, "-1\n@@\n+end").diff
    assert diff == (
        "@@ -1,4 +1,3 @@\n-1\n 2\n 3\n 4\n"
        "@@ -17,4 +16,5 @@\n 17\n 18\n 19\n-20\n\\ No newline at end of file\n+20\n+end\n"
    )
    assert diff_stats(diff) == (2, 2)


def test_diff_stats_tell_headers_from_lines_that_look_like_them():
    one = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1,2 @@\n--- x\n+++ y\n+z\n"
    assert diff_stats(one * 2) == (4, 2)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "must run from"),
        ("```\n" + patch("*** Delete File: a"), "line 1: the first line"),
        ("*** Begin Patch\n*** Update File: a\n-x\n+y\n", "must run from"),
        (patch("*** Delete File: a") + "\nmore", "line 4: nothing may follow"),
        (patch("*** Add File: a\n+x\n\n+y"), "line 5: the blank line"),
        (patch("*** Add File: a\nx"), "line 3: expected a line that starts with '\\+'"),
        (patch("*** Update File: a\n@@ x\n@@ y\n-z"), "two '@@' lines"),
        (patch("*** Update File: a\n-x\n@@"), "empty chunk"),
        (patch("*** Update File: a\n-x\n\\ No newline at end of file"), "line 4: expected"),
        (patch("*** Delete File: a\n*** Move to: b"), "right after"),
        (patch("*** Delete File: a\0b"), "not the path of a file"),
        (patch("*** Add File: a/"), "not the path of a file"),
        (patch("*** Add File: a\n+\ud800"), "not valid Unicode"),
    ],
)
def test_bad_syntax_is_explained(text, reason):
    with pytest.raises(PatchError, match=reason):
        parse_patch(text)


@pytest.mark.parametrize("limit", ["MAX_PATCH_LINES", "MAX_PATCH_CHARACTERS"])
def test_an_oversized_patch_is_refused(monkeypatch, limit):
    monkeypatch.setattr(parser, limit, 2)
    with pytest.raises(PatchError, match="Split it"):
        parse_patch(patch("*** Add File: a\n+x"))


def test_wrapping_and_line_ends_do_not_matter():
    text = patch("*** Add File: a\n+x\n\n*** Delete File: b")
    wrapped = f"\ufeff<<'EOF'\n{text}\nEOF\n".replace("\n", "\r\n")
    assert parse_patch(wrapped) == parse_patch(text) == (Add("a", [b"x"]), Delete("b"))


def test_files_show_while_the_patch_streams():
    streaming = PatchParser()
    streaming.feed("*** Begin Patch\n*** Add File: a\n+x\n*** Delete File: b")
    assert [operation.path for operation in streaming.operations] == ["a"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("apply_patch <<'EOF'\nbody $x\nEOF", (None, "body $x\n")),
        ('cd "a b" && applypatch <<P\nbody\nP\n\n', ("a b", "body\n")),
        ("cd ../x&&apply_patch<<EOF\nbody\nEOF", ("../x", "body\n")),
        ("apply_patch <<EOF\nbody\nEOF\nrm x\nEOF", None),
        ("apply_patch <<EOF && make\nbody\nEOF", None),
        ("apply_patch <<EOF\nbody", None),
        ("ls; apply_patch <<EOF\nbody\nEOF", None),
        ("cd $DIR && apply_patch <<EOF\nbody\nEOF", None),
        ("cd ~ && apply_patch <<EOF\nbody\nEOF", None),
        ("cd - && apply_patch <<EOF\nbody\nEOF", None),
    ],
)
def test_only_a_lone_heredoc_is_taken_from_the_shell(command, expected):
    assert heredoc_patch(command) == expected


def outcome(pieces):
    streaming = PatchParser()
    for piece in pieces:
        streaming.feed(piece)
    try:
        return streaming.finish()
    except PatchError as error:
        return str(error)


@seeded
@given(
    st.lists(
        st.sampled_from(
            [
                *("*** Update File: a", "*** Add File: b", "*** Move to: c", "*** End of File"),
                *("@@", "@@ a", " a", "-a", "+b\r", "", " ", " *** End Patch"),
            ]
        )
    ),
    st.binary(max_size=8),
)
def test_any_text_parses_alike_in_pieces_and_applies_or_is_refused(lines, data):
    text = patch("\n".join(["*** Update File: f", "+x", *lines]))
    result = outcome([text])
    assert outcome(text) == result
    if not isinstance(result, str):
        try:
            assert b"x" in rewrite(data + b"\na\n", result[0].chunks).data
        except PatchError as error:
            assert "chunk" in str(error)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(" -+"), st.booleans()), min_size=1),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", BOM_UTF8]),
)
def test_a_patch_between_two_files_turns_one_into_the_other(script, ending, bom):
    lines = [" top", *(f"{mark}é{number}" for number, (mark, _) in enumerate(script))]
    splits = [False, *(split and mark != "+" for mark, split in script)]
    body = "\n".join("@@\n" * split + line for line, split in zip(lines, splits, strict=True))
    old, new = (
        bom + b"".join(line[1:].encode() + ending for line in lines if line[0] != other)
        for other in "+-"
    )
    result = edit(old, body)
    assert result.data == new
    assert diff_stats(result.diff) == tuple(sum(mark == m for mark, _ in script) for m in "+-")


@seeded
@given(
    st.text("ab", max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=2), min_size=1, max_size=3),
)
def test_chunks_apply_exactly_when_there_is_one_way_to_place_them(file, runs):
    starts = [[at for at in range(len(file)) if file.startswith(run, at)] for run in runs]
    ways = [
        way
        for way in itertools.product(*starts)
        if all(way[i] + len(runs[i]) <= way[i + 1] for i in range(len(runs) - 1))
    ]
    chunks = [Chunk([f"-{letter}".encode() for letter in run]) for run in runs]
    data = "".join(f"{letter}\n" for letter in file).encode()
    if len(ways) == 1:
        assert len(rewrite(data, chunks).data) == len(data) - 2 * len("".join(runs))
    else:
        with pytest.raises(PatchError):
            rewrite(data, chunks)
