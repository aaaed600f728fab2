"""`exec` and `wait`, and the cells and engines that they use."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from triode.actors.config.secrets import Secrets
from triode.actors.extensions.base import Extension
from triode.actors.sandbox import Sandbox
from triode.actors.system.faults import start_contained
from triode.actors.tool_pool import run_tool_pool
from triode.actors.tools.capture import Capture
from triode.actors.tools.tool import Call, CallContext, Tool, ToolOutput
from triode.actors.tools.toolbox import Toolbox
from triode.pipeline import code_mode
from triode.pipeline.code_mode import Exec, Wait
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import BYTES_PER_TOKEN
from triode.pipeline.policy.permissions import Permissions

if TYPE_CHECKING:
    from triode.actors.code_mode.cell import Cell, Engine, Store

_MAX_RUNNING = 16
# A script needs the list of tools only if it names that, or uses `tools` as a whole.
_LISTS_TOOLS = r"ALL_TOOLS|\(tools\)|\bin tools\b"
_UNCONFINED = "run the model's JavaScript, which can act only through tools, without a sandbox"


class ScriptTurn(Struct, frozen=True):
    """What cells use of their turn."""

    nursery: trio.Nursery
    permissions: Permissions
    toolbox: Toolbox
    call_context: Callable[[], CallContext]
    extensions: Sequence[Extension]


class CodeMode:
    """One session's code mode. Cells and engines end with their turn, and stored values stay."""

    _turn: ScriptTurn

    def __init__(self, sandbox: Sandbox, secrets: Secrets) -> None:
        self._sandbox = sandbox
        self._secrets = secrets
        self._ids = count(1)
        self._store: Store | None = None
        self._cells: dict[str, Cell] = {}  # Those whose end the model has not read yet.
        self._idle: list[Engine] = []
        self._prepared: trio.Event | None = None  # Set once the turn's first engine has started.

    def tools(self, nested: Sequence[Tool]) -> list[Tool]:
        """`nested` are the tools that the description of `exec` declares."""
        description = code_mode.exec_description(tool.spec() for tool in nested)
        return [
            # Nobody knows what a script will do, so it keeps its place among the step's calls.
            Tool("exec", description, Exec, self._exec, "exclusive", code_mode.GRAMMAR),
            Tool("wait", code_mode.WAIT, Wait, self._wait, "independent"),
        ]

    def begin_turn(self, turn: ScriptTurn) -> None:
        self._turn = turn

    def prepare(self) -> None:
        """Starts the turn's first engine while the model is still writing its script."""
        if self._turn.toolbox.has_code_mode and self._prepared is None:
            self._prepared = trio.Event()
            start = partial(self._prepare, self._prepared)
            start_contained(self._turn.nursery, "Starting the JavaScript engine", start)

    def end_turn(self) -> None:
        for cell in self._cells.values():
            cell.discard()
        for engine in self._idle:
            engine.stop()
        self._cells, self._idle, self._prepared = {}, [], None

    async def _exec(self, call: Call, arguments: Exec) -> ToolOutput:
        from triode.actors.code_mode.cell import Cell, Store

        source, turn = arguments.input, self._turn
        options = code_mode.options_of(source)
        if len(running := [c.id for c in self._cells.values() if c.is_running]) >= _MAX_RUNNING:
            raise TriodeError(f"Too many cells are running. End one of {', '.join(running)}.")
        store = self._store = self._store or Store()
        toolbox = turn.toolbox.for_scripts()
        listed = await toolbox.everything() if re.search(_LISTS_TOOLS, source) else ()
        catalog = [code_mode.catalog_entry(tool.spec()) for tool in listed]
        script = source, list(store.values.items()) if "load" in source else (), catalog
        pool = partial(
            run_tool_pool,
            toolbox=toolbox,
            context=turn.call_context(),
            extensions=turn.extensions,
            secrets=self._secrets,
        )
        engine = await self._take_engine(call)
        spill_folder = None if call.config.remote else lambda: self._sandbox.output_dir
        unread = Capture(call.output_limit, spill_folder)
        cell = Cell(str(next(self._ids)), call, store, unread)
        self._cells[cell.id] = cell
        turn.nursery.start_soon(cell.run, engine, script, pool, self._idle)
        return await self._report(call, cell, options.yield_time_ms, options.max_output_tokens)

    async def _wait(self, call: Call, arguments: Wait) -> ToolOutput:
        if not (cell := self._cells.get(arguments.cell_id)):
            raise TriodeError(
                f"There is no cell {arguments.cell_id}; a cell ends with its turn at the latest. "
                f"The cells are: {', '.join(self._cells) or 'none'}."
            )
        if arguments.terminate:
            await cell.stop()
        return await self._report(call, cell, arguments.yield_time_ms, arguments.max_tokens)

    async def _report(
        self, call: Call, cell: "Cell", milliseconds: int, tokens: int | None
    ) -> ToolOutput:
        limit = max(tokens, 25) * BYTES_PER_TOKEN if tokens else call.output_limit
        call.if_interrupted = partial(cell.take, limit, interrupted=True)
        await cell.wait(milliseconds / 1000)
        if not cell.is_running:
            self._cells.pop(cell.id, None)
        return cell.take(limit, interrupted=False)

    async def _prepare(self, started: trio.Event) -> None:
        try:
            # The cell that needs the engine will meet the same failure, and report it.
            with suppress(TriodeError):
                self._idle.append(await self._start_engine(self._turn.permissions))
        finally:
            started.set()

    async def _take_engine(self, call: Call) -> "Engine":
        if self._prepared is not None and not self._prepared.is_set():
            await self._prepared.wait()
        while self._idle:
            if (engine := self._idle.pop()).is_usable:
                return engine
            engine.stop()
        permissions = self._turn.permissions
        if problem := await self._sandbox.why_unavailable(permissions):
            await call.approvals.require_other(call.id, _UNCONFINED, problem, _UNCONFINED)
            permissions = permissions.unconfined()
        return await self._start_engine(permissions)

    async def _start_engine(self, permissions: Permissions) -> "Engine":
        from triode.actors.code_mode.cell import Engine

        return await Engine.start(self._sandbox, permissions)
