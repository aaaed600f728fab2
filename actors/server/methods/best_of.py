"""Best of N: runs one task in several worktrees at once, and ranks what comes of it.

Each attempt is an ordinary thread, started for the client that asked. So that client gets its
events and questions, and what ends that client's turns ends these too. The server follows them as
one more subscriber, and tells every client how they stand.
"""

import os
from contextlib import suppress
from functools import partial
from typing import Any, cast

import trio
from msgspec.structs import replace

from triode.actors.server.connection import Connection, Handlers, ResultWithFollowUp
from triode.actors.server.methods import opening, worktrees
from triode.actors.server.threads import LoadedThread
from triode.actors.system.channels import Event
from triode.actors.system.clock import new_id
from triode.actors.system.faults import start_contained
from triode.actors.turn.inbox import read_input
from triode.actors.turn_controller import OverridesRead
from triode.actors.worktrees import attempts
from triode.actors.worktrees.named import NamedWorktrees, conflict_error, described
from triode.actors.worktrees.use import is_in_use
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.goals import check_terms, only_adds_tests
from triode.pipeline.paths import relative
from triode.pipeline.protocol import best_of, items, notifications, requests
from triode.pipeline.protocol.best_of import Attempt, BestOf
from triode.pipeline.protocol.goals import GoalUpdated, ThreadGoalClear
from triode.pipeline.protocol.worktrees import Merged, WorktreeMerge, WorktreeRead, WorktreeRemove
from triode.pipeline.worktrees import MAX_ATTEMPTS

_PREVIEW_LENGTH = 200


class _Attempts:
    """A best of N while it runs. It is among the server's `best_of` until it has ended."""

    def __init__(self, connection: Connection, request: best_of.BestOfStart) -> None:
        self.connection = connection
        self.request = request
        self._models = (request.models or (request.model,)) * request.count
        settings = connection.settings(request.cwd)
        self._named = NamedWorktrees(settings)
        check = request.goal.check if request.goal else None
        self.state = BestOf(new_id(), str(settings.caller.cwd), len(self._models), check)
        self._copying = trio.CancelScope()
        self._runners: list[_Runner] = []
        self._ended = trio.Event()

    async def run(self, hint: str) -> None:
        try:
            if await self._copy(hint):
                async with trio.open_nursery() as nursery:
                    for runner in self._runners:
                        nursery.start_soon(runner.run)
        finally:
            del self.connection.server.best_of[self.state.id]
            self.publish(ended=True)
            self._ended.set()

    async def interrupt(self) -> None:
        self._copying.cancel()
        for runner in self._runners:
            runner.working.cancel()
        await self._ended.wait()

    def publish(self, **changes: Any) -> None:
        state = replace(self.state, attempts=tuple(r.attempt for r in self._runners), **changes)
        self.state = _ranked(state) if state.ended else state
        self.connection.server.broadcast(best_of.BestOfUpdated(self.state))

    async def _copy(self, hint: str) -> bool:
        """All are copied before any starts, so that a copy which fails costs no tokens."""
        with self._copying:
            try:
                for model in self._models:
                    made = described(await self._named.create(None, hint))
                    self._runners.append(_Runner(self, Attempt(made, model=model)))
                    if self.connection.is_closed:
                        raise TriodeError("its client has left")
                    self.publish()
                return True
            except (TriodeError, OSError) as error:
                self.state = replace(self.state, error=str(explained(error)))
        while self._runners:
            await self._named.remove(self._named.named(self._runners.pop().attempt.name), True)
        return False


