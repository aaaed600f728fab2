"""A session's sandbox. It starts every command, and no command outlives it.

A command goes through these steps:

1. `Sandbox.permissions` says what it may read, write and reach (`permissions.py`).
2. `spawn` works out a `_ShellSpec`: all that must be known before a shell can start.
3. A back end (bubblewrap, Landlock or Seatbelt) starts the shell under a supervisor process. With
   full access there is no back end, but still a supervisor (`supervisor.py`).
4. The shell waits for its script on a pipe. Before the script is sent, `ProtectedPaths` records
   what the kernel cannot protect, and the proxy learns which hosts the command may reach.
5. `Process` gives the output and the exit status. When the command ends, its remaining processes
   are killed, its proxy route is removed, and changes to protected paths are undone.

Step 3 is the slow one, and it does not depend on the script. So `prepare` starts a spare shell
while the model is still streaming. `spawn` uses the spare only if its spec equals the command's.
The spec includes the inodes of the mounted files, so a spare with outdated mounts is never used.

Each process is watched by a task in the sandbox's own nursery, not in that of the tool call. This
lets a command go on as a background job. Leaving `open_sandbox` kills every process and then
deletes the session's folder, even under cancellation. The folder, the back end and the proxy are
each set up when first needed.
"""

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

_GIT_UNPROTECTED_WARNING = (
    "Without a working bubblewrap, a command can change or delete .git, and undo cannot bring it "
    'back. `triode doctor` says what is missing; sandbox.backend = "landlock" accepts the risk.'
)


class Command(Struct, frozen=True):
    """A shell script to run, and how to run it."""

    script: str
    cwd: Path
    tty: bool = False
    shell: str | None = None
    login: bool = True
    # Asked once for each host that is on neither list. Without it, such hosts are refused.
    ask_host: AskHost | None = None
    on_connection: OnConnection | None = None
    # Descriptors that the script can use by number. A command with any is not the model's, so it
    # keeps the user's pager, editor and colours.
    pass_fds: tuple[int, ...] = ()
    # Added to the session's variables.
    variables: dict[str, str] = {}


class _ShellSpec(Struct, frozen=True):
    """All that is fixed when a shell starts. It can run any command with an equal spec."""

    permissions: Permissions
    regions: tuple[Region, ...]
    shell: str
    env: dict[str, str]
    cwd: Path
    tty: bool
    pass_fds: tuple[int, ...]
    umask: int | None


class WaitingShell(Struct, frozen=True):
    """A started shell that has no script yet. The proxy knows it by `token`."""

    spec: _ShellSpec
    process: Process
    token: str


class _ShellSetup:
    """The shell and the variables of a session's commands, cached until the settings change."""

    def __init__(
        self, sandboxes: Sandboxes, settings: Settings, folder: SessionFolder, thread_id: str
    ) -> None:
        self.settings = settings
        self.caller_env = settings.caller.env  # The login profile adds to it.
        self.withheld: set[str] = set()
        self._sandboxes = sandboxes
        self._bin = folder.bin
        self._own = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(folder.temp))
        # Zsh puts its here-documents under TMPPREFIX.
        self._own |= {"TMPPREFIX": f"{folder.temp}/zsh", "TRIODE_THREAD_ID": thread_id}
        self._cache: dict[tuple[bool, bool], dict[str, str]] = {}

    async def variables(self, *, login: bool, unattended: bool = True) -> dict[str, str]:
        if (login, unattended) not in self._cache:
            given, config = self.settings.caller.env, self.settings.config
            if login and config.allow_login_shell:
                given = self.caller_env = await self._sandboxes.login_environment(self.settings)
            env = command_environment(given, config, unattended=unattended)
            self.withheld |= {*withheld_variables(given, config)} - env.keys()
            path = f"{self._bin}:{env.get('PATH', os.defpath)}"
            self._cache[login, unattended] = env | self._own | {"PATH": path}
        return self._cache[login, unattended]

    def shell(self, name: str | None, cwd: Path, env: dict[str, str]) -> str:
        if not name:
            return self._default_shell
        if not (found := shutil.which(str(cwd / name) if "/" in name else name, path=env["PATH"])):
            raise TriodeError(f"There is no shell named {name}.")
        return found

    @cached_property
    def _default_shell(self) -> str:
        return default_shell(self.settings)


