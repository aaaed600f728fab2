import re

from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.output import HeadAndTail, OutputThrottle, clip


@given(st.lists(st.text("a\n雪🙂", max_size=60)), st.integers(8, 100))
def test_output_keeps_its_ends_and_its_size_however_it_arrives(pieces, limit):
    whole = "".join(pieces)
    in_pieces, at_once = HeadAndTail(limit), HeadAndTail(limit)
    for piece in pieces:
        in_pieces.add(piece.encode())
    at_once.add(whole.encode())
    text = in_pieces.text(limit)
    assert text == at_once.text(limit) and len(in_pieces.kept()) <= limit
    if text != whole:
        head, tail = re.split(r"\n\[\.\.\. [^]]* truncated \.\.\.\]\n", text)
        assert whole.startswith(head) and whole.endswith(tail)


def test_a_cut_names_the_lines_that_are_missing():
    text = clip("".join(f"{n}\n" for n in range(1, 1001)), 20)
    assert text == "1\n2\n3\n4\n5\n[... lines 6-998 truncated ...]\n999\n1000\n"
    assert "[... 82 bytes of line 2 truncated ...]" in clip("a\n" + "x" * 100, 20)


def test_ordinary_output_is_shown_whole_and_a_flood_in_glimpses():
    line, throttle = b"x" * 99 + b"\n", OutputThrottle()
    assert all(throttle.sample(line, n / 100) == (line, False) for n in range(10_000))
    shown = [throttle.sample(line * 1000, 100 + n / 1000)[0] for n in range(10_000)]
    assert sum(map(len, shown)) < 2**20 and any(shown[-200:])
