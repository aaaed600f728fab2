"""Dictation and spoken conversation, for any front end that can record and play.

Dictated text goes only into the draft, and a conversation only to the server, so neither can answer
a question. A front end must show that the microphone is on for as long as `is_recording`.
"""

import math
from array import array
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import trio

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.protocol import items, voice
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.voice import BYTES_PER_SECOND, SAMPLE_RATE, Audio
from triode.ui.chat.frontend import View
from triode.ui.chat.notes import ACCENT, FAINT, PLAIN, Note, notice, warning
from triode.ui.chat.state import AnyChat

MAX_DICTATION_SECONDS = 600
# Long speech is transcribed in pieces as it goes on, so that little is left to do at its end.
_SHORTEST_PIECE = 8 * BYTES_PER_SECOND
_LONGEST_PIECE = 28 * BYTES_PER_SECOND  # Whisper takes 30 seconds at a time.
_PAUSE = BYTES_PER_SECOND // 2
_ECHO_SECONDS = 0.4
_LEVELS = "▁▂▃▄▅▆▇█"
_BAR_WIDTH = 20


class Sound(Protocol):
    """A microphone and a speaker, for 16-bit samples in one channel at `SAMPLE_RATE`."""

    @property
    def has_echo(self) -> bool:
        """Whether the microphone would hear the speaker."""

    async def open(self, on_audio: Callable[[bytes], None], plays: bool) -> None: ...

    def close(self) -> None: ...

    def play(self, samples: bytes) -> None: ...

    def drop_unplayed(self) -> None: ...


