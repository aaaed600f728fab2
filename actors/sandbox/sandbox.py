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

With `sandbox.image`, commands have a container image as their root (`images.py`). A sandbox can
also join another, its owner, whose image, temp folders and network it then uses. It keeps its own
permissions and processes. Sub-agents in an image do so, and so do the phases of a batch's run.
"""

import os
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from triode.actors.sandbox.backends import NoSandbox, Sandboxes
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder, in_private_tmp
from triode.actors.sandbox.git import lfs_variables, with_committing
from triode.actors.sandbox.network import Link, SessionNetwork
from triode.actors.sandbox.permissions import permissions_for, with_image
from triode.actors.sandbox.pool import SupervisorPool
from triode.actors.sandbox.process import OutputPipe, Process
from triode.actors.sandbox.route import Ask, OnConnection, completed
from triode.actors.sandbox.shell_setup import ShellSetup
from triode.actors.sandbox.supervisor import Invocation, find_program
from triode.actors.sandbox.tool_settings import ToolSettings, with_credentials_hidden
from triode.actors.supervisor.linux import memory_file
from triode.actors.supervisor.messages import JournalSpec, Network
from triode.actors.system.faults import start_contained
from triode.actors.system.files import located
from triode.actors.system.programs import default_shell
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.sandbox.environment import (
    encoded_script,
    shell_arguments,
    with_exports,
)

if TYPE_CHECKING:
    from triode.actors.sandbox.images import Image

# The next turn often comes this soon, and starting the supervisor host again costs 30 ms.
_HOST_IDLE_SECONDS = 5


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
    # Windows has neither such descriptors nor `exec`. There `streams` replace the standard streams
    # of those numbers, and `argv` is a program that runs in place of the script.
    streams: dict[int, int] = {}
    argv: tuple[str, ...] = ()
    # Changes to the session's variables. None unsets.
    variables: Mapping[str, str | None] = {}
    # Where the listener logs its writes. It must lie in `Permissions.journals`.
    journal: JournalSpec | None = None
    keeps_services: bool = False  # What it leaves running goes on until the sandbox closes.


class Sandbox:
    """Starts one session's commands, and owns their processes and the session's temp folder.

    Get one from `open_sandbox`, and call `configure` before the first command.
    """

    _shell_setup: ShellSetup

    def __init__(
        self,
        sandboxes: Sandboxes,
        caller: Caller,
        thread_id: str,
        nursery: trio.Nursery,
        owner: "Sandbox | None" = None,
    ) -> None:
        # Changes to the variables of all commands, also in the sandboxes that join. None unsets.
        self.exports: dict[str, str | None] = {}
        self._owner: Sandbox = owner or self
        self._image: Image | None = None
        self._image_name: str | None = None
        self._held = ExitStack()
        self._top: Path | None = None
        self._sandboxes = sandboxes
        self._thread_id = thread_id
        self._nursery = nursery
        self._folder: SessionFolder = owner._folder if owner else SessionFolder.new(caller.env)
        self._pool = SupervisorPool(sandboxes.supervisor_host, sandboxes.idle)
        self._roots: dict[Path, Path] = {}
        self._configured = False
        self._folder_ready = False
        self._caches: Caches | None = None
        self._tools: ToolSettings = owner._tools if owner else ToolSettings(self._folder)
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
    def folder(self) -> SessionFolder:
        return self._folder

    @property
    def owner_for_subagents(self) -> "Sandbox | None":
        """Without an image or an owner, a sub-agent needs nothing of its parent's sandbox."""
        return self._owner if self._image or self._owner is not self else None

    @contextmanager
    def shared(self, folder: Path) -> Iterator[None]:
        """Has every sandbox that is opened in `folder` join this one.

        `sandbox.workdir` is then the alias of that folder.
        """
        self._sandboxes.shared[folder], self._top = self, folder
        try:
            yield
        finally:
            del self._sandboxes.shared[folder]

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
            self._shell_setup = ShellSetup(self._sandboxes, settings, self._folder, self._thread_id)
        self._configured = True

    def permissions(self, settings: Settings) -> Permissions:
        cwd, home = settings.caller.cwd, settings.caller.user_home
        # Each root is resolved once, or a command could widen it by swapping in a link.
        roots = [
            self._roots.setdefault(cwd / root, located(root, cwd, home))
            for root in settings.config.sandbox_workspace_write.writable_roots
        ]
        found = permissions_for(settings, self._folder.temp, roots, self._thread_id)
        found = with_committing(with_credentials_hidden(found, settings.caller.env))
        owners = self._owners_settings(settings)
        return with_image(
            found, settings, owners.config.sandbox, self._owner._top or owners.caller.cwd
        )

    async def image(self, settings: Settings) -> "Image | None":
        """The image that commands run in. The first call may have to pull or build it."""
        owner, settings = self._owner, self._owners_settings(settings)
        if (name := settings.config.sandbox.image) == owner._image_name:
            return owner._image
        if not name or owner._image or owner._network:
            raise TriodeError("A thread cannot change its sandbox.image. Start a new one.")
        owner._image = await self._sandboxes.image(name, settings, owner._held)
        owner._image_name = name
        return owner._image

    async def shell(self, settings: Settings) -> str:
        """The one that runs the model's commands."""
        return image.shell if (image := await self.image(settings)) else default_shell(settings)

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
        # The login profile is slow, so it runs beside the other set-up.
        if not (self._folder_ready or permissions.in_image):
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
        is_known = command.cwd == self._folder.temp or permissions.is_in_image(command.cwd)
        if not (is_known or os.path.isdir(in_private_tmp(command.cwd, permissions) or command.cwd)):
            raise TriodeError(f"The folder {command.cwd} does not exist.")
        with _start_errors_explained(), ExitStack() as theirs, ExitStack() as ours:
            shell, env, permissions = await self._shell_for(command, permissions)
            cwd = permissions.shown_path(command.cwd)
            script = encoded_script(command.script)
            await self._sandboxes.starting_slots.acquire()
            theirs.callback(self._sandboxes.starting_slots.release)
            output, their_output = OutputPipe.open(command.tty)
            ours.callback(output.close)
            theirs.callback(os.close, their_output)
            if not command.tty:
                theirs.callback(os.close, no_input := os.open(os.devnull, os.O_RDONLY))
            fds = {0: their_output if command.tty else no_input, 1: their_output, 2: their_output}
            changed = {**env, "PWD": str(cwd), **command.variables}
            env = {name: value for name, value in changed.items() if value is not None}
            if sys.platform == "win32":
                argv, env = _on_windows(command, shell, env)
                fds |= command.streams
                if command.tty:
                    fds[0] = output.open_input()
                    theirs.callback(os.close, fds[0])
            else:
                fds |= {fd: fd for fd in command.pass_fds}
                script_fd = next(fd for fd in count() if fd not in fds)
                fds[script_fd] = _unnamed_file(script)
                theirs.callback(os.close, fds[script_fd])
                argv = shell_arguments(shell, script_fd, env)
            link = None
            if permissions.confined and self._network:
                link = self._network.link(permissions, command.ask, command.on_connection)
                ours.callback(link.close)
            invocation = Invocation(
                argv=argv,
                env=self._environment(env, permissions, link),
                cwd=cwd,
                fds=fds,
                tty=command.tty,
                umask=self._shell_setup.settings.caller.umask,
                journal=command.journal,
                network=link.for_listener if link else Network(),
                on_listen=link.servers.add if link and link.servers else None,
                on_start=link.tree.begin if link and link.tree else None,
            )
            supervisor = await self._pool.start(invocation, permissions)
            ours.pop_all()
        process = Process(supervisor, output, command.tty, command.keeps_services)
        self._processes.add(process)
        process.at_end.append(partial(self._pool.release, supervisor))
        process.at_end.append(partial(self._processes.remove, process))
        if not permissions.confined:
            process.notes += self._folder.missed_outside(command.script)
            process.at_end.append(self._folder.outdate)  # It may replace files under the overlays.
        if link:
            process.blocked_hosts, process.servers = link.route.blocked, link.servers
            process.at_end.append(link.close)
            if link.tree:
                watch = partial(link.tree.watch, process)
                start_contained(self._nursery, "Watching a command", watch)
        start_contained(self._nursery, "Running a command", process.supervise)
        if self._nursery.cancel_scope.cancel_called:  # The sandbox closed in the meantime.
            process.stop()
        return process

    async def _shell_for(
        self, command: Command, permissions: Permissions
    ) -> tuple[str, dict[str, str], Permissions]:
        """Sets the sandbox up. Returns the shell, its variables, and what these need to read."""
        setup, unattended = self._shell_setup, not (command.pass_fds or command.streams)
        image, exports = await self.image(setup.settings), self._owner.exports
        if image and permissions.in_image:
            await self._set_up(permissions)
            env = with_exports(setup.variables_in(image, unattended=unattended), exports)
            return (command.shell and image.program(command.shell)) or image.shell, env, permissions
        env = await setup.variables(login=command.login, unattended=unattended)
        await self._set_up(permissions)
        if permissions.confined and self._caches:
            version = self._folder.version
            env, permissions = await setup.for_toolchains(env, permissions, self._caches, version)
        shell = setup.shell(command.shell, command.cwd, env)
        return shell, env if image else with_exports(env, exports), permissions

    def _owners_settings(self, settings: Settings) -> Settings:
        return settings if self._owner is self else self._owner._shell_setup.settings

    async def _prepare(self, permissions: Permissions) -> None:
        # The command that needs the sandbox will meet the same failure, and report it.
        with suppress(TriodeError, OSError):
            await self._set_up(permissions)
            await self._pool.prepare(permissions)

    async def _set_up(self, permissions: Permissions) -> None:
        if (owner := self._owner) is not self:
            if owner._nursery.cancel_scope.cancel_called:
                raise TriodeError("The environment of this thread has been closed.")
            await owner._set_up(permissions)
            self._caches, self._network = owner._caches, owner._network
            self._pool.backend, self._folder_ready = owner._pool.backend, True
            return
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
                image = await self.image(settings)
                open_backend = await self._sandboxes.choose(settings, image.root if image else None)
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
        if self._owner is not self:
            return
        self._held.close()
        if self._network:
            self._network.close()
        if self._pool.backend and sys.platform == "win32":  # It restores the ACLs of whole trees.
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._pool.backend.close)
        elif self._pool.backend:
            self._pool.backend.close()
        await self._folder.remove()
        self._sandboxes.note_closed(self._folder)
        if self._caches:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._caches.close)


@asynccontextmanager
async def open_sandbox(
    sandboxes: Sandboxes, caller: Caller, thread_id: str, owner: Sandbox | None = None
) -> AsyncIterator[Sandbox]:
    """Costs nothing until it is used. On exit every process is dead and the temp folder is gone."""
    if sandboxes.shared and not owner:
        owner = next(
            filter(None, map(sandboxes.shared.get, (caller.cwd, *caller.cwd.parents))), None
        )
    sandbox = None
    try:
        async with trio.open_nursery() as nursery:
            sandbox = Sandbox(sandboxes, caller, thread_id, nursery, owner)
            try:
                yield sandbox
            finally:
                sandbox._stop()
    finally:
        if sandbox:
            await sandbox._clean_up()


def _on_windows(
    command: Command, shell: str, env: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The arguments and the variables."""
    from triode.pipeline.sandbox.windows_shells import shell_command

    if command.argv:
        return [find_program(command.argv[0], env, command.cwd), *command.argv[1:]], env
    argv, added = shell_command(shell, command.script, command.tty)
    return argv, env | added


def _unnamed_file(content: bytes) -> int:
    if sys.platform == "linux":
        fd = memory_file(b"script")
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