class Sandbox:
    """Starts one session's commands, and owns their processes and the session's temp folder.

    Get one from `open_sandbox`, and call `configure` before the first command.
    """

    _shell_setup: _ShellSetup

    def __init__(
        self, sandboxes: Sandboxes, caller: Caller, thread_id: str, nursery: trio.Nursery
    ) -> None:
        self._sandboxes = sandboxes
        self._thread_id = thread_id
        self._nursery = nursery
        self._folder = SessionFolder.new(caller.env)
        self._protected_paths = ProtectedPaths(self._folder.protected_record)
        self._roots: dict[Path, Path] = {}
        self._configured = False
        self._folder_ready = False
        self._backend: Backend | None = None
        self._proxy: Proxy | None = None
        self._processes: set[Process] = set()
        self._spare: WaitingShell | None = None
        self._wants_spare = False
        self._starting = trio.Lock()
        self._notes: list[str] = []

    @property
    def output_dir(self) -> Path:
        """Where output that is too long for the model is saved. Commands can read it."""
        self._folder.create()
        return self._folder.spill

    @property
    def variables(self) -> tuple[dict[str, str], set[str]]:
        """All that the user's environment holds, and the names that commands did not get."""
        return self._shell_setup.caller_env, self._shell_setup.withheld

    def configure(self, settings: Settings) -> None:
        """Later commands take their shell and variables from these settings."""
        if not (self._configured and settings == self._shell_setup.settings):
            self._shell_setup = _ShellSetup(
                self._sandboxes, settings, self._folder, self._thread_id
            )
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
        """Start a spare shell in the background, for the next command to use."""
        if not self._wants_spare:
            try:
                self._sandboxes.spare_slots.acquire_on_behalf_of_nowait(self)
            except trio.WouldBlock:
                return
        self._wants_spare = True
        start_contained(self._nursery, "Starting a sandbox", partial(self._prepare, permissions))
        if not self._folder_ready:  # The login profile is slow, so it runs beside the other set-up.
            log_in = partial(self._shell_setup.variables, login=True)
            start_contained(self._nursery, "Reading the login profile", log_in)

    def end_turn(self) -> None:
        """Stop the spare shell, since no command will come before the next turn."""
        self._release_spare_slot()
        self._drop_spare()
        self._protected_paths.discard_record()

    def caveats(self, permissions: Permissions) -> list[str]:
        """Warnings about a weaker back end that the user did not choose."""
        chosen = self._shell_setup.settings.config.sandbox.backend != "auto"
        if chosen or not permissions.confined or not self._backend or self._backend.nests_read_only:
            return []
        exposed = any(permissions.can_write(folder.parent) for folder in permissions.git_folders)
        return [_GIT_UNPROTECTED_WARNING] if exposed else []

    def accept_changes(self, paths: list[Path]) -> None:
        """Keep changes that triode made with approval, though a command was running."""
        self._protected_paths.accept(paths)

    async def start_ahead(self, command: Command, permissions: Permissions) -> WaitingShell:
        """A shell for a later `spawn`, which uses it if it still fits. The caller stops it."""
        async with self._starting:
            return await self._start(await self._spec_for(command, permissions))

    async def spawn(
        self, command: Command, permissions: Permissions, ahead: WaitingShell | None = None
    ) -> Process:
        """Start a command. If this is cancelled or raises, nothing is left running."""
        if not os.path.isdir(command.cwd):
            raise TriodeError(f"The folder {command.cwd} does not exist.")
        with _start_errors_explained():
            async with self._starting:
                spec = await self._spec_for(command, permissions)
                message = script_message(spec.shell, command.script, command.cwd)
                if ahead and not (ahead.spec == spec and ahead.process.is_waiting):
                    ahead.process.stop()
                    ahead = None
                shell = ahead or self._take_spare(spec) or await self._start(spec)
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
                spec = await self._spec_for(Command("", permissions.workspace), permissions)
                if self._wants_spare and can_wait(spec.shell):
                    spare = self._take_spare(spec)
                    self._drop_spare()
                    self._spare = spare or await self._start(spec)
        if not self._wants_spare:
            self._drop_spare()

    def _take_spare(self, spec: _ShellSpec) -> WaitingShell | None:
        spare = self._spare
        if not (spare and spare.spec == spec and spare.process.is_waiting):
            return None
        self._spare = None
        return spare

    def _release_spare_slot(self) -> None:
        if self._wants_spare:
            self._wants_spare = False
            self._sandboxes.spare_slots.release_on_behalf_of(self)

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.process.stop()
            self._spare = None

    async def _spec_for(self, command: Command, permissions: Permissions) -> _ShellSpec:
        if not self._folder_ready:
            await self._set_up_folder()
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
        return _ShellSpec(
            permissions, regions, shell, env, cwd, command.tty, command.pass_fds, umask
        )

    async def _set_up_folder(self) -> None:
        from triode.actors.patching import install_apply_patch

        self._folder.create()
        install_apply_patch(self._folder.bin)
        self._notes += await self._sandboxes.recover_crashed(self._folder)
        self._folder_ready = True

    async def _open_backend(self) -> None:
        settings = self._shell_setup.settings
        choice = await self._sandboxes.choose(settings)
        self._backend = await choice.open(self._folder, settings.caller.env)
        if self._backend.listener:
            self._proxy = Proxy(self._backend.listener, settings.caller.env)
            start_contained(self._nursery, "The network proxy", self._proxy.serve)

    async def _start(self, spec: _ShellSpec) -> WaitingShell:
        token = os.urandom(12).hex()
        with ExitStack() as theirs, ExitStack() as ours:
            output, their_output = OutputPipe.open(spec.tty)
            ours.callback(output.close)
            theirs.callback(os.close, their_output)
            their_script, script = os.pipe()
            ours.callback(os.close, script)
            theirs.callback(os.close, their_script)
            invocation = Invocation(
                argv=shell_arguments(spec.shell, their_script),
                env=self._confined_env(spec, token) if spec.permissions.confined else spec.env,
                cwd=spec.cwd,
                stdin=their_output if spec.tty else theirs.enter_context(open(os.devnull)).fileno(),
                output=their_output,
                passed=(their_script, *spec.pass_fds),
                tty=spec.tty,
                umask=spec.umask,
            )
            if spec.permissions.confined:
                assert self._backend
                tree = await self._backend.start(invocation, spec.permissions, spec.regions)
            else:
                tree = await self._sandboxes.supervisor_host.start(invocation)
            ours.pop_all()
        process = Process(tree, output, script, spec.tty)
        self._processes.add(process)
        process.at_end.append(partial(self._processes.remove, process))
        start_contained(self._nursery, "Running a command", process.supervise)
        if self._nursery.cancel_scope.cancel_called:  # The sandbox closed in the meantime.
            process.stop()
        return WaitingShell(spec, process, token)

    def _confined_env(self, spec: _ShellSpec, token: str) -> dict[str, str]:
        assert self._backend
        env = spec.env | self._backend.variables | {"TRIODE_SANDBOX": spec.permissions.mode}
        if spec.permissions.open_network:
            return env
        url = self._proxy.url(token) if self._proxy else None
        return without_proxies(env) | (proxy_variables(url, spec.permissions.hosts) if url else {})

    def _attach(self, shell: WaitingShell, command: Command) -> None:
        """Enforce protected paths and route the network for as long as a command runs."""
        process, permissions = shell.process, shell.spec.permissions
        # A running command may have written, say, a git hook that this command would execute.
        process.warn(self._notes + self._protected_paths.enforce())
        self._notes = []
        watched = self._protected_paths.watch(
            permissions, nests_read_only=not self._backend or self._backend.nests_read_only
        )
        release = partial(self._protected_paths.release, permissions, watched)
        process.at_end.append(lambda: process.warn(release()))
        if self._proxy:
            blocked = process.blocked_hosts
            route = ProxyRoute(permissions.hosts, command.ask_host, command.on_connection, blocked)
            self._proxy.add(shell.token, route)
            process.at_end.append(partial(self._proxy.remove, shell.token))

    def _stop(self) -> None:
        self._release_spare_slot()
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
def _start_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TriodeError(f"The command could not be started: {error}.") from error
