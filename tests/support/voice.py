"""Synthetic speech, sound devices without hardware, and a strict mock of the realtime API."""

import json
import os
import subprocess
import threading
import wave
from array import array
from base64 import b64decode, b64encode
from contextlib import contextmanager, suppress
from itertools import count
from tempfile import TemporaryDirectory

import wsproto
from openai.types.realtime import RealtimeClientEvent, RealtimeServerEvent
from pydantic import BaseModel, TypeAdapter
from wsproto import events

from tests.support.requirements import need
from tests.support.waiting import wait_until
from tests.support.web import LocalServer

KEY = "sk-voice-secret"
SECOND = 48_000  # In bytes.
_CLIENT, _SERVER = TypeAdapter(RealtimeClientEvent), TypeAdapter(RealtimeServerEvent)


def speech(text, path):
    """Writes a WAV file, and returns its samples as the protocol's audio."""
    need("flite")
    subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", path], check=True)
    with wave.open(str(path)) as file:
        data = b64encode(file.readframes(file.getnframes())).decode()
        return {"data": data, "sampleRate": file.getframerate(), "numChannels": 1}


def is_loud(samples):
    return max(array("h", samples), default=0) > 1000


class SoundCard:
    """A PulseAudio server. What is played into the sink `room` reaches the microphone."""

    def __init__(self, folder):
        self.env = {"PULSE_SERVER": f"unix:{folder}/socket", "PULSE_SOURCE": "room.monitor"}
        self.env |= {"PULSE_SINK": "speaker", "ALSA_CONFIG_PATH": f"{folder}/alsa.conf"}
        self.own_env = self.env | {"HOME": folder, "PATH": os.environ["PATH"]}
        with open(self.env["ALSA_CONFIG_PATH"], "w") as file:
            file.write("pcm.default { type pulse }\n")

    def say(self, wav):
        subprocess.run(["paplay", "--device=room", wav], env=self.own_env, check=True)

    @property
    def is_recording(self):
        command = ["pactl", "list", "short", "source-outputs"]
        return bool(subprocess.check_output(command, env=self.own_env).strip())


@contextmanager
def sound_card():
    need("pulseaudio", "paplay")
    with TemporaryDirectory() as folder:  # A socket's path must be short.
        card = SoundCard(folder)
        modules = [f"module-null-sink sink_name={name} norewinds=1" for name in ("room", "speaker")]
        modules.append(f"module-native-protocol-unix auth-anonymous=1 socket={folder}/socket")
        command = ["pulseaudio", "-n", "--exit-idle-time=-1", *(f"--load={m}" for m in modules)]
        with subprocess.Popen(command, env=card.own_env, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: os.path.exists(f"{folder}/socket"))
                yield card
            finally:
                server.kill()


def _check(adapter, event):
    """The package's types allow unknown fields, and these checks do not."""
    waiting = [adapter.validate_python(event, strict=True)]
    while waiting:
        if isinstance(value := waiting.pop(), BaseModel):
            assert not value.model_extra, f"{event['type']} has {value.model_extra}"
            waiting += vars(value).values()
        elif isinstance(value, list):
            waiting += value


