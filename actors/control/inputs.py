"""The user's messages, which start a turn or join the running one, and interrupts."""

from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.control.configuration import Configuration
from triode.actors.control.scheduler import Scheduler, acknowledge
from triode.actors.system.channels import Reply
from triode.actors.transcript_writer import Flush
from triode.actors.turn.inbox import PendingInput, read_context, read_injected, read_input
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.setup import thread_settings
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import TriodeError
from triode.pipeline.goals import check_terms
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.overrides import overrides_of, tier_overrides, with_overrides
from triode.pipeline.transcript.reader import turn_of
from triode.pipeline.transcript.records import InputRecord


class Inputs:
    def __init__(
        self,
        session: SessionResources,
        config: Configuration,
        scheduler: Scheduler,
        nursery: trio.Nursery,
    ) -> None:
        self._session = session
        self._journal = session.journal
        self._config = config
        self._scheduler = scheduler
        self._nursery = nursery

    async def start(self, request: requests.TurnStart, reply: Reply[Any]) -> None:
        received = await self._read(request)
        caller = await self._config.changed(overrides_of(request), request.cwd)
        if terms := request.goal:
            check_terms(None, terms.check, terms.token_budget)
            self._config.refuse_plan_mode(caller)
            self._session.goals.expect(received.typed.id, terms)
        if turn := await self._scheduler.running():
            thread_settings(caller, self._journal.state)  # Raises, so that no bad setting is kept.
        else:
            tier = tier_overrides(t) if (t := request.service_tier_for_turn) else {}
            turn = await self._scheduler.new_turn(
                with_overrides(caller, tier, None), request.output_schema
            )
        self._config.caller = caller
        answer = acknowledge(reply, requests.TurnResult(turn_of(turn.began)))
        await self._add_input(turn, received, answer)

    async def steer(self, request: requests.TurnSteer, reply: Reply[Any]) -> None:
        received = await self._read(request)
        if turn := await self._scheduler.running():
            _expect(f"`{request.expected_turn_id}`", f"`{turn.id}`")
        elif request.expected_turn_id == self._journal.state.last_turn_id:
            turn = await self._scheduler.new_turn()  # The turn ended just as the user steered it.
        else:
            raise TriodeError("no active turn to steer")
        await self._add_input(turn, received, acknowledge(reply, requests.Steered(turn.id)))

    async def inject(self, request: requests.ThreadInjectItems, reply: Reply[Any]) -> None:
        messages = await read_injected(request.items, self._config.caller.cwd)
        if turn := await self._scheduler.running():
            for message in messages:
                turn.inbox.add_note(message)
        else:
            await self._journal.add_history(*messages)
        reply.send(Empty())

    def interrupt(self, request: requests.TurnInterrupt, reply: Reply[Any]) -> None:
        turn = self._scheduler.turn
        if not request.turn_id:  # Codex's terminal means whichever turn is running, if any is.
            if turn is None:
                reply.send(Empty())
                return
            request = replace(request, turn_id=turn.id)
        if turn is None or (turn.ended.is_set() and turn.id != request.turn_id):
            raise TriodeError("no active turn to interrupt")
        # The client may not have heard yet of a turn that followed by itself.
        if not (self._scheduler.followed_id and request.turn_id == self._scheduler.followed_id):
            _expect(request.turn_id, turn.id)
        turn.interrupt(request.send_steers)

        async def once_ended() -> Empty:
            await turn.ended.wait()
            return Empty()

        self._scheduler.answer_later(reply, once_ended)

    async def _read(self, request: requests.TurnStart | requests.TurnSteer) -> InputRecord:
        received = await read_input(
            request.input, self._config.caller.cwd, request.client_user_message_id
        )
        if (entries := request.additional_context) is None:
            return received
        return replace(received, context=await read_context(entries, self._session.secrets))

    async def _add_input(self, turn: Turn, received: InputRecord, answer: Flush) -> None:
        """Input is acknowledged only once it is in the file, so that no kill can lose it."""
        steers = turn is self._scheduler.turn
        pending = PendingInput(received.message, received.typed, needs_answer=True, steers=steers)

        async def add_to_running_turn(task_status: trio.TaskStatus[None]) -> None:
            task_status.started()  # Recording may wait for a client, which the controller must not.
            turn.inbox.fulfil(pending)
            await self._journal.record(received, answer)

        if steers:
            turn.inbox.expect()
            await self._nursery.start(add_to_running_turn)
        else:
            turn.inbox.put(pending)
            await self._scheduler.start(turn, None, received, answer)


def _expect(expected: str, active: str) -> None:
    if expected != active:  # Codex's Python SDK reads the active id from the end of this.
        raise TriodeError(f"expected active turn id {expected} but found {active}")
