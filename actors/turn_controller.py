"""The turn controller: it reads a thread's requests, and runs at most one turn at a time.

A turn is a task in the controller's nursery, so the controller goes on reading while it runs.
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

The controller also starts turns by itself, when one has ended: for steers that an interrupt handed
over, or else, if the turn went well, for the first queued input or for the goal.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.stream_reader import usage_update, warm_up
from triode.actors.subagents.manager import SubAgents
from triode.actors.system.channels import Reply
from triode.actors.system.faults import contained, start_contained
from triode.actors.transcript_writer import Flush, JournalEntry
from triode.actors.turn import rewind
from triode.actors.turn.inbox import PendingInput, read_context, read_injected, read_input
from triode.actors.turn.loop import TurnTask, run_turn
from triode.actors.turn.queue import Queue
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.screening import prompt_beside_input, screen_prompt
from triode.actors.turn.setup import (
    TurnSetup,
    apply_config,
    changed_caller,
    resolve_config,
    thread_settings,
)
from triode.actors.turn.side import ask_aside
from triode.actors.turn.turn import Turn
from triode.actors.worktrees.use import WorktreeUse
from triode.pipeline import sampling
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.goals import check_terms
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import goals, queue, requests
from triode.pipeline.protocol.base import Empty, ProtocolError, Request
from triode.pipeline.protocol.extensions import (
    AgentInterrupt,
    AgentRead,
    AgentsList,
    AgentSteer,
    ReviewStart,
    ReviewStarted,
)
from triode.pipeline.protocol.overrides import overrides_of, with_overrides
from triode.pipeline.protocol.settings import settings_updated
from triode.pipeline.protocol.threads import ThreadSettings
from triode.pipeline.protocol.worktrees import WorktreeMerge
from triode.pipeline.transcript.reader import turn_of
from triode.pipeline.transcript.records import InputRecord, ItemRecord, NameRecord
from triode.pipeline.transcript.settings import to_remember
from triode.pipeline.transcript.views import context_shares
from triode.pipeline.turn_config import TurnConfig


class Submission(Struct, frozen=True):
    """A request to the controller, with the slot for its answer."""

    request: Request[Any]
    reply: Reply[Any]
    caller: Caller | None = None  # None for a request that needs no client's settings.


class Attach(Request[ThreadSettings]):
    """A client opens the thread, with these settings."""

    overrides: dict[str, Any]
    cwd: str | None


class TaskStart(Request[Empty]):
    """Starts a sub-agent's turn. `task` puts the messages for it into its inbox."""

    task: TurnTask
    output_schema: dict[str, Any] | None


