"""Where one run takes place: its copy, and a sandbox that lasts for all of its phases.

The scripts run in that sandbox. If the task has an environment of its own, the run's thread joins
it, and so has the image, the exported variables and the services that `setup` left.
"""

import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.batch import files
from triode.actors.batch.answers import aimed_at_copy, paths_named
from triode.actors.batch.checkouts import WorkingCopies, WorkingCopy, copy_tree
from triode.actors.batch.setups import Setups, SetupSlot
from triode.actors.config.load import load_settings
from triode.actors.patching.files import File, read_entry
from triode.actors.sandbox import Command, Process, Sandbox, Sandboxes, open_sandbox
from triode.actors.sandbox.denials import denial_of
from triode.actors.sandbox.grants import granting
from triode.actors.system.files import resolved
from triode.actors.system.trees import remove_tree, walk
from triode.pipeline.batch import harbor, swebench
from triode.pipeline.batch.harbor import REWARD_FILES, Harbor, SeparateVerifier
from triode.pipeline.batch.runs import BatchOptions, Phase, Run
from triode.pipeline.batch.swebench import SweBench
from triode.pipeline.batch.tasks import Task
from triode.pipeline.batch.verdict import Verdict
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.hosts import Hosts
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.output import HeadAndTail
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.commands import TIMED_OUT, CommandResult
from triode.pipeline.protocol.overrides import with_overrides

if TYPE_CHECKING:
    from triode.actors.sandbox.images import Image

_LOG_BYTES = 2**16
_DEFAULT_WORKDIR = "/workspace"
_UNUSED_WORKDIR = "/.triode-workspace"  # No path of the image is then protected as a workspace's.
_NETWORK, _ROOTS = (
    f"sandbox_workspace_write.{key}" for key in ("network_access", "writable_roots")
)
_PRIVATE_RANGES = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
_OF_THE_SHELL = {"PWD", "OLDPWD", "SHLVL", "_"}
# It notes the variables before and after the script, which may exit early or set its own trap.
_NOTING_EXPORTS = (
    '_triode_env=$(command -v env); "$_triode_env" -0 > {before}; '
    '_triode_note() {{ "$_triode_env" -0 > {after}; }}; '
    "trap '{{ _triode_note; }} 2>/dev/null' EXIT; eval {script}; "
    '{{ _triode_status=$?; set +x; }} 2>/dev/null; _triode_note; exit "$_triode_status"'
)


class Environments(Struct, frozen=True):
    """Makes the environments of one worker's runs."""

    caller: Caller
    options: BatchOptions
    sandboxes: Sandboxes  # Those of the server that runs the threads.
    copies: WorkingCopies
    setups: Setups
    configured: Callable[[str | None], Settings]  # The batch's settings, under a profile.
    settings_for: Callable[[Run, WorkingCopy], dict[str, Any]]  # Always includes `max_time`.
    # Adds to settings, and spares the paths that it is given.
    hiding_answers: Callable[[Run, dict[str, Any], set[Path]], dict[str, Any]]

    @asynccontextmanager
    async def open(self, run: Run) -> AsyncIterator["Environment"]:
        task, settings = run.task, self.configured(run.settings.get("profile"))
        if isinstance(task.grading_rules, Harbor):
            task.grading_rules.require_support()
        name = task.image or settings.config.sandbox.image
        with ExitStack() as held, ungrouped():
            image = await self.sandboxes.image(name, settings, held) if name else None
            workdir = await self._workdir(task, image, settings)
            in_image = image.locate(workdir) if image and workdir else None
            async with (
                self.setups.slot_for(run) as slot,
                self.copies.open(run.source, in_image, slot.saved_copy) as copy,
                open_sandbox(self.sandboxes, replace(self.caller, cwd=copy.cwd), "") as sandbox,
                trio.open_nursery() as readers,
            ):
                environment = Environment(self, run, copy, sandbox, slot, readers)
                await environment.start(image, workdir)
                is_shared = task.has_environment or workdir or sandbox.exports
                with sandbox.shared(copy.root) if is_shared else nullcontext():
                    yield environment
                readers.cancel_scope.cancel()

    async def _workdir(self, task: Task, image: "Image | None", settings: Settings) -> str | None:
        """Where commands find the copy. Much that `setup` makes is valid only at its own path."""
        if image:
            own = task.cwd if task.cwd and task.cwd.startswith("/") else None
            found = image.locate(own or settings.config.sandbox.workdir or image.workdir)
            return _DEFAULT_WORKDIR if found == image.root else f"/{found.relative_to(image.root)}"
        is_confined = settings.config.sandbox_mode != "danger-full-access"
        if task.setup and is_confined and await self.sandboxes.has_mounts(settings):
            return str(self.caller.home.resolve() / "batch" / "repo")
        return None


