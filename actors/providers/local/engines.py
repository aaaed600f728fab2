"""Decides which engine and model a local run uses."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.load import find_project
from triode.actors.providers.keys import endpoint_for
from triode.actors.providers.local.servers import (
    SERVERS,
    LlamaServer,
    LocalServer,
    NotServed,
    ServedModel,
)
from triode.actors.system.faults import contained
from triode.actors.system.files import private_folder
from triode.actors.system.interpreter import python_command
from triode.actors.system.spawn import outside_environment
from triode.pipeline.config.schema import Config, ModelOverrides, Provider
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError

# MERGED actors/providers/local/embedded: Runs the embedded llama.cpp engine as a child process, one for each model.
# -P keeps the working folder, which the model can write to, off the import path.
WORKER = "triode.actors.providers.local.worker"
# A download may take any time, but shows progress. Converting a model shows none.
SILENT_SECONDS = 1800
MAX_LOG_BYTES = 2**20
# Time to remove a half-written file.
GRACE_SECONDS = 1
LOG_PROGRESS_SECONDS = 30


class EngineReport(Struct, frozen=True):
    address: str = ""
    key: str = ""
    error: str | None = None


class EmbeddedEngines:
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
            start_new_session=True,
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
    """The engine's output, each piece of which puts the deadline off."""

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


# MERGED actors/providers/local/engines: Decides which engine and model a local run uses.
EMBEDDED = "embedded"
EMBEDDED_PROVIDER = Provider(name="The embedded engine", wire_api="chat")
LOCAL_PROVIDERS = (*SERVERS, EMBEDDED)
DEFAULT_MODEL = "ggml-org/gpt-oss-20b-GGUF"
DEFAULT_WINDOW = 32768
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
SMALL_BELOW_PARAMETERS = 2e9
# Warmer, a small model garbles its calls. Uncapped, it can repeat itself until the window is full.
SMALL_TEMPERATURE = 0.0
SMALL_MAX_OUTPUT = 2048


class LocalModel(Struct, frozen=True):
    """Given back as `model_provider` and `model`, `provider_id` and `name` select it again."""

    provider_id: str
    provider: Provider
    name: str
    facts: ModelOverrides


def wants_local(config: Config) -> bool:
    return config.oss or config.model_provider in LOCAL_PROVIDERS


@asynccontextmanager
async def open_local_engines() -> AsyncIterator["LocalEngines"]:
    async with trio.open_nursery() as nursery:
        yield LocalEngines(EmbeddedEngines(nursery))
        nursery.cancel_scope.cancel()


class LocalEngines:
    def __init__(self, embedded: EmbeddedEngines) -> None:
        self._embedded = embedded

    async def resolve(self, settings: Settings) -> LocalModel:
        """Returns once the model is ready. An embedded engine that has died is started again."""
        name = _wanted_model(settings)
        refusals = []
        for provider_id in _wanted_providers(settings):
            try:
                if provider_id == EMBEDDED:
                    return await self._on_embedded(name or DEFAULT_MODEL, settings)
                server = _server(provider_id, settings)
                return _local_model(server, await server.serve(name))
            except TriodeError as refusal:
                refusals.append(str(refusal))
                if not isinstance(refusal, NotServed):
                    break
        raise TriodeError("\n".join(refusals))

    async def offered(self, settings: Settings) -> list[LocalModel]:
        """What could be chosen. Nothing is loaded or downloaded, so some facts are unknown."""
        models = []
        for provider_id in _wanted_providers(settings):
            if provider_id == EMBEDDED:
                name = _wanted_model(settings) or ""
                name = name if _is_file(name) or REPOSITORY.fullmatch(name) else DEFAULT_MODEL
                facts = ModelOverrides(context_window=_window(name, settings.config))
                models.append(LocalModel(EMBEDDED, EMBEDDED_PROVIDER, name, facts))
                continue
            server = _server(provider_id, settings)
            with suppress(NotServed):
                models += [_local_model(server, served) for served in await server.models()]
        return models

    async def _on_embedded(self, name: str, settings: Settings) -> LocalModel:
        name = _file_or_repository(name, settings.caller)
        engine = await self._embedded.serve(name, _window(name, settings.config), settings.caller)
        provider = replace(
            EMBEDDED_PROVIDER, base_url=f"{engine.address}/v1", experimental_bearer_token=engine.key
        )
        server = LlamaServer(endpoint_for(EMBEDDED, provider, settings.caller))
        return _local_model(server, replace(await server.serve(None), name=name))


def _wanted_providers(settings: Settings) -> tuple[str, ...]:
    config = settings.config
    flagged = "local_provider" in settings.caller.overrides
    if config.model_provider in LOCAL_PROVIDERS and not flagged:
        return (config.model_provider,)
    return (config.local_provider,) if config.local_provider else LOCAL_PROVIDERS


def _wanted_model(settings: Settings) -> str | None:
    """`--oss` without `-m` sets aside a model that was configured for a hosted provider."""
    config, flags = settings.config, settings.caller.overrides
    switched = "oss" in flags and config.model_provider not in LOCAL_PROVIDERS
    return None if switched and "model" not in flags else config.model


def _window(name: str, config: Config) -> int:
    """What the embedded engine is asked for. It keeps to the model's own limit."""
    configured = config.models.get(name, ModelOverrides()).context_window
    return config.model_context_window or configured or DEFAULT_WINDOW


def _is_file(name: str) -> bool:
    return name.lower().endswith(".gguf") or name.startswith(("/", ".", "~"))


def _file_or_repository(name: str, caller: Caller) -> str:
    """A file is named in full, so that a thread can be resumed from any folder."""
    if _is_file(name):
        path = caller.locate(name)
        if not path.is_file():
            raise TriodeError(f"There is no model file {path}.")
        return str(path)
    if not REPOSITORY.fullmatch(name):
        raise TriodeError(
            "The embedded engine takes a GGUF file or a Hugging Face repository "
            f"(OWNER/NAME or OWNER/NAME:QUANT), not {name!r}."
        )
    return name


def _server(provider_id: str, settings: Settings) -> LocalServer:
    kind = SERVERS[provider_id]
    configured = settings.config.model_providers.get(provider_id, Provider())
    provider = replace(
        configured,
        name=configured.name or kind.title,
        base_url=configured.base_url or kind.default_url,
        wire_api=configured.wire_api or "chat",
    )
    return kind(endpoint_for(provider_id, provider, settings.caller))


def _local_model(server: LocalServer, served: ServedModel) -> LocalModel:
    endpoint = server.endpoint
    return LocalModel(endpoint.provider_id, endpoint.provider, served.name, _facts(served))


def _facts(served: ServedModel) -> ModelOverrides:
    facts = ModelOverrides(context_window=served.window, images=served.images)
    if served.parameters and served.parameters < SMALL_BELOW_PARAMETERS:
        return replace(
            facts, small=True, temperature=SMALL_TEMPERATURE, max_output_tokens=SMALL_MAX_OUTPUT
        )
    return facts
