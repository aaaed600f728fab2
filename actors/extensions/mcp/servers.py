"""The MCP servers that the sessions of one app server share."""

import logging
import math
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from triode.actors.config.hooks import changed_file, scripts_of
from triode.actors.sandbox.supervisor import SupervisorHost, UnsandboxedProcess, open_unsandboxed
from triode.actors.system.faults import start_contained
from triode.actors.system.files import private_folder, read_text, replace_file
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.mcp import Catalog, Route, StdioRoute
from triode.pipeline.output import HeadAndTail
from triode.pipeline.protocol.extensions import Elicited, StartupState
from triode.pipeline.wire.adapt import digest

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.connection import McpLink
    from triode.pipeline.mcp import Route


# MERGED actors/extensions/mcp/pool: The MCP servers that the sessions of one app server share.
class ServerPool:
    def __init__(self, nursery: trio.Nursery, supervisor_host: SupervisorHost) -> None:
        self._nursery = nursery
        self._supervisor_host = supervisor_host
        self._servers: dict[str, SharedServer] = {}
        self._leases: Counter[str] = Counter()

    @contextmanager
    def lease(self, route: "Route", settings: Settings) -> Iterator["SharedServer"]:
        """Starts the server if nobody else holds it, and does not wait for it."""

        key = repr(msgspec.to_builtins(route, order="sorted"))
        if key not in self._servers:
            self._servers[key] = SharedServer(route, settings, self._supervisor_host)
            start_contained(self._nursery, f"The MCP server {route.name}", self._servers[key].run)
        self._leases[key] += 1
        try:
            yield self._servers[key]
        finally:
            self._leases[key] -= 1
            if not self._leases[key]:
                del self._leases[key]
                self._servers.pop(key).stop()


@asynccontextmanager
async def open_server_pool(supervisor_host: SupervisorHost) -> AsyncIterator[ServerPool]:
    async with trio.open_nursery() as nursery:
        yield ServerPool(nursery, supervisor_host)
        nursery.cancel_scope.cancel()


# MERGED actors/extensions/mcp/cache: What each server offered last time, so that a thread can list its tools before it is up.
_FORMAT = 1


def recall(route: Route) -> Catalog | None:
    with suppress(TriodeError, msgspec.DecodeError):
        return msgspec.json.decode(read_text(_file(route)) or "", type=Catalog)
    return None


def remember(route: Route, catalog: Catalog) -> None:
    with suppress(OSError):
        private_folder(_file(route).parent)
        replace_file(_file(route), msgspec.json.encode(catalog))


def _file(route: Route) -> Path:
    where = (route.argv, route.cwd) if isinstance(route, StdioRoute) else route.url
    return Path(route.home, "cache", f"mcp-{_FORMAT}", f"{digest(repr((route.name, where)))}.json")


# MERGED actors/extensions/mcp/callers: Who waits for a server's answer, and so whose user its questions are for.
Elicit = Callable[[dict[str, Any]], Awaitable[Elicited]]

MAX_QUESTIONS = 16  # Open at once, for one call.


