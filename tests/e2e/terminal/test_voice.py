"""Speech through PortAudio, with PulseAudio in place of the hardware."""

import os
import subprocess
import sys

import pytest

from tests.support.model.calls import escalated
from tests.support.requirements import hub_env
from tests.support.terminal import ENTER, ESC, ctrl
from tests.support.voice import SECOND, is_loud, realtime_mock, sound_card, speech

ON = "● Microphone on"


@pytest.fixture
def card(harness):
    with sound_card() as card:
        harness.env |= card.env | hub_env()
        yield card


def test_dictation_goes_into_the_draft_and_answers_nothing(card, terminal_user, model, tmp_path):
    speech("Yes, fix the total in the shopping cart.", wav := tmp_path / "said.wav")
    model.script(escalated("touch made"))
    session = terminal_user.open("-s", "workspace-write")
    session.enter("Make it.")
    session.see("enter confirm")
    assert not card.is_recording

    session.press(ctrl("s"))
    session.until(lambda: ON in session.screen and card.is_recording)
    card.say(wav)
    session.press(ctrl("t"))
    session.see("Transcript", ON)
    session.press("q")
    session.see("enter confirm")
    session.watch(1)  # The last words are still in the sound server's buffers.
    session.press(ENTER)
    session.see_no(ON)
    assert not card.is_recording
    session.see("total in the shopping cart", "touch made")
    assert len(model.requests) == 1 and not (terminal_user.project / "made").exists()

    session.press(ctrl("s"))
    session.until(lambda: card.is_recording)
    session.press(ESC)
    session.see_no(ON)
    assert not card.is_recording


def test_a_microphone_that_comes_later_is_found(card, terminal_user):
    socket = card.env["PULSE_SERVER"].removeprefix("unix:")
    os.rename(socket, f"{socket}.away")
    session = terminal_user.open()
    session.press(ctrl("s"))
    session.see("microphone cannot be opened: none was found")
    os.rename(f"{socket}.away", socket)
    session.press(ctrl("s"))
    session.until(lambda: ON in session.screen and card.is_recording)
    session.press(ESC)
    session.see_no(ON)


def test_the_sound_library_does_not_write_on_the_screen():
    fails = (
        "ctypes.CDLL('libasound.so.2').snd_pcm_open(ctypes.byref(ctypes.c_void_p()), b'no', 0, 0)"
    )

    def complaint(first):
        script = f"import ctypes; from triode.ui.terminal.device import sound; {first}; {fails}"
        return subprocess.run(
            [sys.executable, "-c", script], capture_output=True, check=True
        ).stderr

    assert b"ALSA lib" in complaint("pass") and complaint("sound._silence_alsa()") == b""


def test_a_conversation_does_not_hear_itself(card, terminal_user, model, tmp_path):
    speech("Hello.", wav := tmp_path / "said.wav")
    model.script("The total is fixed.")
    with realtime_mock() as mock:
        terminal_user.configure(mock.settings)
        terminal_user.env["EDITOR"] = "true"
        session = terminal_user.open()
        session.enter("/voice")
        session.until(lambda: mock.audio)
        session.see(ON, "sent to Talker")
        card.say(wav)
        session.until(lambda: is_loud(mock.audio))
        mock.hear("Fix the total.")
        mock.call("background_agent", prompt="Fix the total.")
        session.see("You  Fix the total.", "─ Done")
        assert mock.next_report() == "[BACKEND] The total is fixed."

        mock.speak("It is fixed.", seconds=100)
        session.see("Voice  It is fixed.", "esc interrupts it")
        session.until(lambda: not is_loud(mock.audio[-SECOND:]))
        mock.audio = b""
        card.say(wav)
        session.until(lambda: len(mock.audio) > SECOND)
        assert not is_loud(mock.audio)
        session.press(ESC)
        mock.next("conversation.item.truncate")
        session.see("ctrl+s ends")

        session.press(ctrl("g"))  # The editor would hide that the microphone is on.
        session.until(lambda: not (mock.is_open or card.is_recording))
        session.see_no(ON)
