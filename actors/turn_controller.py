"""The turn controller: it reads a thread's requests, and runs at most one turn at a time.

What a request does depends on whether one is running:

    request              idle                     a turn is running
    -------------------  -----------------------  --------------------------------------
    input                starts a turn            joins its inbox, for its next step
    queued input, goal   starts a turn            waits for the turn's end
    interrupt            is refused               cancels its scope
    change of settings   is applied               is checked, and kept for the next turn
    undo, compact, ...   is carried out           is refused

A turn that has closed its inbox is about to end. A request then waits for that, and finds the
thread idle. While a turn runs, the controller never waits for a client to read, so an interrupt
cannot queue behind output: answers that take time come from tasks of their own.

This module reads and routes the requests, and `control/` has the parts that carry them out.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import trio
from msgspec import Struct

from triode.actors.control.configuration import Configuration
from triode.actors.control.inputs import Inputs
from triode.actors.control.scheduler import Scheduler, acknowledge
from triode.actors.control.tasks import Tasks
from triode.actors.stream_reader import usage_update, warm_up
from triode.actors.subagents.manager import SubAgents
from triode.actors.system.channels import Reply
from triode.actors.system.faults import contained, start_contained
from triode.actors.turn import rewind
from triode.actors.turn.loop import TurnTask
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.screening import prompt_beside_input, screen_prompt
from triode.actors.turn.setup import TurnSetup
from triode.actors.turn.side import SideQuestions
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import goals, queue, requests
from triode.pipeline.protocol.base import Empty, ProtocolError, Request
from triode.pipeline.protocol.diffs import FileRevert
from triode.pipeline.protocol.environments import ForMachine
from triode.pipeline.protocol.extensions import (
    AgentInterrupt,
    AgentRead,
    AgentsList,
    AgentSteer,
    ReviewStart,
)
from triode.pipeline.protocol.overrides import overrides_of
from triode.pipeline.protocol.settings import settings_updated
from triode.pipeline.protocol.threads import ThreadSettings
from triode.pipeline.protocol.worktrees import WorktreeMerge
from triode.pipeline.transcript.records import NameRecord
from triode.pipeline.transcript.views import context_shares

# For a thread on another machine, these are answered there.
_ABOUT_MACHINE = ForMachine | requests.JobsRequest


class Submission(Struct, frozen=True):
    """A request to the controller, with the slot for its answer."""

    request: Request[Any]
    reply: Reply[Any]
    caller: Caller | None = None  # None for a request that needs no client's settings.
    client_id: str = ""  # Tells apart clients whose callers are equal.


class Attach(Request[ThreadSettings]):
    """A client opens the thread, with these settings."""

    overrides: dict[str, Any]
    cwd: str | None


class OverridesRead(Request[dict[str, Any]]):
    """The client's flags, with the settings that it has changed in this thread."""


class HasTurn(Request[bool]):
    """Whether a turn runs. The answer waits for one that is being set up, as from the queue."""


class TaskStart(Request[Empty]):
    """Starts a sub-agent's turn. `task` puts the messages for it into its inbox."""

    task: TurnTask
    output_schema: dict[str, Any] | None


# A client that only looks at a thread must not lend its rights to the turns that follow.
_LOOKS = (
    HasTurn,
    *(Attach, OverridesRead, AgentsList, AgentRead, queue.QueueList, goals.ThreadGoalGet),
    *(requests.JobsList, requests.GrantsList, requests.ThreadContextRead, requests.ThreadSideAsk),
    requests.ThreadSideCancel,
)


