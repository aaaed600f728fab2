"""Speech through Chromium's fake microphone."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.requirements import hub_env, need
from tests.support.voice import is_loud, realtime_mock, speech
from tests.support.waiting import wait_until

# Keeps what the page records and plays with, so that the test sees the devices' own state.
WATCH = """
window.tracks = [];
window.sounding = 0;
window.recorded = 0;
const devices = navigator.mediaDevices ?? {}; // A blank page has none.
const open = devices.getUserMedia?.bind(devices);
devices.getUserMedia = async (wanted) => {
  const stream = await open(wanted);
  tracks.push(...stream.getTracks());
  return stream;
};
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (at) {
  sounding++;
  this.addEventListener("ended", () => sounding--);
  start.call(this, at);
};
const send = WebSocket.prototype.send;
WebSocket.prototype.send = function (text) {
  recorded += text.includes('"audio"');
  send.call(this, text);
};
"""
IS_OFF = "tracks.every((track) => track.readyState === 'ended')"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need("chromium")
    wav = tmp_path_factory.mktemp("voice") / "said.wav"
    speech("Fix the total in the shopping cart.", wav)
    fakes = ("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream")
    with chromium(*fakes, f"--use-file-for-fake-audio-capture={wav}") as started:
        yield started


def test_dictating_and_talking(user, harness, model):
    def until(script):
        wait_until(lambda: page.evaluate(script))

    harness.env |= hub_env()
    model.script("The total is fixed.")
    with realtime_mock() as mock:
        harness.configure(mock.settings)
        user.context.add_init_script(WATCH)
        page = user.open()
        banner = page.locator("#microphone-on")
        user.draft.fill("First:")
        page.keyboard.press("Alt+s")
        expect(banner).to_be_visible()
        until("recorded > 55")  # The speech repeats, so this holds it whole.
        page.keyboard.press("Enter")
        expect(banner).to_be_hidden()
        assert page.evaluate(IS_OFF)
        wait_until(lambda: "shopping cart" in user.draft.input_value().lower())
        assert user.draft.input_value().startswith("First: ") and not model.requests
        expect(page.locator("#voice")).to_be_hidden()

        user.send("/voice")
        user.see("sent to Talker")
        wait_until(lambda: is_loud(mock.audio))
        mock.hear("Fix it.")
        mock.call("background_agent", prompt="Fix it.")
        assert mock.next_report() == "[BACKEND] The total is fixed."
        page.wait_for_url("**/thread/*")  # The conversation outlasts the new thread's page.
        mock.speak("All done.", seconds=100)
        user.see("All done.")
        until("sounding === 1")
        mock.hear("Thanks.")
        until("sounding === 0")
        expect(banner).to_be_visible()

        user.new_thread()
        expect(banner).to_be_hidden()
        assert page.evaluate(IS_OFF)
        wait_until(lambda: not mock.is_open)
