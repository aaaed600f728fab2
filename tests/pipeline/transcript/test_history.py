"""Whatever is stored, damaged or compacted, the history that results is one a provider takes."""

from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline import compaction
from triode.pipeline.compaction import Window
from triode.pipeline.history import Message, Reasoning, Text, ToolCall, ToolResult
from triode.pipeline.json_text import encode_lines
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.sampling import Usage
from triode.pipeline.transcript import records, views
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.state import ThreadState

HEADER = records.HeaderRecord(records.FORMAT, "id", 0.0, "/project", "exec", "0")
# With text that looks like the start of a record, or like the end of a line.
TEXTS = st.sampled_from(["a", '\n{"type":"checkpoint"', "\u2028\x85\r", "雪" * 300])


@st.composite
def threads(draw):
    made = []
    for turn in range(draw(st.integers(1, 3))):
        prompt = Message("user", (Text(f"{turn} {draw(TEXTS)}"),))
        made += [records.TurnStartRecord(str(turn), 0.0), records.HistoryRecord(prompt)]
        for step in range(draw(st.integers(0, 4))):
            ids = [f"{turn}.{step}.{n}" for n in range(draw(st.integers(1, 3)))]
            made.append(records.HistoryRecord(Reasoning((draw(TEXTS),))))
            made += (records.HistoryRecord(ToolCall(i, "tool", "{}")) for i in ids)
            finished = draw(st.permutations(ids))
            made += (records.ResultRecord(ToolResult(i, (Text(draw(TEXTS)),))) for i in finished)
            made.append(records.StepEndRecord())
        status = draw(st.sampled_from(["completed", "interrupted"]))
        made.append(records.TurnEndRecord(str(turn), 0.0, status))
    return made


def lived(made):
    state = ThreadState(HEADER)
    for record in made:
        state.apply(record)
    return state


def stored(data):
    return Transcript(encode_lines([HEADER]) + data, lambda line: line, "test")


def assert_paired(history):
    waiting = []
    for item in history:
        if isinstance(item, ToolCall):
            waiting.append(item.call_id)
        elif isinstance(item, ToolResult):
            assert item.call_id == waiting.pop(0)
        elif isinstance(item, Message):
            assert not waiting
    assert not waiting


@given(threads())
def test_a_resumed_thread_is_the_live_one(made):
    transcript = stored(encode_lines(made))
    assert transcript.state(HEADER).conversation() == lived(made).conversation()
    assert_paired(lived(made).history)
    assert not transcript.damaged


@given(threads(), st.data())
def test_any_damage_leaves_every_call_with_one_result(made, data):
    lines = encode_lines(made)
    start = data.draw(st.integers(0, len(lines)))
    end = data.draw(st.integers(start, len(lines)))
    transcript = stored(lines[:start] + data.draw(st.binary(max_size=8)) + lines[end:])
    state = transcript.state(HEADER)
    state.apply(records.StepEndRecord())
    assert_paired(state.history)
    assert len(transcript.turns()) <= 3


def test_a_time_that_lost_its_decimal_point_costs_only_its_line():
    lines = encode_lines([records.UsageRecord(at, "m", Usage()) for at in (1.7e9, 1.7e9 + 0.125)])
    transcript = stored(lines.replace(b".125", b"125"))
    assert len(list(views.usage_by_day(transcript, 0))) == len(transcript.damaged) == 1


@given(threads(), st.integers(0, 2000))
def test_a_compaction_keeps_pairs_and_unfinished_requests_and_is_resumed_from(made, keep):
    state = lived(made)
    before = state.conversation()
    split = compaction.choose_split(before.history, keep)
    after = compaction.compacted(before, split, "summary", Window(100_000, 80_000), None)
    assert_paired(before.history[:split])
    assert_paired(after.history)
    live = [
        [i for i in c.history[c.live_from :] if isinstance(i, Message)] for c in (before, after)
    ]
    assert live[0] == live[1]
    transcript = stored(b"unread\n" + encode_lines([*made, state.state_record(after)]))
    assert transcript.state(HEADER).conversation() == after and not transcript.damaged


def test_input_waits_through_a_compaction_until_it_is_said():
    steering = records.InputRecord(Message("user", (Text("left"),)), UserMessage("1", ()))
    state = lived(made := [records.TurnStartRecord("0", 0.0), steering])
    after = compaction.compacted(state.conversation(), 0, "summary", Window(9000, 8000), None)
    made.append(state.state_record(after))
    assert stored(encode_lines(made)).turns()[0].items == (steering.typed,)
    made.append(records.HistoryRecord(steering.message, "1"))
    assert not stored(encode_lines(made)).state(HEADER).waiting
