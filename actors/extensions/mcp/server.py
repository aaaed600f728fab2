"""Keeps one MCP server running. No turn owns it, so an interrupt leaves it as it is."""

import logging
import math
import shlex
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from triode.actors.config.scripts import changed_file, scripts_of
from triode.actors.extensions.mcp import cache
from triode.actors.extensions.mcp.callers import WaitingCall, WaitingCalls
from triode.actors.extensions.mcp.failures import LoginNeeded, NotSent, OnlyModern
from triode.actors.extensions.outside import Outsider, open_outsider
from triode.actors.sandbox.keeper import Keeper
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.mcp.route import Route, Stdio
from triode.pipeline.output import HeadAndTail
from triode.pipeline.protocol.mcp import StartupState

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.link import McpLink

_log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
_HEALTHY_AFTER = 60  # A server that lasted this long restarts as if it had never died.
_TIME_TO_EXIT = 0.3
_STDERR_BYTES = 600


class SharedServer:
    def __init__(self, route: Route, settings: Settings, keeper: Keeper) -> None:
        self.route = route
        self.catalog = cache.recall(route)
        self.state: StartupState = "starting"
        self.problem: TriodeError | None = None  # Why it last failed or died.
        self.died = False  # Rather than failed to start.
        self.changed = trio.Event()
        self.tried = trio.Event()
        self._settings = settings
        self._keeper = keeper
        self._scripts = self._scripts_now()
        self._callers = WaitingCalls()
        self._link: McpLink | None = None
        self._modern = False
        self._wanted = trio.Event()
        self._scope = trio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    def try_again(self) -> None:
        if self.state == "failed":
            self._set("starting")
            self._wanted.set()

    async def link(self) -> "McpLink":
        """Waits until it is up. Raises if it does not come up."""
        self.try_again()
        while self.state != "failed":
            if self._link and not self._link.is_lost:
                return self._link
            await self.changed.wait()
        raise TriodeError(f"The MCP server {self.route.name} did not start: {self.problem}")

    async def ask(self, caller: WaitingCall, request: Callable[["McpLink"], Awaitable[Any]]) -> Any:
        """A request that may have reached the server is never sent twice."""
        with suppress(NotSent):
            return await self._ask_once(caller, request)
        return await self._ask_once(caller, request)

    async def run(self) -> None:
        """One that dies is restarted. One that fails to start waits until it is wanted again."""
        pause = _FIRST_PAUSE
        with self._scope:
            while True:
                began = trio.current_time()
                problem = await self._live()
                _log.info("MCP server %s: %s", self.route.name, problem)
                if isinstance(problem, OnlyModern) and not self._modern:
                    self._modern = True
                    continue
                self.problem, self.died, self._wanted = problem, self.state == "ready", trio.Event()
                self._set("starting" if self.died else "failed")
                lasted = trio.current_time() - began > _HEALTHY_AFTER
                pause = _FIRST_PAUSE if lasted else min(2 * pause, _LONGEST_PAUSE)
                restart_at = trio.current_time() + pause
                if self.state == "failed":
                    await self._wanted.wait()
                await trio.sleep_until(restart_at)

    @property
    def needs_login(self) -> bool:
        return isinstance(self.problem, LoginNeeded)

    async def _ask_once(
        self, caller: WaitingCall, request: Callable[["McpLink"], Awaitable[Any]]
    ) -> Any:
        link = await self.link()
        with self._callers.waiting(caller):
            return await request(link)
        raise TriodeError(
            f"The MCP server {self.route.name} did not answer in {caller.seconds:g} s "
            "(tool_timeout_sec). It was told to stop; the call may have partly run."
        )

    async def _live(self) -> TriodeError:
        """From its start to its end, which it explains."""
        program, stderr = None, HeadAndTail(_STDERR_BYTES)
        try:
            async with AsyncExitStack() as stack:
                nursery = await stack.enter_async_context(trio.open_nursery())
                stack.callback(nursery.cancel_scope.cancel)
                if isinstance(self.route, Stdio):
                    program = await self._start(self.route, stack)
                    nursery.start_soon(_keep, program.stderr, stderr)
                await self._serve(program)
            problem = TriodeError("the connection was lost")
        except Exception as error:
            problem = explained(error)
        if program is None or isinstance(problem, OnlyModern):
            return problem
        # A signal is most likely our own.
        exit_code = f" (exit code {program.status})" if 0 < program.status < 128 else ""
        return TriodeError(f"{problem}{exit_code}\n{stderr.text(_STDERR_BYTES)}".strip())

    async def _start(self, route: Stdio, stack: AsyncExitStack) -> Outsider:
        if file := changed_file(self._scripts, self._scripts_now()):
            raise TriodeError(f"{file} changed in this session. Read it, then start triode again")
        return await stack.enter_async_context(
            open_outsider(
                self._keeper, route.argv, route.env, Path(route.cwd), _TIME_TO_EXIT, route.umask
            )
        )

    async def _serve(self, program: Outsider | None) -> None:
        await trio.to_thread.run_sync(import_module, f"{__package__}.link", abandon_on_cancel=True)
        from triode.actors.extensions.mcp.link import open_link

        seconds = self.route.startup_seconds
        with trio.move_on_after(seconds) as starting:
            async with open_link(self.route, program, self._callers, self._modern) as link:
                await self._read_catalog(link)
                starting.deadline, self._link, self.problem = math.inf, link, None
                self._set("ready")
                try:
                    while await link.tools_change():
                        with suppress(TriodeError), trio.move_on_after(seconds):
                            await self._read_catalog(link)
                finally:
                    self._link = None
                return
        raise TriodeError(f"it was not ready in {seconds:g} s (startup_timeout_sec)")

    async def _read_catalog(self, link: "McpLink") -> None:
        if (catalog := await link.catalog()) != self.catalog:
            self.catalog = catalog
            await trio.to_thread.run_sync(cache.remember, self.route, catalog)

    def _scripts_now(self) -> tuple[FileGrant, ...]:
        """The model can edit those in the workspace, and a restart would then run its code."""
        if not isinstance(self.route, Stdio):
            return ()
        return scripts_of(shlex.join(self.route.argv), Path(self.route.cwd), self._settings)

    def _set(self, state: StartupState) -> None:
        self.state = state
        if state != "starting":
            self.tried.set()
        self.changed.set()
        self.changed = trio.Event()


async def _keep(stream: trio.abc.ReceiveStream, kept: HeadAndTail) -> None:
    with suppress(trio.ClosedResourceError):
        async for data in stream:
            kept.add(bytes(data))
