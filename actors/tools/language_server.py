"""A client of one language server, which asks it only which errors an edit added.

The server is shown each file as it was and then as it is, and is asked for diagnostics both times.
It must answer `textDocument/diagnostic`, since a pushed result does not say which text it is for.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from glob import escape, glob
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec import Struct

from triode.actors.patching.files import File, Replacement
from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.piped import ENDED, Piped, reading_only, start_piped
from triode.actors.system.trees import walk
from triode.pipeline.config.schema import LanguageServerConfig
from triode.pipeline.errors import TriodeError, first_cause
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.jsonrpc import MAX_MESSAGE_BYTES
from triode.pipeline.syntax import Problem
from triode.pipeline.turn_config import TurnConfig

_PYTHON = (".py", ".pyi")
_LANGUAGE_IDS = {
    **dict.fromkeys(_PYTHON, "python"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "typescript"),
    **dict.fromkeys((".js", ".mjs", ".cjs"), "javascript"),
    ".tsx": "typescriptreact",
    ".jsx": "javascriptreact",
    ".rs": "rust",
}
# The command and the extensions of the servers that need only be switched on.
_KNOWN = {
    "ty": (("ty", "server"), _PYTHON),
    "ruff": (("ruff", "server"), _PYTHON),
    "typescript": (("tsc", "--lsp", "--stdio"), (".ts", ".mts", ".cts", ".tsx")),
}
_PROGRAM_FOLDERS = (".venv/bin", "node_modules/.bin")
_PACKAGE_FOLDERS = ("node_modules", "*venv/lib/*/site-packages", ".venv/lib/*/site-packages")
_SETTINGS_FILES = (".toml", "config.json", "package.json")
_ERROR = 1
_CREATED, _CHANGED, _DELETED = 1, 2, 3
# The server dropped the request because it was still loading, and expects it again.
_ASK_AGAIN = (-32801, -32802)


class _Position(Struct):
    line: int


class _Range(Struct):
    start: _Position


class _Diagnostic(Struct):
    range: _Range
    message: str
    severity: int = _ERROR


class _Report(Struct):
    items: list[_Diagnostic] = []


class _Failure(Struct):
    code: int
    message: str


class _Message(Struct):
    id: int | str | None = None
    method: str | None = None
    params: Any = None
    result: Any = None
    error: _Failure | None = None


class LanguageServer:
    """One configured server. It runs read-only and offline, until the session ends.

    A server goes on believing what it has read, so it is started again when files have changed
    that it was not told of. After a failure it is left alone until its settings change.
    """

    def __init__(self, sandbox: Sandbox, name: str, config: LanguageServerConfig) -> None:
        command, extensions = _KNOWN.get(name, ((), ()))
        self.name = name
        self.config = config
        self._sandbox = sandbox
        self._argv = (config.command, *config.args) if config.command else command
        self._extensions = tuple(f".{e.lstrip('.')}" for e in config.extensions) or extensions
        self._connection: _Connection | None = None
        self._permissions: Permissions | None = None
        self._known_times: dict[str, int] = {}  # The result of `_times` at the last check.
        self._failed = False
        self._busy = trio.StrictFIFOLock()

    async def new_problems(
        self,
        config: TurnConfig,
        changed: Sequence[Replacement],
        earlier: Mapping[Path, bytes | None],
    ) -> dict[Path, list[Problem]]:
        if not (self._argv and self._extensions):
            raise TriodeError(f"set its command and extensions, or choose {', '.join(_KNOWN)}.")
        own = [each for each in changed if each.path.suffix.lower() in self._extensions]
        if self._failed or not own:
            return {}
        async with self._busy:
            try:
                with trio.move_on_after(self.config.timeout_sec):
                    connection = await self._connected(config, own)
                    return await connection.new_problems(own, earlier)
                raise TriodeError(f"it gave no answer within {self.config.timeout_sec:g} seconds.")
            except BaseException as error:  # After an interrupt, too, its state is not known.
                self._failed = isinstance(error, TriodeError)
                self.stop()
                raise

    def stop(self) -> None:
        if self._connection:
            self._connection.program.process.stop()
        self._connection = None

    async def _connected(self, config: TurnConfig, own: Sequence[Replacement]) -> "_Connection":
        permissions = reading_only(config.permissions)
        root = permissions.workspace
        times = await trio.to_thread.run_sync(self._times, root, abandon_on_cancel=True)
        changed = {path for path, _ in times.items() ^ self._known_times.items()}
        if changed - {str(each.path) for each in own} or permissions != self._permissions:
            self.stop()
        self._permissions, self._known_times = permissions, times
        if not self._connection:
            if problem := await self._sandbox.why_unavailable(permissions):
                raise TriodeError(problem)
            top = config.settings.project_root or root
            path = [folder / name for folder in (root, top) for name in _PROGRAM_FOLDERS]
            program = await start_piped(
                self._sandbox, self._argv, root, permissions, login=True, path=path
            )
            self._connection = _Connection(program, root)
        return self._connection

    def _times(self, root: Path) -> dict[str, int]:
        """When the project's sources, its settings and its lists of packages last changed."""
        paths = [p for pattern in _PACKAGE_FOLDERS for p in glob(f"{escape(str(root))}/{pattern}")]
        for parent, folders, files in walk(root):
            folders[:] = (f for f in folders if not re.fullmatch(r"\..*|node_modules|.*venv", f))
            watched = (f for f in files if f.endswith((*self._extensions, *_SETTINGS_FILES)))
            paths += (os.path.join(parent, name) for name in watched)
        times = {}
        for path in paths:
            with suppress(OSError):
                times[path] = os.stat(path).st_mtime_ns
        return times


