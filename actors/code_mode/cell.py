"""A cell: one run of a script, in an engine that it has to itself until it ends."""

import binascii
import math
import os
import select
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.piped import ENDED, Piped, reading_only, start_piped
from triode.actors.system.channels import Reply, first_of
from triode.actors.system.images import image_from
from triode.actors.system.streams import Lines
from triode.actors.tool_pool import NestedRequest
from triode.actors.tools.capture import Capture, Log
from triode.actors.tools.tool import Call, ToolOutput
from triode.pipeline import code_mode
from triode.pipeline.code_mode import EngineMessage
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.history import Image, ToolCall
from triode.pipeline.json_text import encode_json
from triode.pipeline.output import clip
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import CommandExecution

RunPool = Callable[[trio.MemoryReceiveChannel[NestedRequest]], Awaitable[None]]

_COMPLETED, _FAILED, _TERMINATED = "Script completed", "Script failed", "Script terminated"
_MAX_CALLS = 10_000
_MAX_IMAGES = 16  # For one result.
_MAX_LOGS = 16
_MAX_NOTES, _NOTE_BYTES = 20, 2000
_MAX_STORED_CHARACTERS = 16 * 2**20
_decode = msgspec.json.Decoder(EngineMessage).decode


class Engine:
    """Our end of a running engine.py."""

    def __init__(self, program: Piped) -> None:
        self._program = program
        self._lines = Lines(program.stdout, program.stdin)
        self._sending = trio.StrictFIFOLock()
        self._half_sent = False

    @classmethod
    async def start(cls, sandbox: Sandbox, permissions: Permissions) -> "Engine":
        if not ((library := find_spec("_quickjs")) and library.origin):
            raise TriodeError("Code mode needs the quickjs-ng package.")
        program = Path(os.path.realpath(__file__)).with_name("engine.py")
        folder = Path(os.path.realpath(library.origin)).parent
        if needed := [path for path in (program.parent, folder) if not permissions.can_read(path)]:
            permissions = replace(permissions, shown=(*permissions.shown, *needed))
        argv = [os.path.realpath(sys.executable), "-IS", str(program), str(folder)]
        return cls(await start_piped(sandbox, argv, Path("/"), reading_only(permissions)))

    @property
    def is_usable(self) -> bool:
        return not self._half_sent and self._program.process.returncode is None

    async def send(self, *message: object) -> None:
        line = encode_json(message)
        # A short line is written whole or not at all, and so needs no lock and no wait.
        if sys.platform != "win32" and len(line) < select.PIPE_BUF and not self._sending.locked():
            with suppress(OSError):
                os.write(self._program.stdin.fileno(), line + b"\n")
                return
        async with self._sending:
            self._half_sent = True
            with suppress(*ENDED):  # `receive` reports it.
                await self._lines.send([line])
                self._half_sent = False

    async def receive(self) -> list[EngineMessage]:
        try:
            with suppress(*ENDED):
                if lines := await self._lines.receive():
                    return [_decode(line) for line in lines]
        except msgspec.DecodeError:
            raise TriodeError("The script passed on a value that is too large.") from None
        raise TriodeError(f"The JavaScript engine stopped: {await self._program.errors()}")

    def stop(self) -> None:
        self._program.process.stop()


