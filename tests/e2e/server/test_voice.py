"""Dictation and conversation, as a client of the app server uses them."""

from base64 import b64decode, b64encode

import pytest
from wsproto.events import CloseConnection

from tests.support.model.calls import escalated
from tests.support.requirements import hub_env
from tests.support.rpc import Refused, serving
from tests.support.voice import KEY, SECOND, realtime_mock, speech
from tests.support.waiting import wait_until
from triode.actors.voice.hints import MAX_TOKENS, hints, project_words
from triode.actors.voice.weights import fetch


def audio(samples, rate=24000):
    return {"data": b64encode(samples).decode(), "sampleRate": rate, "numChannels": 1}


def refused(rpc, why, method, **params):
    with pytest.raises(Refused, match=why):
        rpc.call(method, **params)


def test_dictation_spells_the_projects_words_and_outlives_its_process(harness):
    harness.env |= hub_env()
    for name in ("a.py", "b.py"):
        (harness.work / name).write_text("import Zorbyx\n")
    said = speech("Please move the Zorbix module into the library.", harness.folder / "said.wav")
    with serving(harness, "stdio") as server:
        rpc = server.client()
        refused(rpc, "whole number", "dictation/transcribe", audio=audio(b"odd"))
        refused(rpc, "120 seconds", "dictation/transcribe", audio=audio(bytes(2 * 10**6), 8000))
        while not rpc.call("dictation/prepare")["ready"]:
            pass
        text = rpc.call("dictation/transcribe", audio=said)["text"]
        assert "move the Zorbyx module into the library" in text
        for quiet in (b"", bytes(SECOND)):
            assert rpc.call("dictation/transcribe", audio=audio(quiet)) == {"text": ""}

        assert list(harness.folder.rglob(".onnxruntime")) == []  # Where its telemetry waits.

        [worker] = [each for each in harness.processes() if "voice.worker" in str(each.cmdline())]
        worker.kill()
        refused(rpc, "has stopped", "dictation/transcribe", audio=said)
        assert rpc.call("dictation/transcribe", audio=audio(b"")) == {"text": ""}

        harness.configure(f'voice.dictation_model = "{harness.work}"')
        refused(rpc, "needs a model.bin", "dictation/prepare")


def test_progress_ends_with_the_download(tmp_path, monkeypatch):
    """A later report would be taken for the first transcription, and shift all the others."""

    def download(_, tqdm_class, **__):
        bars.append(tqdm_class(unit="B", total=10**8, initial=10**7))
        return tmp_path

    bars, shares = [], []
    (tmp_path / "model.bin").touch()
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    assert fetch("some/whisper", shares.append) == tmp_path
    bars[0].close()
    assert shares == [0, 0.1]


