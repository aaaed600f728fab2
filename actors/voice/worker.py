"""The process that runs Whisper. Its argument is the model, and it ends when its stdin closes.

It writes a `Report` for each step of getting ready, and then one for each `Job` that it reads.
Each is a line of JSON. Audio is only ever in memory.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from triode.actors.system.onnx import private_runtime
from triode.actors.voice.hints import hints, project_words
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.voice import Audio

INSTALL_ADVICE = "Install triode again with the extra: '.[voice]' in place of '.'"


class Job(Struct, frozen=True):
    audio: Audio
    language: str | None
    context: str
    folder: bytes
    files: tuple[bytes, ...] | None  # None if the last listing of the folder still holds.


class Report(Struct, frozen=True):
    downloaded: float | None = None
    text: str = ""
    error: str | None = None


class Transcriber:
    def __init__(self, model: str, on_progress: Callable[[float], None]) -> None:
        private_runtime()  # faster-whisper finds the pauses with it.
        from faster_whisper import WhisperModel

        from triode.actors.voice.weights import fetch

        folder = str(fetch(model, on_progress))
        self._model = WhisperModel(folder, device="cpu", compute_type="int8")
        self._words: dict[bytes, list[str]] = {}

    def transcribe(self, job: Job) -> str:
        if job.files is not None:
            files = [os.fsdecode(file) for file in job.files]
            self._words[job.folder] = project_words(Path(os.fsdecode(job.folder)), files)
        segments, _ = self._model.transcribe(
            samples_for_whisper(job.audio),
            # With no language at all, the library would encode the audio twice to detect one.
            language=job.language or "en",
            multilingual=not job.language,
            hotwords=hints(job.context, self._words[job.folder], self._count_tokens),
            vad_filter=True,  # Whisper invents words for silence.
            beam_size=1,
            without_timestamps=True,
            condition_on_previous_text=False,
        )
        return " ".join("".join(segment.text for segment in segments).split())

    def _count_tokens(self, text: str) -> int:
        return len(self._model.hf_tokenizer.encode(text, add_special_tokens=False))


def samples_for_whisper(audio: Audio) -> Any:
    """One channel at 16 kHz. faster-whisper's own decoder fails with the latest PyAV."""
    import numpy as np

    samples = np.frombuffer(audio.data, "<i2").reshape(-1, audio.num_channels).mean(axis=1)
    if (count := len(samples) * 16_000 // audio.sample_rate) < 2:
        return np.zeros(2, np.float32)
    resampled = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    return (resampled / 2**15).astype(np.float32)


def main(model: str) -> None:
    output = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a library prints is no report.

    def report(said: Report) -> None:
        try:
            output.write(msgspec.json.encode(said) + b"\n")
        except OSError:  # triode has gone. An exception would only end one download's thread.
            os._exit(1)

    try:
        transcriber = Transcriber(model, lambda share: report(Report(share)))
    except Exception as error:
        report(Report(error=f"Cannot load the speech model {model}. {_explain(error)}"))
        return
    report(Report())
    for line in sys.stdin.buffer:
        try:
            report(Report(text=transcriber.transcribe(msgspec.json.decode(line, type=Job))))
        except Exception as error:
            report(Report(error=f"Dictation failed. {_explain(error)}"))


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed. {INSTALL_ADVICE}"
    return str(error) if isinstance(error, TriodeError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    main(*sys.argv[1:])
