"""A session's sandbox. It starts every command, and no command outlives it.

A command goes through these steps:

1. `Sandbox.permissions` says what it may read, write and reach (`permissions.py`).
2. A back end (bubblewrap, Landlock or Seatbelt) turns that into a layout: the mounts or rules that
   enforce it. A supervisor process (actors/supervisor) confines itself to that layout. Later
   commands reuse both (`pool.py`), and `prepare` makes them while the model is still writing.
   With full access there is no back end, but still a supervisor.
3. The supervisor starts a shell, which reads its script from a descriptor. The proxy is told
   which hosts this command may reach.
4. `Process` gives the output and the exit status. When the command ends, its remaining processes
   are killed, and its route through the proxy is removed.

Each process is watched by a task in the sandbox's own nursery, not in that of the tool call. This
lets a command go on as a background job. Leaving `open_sandbox` kills every process and then
deletes the session's folder, even under cancellation. The folder, the back end and the proxy are
each set up when first needed.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.sandbox.backends import NoSandbox, Sandboxes
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder, in_private_tmp
from triode.actors.sandbox.git import lfs_variables, with_committing
from triode.actors.sandbox.home import with_toolchains
from triode.actors.sandbox.network import Link, SessionNetwork
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.sandbox.pool import SupervisorPool
from triode.actors.sandbox.process import OutputPipe, Process
from triode.actors.sandbox.route import Ask, OnConnection, completed
from triode.actors.sandbox.supervisor import Invocation
from triode.actors.sandbox.tool_settings import ToolSettings, with_credentials_hidden
from triode.actors.supervisor.messages import JournalSpec, Network
from triode.actors.system.faults import start_contained
from triode.actors.system.files import located
from triode.actors.system.programs import default_shell
from triode.actors.system.project_root import worktree_variables
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.sandbox.environment import (
    command_environment,
    encoded_script,
    shell_arguments,
    withheld_variables,
)

# The next turn often comes this soon, and starting the supervisor host again costs 30 ms.
_HOST_IDLE_SECONDS = 5
_MAX_VARIANTS = 8  # Of a session's permissions: its commands' own, and those of hooks and grants.


class Command(Struct, frozen=True):
    """A shell script to run, and how to run it."""

    script: str
    cwd: Path
    tty: bool = False
    shell: str | None = None
    login: bool = True
    # Asked once for each host or port that is neither allowed nor denied. Else those are refused.
    ask: Ask | None = None
    on_connection: OnConnection | None = None
    # Descriptors that the script can use by number. A command with any is not the model's, so it
    # keeps the user's pager, editor and colours.
    pass_fds: tuple[int, ...] = ()
    # Added to the session's variables.
    variables: dict[str, str] = {}
    # Where the listener logs its writes. It must lie in `Permissions.journals`.
    journal: JournalSpec | None = None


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
        self._confined: dict[Hashable, tuple[dict[str, str], Permissions]] = {}

    async def for_toolchains(
        self, env: dict[str, str], permissions: Permissions, caches: Caches, version: int
    ) -> tuple[dict[str, str], Permissions]:
        """Moves the caches, and shows the toolchains that only the login profile names.

        `env` is a result of `variables`, and `version` that of the session's folder.
        """
        if (key := (id(env), permissions, version)) not in self._confined:
            moved = await trio.to_thread.run_sync(caches.variables, env, permissions)
            has_login = self.caller_env != self.settings.caller.env
            shown = with_toolchains(permissions, env) if has_login else permissions
            self._confined = dict([*self._confined.items()][-_MAX_VARIANTS:])
            self._confined[key] = env | moved, shown
        return self._confined[key]

    async def variables(self, *, login: bool, unattended: bool = True) -> dict[str, str]:
        if (login, unattended) not in self._cache:
            given, config = self.settings.caller.env, self.settings.config
            if login and config.allow_login_shell:
                given = self.caller_env = await self._sandboxes.login_environment(self.settings)
            env = command_environment(given, config, unattended=unattended)
            self.withheld |= {*withheld_variables(given, config)} - env.keys()
            env = worktree_variables(env, self.settings.caller.cwd, self.settings.caller.home)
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
        self._pool = SupervisorPool(sandboxes.supervisor_host, sandboxes.idle)
        self._roots: dict[Path, Path] = {}
        self._configured = False
        self._folder_ready = False
        self._caches: Caches | None = None
        self._tools = ToolSettings(self._folder)
        self._tools_read_for: object = None
        self._network: SessionNetwork | None = None
        self._processes: set[Process] = set()
        self._has_spare_slot = False
        self._prepared: Permissions | None = None
        self._setting_up = trio.Lock()

    @property
    def output_dir(self) -> Path:
        """Where output that is too long for the model is saved. Commands can read it."""
        self._folder.create()
        return self._folder.spill

    @property
    def variables(self) -> tuple[dict[str, str], set[str]]:
        """All that the user's environment holds, and the names that commands did not get."""
        withheld = self._shell_setup.withheld - self._tools.cleaned_variables.keys()
        return self._shell_setup.caller_env, withheld

    @property
    def credentials(self) -> list[str]:
        """Those that the proxy sends to registries. A server's error page could repeat one."""
        headers = filter(None, (each.authorization for each in self._tools.registries.all))
        return [header.split()[-1] for header in headers]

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
        found = permissions_for(settings, self._folder.temp, roots, self._thread_id)
        return with_committing(with_credentials_hidden(found, settings.caller.env))

    def prepare(self, permissions: Permissions) -> None:
        """Starts a supervisor in the background, and keeps idle ones until `end_turn`.

        `spare_slots` limits how many sessions do this at once. In the others, the first command
        starts its own supervisor.
        """
        self._pool.keeps_idle = True
        if permissions is self._prepared:
            return
        if not self._has_spare_slot:
            try:
                self._sandboxes.spare_slots.acquire_on_behalf_of_nowait(self)
            except trio.WouldBlock:
                return
        self._has_spare_slot, self._prepared = True, permissions
        start_contained(self._nursery, "Starting a sandbox", partial(self._prepare, permissions))
        if not self._folder_ready:  # The login profile is slow, so it runs beside the other set-up.
            log_in = partial(self._shell_setup.variables, login=True)
            start_contained(self._nursery, "Reading the login profile", log_in)

    def end_turn(self) -> None:
        """Closes the idle supervisors, since no command will come before the next turn."""
        self._stop_preparing()
        self._tools_read_for = None  # The user may change those settings before the next turn.
        if self._folder_ready:
            start_contained(self._nursery, "Stopping the supervisor host", self._stop_host_later)

    async def why_unavailable(self, permissions: Permissions) -> str | None:
        """Why no back end can confine a command here, with the fix. None if one can."""
        with _start_errors_explained():
            try:
                await self._set_up(permissions)
            except NoSandbox as error:
                return str(error)
        return None

    async def completed(self, grant: Grant, permissions: Permissions) -> Grant:
        """`grant`, with the registries and the private addresses that its hosts go with."""
        if not (self._network and (grant.hosts or grant.ports)):
            return grant
        await self._shell_setup.variables(login=True)
        await self._set_up(permissions)
        return await completed(grant, permissions.hosts, self._tools.registries)

    async def spawn(self, command: Command, permissions: Permissions) -> Process:
        """Starts a command. If this is cancelled or raises, nothing is left running."""
        if not os.path.isdir(in_private_tmp(command.cwd, permissions) or command.cwd):
            raise TriodeError(f"The folder {command.cwd} does not exist.")
        with _start_errors_explained(), ExitStack() as theirs, ExitStack() as ours:
            env = await self._shell_setup.variables(
                login=command.login, unattended=not command.pass_fds
            )
            await self._set_up(permissions)
            if permissions.confined and self._caches:
                env, permissions = await self._shell_setup.for_toolchains(
                    env, permissions, self._caches, self._folder.version
                )
            shell = self._shell_setup.shell(command.shell, command.cwd, env)
            script = encoded_script(command.script)
            await self._sandboxes.starting_slots.acquire()
            theirs.callback(self._sandboxes.starting_slots.release)
            output, their_output = OutputPipe.open(command.tty)
            ours.callback(output.close)
            theirs.callback(os.close, their_output)
            theirs.callback(os.close, their_script := _unnamed_file(script))
            if not command.tty:
                theirs.callback(os.close, no_input := os.open(os.devnull, os.O_RDONLY))
            fds = {0: their_output if command.tty else no_input, 1: their_output, 2: their_output}
            fds |= {fd: fd for fd in command.pass_fds}
            script_fd = next(fd for fd in count() if fd not in fds)
            env = env | {"PWD": str(command.cwd)} | command.variables
            link = None
            if permissions.confined and self._network:
                link = self._network.link(permissions, command.ask, command.on_connection)
                ours.callback(link.close)
            invocation = Invocation(
                argv=shell_arguments(shell, script_fd, env),
                env=self._environment(env, permissions, link),
                cwd=command.cwd,
                fds=fds | {script_fd: their_script},
                tty=command.tty,
                umask=self._shell_setup.settings.caller.umask,
                journal=command.journal,
                network=link.for_listener if link else Network(),
                on_listen=link.servers.add if link and link.servers else None,
            )
            supervisor = await self._pool.start(invocation, permissions)
            ours.pop_all()
        process = Process(supervisor, output, command.tty)
        self._processes.add(process)
        process.at_end.append(partial(self._pool.release, supervisor))
        process.at_end.append(partial(self._processes.remove, process))
        if not permissions.confined:
            process.notes += self._folder.missed_outside(command.script)
            process.at_end.append(self._folder.outdate)  # It may replace files under the overlays.
        if link:
            process.blocked_hosts, process.servers = link.route.blocked, link.servers
            process.at_end.append(link.close)
        start_contained(self._nursery, "Running a command", process.supervise)
        if self._nursery.cancel_scope.cancel_called:  # The sandbox closed in the meantime.
            process.stop()
        return process

    async def _prepare(self, permissions: Permissions) -> None:
        # The command that needs the sandbox will meet the same failure, and report it.
        with suppress(TriodeError, OSError):
            await self._set_up(permissions)
            await self._pool.prepare(permissions)

    async def _set_up(self, permissions: Permissions) -> None:
        if self._folder_ready and (self._is_current or not permissions.confined):
            return
        async with self._setting_up:
            if not self._folder_ready:
                from triode.actors.patching import install_apply_patch

                self._folder.create()
                install_apply_patch(self._folder.bin)
                await self._sandboxes.remove_abandoned(self._folder)
                self._folder_ready = True
            if not permissions.confined or self._is_current:
                return
            settings, env = self._shell_setup.settings, self._shell_setup.caller_env
            self._tools.read(env, permissions, settings.config.sandbox)
            if not self._network:
                open_backend = await self._sandboxes.choose(settings)
                self._caches = self._caches or Caches(self._folder, settings)
                backend = self._pool.backend = await open_backend(self._folder, self._caches)
                self._network = SessionNetwork(
                    backend, self._folder, self._tools, settings.caller.env, self._nursery
                )
            await self._network.configure(settings)
            self._tools_read_for = settings, env

    @property
    def _is_current(self) -> bool:
        """Whether the network is set up for today's settings and for the login profile."""
        return self._tools_read_for == (self._shell_setup.settings, self._shell_setup.caller_env)

    def _environment(
        self, env: dict[str, str], permissions: Permissions, link: Link | None
    ) -> dict[str, str]:
        if not link:
            return env
        assert self._pool.backend and self._network
        withheld, cleaned = self._shell_setup.withheld, self._tools.cleaned_variables
        env = env | {name: cleaned[name] for name in cleaned if name in env or name in withheld}
        env = env | {"TRIODE_SANDBOX": permissions.mode}
        env["TMUX_TMPDIR"] = str(self._folder.temp)  # tmux ignores TMPDIR.
        env |= lfs_variables(permissions, env)
        return self._network.environment(env, permissions, link)

    def _stop_preparing(self) -> None:
        if self._has_spare_slot:
            self._sandboxes.spare_slots.release_on_behalf_of(self)
        self._has_spare_slot, self._prepared = False, None
        self._pool.close_idle()

    async def _stop_host_later(self) -> None:
        await trio.sleep(_HOST_IDLE_SECONDS)
        await self._sandboxes.supervisor_host.stop_if_unused()

    def _stop(self) -> None:
        self._stop_preparing()
        self._nursery.cancel_scope.cancel()
        for process in self._processes:
            process.stop()

    async def _clean_up(self) -> None:
        if self._network:
            self._network.close()
        if self._pool.backend:
            self._pool.backend.close()
        await self._folder.remove()
        if self._caches:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._caches.close)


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


def _unnamed_file(content: bytes) -> int:
    if sys.platform == "linux":
        fd = os.memfd_create("script")
    else:
        fd, name = tempfile.mkstemp()
        os.unlink(name)
    os.pwrite(fd, content, 0)
    return fd


@contextmanager
def _start_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TriodeError(f"The command could not be started: {error}.") from error