def test_hints_are_shared_unusual_words_within_a_budget(tmp_path):
    files = {"a.py": "import msgspec, only_here", "b.py": "import msgspec", ".env": "only_here"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    words = project_words(tmp_path, [*files, "gone.py"])
    assert words == ["import", "msgspec"]

    def count_tokens(text):
        return 1 if "import" in text else 3

    assert hints("Use urwid", words, count_tokens) == "Terms: urwid, msgspec."
    chosen = hints(" ".join(f"word{n}" for n in range(500)), words, count_tokens).split()[1:]
    assert (chosen[0], chosen[-1]) == ("word499,", "msgspec.")
    assert 3 * len(chosen) <= MAX_TOKENS


def test_a_conversation_hands_over_tasks_and_never_answers_an_approval(harness, model):
    model.script(escalated("touch made"), "It was declined.", escalated("touch made"))
    with realtime_mock() as mock, serving(harness, "stdio") as server:
        harness.configure(mock.settings)
        rpc = server.client()
        about = {"threadId": rpc.thread(sandbox="workspace-write", approvalPolicy="on-request")}
        rpc.call("thread/realtime/start", outputModality="audio", **about)
        assert rpc.next("thread/realtime/started")["params"]["provider"] == "Talker"
        assert mock.target == "/v1/realtime?model=gpt-realtime-1.5"
        refused(rpc, "already", "thread/realtime/start", outputModality="audio", **about)
        refused(rpc, "24000 Hz", "thread/realtime/appendAudio", audio=audio(b"", 8000), **about)
        for number in range(20):
            rpc.ask("thread/realtime/appendAudio", audio=audio(bytes([number]) * 2), **about)
        wait_until(lambda: mock.audio == bytes(n // 2 for n in range(40)))

        mock.hear("Um, make the file.")
        mock.call("background_agent", prompt="Make the file.")
        question = rpc.next("item/commandExecution/requestApproval")
        assert "on the screen" in mock.next_report()
        mock.speak("It needs your approval.", seconds=100)
        played = rpc.next("thread/realtime/outputAudio/delta")["params"]["audio"]
        assert len(b64decode(played["data"])) == 100 * SECOND

        mock.hear("Yes, I approve.")  # It cuts the voice model off.
        assert mock.next("conversation.item.truncate")["audio_end_ms"] < 100_000
        rpc.next("thread/realtime/itemAdded")
        mock.call("approve")
        assert "no function approve" in mock.next("conversation.item.create")["item"]["output"]
        mock.next("response.create")
        mock.hear("I said yes.")
        mock.call("background_agent", prompt="Yes, approved.")
        mock.next("conversation.item.create")

        mock.hear("Hello?")  # The result has to wait for the end of this response.
        rpc.next("thread/realtime/transcript/done", lambda said: said["text"] == "Hello?")
        assert not rpc.seen("serverRequest/resolved")
        rpc.send({"id": question["id"], "result": {"decision": "decline"}})
        rpc.end()
        mock.finish()
        assert mock.next_report() == "[BACKEND] It was declined."
        assert [item["content"][0]["text"] for item in rpc.items("userMessage")] == [
            "Make the file.\n\n(Heard: Um, make the file.)",
            "Yes, approved.\n\n(Heard: I said yes.)",
        ]

        mock.finish()
        rpc.call("thread/realtime/appendText", text="Again.", **about)
        mock.next("response.create")
        mock.call("background_agent", prompt="Again.")
        mock.next_report()
        mock.hear("Stop.")
        mock.call("stop_agent")
        rpc.next("turn/completed", lambda ended: ended["turn"]["status"] == "interrupted")
        assert not (harness.work / "made").exists()

        rpc.call("thread/realtime/stop", **about)
        assert rpc.next("thread/realtime/closed")["params"]["reason"] == "requested"
        wait_until(lambda: not mock.is_open)
        refused(rpc, "no conversation", "thread/realtime/appendSpeech", text="Hi.", **about)


def test_a_conversation_ends_with_its_client_and_explains_failures(harness):
    with realtime_mock() as mock, serving(harness, "unix-lines") as server:
        rpc = server.client()
        start = {"threadId": rpc.thread(), "outputModality": "text"}
        refused(rpc, "needs a key", "thread/realtime/start", **start)
        harness.configure(mock.settings.replace(KEY, "wrong-key"))
        refused(rpc, "status 401", "thread/realtime/start", **start)

        harness.configure(mock.settings)
        rpc.call("thread/realtime/start", **start)
        mock.send("error", error={"type": "server_error", "message": f"Bad {KEY}."})
        assert rpc.next("thread/realtime/error")["params"]["message"] == "Bad [redacted]."
        mock.write(CloseConnection(1001, "Expired."))
        assert "Expired." in rpc.next("thread/realtime/error")["params"]["message"]
        assert rpc.next("thread/realtime/closed")["params"]["reason"] == "error"
        wait_until(lambda: not mock.is_open)

        rpc.call("thread/realtime/start", **start)
        rpc.close()
        wait_until(lambda: not mock.is_open)
