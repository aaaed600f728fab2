"""`triode sandbox -- CMD`: run a program as the model's commands are run."""

import json
import os
import shlex
import signal
import stat
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import click
import trio
from msgspec.structs import replace

from triode.actors.config.grants import ProjectGrants
from triode.actors.config.load import load_settings
from triode.actors.sandbox import Command, Process, open_sandbox, open_sandboxes
from triode.actors.sandbox.grants import with_rights
from triode.actors.supervisor.journal import LOG
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system.files import resolved
from triode.pipeline.config.environments import refuse_ssh
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.approval import in_force
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.signals import ENDING_SIGNALS
from triode.pipeline.undo.log import records_in
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options, sandbox_options
from triode.ui.cli.printing import echo


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1)
@click.option(
    "--journal",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="List what it changes in this new folder, and save the old content there.",
)
@click.option(
    "--remove-acls",
    is_flag=True,
    hidden=sys.platform != "win32",
    help="Run nothing, and remove every ACL entry and label that the sandbox has left.",
)
@sandbox_options
@config_options
def command(words: tuple[str, ...], journal: Path | None, remove_acls: bool) -> None:
    """Run a command in the sandbox, and exit with its status.

    It gets this folder's permissions and your own input and output. Nothing is asked.
    """
    if remove_acls:
        if words or journal:
            raise click.UsageError("--remove-acls takes no command.")
        return _remove_acls()
    if not words:
        raise click.UsageError("Missing argument '-- COMMAND...'.")
    # Copied first, while the numbers are below 10, which every shell can name.
    streams = tuple(os.dup(fd) for fd in (0, 1, 2))
    settings = load_settings(current_caller())
    refuse_ssh("`triode sandbox`", settings.config)
    for warning in settings.warnings:
        _print_note(f"warning: {warning}")
    moves = " ".join(f"{number}>&{fd} {fd}>&-" for number, fd in enumerate(streams))
    script = f"exec {moves}; exec {shlex.join(words)}"
    program = Command(script, settings.caller.cwd, login=False, pass_fds=streams)
    if sys.platform == "win32":
        program = replace(program, argv=words, streams=dict(enumerate(streams)))
    if journal:
        journal = resolved(journal.absolute())
        spec = JournalSpec(bytes(journal), bytes(resolved(settings.caller.cwd)), None, sys.maxsize)
        program = replace(program, journal=spec)
    raise SystemExit(trio.run(_run, program, settings, journal))


def _remove_acls() -> None:
    if sys.platform == "win32":
        from triode.actors.sandbox.acls_on_windows import Acls

        _report_removal(Acls(current_caller().home).close())
    else:
        raise TriodeError("The sandbox changes ACLs only on Windows.")


def _report_removal(result: tuple[list[str], list[str]] | None) -> None:
    if result is None:
        raise TriodeError("A session still needs them. They are removed when the last one ends.")
    restored, failures = result
    echo("\n".join(f"Restored {path}" for path in restored) or "No path was restored.")
    if failures:
        raise TriodeError(f"These could not be restored: {'; '.join(failures)}.")


async def _run(program: Command, settings: Settings, journal: Path | None) -> int:
    with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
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
            if journal:
                _list_changes(journal, process.journalled[1])
    for note in process.notes_for_user:
        _print_note(note)
    return await process.wait()


def _reserve(folder: Path, permissions: Permissions) -> Permissions:
    """Makes the journal's folder, and returns permissions under which it is read-only."""
    if not permissions.confined:
        raise TriodeError("--journal needs a sandbox. Pass `-s workspace-write`.")
    if not sys.platform.startswith("linux"):
        raise TriodeError("--journal works only on Linux.")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.listdir(folder) or folder in permissions.write_roots:
            raise TriodeError(f"{folder} is in use. Give --journal a new folder.")
        (folder / "changes.jsonl").touch()
    except OSError as error:
        raise TriodeError(f"Cannot write the journal in {folder}: {error.strerror}.") from error
    return replace(permissions, protected=(*permissions.protected, folder), journals=folder)


def _list_changes(folder: Path, failure: str) -> None:
    """Turns the journal's log into `changes.jsonl`."""
    changes: dict[str, object] = {}
    try:
        if failure:
            raise OSError(0, failure)
        log = (folder / LOG).read_bytes() if (folder / LOG).exists() else b""
        for record in records_in(log.splitlines()):
            match record:
                case ["failed" | "untouched", change]:
                    changes.pop(change, None)
                case [action, change, path, before, *moved] if action not in ("begin", "times"):
                    mode, *_, content = before or (0, None)
                    changes[change] = {
                        "action": action,
                        "path": path,
                        "source": moved[0] if moved else None,
                        "old_mode": f"{mode:o}" if mode else None,
                        "old_target": content if stat.S_ISLNK(mode) else None,
                        "saved": (content or None) if stat.S_ISREG(mode) else None,
                    }
        with open(folder / "changes.jsonl", "w") as lines:
            lines.writelines(f"{json.dumps(change)}\n" for change in changes.values())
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
