"""Runs Whisper as a child process, so that it cannot slow a turn and its memory is given back."""

import math
import os
import subprocess
from contextlib import suppress

import msgspec
import trio

from triode.actors.system.channels import Reply
from triode.actors.system.git import list_files
from triode.actors.system.interpreter import python_command
from triode.actors.system.programs import outside_environment
from triode.actors.system.streams import Lines
from triode.actors.voice.worker import Job, Report
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.voice import SAMPLE_RATE, Audio, DictationState

IDLE_SECONDS = 900
_SILENT_SECONDS = 600  # A download may take any time, but shows progress.
_LISTING_SECONDS = 300
_SILENCE = Audio(bytes(SAMPLE_RATE // 5), SAMPLE_RATE, 1)
_MAX_CONTEXT = 4000


class Dictation:
    """One speech model, which all of a server's clients share.

    `run` ends when it fails or has been idle for long, and another must then take its place.
    """

    def __init__(self) -> None:
        self.ended: TriodeError | None = None
        self._state = DictationState(False)
        self._changed = trio.lowlevel.ParkingLot()
        self._send, self._jobs = trio.open_memory_channel[tuple[Job, Reply[str]]](math.inf)
        self._current: Reply[str] | None = None
        self._order = trio.StrictFIFOLock()
        self._listed: dict[bytes, float] = {}  # When each folder's files were last sent.

    async def prepare(self, settings: Settings) -> DictationState:
        """Waits for the next step of getting ready. The last one reads the project's words."""
        if not self._state.ready:
            await self._next_state()
        if self._state.ready:
            await self.transcribe(_SILENCE, "", settings)
        return self._state

    async def transcribe(self, audio: Audio, context: str, settings: Settings) -> str:
        reply: Reply[str] = Reply()
        folder, files = os.fsencode(settings.caller.cwd), None
        async with self._order:
            while not self._state.ready:
                await self._next_state()
            if trio.current_time() > self._listed.get(folder, -math.inf) + _LISTING_SECONDS:
                files = tuple(map(os.fsencode, await list_files(settings)))
                self._listed[folder] = trio.current_time()
            if self.ended:
                raise self.ended
            job = Job(audio, settings.config.voice.language, context[-_MAX_CONTEXT:], folder, files)
            self._send.send_nowait((job, reply))
        return await reply.wait()

    async def run(self, settings: Settings) -> None:
        ended = TriodeError("The speech model was unloaded. Try again.")
        try:
            with trio.move_on_after(_SILENT_SECONDS) as patience:
                await self._run_worker(settings, patience)
        except Exception as error:
            ended = explained(error)
        finally:
            # Callers are told last, so that one that tries again at once gets a new process.
            self.ended = ended
            if self._current:
                self._current.fail(ended)
            self._changed.unpark_all()
            with suppress(trio.WouldBlock):
                while True:
                    self._jobs.receive_nowait()[1].fail(ended)

    async def _next_state(self) -> None:
        if not self.ended:
            await self._changed.park()
        if self.ended:
            raise self.ended

    async def _run_worker(self, settings: Settings, patience: trio.CancelScope) -> None:
        process = await trio.lowlevel.open_process(
            python_command(f"{__package__}.worker", settings.config.voice.dictation_model),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=outside_environment(settings),
            cwd=settings.caller.user_home,
        )
        assert process.stdio
        lines = Lines(process.stdio, process.stdio)
        try:
            while not self._state.ready:
                report = await _last_report(lines)
                patience.relative_deadline = _SILENT_SECONDS
                if report.error:
                    raise TriodeError(report.error)
                self._state = DictationState(report.downloaded is None, report.downloaded)
                self._changed.unpark_all()
            while True:
                patience.relative_deadline = IDLE_SECONDS
                job, self._current = await self._jobs.receive()
                patience.relative_deadline = _SILENT_SECONDS
                await _carry_out(job, self._current, lines)
                self._current = None
        finally:
            process.kill()
            with trio.move_on_after(1, shield=True):
                await process.stdio.aclose()
                await process.wait()


async def _carry_out(job: Job, reply: Reply[str], lines: Lines) -> None:
    with suppress(trio.BrokenResourceError):  # Reading then finds that it has stopped.
        await lines.send([msgspec.json.encode(job)])
    report = await _last_report(lines)
    if report.error:
        reply.fail(TriodeError(report.error))
    else:
        reply.send(report.text)


async def _last_report(lines: Lines) -> Report:
    if not (received := await lines.receive()):
        raise TriodeError("The speech model's process has stopped. Try again.")
    return msgspec.json.decode(received[-1], type=Report)
