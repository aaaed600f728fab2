"""`triode sandbox -- CMD`: run a program as the model's commands are run."""

import os
import shlex
import signal
from collections.abc import AsyncIterator

import click
import trio

from triode.actors.config.load import load_settings
from triode.actors.sandbox import Command, Process, open_sandbox, open_sandboxes
from triode.pipeline.config.settings import Settings
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options, sandbox_options
from triode.ui.cli.printing import echo


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@sandbox_options
@config_options
def command(words: tuple[str, ...]) -> None:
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
    raise SystemExit(trio.run(_run, program, settings))


async def _run(program: Command, settings: Settings) -> int:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with (
            open_sandboxes() as sandboxes,
            open_sandbox(sandboxes, settings.caller, "") as sandbox,
        ):
            sandbox.configure(settings)
            process = await sandbox.spawn(program, sandbox.permissions(settings))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_forward_signals, signals, process)
                # Only the shell writes here, and only if it fails before the program starts.
                while error_output := await process.receive_some():
                    _print_note(error_output.decode(errors="replace").rstrip())
                nursery.cancel_scope.cancel()
    for note in process.notes_for_user:
        _print_note(note)
    return await process.wait()


async def _forward_signals(signals: AsyncIterator[int], process: Process) -> None:
    async for number in signals:
        if number == signal.SIGINT:
            process.interrupt()
        else:
            process.stop()


def _print_note(message: str) -> None:
    echo(f"triode: {message}", err=True)