class TurnController:
    """The actor. Each session has one, and `serve` runs until the session is stopped."""

    def __init__(
        self, session: SessionResources, subagents: SubAgents, caller: Caller, nursery: trio.Nursery
    ) -> None:
        self._session = session
        self._journal = session.journal
        self._subagents = subagents
        self._nursery = nursery
        self._queue = Queue(session.journal)
        self._worktree_use = WorktreeUse()
        self._turn: Turn | None = None
        self._followed_id = ""  # The turn before, if the controller started this one by itself.
        self._deciding = trio.StrictFIFOLock()  # Held for a request, or to start the next turn.
        # The client that sent the latest request, with the settings that it has changed since.
        self._caller = caller
        self._caller_key = ""
        self._other_callers: dict[str, Caller] = {}

    async def serve(self, submissions: trio.MemoryReceiveChannel[Submission]) -> None:
        # If the last turn crashed, show the input that it never read, then record its end.
        await self._journal.record(*map(ItemRecord, self._journal.state.unshown_input()))
        async with contained("Recovering the last turn"):
            await rewind.recover(self._journal, self._caller)
        with closing(self._worktree_use):
            async for submission in submissions:
                async with self._deciding:
                    with submission.reply.catching():
                        self._switch_to(submission.caller)
                        if prompt := prompt_beside_input(submission.request):
                            setup = self._setup_in_use() or await self._set_up(self._caller)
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
            async with self._deciding:
                self._switch_to(submission.caller)
                await self._handle(submission.request, submission.reply)

    async def _handle(self, request: Request[Any], reply: Reply[Any]) -> None:
        jobs, keeper = self._session.jobs, self._session.goals
        match request:
            case requests.TurnStart():
                await self._start(request, reply)
            case requests.TurnSteer():
                await self._steer(request, reply)
            case requests.ThreadInjectItems():
                await self._inject(request, reply)
            case requests.TurnInterrupt():
                self._interrupt(request, reply)
            case requests.TurnBackground():
                if self._turn:
                    self._turn.inbox.release_calls()
                reply.send(Empty())
            case requests.ThreadSideAsk():
                setup = self._setup_in_use() or await self._set_up(self._caller)
                self._answer_later(
                    reply, partial(ask_aside, request.question, setup, self._journal)
                )
            case queue.QueueList():
                reply.send(requests.Page(self._queue.listing()))
            case (
                queue.QueueAdd() | queue.QueueUpdate() | queue.QueueDelete() | queue.QueueReorder()
            ):
                await self._edit_queue(request, reply)
            case queue.QueueStart():
                await self._require_idle()
                await self._start_queued(request.queued_submission_id, reply)
            case goals.ThreadGoalGet():
                reply.send(goals.GoalResult(keeper.goal))
            case goals.ThreadGoalSet():
                await self._set_goal(request, reply)
            case goals.ThreadGoalClear():
                await self._store(reply, keeper.clear)
            case goals.ThreadCheck():
                await self._check(request.command, reply)
            case requests.ThreadShellCommand():
                await self._shell_command(request, reply)
            case requests.ThreadCompactStart():
                await self._compact(request.focus, reply)
            case ReviewStart():
                await self._review(request, reply)
            case WorktreeMerge():
                await self._merge(request, reply)
            case TaskStart():
                turn = await self._new_turn(output_schema=request.output_schema)
                await self._start_turn(turn, request.task, _acknowledge(reply, Empty()))
            case Attach():
                caller = await self._changed(request.overrides, request.cwd)
                chosen, in_use = await self._configure(caller)
                reply.send(chosen.summary())
                start_contained(self._nursery, "Preparing the thread", partial(self._greet, in_use))
            case requests.ThreadSettingsUpdate():
                caller = await self._changed(overrides_of(request), request.cwd, is_switch=True)
                chosen, _ = await self._configure(caller)
                await self._remember_folder(chosen.summary())
                reply.send(chosen.summary())
                updated = settings_updated(request.thread_id, chosen.summary())
                self._nursery.start_soon(self._journal.record, updated)
            case requests.ThreadContextRead():
                overhead = (self._setup_in_use() or await self._set_up(self._caller)).overhead
                reply.send(requests.Page(context_shares(self._journal.state.history, overhead)))
            case AgentsList():
                reply.send(requests.Page(self._subagents.listing()))
            case AgentRead() | AgentSteer() | AgentInterrupt():
                self._answer_later(reply, partial(self._subagents.answer, request))
            case requests.JobsList():
                reply.send(requests.Page(jobs.listing()))
            case requests.JobTerminate():
                self._answer_later(reply, partial(jobs.terminate, request.process_id))
            case requests.JobsClean():
                self._answer_later(reply, jobs.terminate_all)
            case requests.GrantsList() | requests.GrantsAdd() | requests.GrantsRevoke():
                config = (self._setup_in_use() or await self._set_up(self._caller)).config
                self._answer_later(reply, partial(self._session.grants.answer, request, config))
            case requests.ThreadNameSet():
                self._answer_later(reply, partial(self._set_name, request.name))
            case requests.ThreadUndo() | requests.ThreadRedo() | requests.ThreadRevert():
                await self._require_idle()
                window = self._session.context_window
                reply.send(
                    await rewind.go_back(
                        request, self._journal, self._caller, window.cancel_summary
                    )
                )
            case _:
                raise ProtocolError(f"a thread cannot handle {type(request).__name__}")

    async def _start(self, request: requests.TurnStart, reply: Reply[Any]) -> None:
        received = await self._read(request)
        caller = await self._changed(overrides_of(request), request.cwd)
        if terms := request.goal:
            check_terms(None, terms.check, terms.token_budget)
            self._refuse_plan_mode(caller)
            self._session.goals.expect(received.typed.id, terms)
        if turn := await self._running():
            thread_settings(caller, self._journal.state)  # Raises, so that no bad setting is kept.
        else:
            tier = {"service_tier": t} if (t := request.service_tier_for_turn) else {}
            turn = await self._new_turn(with_overrides(caller, tier, None), request.output_schema)
        self._caller = caller
        answer = _acknowledge(reply, requests.TurnResult(turn_of(turn.began)))
        await self._add_input(turn, received, answer)

    async def _steer(self, request: requests.TurnSteer, reply: Reply[Any]) -> None:
        received = await self._read(request)
        if turn := await self._running():
            _expect(f"`{request.expected_turn_id}`", f"`{turn.id}`")
        elif request.expected_turn_id == self._journal.state.last_turn_id:
            turn = await self._new_turn()  # The turn ended just as the user steered it.
        else:
            raise TriodeError("no active turn to steer")
        await self._add_input(turn, received, _acknowledge(reply, requests.Steered(turn.id)))

    async def _read(self, request: requests.TurnStart | requests.TurnSteer) -> InputRecord:
        received = await read_input(request.input, self._caller.cwd, request.client_user_message_id)
        if (entries := request.additional_context) is None:
            return received
        return replace(received, context=await read_context(entries, self._session.secrets))

    async def _inject(self, request: requests.ThreadInjectItems, reply: Reply[Any]) -> None:
        messages = await read_injected(request.items, self._caller.cwd)
        if turn := await self._running():
            for message in messages:
                turn.inbox.add_note(message)
        else:
            await self._journal.add_history(*messages)
        reply.send(Empty())

    async def _add_input(self, turn: Turn, received: InputRecord, answer: Flush) -> None:
        """Input is acknowledged only once it is in the file, so that no kill can lose it."""
        steers = turn is self._turn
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
            await self._start_turn(turn, None, received, answer)

    def _interrupt(self, request: requests.TurnInterrupt, reply: Reply[Any]) -> None:
        turn = self._turn
        if turn is None or (turn.ended.is_set() and turn.id != request.turn_id):
            raise TriodeError("no active turn to interrupt")
        # The client may not have heard yet of a turn that followed by itself.
        if not (self._followed_id and request.turn_id == self._followed_id):
            _expect(request.turn_id, turn.id)
        turn.interrupt(request.send_steers)

        async def once_ended() -> Empty:
            await turn.ended.wait()
            return Empty()

        self._answer_later(reply, once_ended)

    async def _edit_queue(self, request: queue.QueueEdit, reply: Reply[Any]) -> None:
        change, result = await self._queue.prepare(request, self._caller.cwd)

        async def edit() -> object:
            await self._journal.record(change)
            await self._journal.record(self._queue.update())
            return result

        await self._store(reply, edit)
        if isinstance(request, queue.QueueAdd) and not await self._running():
            await self._start_next()

    async def _set_goal(self, request: goals.ThreadGoalSet, reply: Reply[Any]) -> None:
        if request.status in (None, "active"):
            self._refuse_plan_mode(self._caller)
        await self._store(reply, partial(self._session.goals.set, request))
        if not await self._running() and self._session.goals.next_turn:
            await self._start_next()

    def _refuse_plan_mode(self, caller: Caller) -> None:
        if thread_settings(caller, self._journal.state).config.collaboration_mode == "plan":
            raise TriodeError("plan mode can change nothing, so it cannot work on a goal")

    async def _store(self, reply: Reply[Any], change: Callable[[], Awaitable[object]]) -> None:
        """Changes the thread's state now, and answers once that is in the file.

        `change` must record before it first waits, which it then does in a task of its own.
        """

        async def run(task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            with reply.catching():
                await self._journal.record(_acknowledge(reply, await change()))

        await self._nursery.start(run)

    async def _start_next(self, ended: Turn | None = None) -> None:
        """Starts the turn that is due, if one is. `ended` is the turn that it follows."""
        async with contained("Starting the next turn"):
            if ended and ended.hands_over:
                if self._journal.state.unshown_input():
                    await self._start_turn(await self._new_turn(), None)
            elif self._journal.state.queue:
                await self._start_queued(None, None)
            elif note := self._session.goals.next_turn:
                self._refuse_plan_mode(self._caller)
                turn = await self._new_turn()
                if ended:
                    turn.share_limits(ended)
                turn.inbox.put(PendingInput(note, needs_answer=True))
                await self._start_turn(turn, None)
        if ended and ended is not self._turn:
            self._followed_id = ended.id

    async def _start_queued(self, submission_id: str | None, reply: Reply[Any] | None) -> None:
        received = self._queue.find(submission_id)
        turn = await self._new_turn()
        turn.inbox.put(PendingInput(received.message, received.typed, needs_answer=True))
        answer = [_acknowledge(reply, requests.TurnResult(turn_of(turn.began)))] if reply else []
        await self._start_turn(turn, None, received, *answer, self._queue.update(received))

    async def _check(self, script: str, reply: Reply[Any]) -> None:
        results: list[goals.CheckResult | TriodeError] = [TriodeError("the check was interrupted")]

        async def check(_: Turn) -> None:
            try:
                results.append(await turn.run_check(script))
            except TriodeError as error:
                results.append(error)

        async def once_ended() -> goals.CheckResult:
            await turn.ended.wait()
            if isinstance(result := results[-1], TriodeError):
                raise result
            return result

        check_terms(None, script, None)
        await self._require_idle()
        await self._start_turn(turn := await self._new_turn(), check)
        self._answer_later(reply, once_ended)

    async def _shell_command(self, request: requests.ThreadShellCommand, reply: Reply[Any]) -> None:
        """Runs the user's `!` command in the running turn, or in one that asks no model."""
        script = request.command
        seconds = math.inf if request.timeout_ms is None else max(request.timeout_ms, 0) / 1000

        async def start(turn: Turn) -> None:
            def tell_model(output: str) -> None:
                turn.inbox.fulfil(PendingInput(notes.user_command(script, output)))

            turn.inbox.expect()
            run = self._session.tools.shell.run_for_user
            turn.nursery.start_soon(run, turn.call_context(), script, seconds, tell_model)

        if turn := await self._running():
            reply.send(Empty())
            await start(turn)
        else:
            await self._start_turn(await self._new_turn(), start, _acknowledge(reply, Empty()))

    async def _compact(self, focus: str | None, reply: Reply[Any]) -> None:
        async def compact(_: Turn) -> None:
            await self._session.context_window.compact_now(focus)

        await self._require_idle()
        await self._start_turn(await self._new_turn(), compact, _acknowledge(reply, Empty()))

    async def _review(self, request: ReviewStart, reply: Reply[Any]) -> None:
        async def review(turn: Turn) -> None:
            await self._subagents.review(turn, request.target, self._session.context_window.size)

        await self._require_idle()
        turn = await self._new_turn()
        started = ReviewStarted(turn_of(turn.began), self._journal.thread_id)
        await self._start_turn(turn, review, _acknowledge(reply, started))

    async def _merge(self, request: WorktreeMerge, reply: Reply[Any]) -> None:
        from triode.actors.turn.merging import MergeTurn

        await self._require_idle()
        turn, merge = await self._new_turn(), MergeTurn(request)
        await self._start_turn(turn, merge.run)
        self._answer_later(reply, partial(merge.result, turn))

    async def _remember_folder(self, now: ThreadSettings) -> None:
        """A thread that has left a worktree must not be resumed there, nor seem to be using it."""
        stored = self._journal.state.settings
        if stored and stored.cwd != now.cwd and not self._setup_in_use():
            await self._journal.record(
                to_remember(stored, self._caller, now.model_provider, now.model)
            )

    async def _set_name(self, name: str) -> Empty:
        await self._journal.record(NameRecord(name))
        await self._journal.flush()
        return Empty()

    async def _greet(self, setup: TurnSetup) -> None:
        """Tells a new client how the thread stands, and connects to the model."""
        state = self._journal.state
        await self._journal.warn_once(*setup.warnings)
        if state.goal or state.queue:
            await self._journal.record(*self._session.goals.updates(), self._queue.update())
        if state.history:
            usage = usage_update(state, setup.model, setup.overhead)
            await self._journal.record(usage, self._session.jobs.update())
        await warm_up(setup.model, setup.empty_request(turn_id=""))

    async def _running(self) -> Turn | None:
        """The turn that still takes input. One that is about to end is waited for."""
        if self._turn and self._turn.inbox.open:
            return self._turn
        if self._turn:
            await self._turn.ended.wait()
        return None

    async def _require_idle(self) -> None:
        if await self._running():
            raise TriodeError("a turn is running; wait for it or interrupt it first")

    def _switch_to(self, caller: Caller | None) -> None:
        """Callers share the thread and its folder, but not each other's keys or rights."""
        if caller is None:
            return
        if (key := repr(replace(caller, defaults={}))) != self._caller_key:
            self._other_callers[self._caller_key] = self._caller
            self._caller_key = key
            self._caller = replace(self._other_callers.pop(key, caller), cwd=self._caller.cwd)
        if caller.defaults != self._caller.defaults:
            self._caller = replace(self._caller, defaults=caller.defaults)

    def _setup_in_use(self) -> TurnSetup | None:
        return self._turn.setup if self._turn and not self._turn.ended.is_set() else None

    async def _changed(
        self, overrides: dict[str, Any], cwd: str | None, is_switch: bool = False
    ) -> Caller:
        return await changed_caller(self._session, self._caller, overrides, cwd, is_switch)

    async def _configure(self, caller: Caller) -> tuple[TurnConfig, TurnSetup]:
        """Returns what the caller's next turn will have, and what is in use now."""
        if not (in_use := self._setup_in_use()):
            setup = await self._set_up(caller)
            return setup.config, setup
        chosen, _ = await resolve_config(self._session, caller)
        self._caller = caller
        return chosen, in_use

    async def _set_up(self, caller: Caller) -> TurnSetup:
        assert not self._setup_in_use()
        config, model = await resolve_config(self._session, caller)
        role_warnings = self._subagents.configure(config.settings)
        setup = await apply_config(self._session, config, model, self._subagents)
        self._worktree_use.move_to(caller.cwd, caller.home)
        self._caller = caller  # Only now, so that no bad setting is kept.
        return replace(setup, warnings=(*setup.warnings, *role_warnings))

    async def _new_turn(
        self, caller: Caller | None = None, output_schema: dict[str, Any] | None = None
    ) -> Turn:
        setup = await self._set_up(caller or await self._changed({}, None))
        if setup.config.settings.config.max_cost and setup.model.cost(sampling.Usage()) is None:
            raise TriodeError(
                f"max_cost cannot be enforced: the price of {setup.model.name} is not known. "
                f'Set it under [models."{setup.model.name}"], or use max_tokens.'
            )
        await self._journal.warn_once(*setup.warnings)
        if output_schema is None:
            return Turn(self._session, setup, None)
        from triode.pipeline.output_schema import OutputSchema  # jsonschema is slow to load.

        return Turn(self._session, setup, OutputSchema(output_schema))

    async def _start_turn(self, turn: Turn, task: TurnTask | None, *opening: JournalEntry) -> None:
        async def run(task_status: trio.TaskStatus[None]) -> None:
            status = await run_turn(self._session, turn, task, opening, task_status)
            async with self._deciding:
                went_well = status == "completed" and not turn.scope.cancel_called
                if turn is self._turn and (went_well or turn.hands_over):
                    await self._start_next(turn)

        self._turn, self._followed_id = turn, ""
        self._subagents.begin_turn(turn)
        await self._nursery.start(run)

    def _answer_later(self, reply: Reply[Any], work: Callable[[], Awaitable[object]]) -> None:
        async def answer() -> None:
            with reply.catching():
                reply.send(await work())

        self._nursery.start_soon(answer)


def _acknowledge(reply: Reply[Any], result: object) -> Flush:
    """Has the writer send the answer, so that it keeps its place among the turn's events.

    It is sent even if the write fails: the turn goes on, and the writer warns and retries.
    """
    return Flush(Reply(lambda _: reply.send(result)))


def _expect(expected: str, active: str) -> None:
    if expected != active:  # Codex's Python SDK reads the active id from the end of this.
        raise TriodeError(f"expected active turn id {expected} but found {active}")
