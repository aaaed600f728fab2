"""The turn controller. It owns a thread's history and reads submissions while a turn runs.

While one does, nothing here waits on output, so an interrupt never queues behind any.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.stream_reader import warm_up
from triode.actors.subagents.tools import agents_of
from triode.actors.system.channels import Reply
from triode.actors.system.faults import contained, start_contained
from triode.actors.transcript_writer import Flush, JournalEntry
from triode.actors.turn import rewind
from triode.actors.turn.inbox import PendingInput, read_input
from triode.actors.turn.loop import TurnTask, run_turn
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.setup import (
    Setup,
    TurnConfig,
    apply_config,
    resolve_config,
    thread_settings,
)
from triode.actors.turn.turn import Turn, usage_update
from triode.actors.turn.user_command import start_user_command
from triode.pipeline import sampling
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.base import Empty, Request
from triode.pipeline.protocol.extensions import AgentsList, ReviewStart, ReviewStarted
from triode.pipeline.protocol.overrides import overrides_of, with_overrides
from triode.pipeline.protocol.settings import settings_updated
from triode.pipeline.protocol.threads import ThreadSettings
from triode.pipeline.transcript.reader import turn_of
from triode.pipeline.transcript.records import InputRecord, ItemRecord, NameRecord
from triode.pipeline.transcript.views import context_shares


class Submission(Struct, frozen=True):
    request: Request[Any]
    reply: Reply[Any]
    caller: Caller | None = None


class Attach(Request[ThreadSettings]):
    """A client opens the thread, with these settings."""

    overrides: dict[str, Any]
    cwd: str | None


class TaskStart(Request[Empty]):
    """A sub-agent's turn, whose `errand` hands it its mail."""

    task: TurnTask
    output_schema: dict[str, Any] | None


