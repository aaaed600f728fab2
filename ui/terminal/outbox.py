"""What the user enters, on its way to the server: sent, queued, run, or taken back."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import ThreadShellCommand, TurnInterrupt, TurnStart
from triode.pipeline.protocol.threads import Turn
from triode.ui.terminal.commands.table import COMMANDS, command_named
from triode.ui.terminal.input.draft import TypedMessage
from triode.ui.terminal.render.cells import warning

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


class UserOutbox:
    def __init__(self, app: "App") -> None:
        self._app = app
        self._chat = app.chat
        self._stop_wanted = False  # While a message was on its way, before its turn began.
        self._turn_of: dict[str, str] = {}  # The turn that took each message.

    def enter(self, message: TypedMessage, queue: bool) -> None:
        """From the composer. With `queue`, it waits for the end of the turn."""
        name = message.slash_name
        command = command_named(name)
        if name and not command:
            self._app.do(partial(self._enter_custom_prompt, message, queue))
        elif queue:
            self._chat.queued.append(message)
        elif command and command.at_once:
            self._app.start(partial(self._run_command, message))
        else:
            self._submit(message)

    def send(self, message: TypedMessage) -> None:
        """To the model, whatever it looks like."""
        self._app.do(partial(self._deliver, self._chat.expect(message)))

    def send_queued(self) -> None:
        if self._chat.queued and not self._app.busy:
            self._submit(self._chat.queued.pop(0))

    def interrupt(self) -> bool:
        """Whether there was anything to stop."""
        chat, turn = self._chat, self._chat.turn
        if turn and not turn.stopping:
            turn.stopping = True
            self._app.start(partial(self._interrupt, turn.id))
            return True
        if turn or not chat.sent:
            return False
        self._app.composer.give_back([*chat.sent.values(), *chat.queued])
        chat.sent, chat.queued, self._stop_wanted = {}, [], True
        return True

    def turn_ended(self, turn: Turn) -> None:
        """Gives back what a hook blocked, and what was queued if it counted on a success."""
        chat = self._chat
        taken = [key for key, turn_id in self._turn_of.items() if turn_id == turn.id]
        blocked = [chat.sent.pop(key) for key in taken if key in chat.sent]
        for message in blocked:
            self._app.composer.withhold(message)
        if blocked or turn.status != "completed":
            self._app.composer.give_back([*blocked, *chat.queued])
            chat.queued = []

    def _submit(self, message: TypedMessage) -> None:
        self._app.offer.cancel()
        if message.slash_name:
            self._app.do(partial(self._run_command, message))
        elif message.is_command:
            self._app.do(partial(self._run_in_shell, message.text[1:].strip()))
        else:
            self.send(message)

    async def _enter_custom_prompt(self, message: TypedMessage, queue: bool) -> None:
        """The server expands it. An unknown command must not reach the model."""
        app, name = self._app, message.slash_name
        try:
            prompts = await app.completions.prompt_names()
        except TriodeError:
            app.composer.give_back([message])
            raise
        if name.casefold() in prompts:
            self.enter(message._replace(is_command=False), queue)
        else:
            app.composer.give_back([message])
            app.show(warning(f"There is no /{name}. {_advice(name, [*COMMANDS, *prompts])}"))

    async def _deliver(self, client_id: str) -> None:
        if (message := self._chat.sent.get(client_id)) is None:
            return  # The user has taken it back.
        start = TurnStart(
            self._chat.thread_id, input=message.inputs, client_user_message_id=client_id
        )
        self._stop_wanted = False
        try:
            turn = (await self._app.client.call(start)).turn
        except TriodeError:
            if self._chat.sent.pop(client_id, None):
                self._app.composer.give_back([message])
            raise
        self._turn_of[client_id] = turn.id
        if self._stop_wanted:
            await self._interrupt(turn.id)

    async def _interrupt(self, turn_id: str) -> None:
        with suppress(TriodeError):  # The turn has just ended by itself.
            await self._app.client.call(TurnInterrupt(self._chat.thread_id, turn_id))

    async def _run_in_shell(self, command: str) -> None:
        if not command:
            raise TriodeError("Put a command after the !, as in `!git status`.")
        await self._app.client.call(ThreadShellCommand(self._chat.thread_id, command))

    async def _run_command(self, message: TypedMessage) -> None:
        name = message.slash_name
        command, argument = command_named(name), message.text.removeprefix(f"/{name}").strip()
        assert command
        if argument and not command.takes:
            raise TriodeError(f"/{name} takes no argument.")
        if command.between_turns and self._chat.turn:
            raise TriodeError(f"/{name} works between turns. Esc stops this one; Tab queues.")
        await command.run(self._app, argument)


def _advice(name: str, known: list[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name.casefold(), known, cutoff=0.7)
    return f"Did you mean /{close[0]}?" if close else "/help lists the commands."
