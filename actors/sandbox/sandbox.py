"""A session's cage: it starts every command, and none outlives it."""

import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.sandbox.backend import Backend, Invocation
from triode.actors.sandbox.backends import Sandboxes
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.permissions import layout, permissions_for
from triode.actors.sandbox.process import OutputPipe, Process
from triode.actors.sandbox.protected_paths import ProtectedPaths
from triode.actors.sandbox.proxy import AskHost, OnConnection, Proxy, ProxyRoute
from triode.actors.system.faults import start_contained
from triode.actors.system.files import located
from triode.actors.system.programs import default_shell
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.environment import (
    can_wait,
    command_environment,
    proxy_variables,
    script_message,
    shell_arguments,
    withheld_variables,
    without_proxies,
)
from triode.pipeline.sandbox.mounts import Region


# MERGED actors/sandbox/shell_setup: The shell and the variables that a session's commands get.
class ShellSetup:
    """Worked out when first needed, and kept until the settings change."""

    def __init__(
        self, sandboxes: Sandboxes, settings: Settings, folder: SessionFolder, thread_id: str
    ) -> None:
        self.settings = settings
        self.given = settings.caller.env  # With the login profile's, once that has run.
        self.withheld: set[str] = set()
        self._sandboxes = sandboxes
        self._bin = folder.bin
        self._own = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(folder.temp))
        # Zsh puts its here-documents under TMPPREFIX.
        self._own |= {"TMPPREFIX": f"{folder.temp}/zsh", "TRIODE_THREAD_ID": thread_id}
        self._known: dict[tuple[bool, bool], dict[str, str]] = {}

    async def variables(self, *, login: bool, unattended: bool = True) -> dict[str, str]:
        if (login, unattended) not in self._known:
            given, config = self.settings.caller.env, self.settings.config
            if login and config.allow_login_shell:
                given = self.given = await self._sandboxes.login_environment(self.settings)
            env = command_environment(given, config, unattended=unattended)
            self.withheld |= {*withheld_variables(given, config)} - env.keys()
            path = f"{self._bin}:{env.get('PATH', os.defpath)}"
            self._known[login, unattended] = env | self._own | {"PATH": path}
        return self._known[login, unattended]

    def shell(self, name: str | None, cwd: Path, env: dict[str, str]) -> str:
        if not name:
            return self._default_shell
        if not (found := shutil.which(str(cwd / name) if "/" in name else name, path=env["PATH"])):
            raise TriodeError(f"There is no shell named {name}.")
        return found

    @cached_property
    def _default_shell(self) -> str:
        return default_shell(self.settings)


# MERGED actors/sandbox/cage: A session's cage: it starts every command, and none outlives it.
_REPOSITORY_IS_OPEN = (
    "Without a working bubblewrap, a command can change or delete .git, and undo cannot bring it "
    'back. `triode doctor` says what is missing; sandbox.backend = "landlock" accepts the risk.'
)


class Command(Struct, frozen=True):
    script: str
    cwd: Path
    tty: bool = False
    shell: str | None = None
    login: bool = True
    # Asked once for each host that is on neither list. Without it, such hosts are refused.
    ask_host: AskHost | None = None
    on_connection: OnConnection | None = None
    # Descriptors that the script can use by number, which means that no model is at them.
    pass_fds: tuple[int, ...] = ()
    # Set on top of the session's.
    variables: dict[str, str] = {}


class _Plan(Struct, frozen=True):
    """All that is fixed when a shell starts. A waiting one serves any command of the same plan."""

    permissions: Permissions
    regions: tuple[Region, ...]
    shell: str
    env: dict[str, str]
    cwd: Path
    tty: bool
    pass_fds: tuple[int, ...]
    umask: int | None


class WaitingShell(Struct, frozen=True):
    plan: _Plan
    process: Process
    token: str