class WaitingCall:
    def __init__(self, seconds: float, user: str = "", elicit: Elicit | None = None) -> None:
        self.seconds = seconds
        self.user = user  # The id of the thread in which questions are shown.
        self._elicit = elicit
        self._clock = trio.CancelScope()
        self._questions: set[trio.CancelScope] = set()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Leaves the block when time is up. Any open question is withdrawn as it ends."""
        try:
            with trio.move_on_after(self.seconds) as self._clock:
                yield
        finally:
            for question in self._questions:
                question.cancel()

    async def elicit(self, asked: dict[str, Any]) -> Elicited:
        """The clock stands while the user thinks."""
        answer = Elicited("cancel")
        if self._elicit and len(self._questions) < MAX_QUESTIONS:
            self._clock.deadline = math.inf
            with trio.CancelScope() as question:
                self._questions.add(question)
                answer = await self._elicit(asked)
            self._questions.remove(question)
            if not self._questions:
                self._clock.deadline = trio.current_time() + self.seconds
        return answer


class WaitingCalls:
    def __init__(self) -> None:
        self._waiting: list[WaitingCall] = []

    @contextmanager
    def waiting(self, call: WaitingCall) -> Iterator[None]:
        self._waiting.append(call)
        try:
            with call.timed():
                yield
        finally:
            self._waiting.remove(call)

    async def elicit(self, asked: dict[str, Any]) -> Elicited:
        """A question does not say which call it belongs to, and must not reach the wrong user."""
        asking = [call for call in self._waiting if call.user]
        if len({call.user for call in asking}) != 1:
            return Elicited("cancel")
        return await asking[-1].elicit(asked)


# MERGED actors/extensions/mcp/failures: The failures of a link that its server can do something about.
class LoginNeeded(TriodeError):
    pass


class NotSent(TriodeError):
    """The server had forgotten the session, so the request did nothing."""


class OnlyModern(TriodeError):
    """It refused `initialize`, as a server that speaks only the 2026 protocol does."""


# MERGED actors/extensions/mcp/server: Keeps one MCP server running. No turn owns it, so an interrupt leaves it as it is.
_log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
_HEALTHY_AFTER = 60  # A server that lasted this long restarts as if it had never died.
_TIME_TO_EXIT = 0.3
_STDERR_BYTES = 600


class SharedServer:
    def __init__(self, route: Route, settings: Settings, supervisor_host: SupervisorHost) -> None:
        self.route = route
        self.catalog = recall(route)
        self.state: StartupState = "starting"
        self.problem: TriodeError | None = None  # Why it last failed or died.
        self.died = False  # Rather than failed to start.
        self.changed = trio.Event()
        self.tried = trio.Event()
        self._settings = settings
        self._supervisor_host = supervisor_host
        self._scripts = self._scripts_now()
        self._calls = WaitingCalls()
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

    async def ask(self, call: WaitingCall, request: Callable[["McpLink"], Awaitable[Any]]) -> Any:
        """A request that may have reached the server is never sent twice."""
        with suppress(NotSent):
            return await self._ask_once(call, request)
        return await self._ask_once(call, request)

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
        self, call: WaitingCall, request: Callable[["McpLink"], Awaitable[Any]]
    ) -> Any:
        link = await self.link()
        with self._calls.waiting(call):
            return await request(link)
        raise TriodeError(
            f"The MCP server {self.route.name} did not answer in {call.seconds:g} s "
            "(tool_timeout_sec). It was told to stop; the call may have partly run."
        )

    async def _live(self) -> TriodeError:
        """From its start to its end, which it explains."""
        program, stderr = None, HeadAndTail(_STDERR_BYTES)
        try:
            async with AsyncExitStack() as stack:
                nursery = await stack.enter_async_context(trio.open_nursery())
                stack.callback(nursery.cancel_scope.cancel)
                if isinstance(self.route, StdioRoute):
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

    async def _start(self, route: StdioRoute, stack: AsyncExitStack) -> UnsandboxedProcess:
        if file := changed_file(self._scripts, self._scripts_now()):
            raise TriodeError(f"{file} changed in this session. Read it, then start triode again")
        return await stack.enter_async_context(
            open_unsandboxed(
                self._supervisor_host,
                route.argv,
                route.env,
                Path(route.cwd),
                _TIME_TO_EXIT,
                route.umask,
            )
        )

    async def _serve(self, program: UnsandboxedProcess | None) -> None:
        await trio.to_thread.run_sync(
            import_module, f"{__package__}.connection", abandon_on_cancel=True
        )
        from triode.actors.extensions.mcp.connection import open_link

        seconds = self.route.startup_seconds
        with trio.move_on_after(seconds) as starting:
            async with open_link(self.route, program, self._calls, self._modern) as link:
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
            await trio.to_thread.run_sync(remember, self.route, catalog)

    def _scripts_now(self) -> tuple[FileGrant, ...]:
        """The model can edit those in the workspace, and a restart would then run its code."""
        if not isinstance(self.route, StdioRoute):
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