class _Runner:
    """Carries out one attempt, and is a subscriber of its thread meanwhile."""

    def __init__(self, all_attempts: _Attempts, attempt: Attempt) -> None:
        self.attempt = attempt
        self.working = trio.CancelScope()  # It is cancelled once the turn has ended, or should.
        self._all = all_attempts
        self._connection = all_attempts.connection
        self._ending: dict[str, Any] = {"status": "interrupted"}
        self._loaded: LoadedThread | None = None
        self._inherited: tuple[int, float | None] = (0, None)  # What a fork had spent before.

    async def run(self) -> None:
        request = self._all.request
        try:
            loaded = await self._open()
            if not self.working.cancel_called:
                start = requests.TurnStart(
                    loaded.id,
                    input=request.input,
                    additional_context=request.additional_context,
                    goal=request.goal,
                    output_schema=request.output_schema,
                )
                await loaded.call(start, self._connection)
            with self.working:
                await loaded.closed.wait()
        except TriodeError as error:
            self._ending = {"status": "failed", "error": str(error)}
        await self._stop()
        self.attempt = await _measured(self._connection, replace(self.attempt, **self._ending))
        self._store()

    def deliver(self, event: Event) -> None:
        match event:
            case notifications.TurnCompleted(turn=turn) if not self.working.cancel_called:
                error = turn.error.message if turn.error else None
                self._ending = {"status": turn.status, "error": error, "answer": turn.answer}
                self.working.cancel()
            case notifications.ItemCompleted(item=items.UserMessage() as prompt):
                if not self._all.state.preview:
                    self._all.publish(preview=prompt.text[:_PREVIEW_LENGTH])
                    self._store()
            case notifications.TokenUsageUpdated(token_usage=usage):
                tokens, cost = self._inherited
                cost = None if usage.cost is None else usage.cost - (cost or 0)
                self._update(tokens=usage.total.total_tokens - tokens, cost=cost)
            case GoalUpdated(goal=goal) if self._all.state.check:
                weakened = (path for path, how in goal.changed_tests.items() if how != "added")
                self._update(changed_tests=tuple(weakened))

    async def wait_until_caught_up(self) -> None:
        pass

    async def _open(self) -> LoadedThread:
        connection, request = self._connection, self._all.request
        if connection.is_closed:
            raise TriodeError("its client has left")
        settings = {key: getattr(request, key) for key in requests.ThreadOpening.__struct_fields__}
        settings |= {"cwd": self.attempt.worktree.cwd, "model": self.attempt.model}
        if parent := request.thread_id:
            fork = requests.ThreadFork(thread_id=parent, exclude_turns=True, **settings)
            answer = await opening.fork(connection, fork)
        else:
            answer = await opening.start(connection, requests.ThreadStart(**settings))
        opened = cast(requests.ThreadOpened, answer.result)
        loaded = self._loaded = connection.threads.get(opened.thread.id)
        self._inherited = loaded.spent
        loaded.subscribe(self, knows_turn=False)
        loaded.release(self)
        self.attempt = replace(self.attempt, thread_id=loaded.id, model=opened.model)
        self._store()
        answer.then()  # The thread's events follow the notification that names it.
        if parent:
            await loaded.call(ThreadGoalClear(loaded.id))  # It would go on after the task.
        return loaded

    async def _stop(self) -> None:
        """Its jobs end too, since they could change the work that is about to be measured."""
        if loaded := self._loaded:
            with suppress(TriodeError):
                await loaded.call(requests.TurnInterrupt(loaded.id, loaded.last_turn))
            with suppress(TriodeError):
                await loaded.call(requests.JobsClean(loaded.id))
            loaded.unsubscribe(self)
            loaded.unsubscribe(self._connection)

    def _update(self, **changes: Any) -> None:
        if (changed := replace(self.attempt, **changes)) != self.attempt:
            self.attempt = changed
            self._store()

    def _store(self) -> None:
        with suppress(OSError):  # On a full disk, the work is still there as a worktree.
            attempts.store(self._all.state, self.attempt)
        self._all.publish()


async def start(connection: Connection, request: best_of.BestOfStart) -> ResultWithFollowUp:
    if not 1 <= (count := request.count * max(len(request.models), 1)) <= MAX_ATTEMPTS:
        raise TriodeError(f"That makes {count} attempts; there can be 1 to {MAX_ATTEMPTS}.")
    connection.require_local("A best of N", request.cwd, request.thread_id)
    if request.goal:
        check_terms(None, request.goal.check, request.goal.token_budget)
    if parent := connection.threads.loaded.get(request.thread_id or ""):
        config = await parent.call(OverridesRead(), connection) | request.config
        request = replace(request, config=config, thread_id=parent.id if parent.is_stored else None)
    elif request.thread_id:
        connection.store.find(request.thread_id)
    server, running = connection.server, _Attempts(connection, request)
    # Input that every attempt would refuse is refused before anything is copied.
    received = await read_input(request.input, connection.caller.cwd / (request.cwd or ""), None)
    server.best_of[running.state.id] = running
    run = partial(running.run, received.typed.text)
    return ResultWithFollowUp(
        running.state, partial(start_contained, server.handlers, "Best of N", run)
    )


async def list_all(connection: Connection, request: best_of.BestOfList) -> requests.Page[BestOf]:
    named = NamedWorktrees(settings := connection.settings(request.cwd))
    stored = attempts.stored_in(each.folder for each in named.all())
    running = {
        key: each.state
        for key, each in connection.server.best_of.items()
        if key in stored or each.state.cwd == str(settings.caller.cwd)
    }
    others = [await _recovered(connection, stored[key]) for key in stored if key not in running]
    return requests.Page((*others, *running.values()))


