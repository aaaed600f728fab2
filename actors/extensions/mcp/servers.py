"""Keeps an MCP server running for the sessions that share it.

A `Route` holds all that decides how a server is started or reached. Sessions with equal routes
share one `SharedServer`. Each takes a lease on it from the `ServerPool`, and the server stops when
the last lease ends. It runs in the pool's nursery, so interrupting a turn does not affect it.

    starting --> ready      It has connected, and listed its tools.
    ready    --> starting   It died. It is restarted after a pause, which doubles each time.
    starting --> failed     It did not come up. Nothing more happens until it is needed.
    failed   --> starting   A turn begins, or a request is made.

Each change sets the event `changed` and replaces it, so any number of tasks can wait for the next.

Starting is kept out of a turn's way. A server's catalog of tools is cached on disk, so a thread
can list them before the server is up. The SDK is slow to load, so connection.py is imported in a
thread when the first server starts, and this module must not import it at the top.

A request waits for a connection, and is then sent once. It is repeated only if the server says
that it has forgotten the session, since in any other case it may already have had its effect.

A local server runs outside the sandbox. If a script of the workspace that it names has changed
since the first start, it is not restarted, because that could run the model's code.
"""

import logging
import math
import shlex
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from triode.actors.config.hooks import changed_file, scripts_of
from triode.actors.extensions.mcp.requests import (
    InitializeRefused,
    NotSent,
    WaitingCall,
    WaitingCalls,
)
from triode.actors.sandbox.supervisor import SupervisorHost, UnsandboxedProcess, open_unsandboxed
from triode.actors.system.files import private_folder, read_text, replace_file
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.mcp import Catalog, Route, StdioRoute
from triode.pipeline.output import HeadAndTail
from triode.pipeline.protocol.extensions import StartupState
from triode.pipeline.wire.adapt import digest

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.connection import McpConnection


_log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
_HEALTHY_AFTER = 60  # A server that lasted this long restarts as if it had never died.
_EXIT_GRACE_SECONDS = 0.3
_STDERR_BYTES = 600
_CACHE_FORMAT = 1