class TurnController:
    """The actor. Each session has one, and `serve` runs until the session is stopped."""

    def __init__(
        self, session: SessionResources, subagents: SubAgents, caller: Caller, nursery: trio.Nursery
    ) -> None:
        self._session = session
        self._journal = session.journal
        self._subagents = subagents
        self._nursery = nursery
        self._config = Configuration(session, subagents, caller)
        self._scheduler = Scheduler(session, subagents, self._config, nursery)
        self._queue = self._scheduler.queue
        self._inputs = Inputs(session, self._config, self._scheduler, nursery)
        self._tasks = Tasks(session, subagents, self._scheduler)
        self._side = SideQuestions(session.journal)

    async def serve(self, submissions: trio.MemoryReceiveChannel[Submission]) -> None:
        async with contained("Recovering the last turn"):
            await rewind.recover(self._journal, self._config.caller)
        with closing(self._config):
            async for submission in submissions:
                async with self._scheduler.deciding:
                    with submission.reply.catching(), self._as_sender_of(submission):
                        if prompt := prompt_beside_input(submission.request):
                            setup = await self._scheduler.setup()
                            await self._nursery.start(self._screen, submission, prompt, setup)
                        else:
                            await self._handle(submission.request, submission.reply)

    async def _screen(
        self,
        submission: Submission,
        prompt: str,
        setup: TurnSetup,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Handles the request once hooks have let its prompt through, which may take long."""
        task_status.started()
        with submission.reply.catching():
            await screen_prompt(prompt, self._session, setup)
            async with self._scheduler.deciding:
                with self._as_sender_of(submission):
                    await self._handle(submission.request, submission.reply)

    @contextmanager
    def _as_sender_of(self, submission: Submission) -> Iterator[None]:
        """The thread takes that client's settings, and keeps them unless it only looks."""
        watches = isinstance(submission.request, _LOOKS) and self._scheduler.turn
        with self._config.switching_back() if watches else nullcontext():
            if submission.caller:
                is_attaching = isinstance(submission.request, Attach)
                self._config.switch_to(submission.caller, submission.client_id, is_attaching)
            yield

    async def _handle(self, request: Request[Any], reply: Reply[Any]) -> None:
        jobs, keeper, scheduler = self._session.jobs, self._session.goals, self._scheduler
        match request:
            case _ if isinstance(request, _ABOUT_MACHINE) and (machine := self._config.machine()):
                scheduler.answer_later(reply, partial(machine.answer, request))
            case ForMachine():
                raise ProtocolError("this thread is on no other machine")
            case requests.TurnStart():
                await self._inputs.start(request, reply)
            case requests.TurnSteer():
                await self._inputs.steer(request, reply)
            case requests.ThreadInjectItems():
                await self._inputs.inject(request, reply)
            case requests.TurnInterrupt():
                self._inputs.interrupt(request, reply)
            case requests.TurnBackground():
                if scheduler.turn:
                    scheduler.turn.inbox.release_calls()
                reply.send(Empty())
            case requests.ThreadSideAsk():
                setup = await scheduler.setup()
                scheduler.answer_later(reply, partial(self._side.ask, request, setup))
            case requests.ThreadSideCancel():
                self._side.cancel(request.question_id)
                reply.send(Empty())
            case queue.QueueList():
                reply.send(requests.Page(self._queue.listing()))
            case (
                queue.QueueAdd() | queue.QueueUpdate() | queue.QueueDelete() | queue.QueueReorder()
            ):
                await self._edit_queue(request, reply)
            case queue.QueueStart():
                await scheduler.require_idle()
                await scheduler.start_queued(request.queued_submission_id, reply)
            case goals.ThreadGoalGet():
                reply.send(goals.GoalResult(keeper.goal))
            case goals.ThreadGoalSet():
                await self._set_goal(request, reply)
            case goals.ThreadGoalClear():
                await self._store(reply, keeper.clear)
            case goals.ThreadCheck():
                await self._tasks.check(request.command, reply)
            case requests.ThreadShellCommand():
                await self._tasks.shell_command(request, reply)
            case requests.ThreadCompactStart():
                await self._tasks.compact(request.focus, reply)
            case ReviewStart():
                await self._tasks.review(request, reply)
            case FileRevert():
                await self._tasks.revert_file(request, reply)
            case WorktreeMerge():
                await self._tasks.merge(request, reply)
            case TaskStart():
                turn = await scheduler.new_turn(output_schema=request.output_schema)
                await scheduler.start(turn, request.task, acknowledge(reply, Empty()))
            case Attach():
                caller = await self._config.changed(request.overrides, request.cwd)
                chosen, in_use = await self._config.change(caller, scheduler.setup_in_use())
                reply.send(chosen.summary())
                start_contained(self._nursery, "Preparing the thread", partial(self._greet, in_use))
            case requests.ThreadSettingsUpdate():
                caller = await self._config.changed(
                    overrides_of(request), request.cwd, is_switch=True
                )
                chosen, _ = await self._config.change(caller, scheduler.setup_in_use())
                if not scheduler.setup_in_use():
                    await self._config.remember_folder(chosen.summary())
                reply.send(chosen.summary())
                self._config.share(chosen.summary())
                updated = settings_updated(request.thread_id, chosen.summary())
                self._nursery.start_soon(self._journal.record, updated)
            case HasTurn():
                reply.send(scheduler.setup_in_use() is not None)
            case OverridesRead():
                reply.send(self._config.caller.overrides)
            case requests.ThreadContextRead():
                overhead = (await scheduler.setup()).overhead
                reply.send(requests.Page(context_shares(self._journal.state.history, overhead)))
            case AgentsList():
                reply.send(requests.Page(self._subagents.listing()))
            case AgentRead() | AgentSteer() | AgentInterrupt():
                scheduler.answer_later(reply, partial(self._subagents.answer, request))
            case requests.JobsList():
                reply.send(requests.Page(jobs.listing()))
            case requests.JobTerminate():
                scheduler.answer_later(reply, partial(jobs.terminate, request.process_id))
            case requests.JobsClean():
                scheduler.answer_later(reply, jobs.terminate_all)
            case requests.GrantsList() | requests.GrantsAdd() | requests.GrantsRevoke():
                config, grants = (await scheduler.setup()).config, self._session.grants
                answer = partial(grants.answer, request, config)
                if machine := self._config.machine():
                    answer = partial(machine.answer_about_grants, request, grants, config)
                scheduler.answer_later(reply, answer)
            case requests.ThreadNameSet():
                scheduler.answer_later(reply, partial(self._set_name, request.name))
            case requests.ThreadUndo() | requests.ThreadRedo() | requests.ThreadRevert():
                await scheduler.require_idle()
                window, machine = self._session.context_window, self._config.machine()
                reply.send(
                    await rewind.go_back(
                        request, self._journal, self._config.caller, window.cancel_summary, machine
                    )
                )
                if isinstance(request, requests.ThreadRevert):
                    await self._report_context()
            case _:
                raise ProtocolError(f"a thread cannot handle {type(request).__name__}")

    async def _edit_queue(self, request: queue.QueueEdit, reply: Reply[Any]) -> None:
        change, result = await self._queue.prepare(request, self._config.caller.cwd)

        async def edit() -> object:
            await self._journal.record(change)
            await self._journal.record(self._queue.update())
            return result

        await self._store(reply, edit)
        is_added = isinstance(request, queue.QueueAdd)
        if is_added and not await self._scheduler.running() and self._queue.has_turn:
            await self._scheduler.start_next()

    async def _set_goal(self, request: goals.ThreadGoalSet, reply: Reply[Any]) -> None:
        if request.status in (None, "active"):
            self._config.refuse_plan_mode(self._config.caller)
        await self._store(reply, partial(self._session.goals.set, request))
        if not await self._scheduler.running() and self._session.goals.next_turn:
            await self._scheduler.start_next()

    async def _store(self, reply: Reply[Any], change: Callable[[], Awaitable[object]]) -> None:
        """Changes the thread's state now, and answers once that is in the file.

        `change` must record before it first waits, which it then does in a task of its own.
        """

        async def run(task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            with reply.catching():
                await self._journal.record(acknowledge(reply, await change()))

        await self._nursery.start(run)

    async def _set_name(self, name: str) -> Empty:
        await self._journal.record(NameRecord(name))
        await self._journal.flush()
        return Empty()

    async def _report_context(self) -> None:
        with suppress(TriodeError):  # The next turn reports a fault in the settings.
            setup = await self._scheduler.setup()
            usage = usage_update(self._journal.state, setup.model, setup.overhead)
            await self._journal.record(usage)

    async def _greet(self, setup: TurnSetup) -> None:
        """Tells a new client how the thread stands, and connects to the model."""
        state = self._journal.state
        await self._journal.warn_once(*setup.warnings)
        if state.goal or state.queue:
            await self._journal.record(*self._session.goals.updates(), self._queue.update())
        if state.history:
            usage = usage_update(state, setup.model, setup.overhead)
            jobs = self._session.machine.in_use or self._session.jobs
            await self._journal.record(usage, jobs.update())
        await warm_up(setup.model, setup.empty_request(turn_id=""))