class Environment:
    """A fresh copy, with all that its `setup` leaves for the turn and the check."""

    def __init__(
        self,
        maker: Environments,
        run: Run,
        copy: WorkingCopy,
        sandbox: Sandbox,
        slot: SetupSlot,
        readers: trio.Nursery,
    ) -> None:
        self.copy = copy
        self.image: str | None = None  # Its digest.
        self._maker = maker
        self._overrides = maker.settings_for(run, copy)
        self._run = run
        self._rules = run.task.grading_rules
        self._sandbox = sandbox
        self._slot = slot
        self._readers = readers
        self._shell = maker.options.shell
        self._workdir: str | None = None
        self._image_workdir = ""
        self._saved_setup: CommandResult | None = None

    async def start(self, image: "Image | None", workdir: str | None) -> None:
        self._workdir = workdir
        if image:
            self.image, self._shell = image.digest, (image.shell, *self._shell[1:])
            self._image_workdir = image.workdir
        if not os.path.lexists(self.copy.root / ".git"):  # No folder above it is its project.
            self._overrides["project_root_markers"] = []
        if self._run.task.grade == "state":  # Committing may be a part of the task.
            roots = self._overrides.get(
                _ROOTS, self._settings({}).config.sandbox_workspace_write.writable_roots
            )
            self._overrides[_ROOTS] = [*roots, str(self.copy.root / ".git")]
        self._sandbox.configure(self._settings({}))
        if not image:
            root, env = self.copy.root, self._maker.caller.env
            self._sandbox.exports |= aimed_at_copy(
                self._run.source, env, root, workdir or str(root)
            )
        self._sandbox.exports |= self._run.task.env or {}
        self._saved_setup = await self._slot.restore(self._sandbox)

    def settings(self) -> dict[str, Any]:
        """The config of the thread, which starts after `setup`."""
        hosts = self._rules.agent_hosts if isinstance(self._rules, Harbor) else None
        return self._overrides | self._network(False, hosts)

    async def run(self, phase: Phase, script: str) -> CommandResult:
        if phase == "setup":
            return self._saved_setup or await self._set_up(script)
        if isinstance(self._rules, Harbor):
            script = self._with_harbor_files(phase, script)
        ended = await self._execute(phase, script)
        return replace(ended.result, denial=ended.denial(ended.result.exit_code))

    async def run_published_check(self, script: str) -> tuple[CommandResult, Verdict | str]:
        """For a task with `grading_rules`. Returns also their verdict, or why there is none."""
        if isinstance(self._rules, Harbor) and self._rules.verifier:
            return await self._check_apart(self._rules, self._rules.verifier, script)
        (results := self._scratch("results", self._sandbox.folder.temp)).mkdir()
        if isinstance(rules := self._rules, SweBench):
            (file := self._scratch("eval.sh", self._sandbox.output_dir)).write_text(rules.script)
            script = (
                f"{shlex.join([self._shell[0], str(file)])} > {shlex.quote(str(results))}/log 2>&1"
            )
        else:
            verifier = self._with_harbor_files("check", f"set +e; (\n{script}\n)")
            rewards = " ".join(f"/logs/verifier/{name}" for name in REWARD_FILES)
            script = (
                f"mkdir -p /logs/verifier; rm -f {rewards}; {verifier}; status=$?; "
                f"cp {rewards} {shlex.quote(str(results))} 2>/dev/null; exit $status"
            )
        ended = await self._execute("check", script)
        log = (_read(results / "log") or b"").decode(errors="replace")
        ended.output.add(log.encode())
        try:
            if ended.result.exit_code == TIMED_OUT:
                verdict = Verdict(False, 0, {})
            elif isinstance(rules, SweBench):
                verdict = await trio.to_thread.run_sync(swebench.grade, rules, log)
            else:
                verdict = harbor.grade({name: _read(results / name) for name in REWARD_FILES})
        except TriodeError as error:
            return replace(ended.result, denial=ended.denial(1)), str(error)
        return replace(ended.result, denial=ended.denial(int(not verdict.passed))), verdict

    async def _check_apart(
        self, rules: Harbor, verifier: SeparateVerifier, script: str
    ) -> tuple[CommandResult, Verdict | str]:
        (saved := self._scratch("artifacts", self._sandbox.folder.temp)).mkdir()
        await self._execute("check", verifier.saving_artifacts(str(saved)))
        task = replace(
            self._run.task,
            image=verifier.image or self._run.task.image,
            cwd=_UNUSED_WORKDIR,
            setup=verifier.setup,
            grading_rules=replace(rules, verifier=None, has_tests_in_image=bool(verifier.image)),
        )
        async with self._maker.open(replace(self._run, task=task)) as apart:
            if (ended := await apart.run("setup", verifier.setup)).exit_code:
                return ended, "the verifier's environment could not be set up; see commands.log"
            await copy_tree(saved, given := apart._scratch("artifacts", apart._sandbox.output_dir))
            _remove_links_out(given)
            workdir = shlex.quote(verifier.workdir or apart._image_workdir or "/")
            placing = verifier.placing_artifacts(str(given))
            return await apart.run_published_check(
                f"{placing}\nmkdir -p {workdir}; cd {workdir}\n{script}"
            )

    async def _set_up(self, script: str) -> CommandResult:
        self._sandbox.folder.create()
        notes = [self._scratch("variables", self._sandbox.folder.temp) for _ in range(2)]
        before, after = (shlex.quote(str(note)) for note in notes)
        noting = _NOTING_EXPORTS.format(before=before, after=after, script=shlex.quote(script))
        if sys.platform == "win32":
            from triode.pipeline.sandbox.windows_shells import noting_exports

            noting = noting_exports(await self._sandbox.shell(self._settings({})), script, *notes)
        ended = await self._execute("setup", noting)
        if not ended.result.exit_code:
            self._sandbox.exports |= self._exports(*map(_read, notes))
            for note in notes:
                remove_tree(note)
            if ended.process.returncode is not None:
                moves = self._workdir is None
                await self._slot.save(self._sandbox, self.copy.root, ended.result, moves)
        self._slot.settled.set()
        return ended.result

    def _exports(self, before: bytes | None, after: bytes | None) -> dict[str, str | None]:
        if not (before and after):  # The script ended with `exec`.
            return {}
        old, new = (
            dict(entry.partition("=")[::2] for entry in os.fsdecode(each).split("\0"))
            for each in (before, after)
        )
        names = (old.keys() | new.keys()) - _OF_THE_SHELL
        changed = {name: new.get(name) for name in names if old.get(name) != new.get(name)}
        if path := changed.get("PATH"):  # Each session adds its own.
            own = str(self._sandbox.folder.bin)
            changed["PATH"] = os.pathsep.join(
                each for each in path.split(os.pathsep) if each != own
            )
        return changed

    async def _execute(self, phase: Phase, script: str) -> "_Ended":
        task, permissions = self._run.task, self._permissions(phase)
        limit = {"setup": task.max_setup_time, "check": task.max_check_time}.get(phase)
        if sys.platform == "win32":
            from triode.pipeline.sandbox.windows_shells import ending_at_failure

            script = ending_at_failure(await self._sandbox.shell(self._settings({})), script)
        else:
            script = f"exec {shlex.join([*self._shell, '-c', script])}"
        command = Command(script, self.copy.cwd, login=False, keeps_services=phase != "check")
        process = await self._sandbox.spawn(command, permissions)
        ended = _Ended(process, command.cwd, permissions)
        self._readers.start_soon(ended.read)
        with trio.move_on_after(limit or self._overrides["max_time"]):
            ended.status = await process.wait_for_shell()
        if ended.status is None:
            await process.aclose()
        if process.returncode is not None:
            await ended.was_read.wait()
        return ended

    def _permissions(self, phase: Phase) -> Permissions:
        """A published check installs what it needs, so it has the network that `setup` has."""
        hosts = None
        if isinstance(self._rules, Harbor):
            hosts = self._rules.verifier_hosts if phase == "check" else self._rules.agent_hosts
        installs = phase == "setup" or (phase == "check" and self._rules is not None)
        network = self._network(installs and self._maker.options.setup_has_network, hosts)
        settings = self._overrides | network
        if phase == "check":  # It runs the model's code.
            variables = {name: value for name, value in self._sandbox.exports.items() if value}
            needed = paths_named(self._run.task.check or "", variables, self._maker.caller)
            settings = self._maker.hiding_answers(self._run, settings, needed)
        found = self._sandbox.permissions(self._settings(settings))
        if found.open_network and sys.platform == "linux" and not self._has_network:
            # It stays in the thread's network, where its services are, and leaves by the proxy.
            anywhere = Hosts(allow=("*", *_PRIVATE_RANGES), any_port=True)
            found = replace(found, open_network=False, hosts=anywhere)
        return granting(found, [self.copy.root / ".git"])  # The diff does not rely on it.

    def _network(self, is_granted: bool, hosts: tuple[str, ...] | None) -> dict[str, Any]:
        """The settings for a phase that the task limits to these `hosts`."""
        if hosts is None:
            return {_NETWORK: True} if is_granted else {}
        allowed = list(hosts) if is_granted or self._has_network else []
        mode = {"sandbox_mode": "workspace-write"} if self._has_network else {}
        return {_NETWORK: False, "network.allow": allowed} | mode

    @cached_property
    def _has_network(self) -> bool:
        """Whether the batch gives it to every phase."""
        return self._sandbox.permissions(self._settings({})).open_network

    def _settings(self, more: dict[str, Any]) -> Settings:
        place = {"sandbox.image": self._run.task.image, "sandbox.workdir": self._workdir}
        overrides = self._overrides | {key: place[key] for key in place if place[key]} | more
        return load_settings(with_overrides(self._maker.caller, overrides, str(self.copy.cwd)))

    def _with_harbor_files(self, phase: Phase, script: str) -> str:
        """The script, once the task's tests or solution are at the path where Harbor has them."""
        if isinstance(self._rules, Harbor) and self._rules.has_tests_in_image:
            return f"chmod +x /tests/test.sh; {script}"
        name = "tests" if phase == "check" else "solution"
        (given := self._scratch("task", self._sandbox.output_dir)).mkdir()
        files.lay_over(given, self._run.hidden)
        source = shlex.quote(f"{given}/{name}/.")
        return f"mkdir -p /{name}; cp -R {source} /{name}; chmod +x /{name}/*.sh; {script}"

    def _scratch(self, name: str, folder: Path) -> Path:
        """A path that no earlier command can have prepared."""
        self._sandbox.folder.create()
        return folder / f"{os.urandom(6).hex()}-{name}"