class Voice:
    """One use of the microphone. It is `Chat.voice` while it lasts, and gets events from there."""

    def __init__(self, client: Client, chat: AnyChat, view: View, sound: Sound) -> None:
        self.is_dictation = False
        self.is_recording = False
        self._client, self._chat, self._view, self._sound = client, chat, view, sound
        self._thread_id = chat.thread_id
        self._scope = trio.CancelScope()
        self._recorded, self._chunks = trio.open_memory_channel[bytes](math.inf)
        self._is_finished = False
        self._is_ready = False  # The speech model is loaded, or the provider has answered.
        self._downloaded: float | None = None
        self._provider = ""
        self._level = 0
        self._played_by = -math.inf

    @property
    def is_speaking(self) -> bool:
        return trio.current_time() < self._played_by

    @property
    def status(self) -> str:
        if self._downloaded is not None:
            bar = ("█" * int(self._downloaded * _BAR_WIDTH)).ljust(_BAR_WIDTH, "░")
            return f"Downloading the speech model {bar} {self._downloaded:.0%}"
        if not self.is_recording:
            if not self.is_dictation:
                return "Ending the conversation" if self._is_finished else "Connecting"
            return "Transcribing" if self._is_ready else "Loading the speech model"
        level = _LEVELS[max(min(self._level.bit_length() - 8, 7), 0)]
        return f"{level} dictating" if self.is_dictation else f"{level} sent to {self._provider}"

    async def dictate(self, insert: Callable[[str], None]) -> None:
        self.is_dictation = True
        await self._run(lambda: self._dictate(insert))

    async def talk(self) -> None:
        await self._run(self._talk)

    def finish(self) -> None:
        """Turns the microphone off at once. What was dictated is still transcribed."""
        self._is_finished = True
        self._sound.close()
        self._recorded.close()
        self.is_recording = False
        self._view.redraw()
        if not self.is_dictation:
            self._scope.cancel()

    def cancel(self) -> None:
        self.finish()
        self._scope.cancel()

    async def interrupt(self) -> None:
        self._stop_playing()
        with suppress(TriodeError):  # The conversation has just ended.
            await self._client.call(voice.RealtimeInterrupt(self._thread_id))

    def apply(self, event: Notification) -> None:
        if self.is_dictation or self._is_finished:
            return
        match event:
            case voice.RealtimeStarted():
                self._provider = event.provider
            case voice.RealtimeAudio(audio=audio):
                starts = max(self._played_by, trio.current_time())
                self._played_by = starts + len(audio.data) / BYTES_PER_SECOND
                self._sound.play(audio.data)
            case voice.RealtimeItemAdded(item={"type": voice.SPEECH_STARTED}):
                self._stop_playing()
            case voice.RealtimeTranscriptDone():
                mark = (FAINT, "You  ") if event.role == "user" else (ACCENT, "Voice  ")
                self._view.show(Note([mark, (PLAIN, event.text)]))
            case voice.RealtimeError():
                self._view.show(warning(event.message))
            case voice.RealtimeClosed():
                self.finish()

    async def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        if self._chat.voice:
            raise TriodeError("The microphone is in use already.")
        self._chat.voice = self
        try:
            with self._scope, ungrouped():
                await work()
        finally:
            self.finish()
            self._chat.voice = None

    async def _record(self) -> None:
        self.is_recording = True
        self._view.redraw()
        await self._sound.open(self._on_audio, plays=not self.is_dictation)
        if self._is_finished:
            self._sound.close()

    def _on_audio(self, samples: bytes) -> None:
        if self.is_recording:
            self._level = _peak(samples)
            self._recorded.send_nowait(samples)
            self._view.redraw()

    def _stop_playing(self) -> None:
        self._played_by = min(self._played_by, trio.current_time())
        self._sound.drop_unplayed()

    async def _dictate(self, insert: Callable[[str], None]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._prepare)
            await self._record()
            piece, total, loudest, said = bytearray(), 0, 0, False
            async for samples in self._chunks:
                piece += samples
                total, loudest = total + len(samples), max(loudest, _peak(samples))
                if total > MAX_DICTATION_SECONDS * BYTES_PER_SECOND and self.is_recording:
                    self._view.show(notice("Dictation stops after ten minutes."))
                    self.finish()
                is_pause = len(piece) > _SHORTEST_PIECE and _peak(piece[-_PAUSE:]) < loudest / 10
                if is_pause or len(piece) > _LONGEST_PIECE:
                    said |= await self._transcribe(bytes(piece), insert)
                    piece, loudest = bytearray(), 0
            if not (await self._transcribe(bytes(piece), insert) or said):
                self._view.show(notice("No speech was heard."))
            nursery.cancel_scope.cancel()

    async def _prepare(self) -> None:
        while not self._is_ready:
            state = await self._client.call(voice.DictationPrepare(self._chat.cwd))
            self._is_ready, self._downloaded = state.ready, state.downloaded
            self._view.redraw()

    async def _transcribe(self, samples: bytes, insert: Callable[[str], None]) -> bool:
        cells = self._chat.transcript.cells[-20:]
        said = (c.text for c in cells if isinstance(c, items.UserMessage | items.AgentMessage))
        audio = Audio(samples, SAMPLE_RATE, 1)
        request = voice.DictationTranscribe(audio, self._chat.cwd, "\n".join(said)[-4000:])
        if text := (await self._client.call(request)).text:
            insert(text)
        return bool(text)

    async def _talk(self) -> None:
        try:
            await self._client.call(voice.RealtimeStart(self._thread_id, "audio"))
            await self._record()
            async for samples in self._chunks:
                # The voice model would otherwise hear itself, and take that for the user.
                echoes = trio.current_time() < self._played_by + _ECHO_SECONDS
                heard = bytes(len(samples)) if echoes and self._sound.has_echo else samples
                with suppress(TriodeError):  # `RealtimeClosed` follows, with the reason.
                    audio = Audio(heard, SAMPLE_RATE, 1)
                    await self._client.call(voice.RealtimeAppendAudio(self._thread_id, audio))
        finally:
            self.finish()
            with trio.move_on_after(2, shield=True), suppress(TriodeError):
                await self._client.call(voice.RealtimeStop(self._thread_id))


def _peak(samples: bytes | bytearray) -> int:
    return max(array("h", samples), default=0)
