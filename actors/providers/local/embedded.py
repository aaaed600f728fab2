"""Runs the embedded llama.cpp engine as a child process, one for each model."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from triode.actors.config.load import find_project
from triode.actors.system.faults import contained
from triode.actors.system.files import private_folder
from triode.actors.system.interpreter import python_command
from triode.actors.system.programs import outside_environment
from triode.actors.system.spawn import DETACHED
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError

WORKER = "triode.actors.providers.local.worker"
# A download may take any time, but shows progress. Converting a model shows none.
SILENT_SECONDS = 1800
MAX_LOG_BYTES = 2**20
# A stopping engine gets this long to remove a half-written file.
GRACE_SECONDS = 1
LOG_PROGRESS_SECONDS = 30


class EngineReport(Struct, frozen=True):
    """What the worker prints once it has started, or has failed to."""

    address: str = ""
    key: str = ""
    error: str | None = None


class EmbeddedEngines:
    """The running engines, which all sessions share. Cancelling the nursery stops them."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._running: dict[tuple[str, int], EngineReport] = {}
        self._starting: defaultdict[tuple[str, int], trio.Lock] = defaultdict(trio.Lock)

    async def serve(self, model: str, window: int, caller: Caller) -> EngineReport:
        """Cancelling this stops an engine that is still starting, and no other."""
        async with self._starting[model, window]:
            report: EngineReport = self._running.get((model, window)) or await self._nursery.start(
                self._run, model, window, caller
            )
        return report

    async def _run(
        self, model: str, window: int, caller: Caller, task_status: trio.TaskStatus[EngineReport]
    ) -> None:
        log_file = _log_file(caller)
        process = await trio.lowlevel.open_process(
            python_command(WORKER, model, str(window), str(log_file)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=outside_environment(find_project(caller)),
            cwd=caller.cwd,
            # Ctrl-C interrupts a turn. It should not unload the model.
            **DETACHED,
        )
        try:
            assert process.stderr
            report = EngineReport(error=f"The engine did nothing for {SILENT_SECONDS} seconds.")
            with trio.move_on_after(SILENT_SECONDS) as silence:
                progress = _Progress(process.stderr, silence)
                await (_show_progress if sys.stderr.isatty() else _log_progress)(progress)
                report = await _read_report(process, log_file)
            if report.error:
                raise TriodeError(f"Cannot run {model}. {report.error}")
            self._running[model, window] = report
            task_status.started(report)
            await process.wait()
        finally:
            self._running.pop((model, window), None)
            async with contained("Stopping the local model"):
                await _stop(process)


class _Progress(trio.abc.ReceiveStream):
    """The engine's output, each piece of which postpones the deadline."""

    def __init__(self, stream: trio.abc.ReceiveStream, silence: trio.CancelScope) -> None:
        self._stream, self._silence = stream, silence

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        self._silence.relative_deadline = SILENT_SECONDS
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._stream.aclose()


def _log_file(caller: Caller) -> Path:
    path = private_folder(caller.home / "log") / "engine.log"
    if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
        path.write_bytes(b"")
    path.touch(0o600)
    return path


async def _show_progress(stream: trio.abc.ReceiveStream) -> None:
    """Through `sys.stderr`, which the terminal interface replaces with a status row."""
    async for chunk in stream:
        print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)


async def _log_progress(stream: trio.abc.ReceiveStream) -> None:
    """A file cannot redraw a bar, so it gets the bar's end, and now and then its state."""
    unfinished, due = b"", trio.current_time() + LOG_PROGRESS_SECONDS
    async for chunk in stream:
        drawn = (unfinished + chunk).split(b"\n")
        *lines, unfinished = (line.rpartition(b"\r")[2] for line in drawn)
        if trio.current_time() >= due:
            lines.append(unfinished)
            due = trio.current_time() + LOG_PROGRESS_SECONDS
        for line in filter(bytes.strip, lines):
            print(line.decode(errors="replace"), file=sys.stderr, flush=True)


async def _read_report(process: trio.Process, log_file: Path) -> EngineReport:
    assert process.stdout
    if line := b"".join([chunk async for chunk in process.stdout]):
        return msgspec.json.decode(line, type=EngineReport)
    status = await process.wait()
    return EngineReport(error=f"The engine ended with status {status}. Details are in {log_file}.")


async def _stop(process: trio.Process) -> None:
    assert process.stdio and process.stderr
    with trio.move_on_after(GRACE_SECONDS, shield=True):
        await process.stdio.aclose()
        await process.stderr.aclose()
        await process.wait()
    process.kill()
    with trio.move_on_after(GRACE_SECONDS, shield=True):
        await process.wait()