class SharedServer:
    """Keeps one server running for the pool. Cancelling a request leaves the server up."""

    def __init__(self, route: Route, settings: Settings, supervisor_host: SupervisorHost) -> None:
        self.route = route
        self.catalog = _cached_catalog(route)
        self.state: StartupState = "starting"
        self.problem: TriodeError | None = None  # Why it last failed or died.
        self.died = False  # Whether `problem` came after it was ready.
        self.changed = trio.Event()
        self.first_attempt_done = trio.Event()
        self._settings = settings
        self._supervisor_host = supervisor_host
        self._scripts = self._scripts_now()
        self._calls = WaitingCalls()
        self._connection: McpConnection | None = None
        self._modern = False
        self._retry = trio.Event()
        self._scope = trio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    def try_again(self) -> None:
        if self.state == "failed":
            self._set_state("starting")
            self._retry.set()

    async def connect(self) -> "McpConnection":
        """Waits until the server is ready. Raises if it does not come up."""
        self.try_again()
        while self.state != "failed":
            if self._connection and not self._connection.is_lost:
                return self._connection
            await self.changed.wait()
        raise TriodeError(f"The MCP server {self.route.name} did not start: {self.problem}")

    async def ask(
        self, call: WaitingCall, request: Callable[["McpConnection"], Awaitable[Any]]
    ) -> Any:
        """A request that may have reached the server is never sent twice."""
        with suppress(NotSent):
            return await self._ask_once(call, request)
        return await self._ask_once(call, request)

    async def run(self) -> None:
        """Starts and restarts the server until `stop` is called."""
        pause = _FIRST_PAUSE
        with self._scope:
            while True:
                began = trio.current_time()
                problem = await self._run_once()
                _log.info("MCP server %s: %s", self.route.name, problem)
                if isinstance(problem, InitializeRefused) and not self._modern:
                    self._modern = True
                    continue
                self.problem, self.died, self._retry = problem, self.state == "ready", trio.Event()
                self._set_state("starting" if self.died else "failed")
                lasted = trio.current_time() - began > _HEALTHY_AFTER
                pause = _FIRST_PAUSE if lasted else min(2 * pause, _LONGEST_PAUSE)
                restart_at = trio.current_time() + pause
                if self.state == "failed":
                    await self._retry.wait()
                await trio.sleep_until(restart_at)

    async def _ask_once(
        self, call: WaitingCall, request: Callable[["McpConnection"], Awaitable[Any]]
    ) -> Any:
        connection = await self.connect()
        with self._calls.waiting(call):
            return await request(connection)
        raise TriodeError(
            f"The MCP server {self.route.name} did not answer in {call.seconds:g} s "
            "(tool_timeout_sec). It was told to stop; the call may have partly run."
        )

    async def _run_once(self) -> TriodeError:
        """Starts the server and serves until it ends. Returns the reason for its end."""
        program, stderr = None, HeadAndTail(_STDERR_BYTES)
        try:
            async with AsyncExitStack() as stack:
                nursery = await stack.enter_async_context(trio.open_nursery())
                stack.callback(nursery.cancel_scope.cancel)
                if isinstance(self.route, StdioRoute):
                    program = await self._start(self.route, stack)
                    nursery.start_soon(_collect, program.stderr, stderr)
                await self._serve(program)
            problem = TriodeError("the connection was lost")
        except Exception as error:
            problem = explained(error)
        if program is None or isinstance(problem, InitializeRefused):
            return problem
        # A status above 127 is a signal, which triode has most likely sent itself.
        exit_code = f" (exit code {program.status})" if 0 < program.status < 128 else ""
        return TriodeError(f"{problem}{exit_code}\n{stderr.text(_STDERR_BYTES)}".strip())

    async def _start(self, route: StdioRoute, stack: AsyncExitStack) -> UnsandboxedProcess:
        if file := changed_file(self._scripts, self._scripts_now()):
            raise TriodeError(f"{file} changed in this session. Read it, then start triode again")
        return await stack.enter_async_context(
            open_unsandboxed(
                self._supervisor_host,
                route.argv,
                route.env,
                Path(route.cwd),
                _EXIT_GRACE_SECONDS,
                route.umask,
            )
        )

    async def _serve(self, program: UnsandboxedProcess | None) -> None:
        await trio.to_thread.run_sync(
            import_module, f"{__package__}.connection", abandon_on_cancel=True
        )
        from triode.actors.extensions.mcp.connection import open_connection

        seconds = self.route.startup_seconds
        with trio.move_on_after(seconds) as starting:
            async with open_connection(
                self.route, program, self._calls, self._modern
            ) as connection:
                await self._read_catalog(connection)
                starting.deadline, self._connection, self.problem = math.inf, connection, None
                self._set_state("ready")
                try:
                    while await connection.wait_for_tool_change():
                        with suppress(TriodeError), trio.move_on_after(seconds):
                            await self._read_catalog(connection)
                finally:
                    self._connection = None
                return
        raise TriodeError(f"it was not ready in {seconds:g} s (startup_timeout_sec)")

    async def _read_catalog(self, connection: "McpConnection") -> None:
        if (catalog := await connection.catalog()) != self.catalog:
            self.catalog = catalog
            await trio.to_thread.run_sync(_cache_catalog, self.route, catalog)

    def _scripts_now(self) -> tuple[FileGrant, ...]:
        """The workspace's scripts that the server names, with their present digests."""
        if not isinstance(self.route, StdioRoute):
            return ()
        return scripts_of(shlex.join(self.route.argv), Path(self.route.cwd), self._settings)

    def _set_state(self, state: StartupState) -> None:
        self.state = state
        if state != "starting":
            self.first_attempt_done.set()
        self.changed.set()
        self.changed = trio.Event()


async def _collect(stream: trio.abc.ReceiveStream, kept: HeadAndTail) -> None:
    with suppress(trio.ClosedResourceError):
        async for data in stream:
            kept.add(bytes(data))


def _cached_catalog(route: Route) -> Catalog | None:
    with suppress(TriodeError, msgspec.DecodeError):
        return msgspec.json.decode(read_text(_cache_file(route)) or "", type=Catalog)
    return None


def _cache_catalog(route: Route, catalog: Catalog) -> None:
    with suppress(OSError):
        private_folder(_cache_file(route).parent)
        replace_file(_cache_file(route), msgspec.json.encode(catalog))


def _cache_file(route: Route) -> Path:
    where = (route.argv, route.cwd) if isinstance(route, StdioRoute) else route.url
    return Path(
        route.home, "cache", f"mcp-{_CACHE_FORMAT}", f"{digest(repr((route.name, where)))}.json"
    )
