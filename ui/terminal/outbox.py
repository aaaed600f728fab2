"""Sends the user's messages to the server, and returns those that no turn took."""

from contextlib import suppress
from functools import partial

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import ThreadShellCommand, TurnInterrupt, TurnStart
from triode.pipeline.protocol.threads import Turn
from triode.ui.terminal.actions import Actions
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.input.composer import Composer
from triode.ui.terminal.input.draft import TypedMessage


class UserOutbox:
    """Makes sure that typed text is never lost.

    A message stays in `Chat.sent` until the server echoes it. If the server refuses it, a hook
    blocks it or the user interrupts before its turn begins, it goes back to the composer.
    """

    def __init__(self, client: Client, chat: Chat, composer: Composer, actions: Actions) -> None:
        self._client = client
        self._chat = chat
        self._composer = composer
        self._actions = actions
        self._stop_wanted = False  # The user interrupted while `TurnStart` was in flight.
        self._turn_of: dict[str, str] = {}  # The turn that took each message.

    def send(self, message: TypedMessage) -> None:
        """Sends it to the model, even if it looks like a command."""
        self._actions.enqueue(partial(self._deliver, self._chat.expect(message)))

    async def run_in_shell(self, command: str) -> None:
        if not command:
            raise TriodeError("Put a command after the !, as in `!git status`.")
        await self._client.call(ThreadShellCommand(self._chat.thread_id, command))

    def interrupt(self) -> bool:
        """Stops the turn, or takes back the unsent messages. False if there was nothing to do."""
        chat, turn = self._chat, self._chat.turn
        if turn and not turn.stopping:
            turn.stopping = True
            self._actions.start(partial(self._interrupt, turn.id))
            return True
        if turn or not chat.sent:
            return False
        self._composer.give_back([*chat.sent.values(), *chat.queued])
        chat.sent, chat.queued, self._stop_wanted = {}, [], True
        return True

    def turn_ended(self, turn: Turn) -> None:
        """Gives back what a hook blocked, and the queued messages unless the turn went well."""
        chat = self._chat
        taken = [key for key, turn_id in self._turn_of.items() if turn_id == turn.id]
        blocked = [chat.sent.pop(key) for key in taken if key in chat.sent]
        for message in blocked:
            self._composer.withhold(message)
        if blocked or turn.status != "completed":
            self._composer.give_back([*blocked, *chat.queued])
            chat.queued = []

    async def _deliver(self, client_id: str) -> None:
        if (message := self._chat.sent.get(client_id)) is None:
            return  # The user has taken it back.
        start = TurnStart(
            self._chat.thread_id, input=message.inputs, client_user_message_id=client_id
        )
        self._stop_wanted = False
        try:
            turn = (await self._client.call(start)).turn
        except TriodeError:
            if self._chat.sent.pop(client_id, None):
                self._composer.give_back([message])
            raise
        self._turn_of[client_id] = turn.id
        if self._stop_wanted:
            await self._interrupt(turn.id)

    async def _interrupt(self, turn_id: str) -> None:
        with suppress(TriodeError):  # The turn has just ended by itself.
            await self._client.call(TurnInterrupt(self._chat.thread_id, turn_id))
