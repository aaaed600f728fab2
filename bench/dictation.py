"""Measures the time from the end of speech to its text: `python -m bench.dictation [RUNS]`.

It sends synthetic speech to a real app server, as a front end does when the user presses Enter.
The model is loaded first, as it is while the user speaks. It needs the extra `voice`, and flite.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from base64 import b64encode
from pathlib import Path
from typing import Any

from bench.client import Client
from bench.workload import check

PROJECT = Path(__file__).parents[1]  # Its identifiers are the hints.
# Longer speech is transcribed in pieces, so its end takes no longer than the second of these.
SENTENCES = (
    "Run the tests again, and fix what fails.",
    "Move the code that reads the settings into its own module, keep the old names working, "
    "and then run the tests and tell me which of them still fail.",
)


def spoken(text: str, file: Path) -> tuple[dict[str, Any], float]:
    """The protocol's audio, and its length in seconds."""
    subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", file], check=True)
    with wave.open(str(file)) as sound:
        frames, rate = sound.getnframes(), sound.getframerate()
        data = b64encode(sound.readframes(frames)).decode()
    return {"data": data, "sampleRate": rate, "numChannels": 1}, frames / rate


def measure(client: Client, text: str, folder: Path, runs: int) -> str:
    (audio, seconds), times = spoken(text, folder / "said.wav"), []
    for _ in range(runs + 1):
        began = time.perf_counter()
        heard = client.call("dictation/transcribe", audio=audio)["text"]
        times.append((time.perf_counter() - began) * 1e3)
        check("the tests" in heard, f"it heard {heard!r}")
    first, median, most = times[0], statistics.median(times[1:]), max(times[1:])
    return (
        f"{seconds:.1f} s of speech: first {first:.0f} ms, median {median:.0f}, slowest {most:.0f}"
    )


def main(runs: str = "10") -> None:
    command, pipe = [Path(sys.executable).with_name("triode"), "app-server"], subprocess.PIPE
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"TRIODE_HOME": folder}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=PROJECT, env=env) as server:
            client = Client(server)
            client.initialize()
            while not client.call("dictation/prepare")["ready"]:
                pass
            for text in SENTENCES:
                print(measure(client, text, Path(folder), int(runs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