class Store:
    """The values that scripts keep for later ones, as JSON."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self._size = 0

    def put(self, key: str, json: str | None) -> None:
        old = self.values.get(key)
        size = self._size + (len(key + json) if json else 0) - (len(key + old) if old else 0)
        if size > _MAX_STORED_CHARACTERS:
            raise TriodeError(f"store() holds at most {_MAX_STORED_CHARACTERS:,} characters.")
        self._size = size
        if json:
            self.values[key] = json
        else:
            self.values.pop(key, None)


class Cell:
    """`run` is a task of the turn, so a cell can outlast the call of `exec` that began it."""

    def __init__(self, id: str, call: Call, store: Store, unread: Capture) -> None:
        self.id = id
        self._outcome = _TERMINATED
        self._ended = trio.Event()
        self._paused = trio.Event()  # It has ended, or wants the model to read its output now.
        self._call = call
        self._store = store
        self._unread = unread
        self._images: list[Image] = []
        self._pending: dict[str, str] = {}  # The tool of each call that has no result yet.
        self._logs: deque[Log] = deque(maxlen=_MAX_LOGS)  # Of its latest commands.
        self._calls = self._notes = 0
        self._running = trio.CancelScope()

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    async def wait(self, seconds: float) -> None:
        """Until it ends or yields, the user writes, or this time has passed."""

        async def until_steered() -> None:
            # Input that is waiting already must not make even the quickest script yield.
            earliest = trio.current_time() + 1
            await self._call.inbox.wait_for_input()
            await trio.sleep_until(earliest)

        with trio.move_on_after(seconds):
            await first_of(self._paused.wait, until_steered)
        # Given control while the user is asked about a call, the model might end the turn.
        while any(map(self._call.approvals.is_asking, self._pending)) and self.is_running:
            with trio.move_on_after(1):
                await self._ended.wait()

    async def stop(self) -> None:
        self._running.cancel()
        await self._ended.wait()

    def discard(self) -> None:
        self._unread.close()

    async def run(
        self, engine: Engine, script: tuple[object, ...], run_pool: RunPool, idle: list[Engine]
    ) -> None:
        """Afterwards the engine is in `idle` if the script came to its end, and else killed."""
        end = None
        to_pool, requests = trio.open_memory_channel[NestedRequest](math.inf)
        try:
            with self._running:
                async with trio.open_nursery() as calls:
                    calls.start_soon(run_pool, requests)
                    try:
                        await engine.send("run", *script)
                        end = await self._follow(engine, to_pool, calls)
                    finally:
                        if not end:
                            engine.stop()
                        calls.cancel_scope.cancel()
        except Exception as error:
            end = code_mode.Ended(str(explained(error)))
            engine.stop()
        else:
            if end:
                idle.append(engine)
        finally:
            if end:
                self._conclude(end)
            self._ended.set()
            self._paused.set()

    def take(self, limit: int, interrupted: bool) -> ToolOutput:
        """The result for the model, with the output since the last one."""
        status = self._outcome
        if self.is_running and not interrupted:
            status = f"Script running with cell ID {self.id}"
            if self._paused.is_set():
                self._paused = trio.Event()
        elif status == _TERMINATED:
            self._print_pending("The script was ended")
        text = self._unread.take(limit, self._call.journal.redactor).removesuffix("\n")
        images, self._images = tuple(self._images), []
        failed = interrupted or status == _FAILED
        return ToolOutput(f"{status}\n{text}", failed, images=images)

    def _conclude(self, end: code_mode.Ended) -> None:
        self._outcome = _COMPLETED if end.error is None else _FAILED
        self._print_pending("The script ended")
        if end.error is not None:
            self._print(f"Script error: {end.error}")

    def _print_pending(self, event: str) -> None:
        if names := ", ".join(dict.fromkeys(self._pending.values())):
            self._print(f"[{event}, which stopped its calls of {names}, perhaps half way.]")

    async def _follow(
        self, engine: Engine, to_pool: trio.MemorySendChannel[NestedRequest], calls: trio.Nursery
    ) -> code_mode.Ended:
        while True:
            for message in await engine.receive():
                match message:
                    case code_mode.Ended():
                        return message
                    case code_mode.Called():
                        to_pool.send_nowait(request := self._request(message))
                        calls.start_soon(self._answer, engine, message.number, request)
                    case code_mode.Printed(text):
                        self._print(code_mode.with_folded(text, self._logs))
                    case code_mode.Pictured(url):
                        await self._add_image(url)
                    case code_mode.Stored(key, json):
                        self._store.put(key, json)
                    case code_mode.Notified(text):
                        self._notify(text)
                    case code_mode.Yielded():
                        self._paused.set()

    def _request(self, called: code_mode.Called) -> NestedRequest:
        self._calls += 1
        if self._calls > _MAX_CALLS:
            raise TriodeError(f"A script may make at most {_MAX_CALLS:,} calls.")
        call_id = f"{self._call.id}-{self._calls}"
        self._pending[call_id] = called.name
        call = ToolCall(call_id, called.name, called.arguments, called.freeform)
        return NestedRequest(call, Reply())

    async def _answer(self, engine: Engine, number: int, request: NestedRequest) -> None:
        output = await request.result.wait()
        del self._pending[request.call.call_id]
        if output.notice:
            self._print(output.notice)
        if output.log:
            self._logs.append(Log(*map(self._call.journal.redactor.redact, output.log)))
        await engine.send("result", number, *_settled(output))

    def _print(self, text: str) -> None:
        self._unread.add(text.removesuffix("\n").encode(errors="replace") + b"\n")

    def _notify(self, text: str) -> None:
        """A call has only one result, so this reaches the model as a note."""
        self._notes += 1
        if self._notes > _MAX_NOTES:
            self._print(text)
            return
        redacted = self._call.journal.redactor.redact(text)
        self._call.inbox.add_note(note("cell", f"Cell {self.id}: {clip(redacted, _NOTE_BYTES)}"))

    async def _add_image(self, url: str) -> None:
        if len(self._images) >= _MAX_IMAGES:
            raise TriodeError(f"A result may hold at most {_MAX_IMAGES} images.")
        try:
            data = binascii.a2b_base64(url.partition(",")[2])
        except ValueError:
            raise TriodeError("image() was given a URL that is not valid base64.") from None
        image = await image_from(data, "What image() was given")
        self._images.append(image)


def _settled(output: ToolOutput) -> tuple[bool, object]:
    """Whether a call's promise is fulfilled, and its value or its reason."""
    match output:
        case ToolOutput(value=value) if value is not None:
            return True, value
        # A command that ran gives its exit code, unless a hook has failed the result.
        case ToolOutput(item=CommandExecution(duration_ms=int()) as item) if output.failed == (
            item.status == "failed"
        ):
            return True, code_mode.command_value(item, output.text)
        case ToolOutput(failed=False, images=[image, *_]):
            return True, {"image_url": image.url, "text": output.text}
    return not output.failed, output.text
