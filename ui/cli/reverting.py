"""What `triode undo`, `triode redo` and `triode threads rewind` share."""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from triode.actors.server.client import Client
from triode.pipeline.protocol.requests import FilesReverted, UndoOptions
from triode.pipeline.text import spelled_line
from triode.ui.cli.client import with_client
from triode.ui.cli.printing import echo
from triode.ui.reverting import HEAD_STAYS, Verb, heading, path_line, reverted_with_consent

_FLAGS = {
    "--dry-run": "Show the plan, and change nothing.",
    "--all": "Also reverse changes that may be your own.",
    "--force": "Go on although HEAD has moved.",
    "--skip": "Keep what cannot be reversed, and do not try it again.",
}


def reverting_options(command: Callable[..., None]) -> Any:
    """One for each switch of `UndoOptions`."""
    for flag, text in reversed(_FLAGS.items()):
        command = click.option(flag, is_flag=True, help=text)(command)
    return command


def exit_after_reverting(
    revert: Callable[[Client, UndoOptions], Awaitable[FilesReverted | None]],
    options: UndoOptions,
    verb: Verb,
) -> None:
    """Prints what became of each path, and exits with 0 only if nothing was left."""

    async def run(client: Client, _: Path) -> FilesReverted | None:
        if sys.stdin.isatty() and not options.dry_run:
            return await reverted_with_consent(partial(revert, client), options, _confirm)
        return await revert(client, options)

    if (files := with_client(run)) is None:
        return
    is_held = bool(files.head_moved and not (files.applied or options.force))
    echo("\n".join([heading(verb, files), *map(path_line, files.files)]))
    if files.whole and not files.files:
        echo("No file needed to change.")
    remarks = [*filter(None, [files.head_moved]), *files.problems]
    if is_held:
        remarks.append(f"Nothing was changed. {HEAD_STAYS} Pass --force to go on.")
    elif files.applied and files.skipped and not files.whole:
        remarks.append(f"What is left stays, and the next `triode {verb}` takes another turn.")
    elif files.applied and not files.whole:
        remarks += _ways_on(f"triode {verb}", files)
    for remark in remarks:
        echo(spelled_line(remark), err=True)
    sys.exit(0 if files.whole and not is_held else 1)


def _ways_on(command: str, files: FilesReverted) -> list[str]:
    """Only those that can help: what was never saved does not come back on a second try."""
    ways = []
    if files.shared:
        ways.append(f"If the changes that may be yours are the turn's, run `{command} --all`.")
    if files.conflicts:
        ways.append(f"Once you have dealt with what is in the way, run `{command}` again.")
    return [*ways, f"To leave the rest as it is and finish with this turn, run `{command} --skip`."]


async def _confirm(question: str, lines: list[str]) -> bool | None:
    echo("\n".join(map(spelled_line, lines)), err=True)
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        return None
