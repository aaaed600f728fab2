"""The microphone and the speaker of the terminal's machine, through PortAudio."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import trio

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.voice import SAMPLE_RATE

_FORMAT = {"samplerate": SAMPLE_RATE, "channels": 1, "dtype": "int16"}


class SystemSound:
    """The system's default devices. PortAudio calls back from threads of its own."""

    def __init__(self, has_echo: bool) -> None:
        self.has_echo = has_echo
        self._streams: list[Any] = []
        self._unplayed = bytearray()

    async def open(self, on_audio: Callable[[bytes], None], plays: bool) -> None:
        token = trio.lowlevel.current_trio_token()

        def recorded(samples: Any, *_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(on_audio, bytes(samples))

        library = await trio.to_thread.run_sync(_library)
        device = "microphone"
        try:
            blocks = {"blocksize": SAMPLE_RATE // 10, "callback": recorded}
            self._start(library.RawInputStream(**_FORMAT, **blocks))
            if plays:
                device = "speaker"
                self._start(library.RawOutputStream(**_FORMAT, callback=self._fill))
        except library.PortAudioError as error:
            # PortAudio gives this number to a default device that does not exist.
            cause = "none was found" if str(error).endswith("device -1") else error
            raise TriodeError(f"This machine's {device} cannot be opened: {cause}") from None

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def play(self, samples: bytes) -> None:
        self._unplayed += samples

    def drop_unplayed(self) -> None:
        self._unplayed.clear()

    def _start(self, stream: Any) -> None:
        self._streams.append(stream)
        stream.start()

    def _fill(self, output: Any, *_: object) -> None:
        samples = self._unplayed[: len(output)]
        del self._unplayed[: len(samples)]
        output[:] = bytes(samples).ljust(len(output), b"\0")


def _library() -> Any:
    if library := sys.modules.get("sounddevice"):
        # PortAudio lists the devices as it starts, so it would miss one that was plugged in since.
        library._terminate()
        library._initialize()
        return library
    _silence_alsa()
    try:
        return import_module("sounddevice")
    except ModuleNotFoundError:
        advice = "Install triode again with the extra: '.[voice]' in place of '.'"
        raise TriodeError(f"Voice is not installed. {advice}") from None
    except OSError:
        raise TriodeError("Voice needs PortAudio, which on Debian is libportaudio2.") from None


def _silence_alsa() -> None:
    """It would write over the screen, as when the speaker's buffer runs empty."""
    with suppress(OSError):
        # A C function that does no harm, since one in Python would make the audio wait for the GIL.
        ctypes.CDLL("libasound.so.2").snd_lib_error_set_handler(ctypes.CDLL(None).getpid)
