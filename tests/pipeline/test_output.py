import re

from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.output import HeadAndTail, OutputThrottle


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
        head, size, tail = re.split(r"\n\[\.\.\. \d+ of (\d+) bytes truncated \.\.\.\]\n", text)
        assert whole.startswith(head) and whole.endswith(tail)
        assert int(size) == len(whole.encode())


def test_ordinary_output_is_shown_whole_and_a_flood_in_glimpses():
    line, throttle = b"x" * 99 + b"\n", OutputThrottle()
    assert all(throttle.sample(line, n / 100) == (line, False) for n in range(10_000))
    shown = [throttle.sample(line * 1000, 100 + n / 1000)[0] for n in range(10_000)]
    assert sum(map(len, shown)) < 2**20 and any(shown[-200:])