async def interrupt(connection: Connection, request: best_of.BestOfInterrupt) -> BestOf:
    if not (running := connection.server.best_of.get(request.id)):
        raise TriodeError("Those attempts have ended, or another triode is running them.")
    await running.interrupt()
    return running.state


async def merge(connection: Connection, request: best_of.BestOfMerge) -> Merged:
    ended = await _find_ended(connection, request.id, request.cwd)
    attempt = next((each for each in ended.attempts if each.name == request.name), None)
    if not (attempt and attempt.thread_id):
        raise TriodeError(f"{request.name!r} is not one of the attempts that ran.")
    changes = await worktrees.read(connection, WorktreeRead(attempt.name, request.cwd))
    if changes.conflicts and not request.with_conflicts:
        raise conflict_error([file.path for file in changes.conflicts])
    loaded = await connection.threads.load(attempt.thread_id, connection.caller)
    # The thread comes along, so that `undo` and `resume --last` find it in that folder.
    move = requests.ThreadSettingsUpdate(loaded.id, cwd=attempt.worktree.source_cwd)
    await loaded.call(move, connection)
    if not (changes.files or changes.conflicts):
        return Merged((), (), {})
    merging = WorktreeMerge(loaded.id, attempt.name, request.with_conflicts)
    return await loaded.call(merging, connection)


async def close(connection: Connection, request: best_of.BestOfClose) -> best_of.Closed:
    kept = []
    for attempt in (await _find_ended(connection, request.id, request.cwd)).attempts:
        attempts.forget(attempt)
        kept.append(attempt.name)
        loaded = connection.threads.loaded.get(attempt.thread_id or "")
        if request.discard and loaded and loaded.describe().cwd == attempt.worktree.cwd:
            loaded.unsubscribe(connection)  # This client may have opened it to watch.
        if request.discard or not attempt.files:
            with suppress(TriodeError):
                removal = WorktreeRemove(attempt.name, request.cwd, request.discard)
                await worktrees.remove(connection, removal)
                kept.pop()
    return best_of.Closed(tuple(kept))


async def _find_ended(connection: Connection, wanted: str, cwd: str | None) -> BestOf:
    listed = (await list_all(connection, best_of.BestOfList(cwd))).data
    if not (found := next((each for each in listed if each.id == wanted), None)):
        raise TriodeError("Those attempts are gone, or their comparison has been closed.")
    if not found.ended:
        raise TriodeError("The attempts are still running. Wait for them, or interrupt them.")
    return found


async def _recovered(connection: Connection, stored: BestOf) -> BestOf:
    """One that this server is not running. Another may be, or the one that did was stopped."""
    unfinished = [each for each in stored.attempts if each.status == "inProgress"]
    if any(is_in_use(attempts.folder_of(each)) for each in unfinished):
        return stored
    all_ended = [each for each in stored.attempts if each not in unfinished]
    for each in unfinished:
        all_ended.append(await _measured(connection, replace(each, status="interrupted")))
        attempts.store(stored, all_ended[-1])
    return _ranked(replace(stored, attempts=tuple(all_ended), ended=True))


async def _measured(connection: Connection, attempt: Attempt) -> Attempt:
    try:
        request = WorktreeRead(attempt.name, attempt.worktree.source_cwd)
        changes = await worktrees.read(connection, request)
    except TriodeError as error:
        return replace(attempt, status="failed", error=attempt.error or str(error))
    prefix = os.path.relpath(attempt.worktree.cwd, attempt.worktree.root)
    hunks = {relative(file.path, prefix): file.hunks for file in changes.files}
    tests = [hunks.get(path, "") for path in attempt.changed_tests]
    return replace(
        attempt,
        files=len(changes.files),
        added=changes.added,
        removed=changes.removed,
        extends_tests=bool(tests) and all(map(only_adds_tests, tests)),
    )


def _ranked(ended: BestOf) -> BestOf:
    return replace(ended, attempts=tuple(sorted(ended.attempts, key=Attempt.rank)))


HANDLERS: Handlers = {
    best_of.BestOfStart: start,
    best_of.BestOfList: list_all,
    best_of.BestOfInterrupt: interrupt,
    best_of.BestOfMerge: merge,
    best_of.BestOfClose: close,
}
