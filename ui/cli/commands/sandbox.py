"""`triode sandbox -- CMD`: run a program as the model's commands are run."""

import json
import os
import shlex
import shutil
import signal
from collections.abc import AsyncIterator
from pathlib import Path

import click
import trio
from msgspec.structs import replace

from triode.actors.config.grants import ProjectGrants
from triode.actors.config.load import load_settings
from triode.actors.sandbox import Command, Process, open_sandbox, open_sandboxes
from triode.actors.sandbox.grants import with_rights
from triode.actors.supervisor.journal import read_journal
from triode.actors.system.files import resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.approval import in_force
from triode.pipeline.policy.permissions import Permissions
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options, sandbox_options
from triode.ui.cli.printing import echo


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--journal",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="List what it changes in this new folder, and save the old content there.",
)
@sandbox_options
@config_options
def command(words: tuple[str, ...], journal: Path | None) -> None:
    """Run a command in the sandbox, and exit with its status.

    It gets this folder's permissions and your own input and output. Nothing is asked.
    """
    # Copied first, while the numbers are below 10, which every shell can name.
    streams = tuple(os.dup(fd) for fd in (0, 1, 2))
    settings = load_settings(current_caller())
    for warning in settings.warnings:
        _print_note(f"warning: {warning}")
    moves = " ".join(f"{number}>&{fd} {fd}>&-" for number, fd in enumerate(streams))
    script = f"exec {moves}; exec {shlex.join(words)}"
    program = Command(script, settings.caller.cwd, login=False, pass_fds=streams)
    if journal:
        program, journal = replace(program, journal="content"), resolved(journal.absolute())
    raise SystemExit(trio.run(_run, program, settings, journal))


async def _run(program: Command, settings: Settings, journal: Path | None) -> int:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with (
            open_sandboxes() as sandboxes,
            open_sandbox(sandboxes, settings.caller, "") as sandbox,
        ):
            sandbox.configure(settings)
            writes = settings.config.sandbox_mode != "read-only"
            saved = in_force(settings, ProjectGrants(settings).read(), writes)
            permissions = with_rights(sandbox.permissions(settings), saved)
            if journal:
                permissions = _reserve(journal, permissions)
            process = await sandbox.spawn(program, permissions)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_forward_signals, signals, process)
                # Only the shell writes here, and only if it fails before the program starts.
                while error_output := await process.receive_some():
                    _print_note(error_output.decode(errors="replace").rstrip())
                nursery.cancel_scope.cancel()
            if journal and process.journal:
                _export(process.journal, journal)
    for note in process.notes_for_user:
        _print_note(note)
    return await process.wait()


def _reserve(folder: Path, permissions: Permissions) -> Permissions:
    """Makes the journal's folder, and returns permissions under which it is read-only."""
    if not permissions.confined:
        raise TriodeError("--journal needs a sandbox. Pass `-s workspace-write`.")
    if os.uname().sysname != "Linux":
        raise TriodeError("--journal works only on Linux.")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.listdir(folder) or folder in permissions.write_roots:
            raise TriodeError(f"{folder} is in use. Give --journal a new folder.")
        (folder / "changes.jsonl").touch()
    except OSError as error:
        raise TriodeError(f"Cannot write the journal in {folder}: {error.strerror}.") from error
    return replace(permissions, protected=(*permissions.protected, folder))


def _export(journal: Path, folder: Path) -> None:
    """Moves the journal out of the session's folder, which is about to be deleted."""
    try:
        with open(folder / "changes.jsonl", "w") as lines:
            for change in read_journal(journal):
                name = change.saved and os.path.basename(change.saved)
                if change.saved and os.path.exists(change.saved):
                    shutil.move(change.saved, folder)
                mode = change.old_mode and f"{change.old_mode:o}"
                print(json.dumps(change._asdict() | {"old_mode": mode, "saved": name}), file=lines)
    except OSError as error:
        raise TriodeError(f"Cannot write the journal in {folder}: {error.strerror}.") from error


async def _forward_signals(signals: AsyncIterator[int], process: Process) -> None:
    async for number in signals:
        if number == signal.SIGINT:
            process.interrupt()
        else:
            process.stop()


def _print_note(message: str) -> None:
    echo(f"triode: {message}", err=True)