class _Ended:
    """A phase's command. Its services may go on printing after its shell has ended."""

    def __init__(self, process: Process, cwd: Path, permissions: Permissions) -> None:
        self.process = process
        self.status: int | None = None  # None if it ran out of time.
        self.output = HeadAndTail(_LOG_BYTES)
        self.was_read = trio.Event()
        self._cwd = cwd
        self._permissions = permissions

    @property
    def result(self) -> CommandResult:
        notes = "".join(f"triode: {note}\n" for note in self.process.notes_for_user)
        status = TIMED_OUT if self.status is None else self.status
        return CommandResult(status, self.output.text(_LOG_BYTES), valid_unicode(notes))

    def denial(self, status: int) -> str | None:
        """What the sandbox blocked, if that seems to be why it failed with this status."""
        if not status or self.status is None:
            return None
        output = self.output.text(_LOG_BYTES)
        return denial_of(self.process, output, status, self._cwd, self._permissions)

    async def read(self) -> None:
        while data := await self.process.receive_some():
            self.output.add(data)
        self.was_read.set()


def _remove_links_out(folder: Path) -> None:
    """A link among the artifacts could lead to what the verifier expects."""
    if folder.is_symlink():
        folder.unlink()
        return
    for parent, folders, names in walk(folder):
        for path in (Path(parent, name) for name in (*folders, *names)):
            artifact = resolved(folder) / path.relative_to(folder).parts[0]
            if path.is_symlink() and not resolved(path).is_relative_to(artifact):
                path.unlink()


def _read(path: Path) -> bytes | None:
    """It follows no link that a command may have left."""
    return entry.data if isinstance(entry := read_entry(path), File) else None