class Sandbox:
    """Call `configure` before the first command."""

    _shell_setup: ShellSetup

    def __init__(
        self, sandboxes: Sandboxes, caller: Caller, thread_id: str, nursery: trio.Nursery
    ) -> None:
        self._sandboxes = sandboxes
        self._thread_id = thread_id
        self._nursery = nursery
        self._folder = SessionFolder.new(caller.env)
        self._guard = ProtectedPaths(self._folder.guard_record)
        self._roots: dict[Path, Path] = {}
        self._configured = False
        self._furnished = False
        self._backend: Backend | None = None
        self._proxy: Proxy | None = None
        self._processes: set[Process] = set()
        self._spare: WaitingShell | None = None
        self._wants_spare = False
        self._starting = trio.Lock()
        self._notes: list[str] = []

    @property
    def output_dir(self) -> Path:
        self._folder.create()
        return self._folder.spill

    @property
    def variables(self) -> tuple[dict[str, str], set[str]]:
        """All that the user's environment holds, and the names that commands did not get."""
        return self._shell_setup.given, self._shell_setup.withheld

    def configure(self, settings: Settings) -> None:
        """Later commands take their shell and variables from these settings."""
        if not (self._configured and settings == self._shell_setup.settings):
            self._shell_setup = ShellSetup(self._sandboxes, settings, self._folder, self._thread_id)
        self._configured = True

    def permissions(self, settings: Settings) -> Permissions:
        cwd, home = settings.caller.cwd, settings.caller.user_home
        # Each root is resolved once, or a command could widen it by swapping in a link.
        roots = [
            self._roots.setdefault(cwd / root, located(root, cwd, home))
            for root in settings.config.sandbox_workspace_write.writable_roots
        ]
        return permissions_for(settings, self._folder.temp, roots, self._thread_id)

    def prepare(self, permissions: Permissions) -> None:
        """Start a sandbox ahead, so that the next command finds it waiting."""
        if not self._wants_spare:
            try:
                self._sandboxes.head_starts.acquire_on_behalf_of_nowait(self)
            except trio.WouldBlock:
                return
        self._wants_spare = True
        start_contained(self._nursery, "Starting a sandbox", partial(self._prepare, permissions))
        if not self._furnished:  # The login profile is slow, so it runs beside the other set-up.
            log_in = partial(self._shell_setup.variables, login=True)
            start_contained(self._nursery, "Reading the login profile", log_in)

    def rest(self) -> None:
        """The turn is over: keep no sandbox waiting."""
        self._give_up_head_start()
        self._drop_spare()
        self._guard.rest()

    def caveats(self, permissions: Permissions) -> list[str]:
        """What the user would not expect of a back end that they did not choose."""
        chosen = self._shell_setup.settings.config.sandbox.backend != "auto"
        if chosen or not permissions.confined or not self._backend or self._backend.nests:
            return []
        exposed = any(permissions.can_write(folder.parent) for folder in permissions.git_folders)
        return [_REPOSITORY_IS_OPEN] if exposed else []

    def accept(self, paths: list[Path]) -> None:
        """The runtime changed these with approval: a running command is not to be blamed."""
        self._guard.accept(paths)

    async def start_ahead(self, command: Command, permissions: Permissions) -> WaitingShell:
        """A shell for a later `spawn`, which uses it if it still fits. The caller stops it."""
        async with self._starting:
            return await self._start(await self._plan(command, permissions))

    async def spawn(
        self, command: Command, permissions: Permissions, ahead: WaitingShell | None = None
    ) -> Process:
        """Start a command. If this is cancelled or raises, nothing is left running."""
        if not os.path.isdir(command.cwd):
            raise TriodeError(f"The folder {command.cwd} does not exist.")
        with _explained():
            async with self._starting:
                plan = await self._plan(command, permissions)
                message = script_message(plan.shell, command.script, command.cwd)
                if ahead and not (ahead.plan == plan and ahead.process.is_waiting):
                    ahead.process.stop()
                    ahead = None
                shell = ahead or self._take_spare(plan) or await self._start(plan)
            try:
                self._attach(shell, command)
                await shell.process.run(message)
            except BaseException:
                await shell.process.aclose()
                raise
        return shell.process

    async def _prepare(self, permissions: Permissions) -> None:
        # The command that needs the sandbox will meet the same failure, and report it.
        with suppress(TriodeError, OSError):
            async with self._starting:
                plan = await self._plan(Command("", permissions.workspace), permissions)
                if self._wants_spare and can_wait(plan.shell):
                    spare = self._take_spare(plan)
                    self._drop_spare()
                    self._spare = spare or await self._start(plan)
        if not self._wants_spare:
            self._drop_spare()

    def _take_spare(self, plan: _Plan) -> WaitingShell | None:
        spare = self._spare
        if not (spare and spare.plan == plan and spare.process.is_waiting):
            return None
        self._spare = None
        return spare

    def _give_up_head_start(self) -> None:
        if self._wants_spare:
            self._wants_spare = False
            self._sandboxes.head_starts.release_on_behalf_of(self)

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.process.stop()
            self._spare = None

    async def _plan(self, command: Command, permissions: Permissions) -> _Plan:
        if not self._furnished:
            await self._furnish()
        if permissions.confined and not self._backend:
            await self._open_backend()
        env = await self._shell_setup.variables(
            login=command.login, unattended=not command.pass_fds
        )
        shell = self._shell_setup.shell(command.shell, command.cwd, env)
        env = env | command.variables
        regions = layout(permissions) if permissions.confined else ()
        cwd = Path("/") if can_wait(shell) else command.cwd
        umask = self._shell_setup.settings.caller.umask
        return _Plan(permissions, regions, shell, env, cwd, command.tty, command.pass_fds, umask)

    async def _furnish(self) -> None:
        from triode.actors.patching import install_apply_patch

        self._folder.create()
        install_apply_patch(self._folder.bin)
        self._notes += await self._sandboxes.sweep(self._folder)
        self._furnished = True

    async def _open_backend(self) -> None:
        settings = self._shell_setup.settings
        choice = await self._sandboxes.choose(settings)
        self._backend = await choice.open(self._folder, settings.caller.env)
        if self._backend.listener:
            self._proxy = Proxy(self._backend.listener, settings.caller.env)
            start_contained(self._nursery, "The network proxy", self._proxy.serve)

    async def _start(self, plan: _Plan) -> WaitingShell:
        token = os.urandom(12).hex()
        with ExitStack() as theirs, ExitStack() as ours:
            output, their_output = OutputPipe.open(plan.tty)
            ours.callback(output.close)
            theirs.callback(os.close, their_output)
            their_script, script = os.pipe()
            ours.callback(os.close, script)
            theirs.callback(os.close, their_script)
            invocation = Invocation(
                argv=shell_arguments(plan.shell, their_script),
                env=self._confined_env(plan, token) if plan.permissions.confined else plan.env,
                cwd=plan.cwd,
                stdin=their_output if plan.tty else theirs.enter_context(open(os.devnull)).fileno(),
                output=their_output,
                passed=(their_script, *plan.pass_fds),
                tty=plan.tty,
                umask=plan.umask,
            )
            if plan.permissions.confined:
                assert self._backend
                tree = await self._backend.start(invocation, plan.permissions, plan.regions)
            else:
                tree = await self._sandboxes.supervisor_host.start(invocation)
            ours.pop_all()
        process = Process(tree, output, script, plan.tty)
        self._processes.add(process)
        process.at_end.append(partial(self._processes.remove, process))
        start_contained(self._nursery, "Running a command", process.supervise)
        if self._nursery.cancel_scope.cancel_called:  # The cage closed while this was starting.
            process.stop()
        return WaitingShell(plan, process, token)

    def _confined_env(self, plan: _Plan, token: str) -> dict[str, str]:
        assert self._backend
        env = plan.env | self._backend.variables | {"TRIODE_SANDBOX": plan.permissions.mode}
        if plan.permissions.open_network:
            return env
        url = self._proxy.url(token) if self._proxy else None
        return without_proxies(env) | (proxy_variables(url, plan.permissions.hosts) if url else {})

    def _attach(self, shell: WaitingShell, command: Command) -> None:
        """Tie a command to the guard and the proxy for as long as it runs."""
        process, permissions = shell.process, shell.plan.permissions
        # A command that is running may have planted something that this one would set off.
        process.warn(self._notes + self._guard.enforce())
        self._notes = []
        watched = self._guard.watch(permissions, nests=not self._backend or self._backend.nests)
        release = partial(self._guard.release, permissions, watched)
        process.at_end.append(lambda: process.warn(release()))
        if self._proxy:
            blocked = process.blocked_hosts
            route = ProxyRoute(permissions.hosts, command.ask_host, command.on_connection, blocked)
            self._proxy.add(shell.token, route)
            process.at_end.append(partial(self._proxy.remove, shell.token))

    def _stop(self) -> None:
        self._give_up_head_start()
        self._nursery.cancel_scope.cancel()
        for process in self._processes:
            process.stop()

    async def _clean_up(self) -> None:
        if self._backend:
            self._backend.close()
        await self._folder.remove()


@asynccontextmanager
async def open_sandbox(
    sandboxes: Sandboxes, caller: Caller, thread_id: str
) -> AsyncIterator[Sandbox]:
    """Costs nothing until it is used. On exit every process is dead and the temp folder is gone."""
    sandbox = None
    try:
        async with trio.open_nursery() as nursery:
            sandbox = Sandbox(sandboxes, caller, thread_id, nursery)
            try:
                yield sandbox
            finally:
                sandbox._stop()
    finally:
        if sandbox:
            await sandbox._clean_up()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TriodeError(f"The command could not be started: {error}.") from error