class RealtimeMock:
    """The test plays the voice model. Each break of the protocol's rules is kept in `faults`."""

    def __init__(self):
        self.received, self.faults, self.audio = [], [], b""
        self.is_open = False
        self._ids = map("id{}".format, count())
        self._lock = threading.RLock()
        self._response = None
        self._calls, self._milliseconds = set(), {}
        self._read = 0

    def serve(self, connection, *_):
        self._connection, self._socket = (
            connection,
            wsproto.WSConnection(wsproto.ConnectionType.SERVER),
        )
        text = ""
        with suppress(OSError):
            while data := connection.recv(2**16):
                with self._lock:
                    self._socket.receive_data(data)
                    for event in self._socket.events():
                        if isinstance(event, events.Request):
                            self._accept(event)
                        elif isinstance(event, events.TextMessage):
                            text += event.data
                            if event.message_finished:
                                self._receive(json.loads(text))
                                text = ""
        self.is_open = False

    def next(self, kind):
        """The next such event after the last one that was waited for."""

        def find():
            later = enumerate(self.received[self._read :], self._read + 1)
            return next(((place, e) for place, e in later if e["type"] == kind), None)

        self._read, event = wait_until(find)
        return event

    def next_report(self):
        """A message to the voice model, which must be asked to respond without tools."""
        while (item := self.next("conversation.item.create")["item"])["type"] != "message":
            pass
        assert self.next("response.create")["response"] == {"tool_choice": "none"}
        return item["content"][0]["text"]

    def hear(self, words):
        """The user speaks, and the provider begins a response."""
        with self._lock:
            item = {"item_id": next(self._ids)}
            self.send("input_audio_buffer.speech_started", audio_start_ms=0, **item)
            if self._response:
                self.finish(status="cancelled")
            self.send("input_audio_buffer.speech_stopped", audio_end_ms=1, **item)
            self._begin()
            usage = {"type": "duration", "seconds": 1.0}
            kind = "conversation.item.input_audio_transcription.completed"
            self.send(kind, content_index=0, transcript=words, usage=usage, **item)

    def speak(self, words, seconds=0.1):
        item = next(self._ids)
        self._milliseconds[item] = 1000 * seconds
        place = {"item_id": item, "response_id": self._response}
        place |= {"content_index": 0, "output_index": 0}
        tone = (b"\0\x20" * 30 + b"\0\xe0" * 30) * int(seconds * SECOND / 120)
        self.send("response.output_audio.delta", delta=b64encode(tone).decode(), **place)
        self.send("response.output_audio_transcript.delta", delta=words, **place)
        self.send("response.output_audio_transcript.done", transcript=words, **place)

    def call(self, name, **arguments):
        self._calls.add(id := next(self._ids))
        call = {"type": "function_call", "name": name, "call_id": id, "status": "completed"}
        self.finish(call | {"arguments": json.dumps(arguments)})

    def finish(self, *output, status="completed"):
        with self._lock:
            response, self._response = {"id": self._response, "status": status}, None
            self.send("response.done", response=response | {"output": list(output)})

    def send(self, kind, **fields):
        _check(_SERVER, event := {"type": kind, "event_id": next(self._ids), **fields})
        self.write(events.TextMessage(json.dumps(event)))

    def write(self, frame):
        with self._lock:
            self._connection.sendall(self._socket.send(frame))

    def _begin(self):
        self._response = next(self._ids)
        self.send("response.created", response={"id": self._response, "status": "in_progress"})

    def _accept(self, request):
        self.target, self._response = request.target, None
        if (b"authorization", f"Bearer {KEY}".encode()) not in request.extra_headers:
            return self.write(events.RejectConnection(401))
        self.write(events.AcceptConnection())
        self.is_open = True
        return self.send("session.created", session={"type": "realtime"})

    def _receive(self, event):
        try:
            _check(_CLIENT, event)
            match event:
                case {"type": "session.update", "session": session}:
                    self.send("session.updated", session=session)
                case {"type": "input_audio_buffer.append", "audio": audio}:
                    self.audio += b64decode(audio, validate=True)
                case {"type": "response.create"}:
                    assert not self._response, "a response is running already"
                    assert not self._calls, "a call has no output"
                    self._begin()
                case {"type": "response.cancel"} if self._response:
                    self.finish(status="cancelled")
                case {"type": "conversation.item.truncate", "item_id": item}:
                    assert event["audio_end_ms"] <= self._milliseconds[item]
                case {"item": {"type": "function_call_output", "call_id": id}}:
                    self._calls.remove(id)
        except Exception as error:
            self.faults.append(repr(error))
        self.received.append(event)


@contextmanager
def realtime_mock():
    """`settings` makes it the provider of a conversation."""
    mock = RealtimeMock()
    with LocalServer(mock.serve) as server:
        mock.settings = (
            'voice.provider = "talker"\n'
            f'model_providers.talker = {{name = "Talker", base_url = "{server.origin}/v1", '
            f'experimental_bearer_token = "{KEY}"}}\n'
        )
        yield mock
    assert mock.faults == []
