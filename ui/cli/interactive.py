"""Runs the interactive terminal, and says afterwards how to come back."""

import gc
import os
import shlex
from typing import TYPE_CHECKING, Literal

import click

from triode.actors.system.interpreter import typed_text
from triode.pipeline.errors import TriodeError
from triode.ui.cli.options import agent_options, flags, reopening, thread_and_prompt
from triode.ui.opening import Opening
from triode.ui.terminal.device.early import EarlyComposer, has_terminal

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


def run_interactive(opening: Opening, prompt: str | None) -> None:
    if not has_terminal():
        raise TriodeError("triode needs a terminal. In a script or a pipe, use `triode exec`.")
    # Without arguments, `__main__` has opened it already.
    with click.get_current_context().obj or EarlyComposer() as early:
        from triode.ui.cli.launch import attached_images, current_caller

        caller, images = current_caller(), attached_images()

        import trio

        from triode.actors.storage.prompt_history import History
        from triode.ui.terminal.app import App
        from triode.ui.terminal.input.draft import TypedMessage

    gc.freeze()  # The modules are here to stay, and enough to set off a long collection.

    def editor_env() -> dict[str, str]:
        from triode.actors.config.load import find_project
        from triode.actors.system.spawn import outside_environment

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
            _say_goodbye(app)
        return app.ended_by

    if ended_by := trio.run(main):
        raise SystemExit(128 + ended_by)


def reopening_command(action: Literal["resume", "fork"], summary: str) -> click.Command:
    @click.command(help=f"{summary} With no thread and no --last, pick one from a list.")
    @thread_and_prompt
    @agent_options
    def command(arguments: tuple[str, ...]) -> None:
        opening, prompt = reopening(action, arguments)
        run_interactive(opening, prompt)

    return command


def _say_goodbye(app: "App") -> None:
    from triode.ui.wording import totals

    if not os.isatty(1):  # It has hung up.
        return
    chat = app.chat
    click.echo()
    if chat.usage:
        click.echo(f"Tokens: {totals(chat.usage)}")
    resume = shlex.join(["triode", *_flags_to_repeat(), "resume", chat.thread_id])
    if app.left_running:
        where = "on the server" if app.caller.is_remote else "in the daemon"
        what = "The turn is" if app.chat.busy else "Background jobs are"
        click.echo(f"{what} still running {where}. To watch or stop: {resume}")
    elif chat.transcript.prompts:
        click.echo(f"To go on: {resume}")


def _flags_to_repeat() -> list[str]:
    """Without them the thread, or its provider, would not be found."""
    given = {name: flags().get(name) for name in ("profile", "remote", "remote_auth_token_env")}
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