class _Connection:
    """Speaks the protocol to a running server. It reads only while it waits for an answer."""

    def __init__(self, program: Piped, root: Path) -> None:
        self.program = program
        self._root = root
        self._ids = count(1)
        self._received = bytearray()
        self._unsent: list[bytes] = []
        self._initialized = False

    async def new_problems(
        self, changed: Sequence[Replacement], earlier: Mapping[Path, bytes | None]
    ) -> dict[Path, list[Problem]]:
        async def watch() -> None:  # A server stops working when its log is not read.
            raise TriodeError(f"it stopped: {await self.program.errors()}")

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                with suppress(*ENDED):  # `watch` then says why.
                    problems = await self._compare(changed, earlier)
                    nursery.cancel_scope.cancel()
        except ExceptionGroup as group:
            cause = first_cause(group)
            if isinstance(cause, msgspec.DecodeError):
                raise TriodeError(f"its answer is not valid: {cause}.") from None
            raise cause from None
        return problems

    async def _compare(
        self, changed: Sequence[Replacement], earlier: Mapping[Path, bytes | None]
    ) -> dict[Path, list[Problem]]:
        if not self._initialized:
            await self._initialize()
        events = [
            {"uri": e.path.as_uri(), "type": _CHANGED if e.before else _CREATED}
            if e.after
            else {"uri": e.path.as_uri(), "type": _DELETED}
            for e in changed
        ]
        self._notify("workspace/didChangeWatchedFiles", changes=events)
        texts = {e.path: _text(e.after.data) for e in changed if isinstance(e.after, File)}
        for path in texts:
            language = _LANGUAGE_IDS.get(path.suffix.lower(), path.suffix[1:])
            opened = {"languageId": language, "version": 1, "text": _text(earlier[path] or b"")}
            self._notify("textDocument/didOpen", textDocument=_document(path) | opened)
        before = {path: await self._errors(path) if earlier[path] else [] for path in texts}
        for path, text in texts.items():
            document, changes = _document(path) | {"version": 2}, [{"text": text}]
            self._notify("textDocument/didChange", textDocument=document, contentChanges=changes)
        after = {path: await self._errors(path) for path in texts}
        for path in texts:
            self._notify("textDocument/didClose", textDocument=_document(path))
        return {
            path: _added(before[path], _text(earlier[path] or b""), after[path], text)
            for path, text in texts.items()
        }

    async def _initialize(self) -> None:
        root = self._root.as_uri()
        watching = {"didChangeWatchedFiles": {"dynamicRegistration": True}}
        answer = await self._request(
            "initialize",
            processId=None,
            rootUri=root,
            workspaceFolders=[{"uri": root, "name": self._root.name}],
            capabilities={"textDocument": {"diagnostic": {}}, "workspace": watching},
        )
        match answer:
            case {"capabilities": {"diagnosticProvider": dict()}}:
                self._notify("initialized")
                self._initialized = True
            case _:
                raise TriodeError("it does not answer requests for diagnostics.")

    async def _errors(self, path: Path) -> list[Problem]:
        answer = await self._request("textDocument/diagnostic", textDocument=_document(path))
        found = msgspec.convert(answer or {}, _Report).items
        errors = (each for each in found if each.severity == _ERROR)
        # What follows an empty line is background, such as the folders that were searched.
        return [Problem(e.range.start.line + 1, e.message.partition("\n\n")[0]) for e in errors]

    async def _request(self, method: str, **params: object) -> Any:
        while True:
            self._queue(id=(number := next(self._ids)), method=method, params=params)
            while (message := await self._exchange()).method or message.id != number:
                if message.method and message.id is not None:
                    self._queue(id=message.id, result=_default_answer(message))
            if not message.error:
                return message.result
            if message.error.code not in _ASK_AGAIN:
                raise TriodeError(f"it refused {method}: {message.error.message}")
            await trio.sleep(0.05)

    def _notify(self, method: str, **params: object) -> None:
        self._queue(method=method, params=params)

    def _queue(self, **message: object) -> None:
        body = msgspec.json.encode({"jsonrpc": "2.0", **message})
        self._unsent.append(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    async def _exchange(self) -> _Message:
        """Sends all that is queued, and returns the server's next message."""
        data, self._unsent = b"".join(self._unsent), []
        await self.program.stdin.send_all(data)
        while len(self._received) <= MAX_MESSAGE_BYTES:
            header = re.match(rb"(?is)(.*?)\r\n\r\n", self._received)
            if header and not (length := re.search(rb"(?i)content-length: *(\d{1,9})", header[1])):
                break
            if header and length and len(self._received) >= (end := header.end() + int(length[1])):
                body, self._received = self._received[header.end() : end], self._received[end:]
                return msgspec.json.decode(body, type=_Message)
            if not (data := await self.program.stdout.receive_some()):
                raise trio.BrokenResourceError
            self._received += data
        raise TriodeError("its output is not the language server protocol.")


def _default_answer(request: _Message) -> object:
    match request:
        case _Message(method="workspace/configuration", params={"items": list(items)}):
            return [None] * len(items)
    return None


def _added(before: list[Problem], old: str, after: list[Problem], new: str) -> list[Problem]:
    """Lines move, so an error is known by its message and, where that repeats, by its line."""
    old_lines, new_lines = (dict(enumerate(re.split(r"\r\n?|\n", t), 1)) for t in (old, new))
    unchanged = {(each.message, old_lines.get(each.line)) for each in before}
    known = Counter(_gist(each) for each in before)
    added = []
    for each in sorted(after, key=lambda p: (p.message, new_lines.get(p.line)) not in unchanged):
        known[_gist(each)] -= 1
        if known[_gist(each)] < 0:
            added.append(each)
    return added


def _gist(problem: Problem) -> str:
    return re.sub(r"\bline \d+", "", problem.message)


def _document(path: Path) -> dict[str, object]:
    return {"uri": path.as_uri()}


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")
