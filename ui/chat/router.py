"""Tells messages from slash commands, custom prompts and shell commands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from triode.pipeline.errors import TriodeError
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.table import SlashCommands
from triode.ui.chat.completions import Completions
from triode.ui.chat.frontend import Composer
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import Note, notice, warning
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.state import AnyChat


@dataclass(frozen=True)
class InputRouter:
    """Takes what leaves the composer, and runs it, sends it or queues it for after the turn."""

    chat: AnyChat
    composer: Composer
    actions: Actions
    outbox: UserOutbox
    commands: SlashCommands
    completions: Completions
    show: Callable[[Note], None]
    queue_key: str
    returns_failed: bool = False  # No history has a command that fails, so the composer gets it.

    def enter(self, message: TypedMessage, queue: bool) -> None:
        """With `queue`, the message waits for the end of the turn."""
        name = message.slash_name
        command = self.commands.named(name)
        if name and not command:
            self.actions.enqueue(partial(self._enter_custom_prompt, message, queue))
        elif queue or (self.chat.attempts and not message.is_command):
            self._settle_with_goal(message)
            self.chat.queued.append(message)
            self.submit_queued()
        elif command and command.at_once:
            self.actions.start(partial(self._run_command, message))
        else:
            self._submit(message)

    def submit_queued(self) -> None:
        """Submits the oldest queued entry if the thread is idle, or lets the server queue it."""
        if self.outbox.can_store:
            self.actions.enqueue(self.outbox.store_queued)
        elif (due := self.outbox.due_command) and not self._waits_for_goal(due):
            self.actions.enqueue(self._submit_due_command)
        elif self._next_is_due and self.chat.queued[0].is_command:
            self.commands.plan.withdraw_offer()
            self.actions.enqueue(self._run_next_command)
        elif self._next_is_due:
            self._submit(self.chat.queued.pop(0))

    @property
    def _next_is_due(self) -> bool:
        return bool(self.chat.queued) and not (self.chat.busy or self.chat.stored)

    async def _run_next_command(self) -> None:
        """It leaves the queue only now, since an earlier action may have started a turn."""
        if self._next_is_due and self.chat.queued[0].is_command:
            await self._run_command(self.chat.queued.pop(0))

    def _settle_with_goal(self, message: TypedMessage) -> None:
        """A goal with no check goes from turn to turn, and leaves no time for a queued command."""
        goal, command = self.chat.goal, self.commands.named(message.slash_name)
        if not (self.chat.busy and goal and goal.status == "active" and not goal.check and command):
            return
        if command.takes_back:  # Later it would take back another round than the user means.
            self.actions.enqueue(self.outbox.pause_goal)
        elif command.between_turns:
            waits = f"/{message.slash_name} waits until the goal's work ends."
            self.show(notice(f"{waits} /goal pause ends it after this round."))

    def _waits_for_goal(self, message: TypedMessage) -> bool:
        """The goal's next turn is about to begin, and the command would be refused."""
        command = self.commands.named(message.slash_name)
        return bool(command and command.between_turns and self.chat.goal_goes_on)

    async def _submit_due_command(self) -> None:
        message = await self.outbox.take_due_command()
        if message and message.is_command:
            await self._run_command(message)
        elif message:  # Another client has changed the queue meanwhile.
            self.outbox.send(message)

    def _submit(self, message: TypedMessage) -> None:
        self.commands.plan.withdraw_offer()
        if message.is_command:
            self.actions.enqueue(partial(self._run_command, message))
        else:
            self.outbox.send(message)

    async def _enter_custom_prompt(self, message: TypedMessage, queue: bool) -> None:
        """The server expands a custom prompt. Any other unknown name must not reach the model."""
        name = message.slash_name
        try:
            prompts = await self.completions.prompt_names()
        except TriodeError:
            self.composer.give_back([message])
            raise
        if name.casefold() in prompts:
            self.enter(message._replace(is_command=False), queue)
        else:
            self.composer.give_back([message])
            advice = _advice(name, [*self.commands.table, *prompts])
            self.show(warning(f"There is no /{name}. {advice}"))

    async def _run_command(self, message: TypedMessage) -> None:
        name = message.slash_name
        command = self.commands.named(name)
        argument = message.text.removeprefix(f"/{name}").strip()
        if command and command.waits_for_turn(argument) and (self.chat.turn or self.chat.attempts):
            self.composer.give_back([message])
            keys = f"{self.queue_key} queues it, and Esc stops this turn"
            raise TriodeError(f"/{name} works between turns. {keys}.")
        if message.images and not (command and command.with_message):
            self.composer.give_back([message])
            raise TriodeError(f"{f'/{name}' if name else 'A shell command'} cannot take an image.")
        try:
            if name:
                await self._run_slash_command(name, argument, message)
            else:
                await self.outbox.run_in_shell(message.text[1:].strip())
        except TriodeError:
            if self.returns_failed and len(message.text.split()) > 1:
                self.composer.give_back([message])
            raise

    async def _run_slash_command(self, name: str, argument: str, message: TypedMessage) -> None:
        command = self.commands.named(name)
        if not command:  # Another kind of front end has queued it.
            raise TriodeError(f"There is no /{name} here.")
        if argument and not command.takes:
            raise TriodeError(f"/{name} takes no argument.")
        if command.with_message:
            await command.with_message(message._replace(text=argument, is_command=False))
        else:
            await command.run(argument)


def _advice(name: str, known: list[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name.casefold(), known, cutoff=0.7)
    return f"Did you mean /{close[0]}?" if close else "/help lists the commands."