class TurnController:
    def __init__(self, around: SessionResources, caller: Caller, nursery: trio.Nursery) -> None:
        self._around = around
        self._journal = around.journal
        self._caller = caller
        self._nursery = nursery
        self._turn: Turn | None = None
        self._caller_name = ""  # Whose `_caller` is.
        self._other_callers: dict[str, Caller] = {}  # With the settings that each has changed.

    async def serve(self, submissions: trio.MemoryReceiveChannel[Submission]) -> None:
        # Input that a crash overtook is shown as part of the turn that is about to be closed.
        await self._journal.record(*map(ItemRecord, self._journal.state.unshown_input()))
        async with contained("Recovering the last turn"):
            await rewind.recover(self._around, self._caller)
        async for submission in submissions:
            with submission.reply.catching():
                if submission.caller:
                    self._act_for(submission.caller)
                await self._handle(submission.request, submission.reply)

    def _act_for(self, caller: Caller) -> None:
        """Callers share the thread and its folder, but not each other's keys or rights."""
        if (name := repr(caller)) != self._caller_name:
            self._other_callers[self._caller_name] = self._caller
            self._caller_name = name
            self._caller = replace(self._other_callers.pop(name, caller), cwd=self._caller.cwd)

    async def _handle(self, request: Request[Any], reply: Reply[Any]) -> None:
        processes = self._around.processes
        match request:
            case requests.TurnStart():
                await self._start(request, reply)
            case requests.TurnSteer():
                await self._steer(request, reply)
            case requests.TurnInterrupt():
                self._interrupt(request, reply)
            case requests.ThreadShellCommand():
                await self._shell_command(request, reply)
            case requests.ThreadCompactStart():
                await self._require_idle()
                task = partial(self._around.room.compact_now, focus=request.focus)
                await self._launch_turn(await self._new_turn(), task, _acknowledge(reply, Empty()))
            case ReviewStart():
                await self._review(request, reply)
            case TaskStart():
                turn = await self._new_turn(output_schema=request.output_schema)
                await self._launch_turn(turn, request.task, _acknowledge(reply, Empty()))
            case AgentsList():
                reply.send(requests.Page(agents_of(self._around).team.listing()))
            case Attach():
                chosen, in_force = await self._configure(request.overrides, request.cwd)
                reply.send(chosen.summary())
                update = partial(self._bring_up_to_date, in_force)
                start_contained(self._nursery, "Preparing the thread", update)
            case requests.ThreadSettingsUpdate():
                chosen, _ = await self._configure(overrides_of(request), request.cwd)
                updated = chosen.summary()
                reply.send(updated)
                told = settings_updated(request.thread_id, updated)
                self._nursery.start_soon(self._journal.record, told)
            case requests.ThreadContextRead():
                overhead = (self._setup_in_use() or await self._set_up({})).overhead
                reply.send(requests.Page(context_shares(self._journal.state.history, overhead)))
            case requests.JobsList():
                reply.send(requests.Page(processes.listing()))
            case requests.JobTerminate():
                self._answer_later(reply, partial(processes.terminate, request.process_id))
            case requests.JobsClean():
                self._answer_later(reply, processes.terminate_all)
            case requests.ThreadNameSet():
                self._answer_later(reply, partial(self._name, request.name))
            case requests.ThreadUndo() | requests.ThreadRedo() | requests.ThreadRevert():
                await self._require_idle()
                reply.send(await rewind.carry_out(request, self._around, self._caller))

    async def _start(self, request: requests.TurnStart, reply: Reply[Any]) -> None:
        received = await self._read(request)
        if turn := await self._running():
            self._change_later_turns(
                with_overrides(self._caller, overrides_of(request), request.cwd)
            )
        else:
            turn = await self._new_turn(overrides_of(request), request.cwd, request.output_schema)
        await self._give(
            turn, received, _acknowledge(reply, requests.TurnResult(turn_of(turn.began)))
        )

    async def _steer(self, request: requests.TurnSteer, reply: Reply[Any]) -> None:
        received = await self._read(request)
        if turn := await self._running():
            _expect(f"`{request.expected_turn_id}`", f"`{turn.id}`")
        elif request.expected_turn_id == self._journal.state.last_turn_id:
            turn = await self._new_turn()
        else:
            raise TriodeError("no active turn to steer")
        await self._give(turn, received, _acknowledge(reply, requests.Steered(turn.id)))

    async def _give(self, turn: Turn, received: InputRecord, answer: Flush) -> None:
        """Input is acknowledged only once it is in the file, so that no kill can lose it."""
        mail = PendingInput(received.message, received.typed, wakes=True)

        async def join(task_status: trio.TaskStatus[None]) -> None:
            task_status.started()  # Recording may wait on output, which the controller must not.
            turn.inbox.fulfil(mail)
            await self._journal.record(received, answer)

        if turn is self._turn:
            turn.inbox.expect()
            await self._nursery.start(join)
        else:
            turn.inbox.put(mail)
            await self._launch_turn(turn, None, received, answer)

    def _interrupt(self, request: requests.TurnInterrupt, reply: Reply[Any]) -> None:
        turn = self._turn
        if turn is None or (turn.ended.is_set() and turn.id != request.turn_id):
            raise TriodeError("no active turn to interrupt")
        _expect(request.turn_id, turn.id)
        turn.interrupt()

        async def once_ended() -> Empty:
            await turn.ended.wait()
            return Empty()

        self._answer_later(reply, once_ended)

    async def _shell_command(self, request: requests.ThreadShellCommand, reply: Reply[Any]) -> None:
        task = partial(start_user_command, script=request.command)
        if turn := await self._running():
            reply.send(Empty())
            await task(turn)
        else:
            await self._launch_turn(await self._new_turn(), task, _acknowledge(reply, Empty()))

    async def _review(self, request: ReviewStart, reply: Reply[Any]) -> None:
        from triode.actors.subagents.review import run_review

        await self._require_idle()
        turn = await self._new_turn()
        started = ReviewStarted(turn_of(turn.began), self._journal.thread_id)
        task = partial(run_review, target=request.target)
        await self._launch_turn(turn, task, _acknowledge(reply, started))

    async def _name(self, name: str) -> Empty:
        await self._journal.record(NameRecord(name))
        await self._journal.flush()
        return Empty()

    async def _running(self) -> Turn | None:
        """The turn that still takes input. One that is winding down is waited for."""
        if self._turn and self._turn.inbox.open:
            return self._turn
        if self._turn:
            await self._turn.ended.wait()
        return None

    async def _require_idle(self) -> None:
        if await self._running():
            raise TriodeError("a turn is running; wait for it or interrupt it first")

    async def _read(self, request: requests.TurnStart | requests.TurnSteer) -> InputRecord:
        return await read_input(request.input, self._caller.cwd, request.client_user_message_id)

    def _setup_in_use(self) -> Setup | None:
        return self._turn.setup if self._turn and not self._turn.ended.is_set() else None

    async def _configure(
        self, overrides: dict[str, Any], cwd: str | None
    ) -> tuple[TurnConfig, Setup]:
        """What the caller's next turn will have, and what is in force now."""
        if not (in_use := self._setup_in_use()):
            setup = await self._set_up(overrides, cwd)
            return setup, setup
        caller = with_overrides(self._caller, overrides, cwd)
        chosen = await resolve_config(self._around, caller)
        self._caller = caller
        return chosen, in_use

    async def _set_up(self, overrides: dict[str, Any], cwd: str | None = None) -> Setup:
        assert not self._setup_in_use()
        caller = with_overrides(self._caller, overrides, cwd)
        setup = await apply_config(self._around, await resolve_config(self._around, caller))
        self._caller = caller  # Only now, so that a bad setting does not stick.
        return setup

    def _change_later_turns(self, caller: Caller) -> None:
        thread_settings(caller, self._journal.state)  # Raises, so that a bad one does not stick.
        self._caller = caller

    async def _new_turn(
        self,
        overrides: dict[str, Any] | None = None,
        cwd: str | None = None,
        output_schema: dict[str, Any] | None = None,
    ) -> Turn:
        setup = await self._set_up(overrides or {}, cwd)
        if setup.settings.config.max_cost and setup.model.cost(sampling.Usage()) is None:
            raise TriodeError(
                f"max_cost cannot be enforced: the price of {setup.model.name} is not known. "
                f'Set it under [models."{setup.model.name}"], or use max_tokens.'
            )
        await self._around.warn_once(*setup.warnings)
        if output_schema is None:
            return Turn(self._around, setup, None)
        from triode.pipeline.output_schema import OutputSchema

        return Turn(self._around, setup, OutputSchema(output_schema))

    async def _launch_turn(self, turn: Turn, task: TurnTask | None, *opening: JournalEntry) -> None:
        self._turn = turn
        await self._nursery.start(run_turn, turn, task, opening)

    async def _bring_up_to_date(self, setup: Setup) -> None:
        await self._around.warn_once(*setup.warnings)
        if self._journal.state.history:
            usage = usage_update(self._journal.state, setup)
            await self._journal.record(usage, self._around.processes.update())
        request = sampling.ModelRequest(
            instructions=setup.instructed.text, tools=setup.toolbox.specs, items=(), turn_id=""
        )
        await warm_up(setup.model, request)

    def _answer_later(self, reply: Reply[Any], work: Callable[[], Awaitable[object]]) -> None:
        async def answer() -> None:
            with reply.catching():
                reply.send(await work())

        self._nursery.start_soon(answer)


def _acknowledge(reply: Reply[Any], result: object) -> Flush:
    """Sent by the writer, so it follows the records before it and precedes the events after it.

    A write that fails does not change it: the turn goes on, and the writer warns and retries.
    """
    return Flush(Reply(lambda _: reply.send(result)))


def _expect(expected: str, active: str) -> None:
    if expected != active:  # Codex's Python SDK reads the active id from the end of this.
        raise TriodeError(f"expected active turn id {expected} but found {active}")
