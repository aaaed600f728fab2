"""`triode`, `triode resume` and `triode fork`: the interactive terminal.

The top of this file imports no library but click, so that the user can type while the rest loads.
"""

import gc
import os
import shlex
from typing import TYPE_CHECKING

import click

from triode.actors.system.interpreter import typed_text
from triode.pipeline.errors import TriodeError
from triode.ui.cli.options import (
    agent_options,
    flags,
    reopening,
    thread_and_prompt,
    worktree_option,
)
from triode.ui.opening import Opening
from triode.ui.terminal.device.early import EarlyComposer, has_terminal

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


@click.command()
@thread_and_prompt
@worktree_option
@agent_options
def resume(arguments: tuple[str, ...]) -> None:
    """Go on with a stored thread, in the terminal.
    With no thread and no --last, pick one from a list.
    """
    run_interactive(*reopening("resume", arguments))


@click.command()
@thread_and_prompt
@worktree_option
@agent_options
def fork(arguments: tuple[str, ...]) -> None:
    """Go on in a copy of a stored thread, in the terminal.
    With no thread and no --last, pick one from a list.
    """
    run_interactive(*reopening("fork", arguments))


def run_interactive(opening: Opening, prompt: str | None) -> None:
    if len(flags().get("models", ())) > 1:
        raise click.UsageError(
            "The terminal takes one -m. To compare models, give several to /best-of or to `exec`."
        )
    if not has_terminal():
        raise TriodeError("triode needs a terminal. In a script or a pipe, use `triode exec`.")
    # With no arguments, `__main__` has already opened the early composer.
    with click.get_current_context().obj or EarlyComposer() as early:
        from triode.ui.cli.caller import attached_images, current_caller

        caller, images = current_caller(), attached_images()

        import trio

        from triode.actors.storage.prompt_history import History
        from triode.ui.chat.message import TypedMessage
        from triode.ui.terminal.app import App

    if "worktree" in flags():
        opening = opening._replace(worktree=prompt or "")
    gc.freeze()  # Scanning the imported modules, which are never freed, would be slow.

    def editor_env() -> dict[str, str]:
        from triode.actors.config.load import find_project
        from triode.actors.system.programs import outside_environment

        return outside_environment(find_project(caller))

    async def main() -> int | None:
        app = App(caller, History(caller.home), bytes(early.typed), editor_env)
        message = TypedMessage(typed_text(prompt or ""), tuple(images))
        if prompt:
            app.outbox.send(message)
        else:
            app.composer.load(message)
        try:
            await app.run(opening)
        finally:
            _print_exit_summary(app)
        return app.ended_by

    if ended_by := trio.run(main):
        raise SystemExit(128 + ended_by)


def _print_exit_summary(app: "App") -> None:
    from triode.ui.wording import totals
    from triode.ui.worktrees import worktree_at

    if not os.isatty(1):  # The terminal has closed.
        return
    chat = app.chat
    click.echo()
    if chat.usage:
        click.echo(f"Tokens: {totals(chat.usage)}")
    resume = shlex.join(["triode", *_flags_to_repeat(), "resume", chat.thread_id])
    if chat.attempts:
        click.echo("The attempts' work is kept. To return to them, run triode and type /best-of.")
    if name := worktree_at(chat.cwd, app.caller.home):
        click.echo(f"To bring its work back: triode worktree merge {name}")
    if app.left_running:
        where = "on the server" if app.caller.is_remote else "in the daemon"
        what = "The turn is" if app.chat.busy else "Background jobs are"
        click.echo(f"{what} still running {where}. To watch or stop: {resume}")
    elif chat.transcript.prompts:
        click.echo(f"To go on: {resume}")


def _flags_to_repeat() -> list[str]:
    """The flags that `triode resume` needs in order to find the thread and its provider."""
    given = {name: flags().get(name) for name in ("profile", "remote", "remote_auth_token_env")}
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
