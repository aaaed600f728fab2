from msgspec.structs import replace

from triode.pipeline.protocol.items import (
    AgentMessage,
    DynamicToolCall,
    TextInput,
    UserMessage,
    WebSearch,
)
from triode.pipeline.protocol.threads import Turn
from triode.ui.chat.notes import FOUND
from triode.ui.terminal import pager
from triode.ui.terminal.device.keys import Paste
from triode.ui.terminal.render.cells import cell_rows
from triode.ui.terminal.render.rows import Layout, text_of
from triode.ui.terminal.transcript import REPLAYED_CELLS, ShownTranscript

LAYOUT = Layout(60)


def texts(rows):
    return [text for row in rows if (text := text_of(row).strip())]


def answering(text):
    transcript = ShownTranscript()
    transcript.start("t", AgentMessage("a"))
    transcript.extend("a", text)
    return transcript


def long_thread():
    prompts = (UserMessage(str(n), (TextInput(f"prompt {n}."),)) for n in range(10_000))
    transcript = ShownTranscript()
    transcript.load([Turn(prompt.id, "completed", (prompt,)) for prompt in prompts])
    return transcript


def test_what_ends_during_an_answer_does_not_split_it():
    transcript = answering("One.\n\nTwo.\n")
    rows = transcript.take_final(LAYOUT)
    transcript.complete("t", WebSearch("w", "trio"))
    rows += transcript.take_final(LAYOUT)
    assert texts(transcript.live_rows(LAYOUT)) == ["Two.", "✓ Searched trio"]
    transcript.complete("t", AgentMessage("a", "One.\n\nTwo.\n\nThree."))
    assert texts(rows + transcript.take_final(LAYOUT)) == [
        "• One.",
        "Two.",
        "Three.",
        "✓ Searched trio",
    ]


def test_two_answers_within_one_frame_both_stream():
    transcript = answering("One.")
    transcript.complete("t", AgentMessage("a", "One."))
    transcript.start("t", AgentMessage("b"))
    transcript.extend("b", "Two.\n\nThree.\n")
    assert texts(transcript.take_final(LAYOUT)) == ["• One.", "• Two."]


def test_a_running_turn_can_be_joined_while_its_events_overlap():
    done, running = WebSearch("w", "trio"), DynamicToolCall("d", "look", {})
    transcript = ShownTranscript()
    transcript.load([Turn("t", "inProgress", (done, running))])
    transcript.complete("t", done)
    assert texts(transcript.take_final(LAYOUT)) == ["✓ Searched trio"]
    assert texts(transcript.live_rows(LAYOUT)) == ["○ look {}"]
    transcript.complete("t", replace(running, status="completed"))
    assert texts(transcript.take_final(LAYOUT) + transcript.live_rows(LAYOUT)) == ["✓ look {}"]


def test_printed_text_that_a_retry_made_void_is_marked():
    transcript = answering("One.\n\nTwo.\n")
    transcript.take_final(LAYOUT)
    transcript.complete("t", AgentMessage("a"))
    assert texts(transcript.take_final(LAYOUT)) == ["· The text above was withdrawn."]
    assert transcript.live_rows(LAYOUT) == []


def test_an_answer_is_kept_when_its_turn_ends_without_it():
    transcript = answering("Half a")
    transcript.end_turn()
    assert texts(transcript.take_final(LAYOUT)) == ["• Half a", "… cut short"]


def test_only_the_end_of_a_long_thread_is_printed():
    first, *others = texts(long_thread().take_final(LAYOUT))
    assert (first, len(others)) == ("· 9,900 earlier items (ctrl+t)", REPLAYED_CELLS)


def test_the_pager_lays_out_only_what_it_shows_or_finds(monkeypatch):
    laid_out = []
    monkeypatch.setattr(pager, "cell_rows", lambda *given: laid_out.append(1) or cell_rows(*given))
    view = pager.Pager("Transcript", long_thread().all_cells(), LAYOUT, at_end=True)
    assert texts(view.rows(60, 20))[-3] == "› prompt 9999."
    for key in ("/", Paste("PROMPT 1234."), "enter"):
        view.press(key)
    assert any((FOUND, "prompt 1234.") in row for row in view.rows(60, 20))
    view.press("n")
    assert "No more matches" in text_of(view.rows(60, 20)[-1])
    assert len(laid_out) < 50
