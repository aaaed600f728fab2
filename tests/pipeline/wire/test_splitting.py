"""However a stream's bytes are split, they are read as the same items."""

from itertools import pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.model import call, finish, freeform, say, think, usage
from tests.support.model.formatters import FORMATTERS, as_sse
from tests.support.official import check_event
from tests.support.sampling import parse, target
from triode.pipeline.history import Message, ToolCall, text_of
from triode.pipeline.sampling import Finished, TextDelta
from triode.pipeline.wire.parser import EventSplitter

WIRES = pytest.mark.parametrize("wire", list(FORMATTERS))
words = st.text('a é雪🙂\n\r\u2028\x85"\\{}:', max_size=8).map("x{}".format)
pieces = st.lists(words, min_size=1, max_size=3)
replies = st.lists(
    pieces.map(lambda texts: say(*texts))
    | pieces.map(lambda texts: think(*texts))
    | words.map(lambda text: call("shell", cmd=text))
    | words.map(lambda text: freeform("apply_patch", text)),
    max_size=5,
)


def events_of(wire, reply):
    formatter = FORMATTERS[wire]({"apply_patch": {"type": "custom"}} if wire == "responses" else {})
    return [
        *formatter.start(),
        *(e for part in reply for e in formatter.part(part)),
        *formatter.end(),
    ]


def in_pieces(data, cuts):
    edges = [0, *sorted(cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


@WIRES
@settings(max_examples=60)
@given(reply=replies, line_end=st.sampled_from([b"\n", b"\r\n", b"\r"]), seed=st.integers())
def test_any_split_and_line_end_give_the_same_items(wire, reply, line_end, seed):
    chance = Random(seed)
    stream = b"".join(map(as_sse, events_of(wire, reply)))
    whole = parse(target(wire), stream)
    stream = stream.replace(b"\n", line_end)
    cuts = [chance.randrange(len(stream)) for _ in range(chance.randrange(60))]
    split = parse(target(wire), *in_pieces(stream, cuts))
    assert (split.items, split.ending) == (whole.items, whole.ending)
    assert isinstance(split.ending, Finished)
    said = "".join("".join(part.pieces) for part in reply if hasattr(part, "phase"))
    assert "".join(delta.text for delta in split.of(TextDelta)) == split.text == said
    assert len(split.calls) == sum(hasattr(part, "call_id") for part in reply)


@WIRES
def test_every_single_cut_gives_the_same_items(wire):
    reply = [think("é"), say("雪🙂\u2028"), call("shell", cmd="雪")]
    stream = b"".join(map(as_sse, events_of(wire, reply))).replace(b"\n", b"\r\n")
    expected = parse(target(wire), stream).items
    assert [type(item) for item in expected[1:]] == [Message, ToolCall]
    assert text_of(expected[1].content) == "雪🙂\u2028"
    assert parse(target(wire), *in_pieces(stream, range(len(stream)))).items == expected
    for cut in range(len(stream)):
        assert parse(target(wire), stream[:cut], stream[cut:]).items == expected


@WIRES
def test_a_stream_cut_anywhere_gives_only_whole_items(wire):
    reply = [say("one ", "two"), call("shell", cmd="rm -r build/tmp")]
    stream = b"".join(map(as_sse, events_of(wire, reply)))
    whole = parse(target(wire), stream)
    for cut in range(0, len(stream), 3):
        got = parse(target(wire), stream[:cut])
        assert got.items == whole.items[: len(got.items)]
        assert got.items == whole.items or got.ending.transient


junk = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("text"), inner),
    max_leaves=3,
)


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@WIRES
@settings(max_examples=150)
@given(data=st.data())
def test_a_field_of_the_wrong_type_never_crashes_the_reader(wire, data):
    events = events_of(wire, [think("a"), say("b"), call("shell", cmd="c")])
    places = [place for event in events for place in places_in(event)]
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(junk)
    got = parse(target(wire), b"".join(map(as_sse, events)))
    assert got.ending is not None
    assert all(
        isinstance(text, str) for c in got.calls for text in (c.call_id, c.name, c.arguments)
    )


@WIRES
@pytest.mark.parametrize("reason", ["done", "length", "refusal"])
def test_the_scripted_events_have_the_official_shapes(wire, reason):
    reply = [think("a"), say("b"), call("f", x=1), freeform("apply_patch", "p"), usage()]
    events = [e for e in events_of(wire, [*reply, finish(reason)]) if isinstance(e, dict)]
    assert len(events) > 8
    for event in events:
        check_event(wire, event)


def test_comments_a_bom_and_data_on_several_lines_are_framed():
    splitter = EventSplitter()
    stream = b"\xef\xbb\xbfdata:1\n\n: note\n\nevent: x\ndata: [2,\ndata: 3]\n\ndata:\n\ndata: 4"
    assert splitter.feed(stream) + splitter.end() == [b"1", b"[2,\n 3]", b"4"]


@WIRES
def test_a_burst_of_deltas_comes_out_as_one(wire):
    stream = b"".join(map(as_sse, events_of(wire, [say(*["x"] * 500)])))
    assert parse(target(wire), stream).of(TextDelta) == [TextDelta("x" * 500)]
