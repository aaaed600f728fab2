"""Sends the user's messages to the server, and returns those that no turn took."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from uuid import uuid4

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.best_of import BestOfInterrupt
from triode.pipeline.protocol.goals import ThreadGoalSet
from triode.pipeline.protocol.notifications import TurnCompleted
from triode.pipeline.protocol.queue import QueueAdd, QueueDelete, QueueList, QueueStart
from triode.pipeline.protocol.requests import (
    ThreadShellCommand,
    TurnBackground,
    TurnInterrupt,
    TurnStart,
)
from triode.pipeline.protocol.threads import GoalTerms
from triode.ui.chat.actions import Actions
from triode.ui.chat.frontend import Composer
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.state import AnyChat, queued_message


class UserOutbox:
    """Makes sure that typed text is never lost.

    A message stays in `Chat.sent` until the server echoes it. If the server refuses it, a hook
    blocks it or the user interrupts before its turn begins, it goes back to the composer. So
    does what was queued here, if the turn that it waits for is stopped or fails. A queue with a
    command in it stays as it is, since one draft cannot be both a command and a message.
    """

    def __init__(
        self,
        client: Client,
        chat: AnyChat,
        composer: Composer,
        actions: Actions,
        prepare: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """`prepare` gets the text of each message or shell command, before the server does."""
        self._prepare = prepare
        self._client = client
        self._chat = chat
        self._composer = composer
        self._actions = actions
        self._stop_wanted = False  # The user interrupted while `TurnStart` was in flight.
        # What the user has queued or let go in this run, by the client's id. Any other command in
        # the server's queue waits for Enter, since it was typed for another time or window.
        self._own: set[str] = set()

    def send(self, message: TypedMessage, goal: GoalTerms | None = None) -> None:
        """Sends it to the model, even if it looks like a command."""
        if self._chat.attempts:
            raise TriodeError("That works once you have chosen among the attempts.")
        self._actions.enqueue(partial(self._deliver, self._chat.expect(message), goal))

    @property
    def can_store(self) -> bool:
        """Whether the first of `Chat.queued` should move to the server's queue."""
        chat = self._chat
        if chat.attempts:  # It is meant for the thread of the attempt that will be chosen.
            return False
        return bool(chat.queued) and chat.busy and not (chat.turn and chat.turn.stopping)

    @property
    def due_command(self) -> TypedMessage | None:
        """The command that is next in the server's queue, if it is this front end's to run."""
        chat = self._chat
        if chat.busy or not (chat.stored and chat.stored[0].is_command):
            return None
        first = chat.stored[0]
        return queued_message(first) if first.client_user_message_id in self._own else None

    async def store_queued(self) -> None:
        while self.can_store:
            message = self._chat.queued.pop(0)
            self._own.add(client_id := str(uuid4()))
            try:
                await self._client.call(
                    QueueAdd(
                        self._chat.thread_id,
                        client_id,
                        message.inputs,
                        message.is_command,
                        message.context,
                    )
                )
            except TriodeError:
                self._composer.give_back([message])
                raise

    async def start_stored(self) -> None:
        if (stored := self._chat.stored) and not self._chat.busy:
            self._own.update(each.client_user_message_id for each in stored)
            if not stored[0].is_command:
                await self._client.call(QueueStart(self._chat.thread_id))

    async def take_due_command(self) -> TypedMessage | None:
        """What follows it leaves the server's queue too, as the command may change the thread."""
        if not self.due_command:
            return None
        self._own.clear()
        self._chat.queued[:0] = await self._take(slice(None))
        self._chat.stored = ()
        return self._chat.queued.pop(0) if self._chat.queued else None

    def edit_last_queued(self) -> None:
        if self._chat.queued:
            self._composer.give_back([self._chat.queued.pop()])
        else:
            self._actions.enqueue(partial(self._take_back, slice(-1, None)))

    async def pause_goal(self) -> None:
        await self._client.call(ThreadGoalSet(self._chat.thread_id, status="paused"))

    async def send_to_background(self) -> None:
        await self._client.call(TurnBackground(self._chat.thread_id))

    async def run_in_shell(self, command: str) -> None:
        if not command:
            raise TriodeError("Put a command after the !, as in `!git status`.")
        if self._prepare:
            await self._prepare(command)
        with self._chat.starting_turn():
            await self._client.call(ThreadShellCommand(self._chat.thread_id, command))

    def interrupt(self) -> bool:
        """Stops the turn, or takes back the unsent messages. False if there was nothing to do.

        A steer that the model has yet to read starts the next turn. Side questions stop too.
        """
        chat, turn = self._chat, self._chat.turn
        was_asking = chat.cancel_side_questions()
        if turn and not turn.stopping:
            turn.stopping = True
            self._actions.start(partial(self._interrupt, turn.id, send_steers=True))
            return True
        if (attempts := chat.attempts) and not (turn or attempts.stopping):
            attempts.stopping = True
            if not attempts.best_of.ended:
                self._actions.start(
                    partial(self._client.call, BestOfInterrupt(attempts.best_of.id))
                )
            return True
        if turn or not chat.sent:
            return was_asking
        self._composer.give_back([*chat.sent.values(), *chat.queued])
        chat.sent, chat.queued, self._stop_wanted = {}, [], True
        return True

    def turn_ended(self, ended: TurnCompleted, keeps_stored: bool = False) -> None:
        """Gives back what a hook blocked, and the queued messages unless the turn went well.

        With `keeps_stored`, those in the server's queue stay there.
        """
        chat, turn = self._chat, ended.turn
        taken = [key for key, turn_id in chat.turn_of.items() if turn_id == turn.id]
        chat.turn_of = {key: turn_id for key, turn_id in chat.turn_of.items() if key not in taken}
        blocked = [chat.sent.pop(key) for key in taken if key in chat.sent]
        for message in blocked:
            self._composer.withhold(message)
        is_halted = turn.status != "completed" and not ended.input_follows
        if blocked or is_halted:
            self._composer.give_back([*blocked, *chat.queued])
            chat.queued = []
        if is_halted:
            own, self._own = self._own, set()
            if not keeps_stored and not any(each.is_command for each in chat.stored):
                # Each window that has the thread open does this, so each takes only its own.
                self._actions.enqueue(partial(self._take_back, slice(None), own))

    async def _take_back(self, which: slice, only: set[str] | None = None) -> None:
        """Moves messages from the server's queue to the composer."""
        self._composer.give_back(await self._take(which, only))

    async def _take(self, which: slice, only: set[str] | None = None) -> list[TypedMessage]:
        thread_id, taken = self._chat.thread_id, []
        with suppress(TriodeError):  # If the thread has been closed, they are stored with it.
            for each in (await self._client.call(QueueList(thread_id))).data[which]:
                if only is not None and each.client_user_message_id not in only:
                    continue
                if (await self._client.call(QueueDelete(thread_id, each.id))).deleted:
                    taken.append(queued_message(each))
        return taken

    async def _deliver(self, client_id: str, goal: GoalTerms | None) -> None:
        if (message := self._chat.sent.get(client_id)) is None:
            return  # The user has taken it back.
        start = TurnStart(
            self._chat.thread_id,
            input=message.inputs,
            client_user_message_id=client_id,
            additional_context=message.context,
            goal=goal,
        )
        try:
            if self._prepare:
                await self._prepare(message.text)
                if client_id not in self._chat.sent:
                    return
            self._stop_wanted = False
            turn = (await self._client.call(start)).turn
        except TriodeError:
            if self._chat.sent.pop(client_id, None):
                self._composer.give_back([message])
            raise
        self._chat.turn_of[client_id] = turn.id
        if self._stop_wanted:
            await self._interrupt(turn.id)

    async def _interrupt(self, turn_id: str, send_steers: bool = False) -> None:
        with suppress(TriodeError):  # The turn has just ended by itself.
            await self._client.call(TurnInterrupt(self._chat.thread_id, turn_id, send_steers))
