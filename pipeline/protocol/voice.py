"""The messages of dictation, and of a spoken conversation about a thread."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from triode.pipeline.protocol.base import Empty, ProtocolError, Request, WireStruct
from triode.pipeline.protocol.notifications import ThreadEvent

SAMPLE_RATE = 24_000  # The only one that the realtime API takes.
BYTES_PER_SECOND = 2 * SAMPLE_RATE
MAX_AUDIO_SECONDS = 120  # In one message.
SPEECH_STARTED = "input_audio_buffer.speech_started"
VOICES = ("alloy", "ash", "ballad", "cedar", "coral", "echo", "marin", "sage", "shimmer", "verse")


class Audio(WireStruct):
    """Signed 16-bit samples, little-endian. In JSON, `data` is in base64."""

    data: bytes
    sample_rate: Annotated[int, Meta(ge=8000, le=192_000)]
    num_channels: Literal[1, 2]
    item_id: str | None = None

    def check(self) -> None:
        frames, rest = divmod(len(self.data), 2 * self.num_channels)
        if rest:
            raise ProtocolError("the audio does not hold a whole number of 16-bit samples")
        if frames > MAX_AUDIO_SECONDS * self.sample_rate:
            raise ProtocolError(f"one message may hold {MAX_AUDIO_SECONDS} seconds of audio")


class DictationState(WireStruct):
    ready: bool
    downloaded: float | None = None  # From 0 to 1, while the model is being downloaded.


class DictationPrepare(Request[DictationState]):
    """Ours: loads the speech model. It is answered at each step, so ask until it is ready."""

    method = "dictation/prepare"
    cwd: str | None = None


class Dictated(WireStruct):
    text: str  # It is empty if there was no speech.


class DictationTranscribe(Request[Dictated]):
    """Ours: the identifiers of the project in `cwd`, and those in `context`, are hints."""

    method = "dictation/transcribe"
    audio: Audio
    cwd: str | None = None
    context: str = ""


class RealtimeRequest(Request[Empty]):
    """A conversation belongs to the client that started it, and ends when that one leaves."""

    thread_id: str


class RealtimeTransport(WireStruct):
    type: Literal["websocket"]


class RealtimeStart(RealtimeRequest):
    method = "thread/realtime/start"
    output_modality: Literal["text", "audio"]
    model: str | None = None
    prompt: str | None = None  # In place of triode's instructions to the voice model.
    include_startup_context: bool | None = None
    transport: RealtimeTransport | None = None
    version: Literal["v2"] | None = None


class RealtimeAppendAudio(RealtimeRequest):
    method = "thread/realtime/appendAudio"
    audio: Audio


class RealtimeAppendText(RealtimeRequest):
    method = "thread/realtime/appendText"
    text: str
    role: Literal["user", "developer", "assistant"] = "user"


class RealtimeAppendSpeech(RealtimeRequest):
    """The voice model passes the text on to the user."""

    method = "thread/realtime/appendSpeech"
    text: str


class RealtimeInterrupt(RealtimeRequest):
    """Ours: the voice model stops speaking, as it does when the user speaks."""

    method = "thread/realtime/interrupt"


class RealtimeStop(RealtimeRequest):
    method = "thread/realtime/stop"


class Voices(WireStruct):
    """Codex lists them by the version of the provider's protocol."""

    v1: tuple[str, ...]
    v2: tuple[str, ...]
    default_v1: str
    default_v2: str


class VoicesListed(WireStruct):
    voices: Voices


class RealtimeListVoices(Request[VoicesListed]):
    method = "thread/realtime/listVoices"


class RealtimeStarted(ThreadEvent):
    method = "thread/realtime/started"
    realtime_session_id: str | None
    provider: str  # Ours: the name of whoever gets the audio.
    version: Literal["v2"] = "v2"


class RealtimeTranscriptDelta(ThreadEvent):
    method = "thread/realtime/transcript/delta"
    role: str
    delta: str


class RealtimeTranscriptDone(ThreadEvent):
    method = "thread/realtime/transcript/done"
    role: str
    text: str


class RealtimeAudio(ThreadEvent):
    method = "thread/realtime/outputAudio/delta"
    audio: Audio


class RealtimeItemAdded(ThreadEvent):
    """An item of the type `SPEECH_STARTED` tells the client to drop what it has yet to play."""

    method = "thread/realtime/itemAdded"
    item: dict[str, Any]


class RealtimeError(ThreadEvent):
    method = "thread/realtime/error"
    message: str


class RealtimeClosed(ThreadEvent):
    method = "thread/realtime/closed"
    reason: str | None
