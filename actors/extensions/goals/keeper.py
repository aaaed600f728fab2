"""Keeps a thread at its goal until that is met, or a budget or a lack of progress ends it.

The goal is part of the thread's state, and the model sees it as a layer of the prompt, so it
outlasts compaction and a crash. An interrupt or a failure ends the turn but leaves the goal active,
and the next turn takes it up again.

Work goes in rounds, each of which ends when the model stops. The turn loop then calls `end_round`,
which runs the check if there is one. The next round is a part of the same turn, since whoever sent
a prompt waits for one turn. Only a client that has set a goal without a check gets a turn for each
round, as Codex's clients expect; the turn controller starts those.
"""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import trio
from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.actors.extensions.base import ActiveTurn, Extension
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.actors.transcript_writer import Journal
from triode.pipeline import goals
from triode.pipeline.errors import TriodeError
from triode.pipeline.goals import Progress, check_terms, tokens_left
from triode.pipeline.history import Message
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.limits import LimitReached
from triode.pipeline.output import clip
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.goals import (
    Cleared,
    GoalCleared,
    GoalResult,
    GoalUpdated,
    ThreadGoalSet,
)
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.threads import Goal, GoalTerms, TurnStatus
from triode.pipeline.transcript.records import GoalRecord, GoalTestsRecord

# Calling these is no work on the goal. A script's own calls are counted one by one.
_NO_WORK = {"get_goal", "update_goal", "update_plan", "find_tools", "exec", "wait"}
_BUDGET_NOTES = 4  # The model is told what remains each time such a part of the budget has gone.


class CreateGoal(Struct, frozen=True):
    objective: str
    token_budget: Annotated[int | None, Meta(description="Only if the user gave one.")] = None


class GetGoal(Struct, frozen=True):
    pass


class UpdateGoal(Struct, frozen=True):
    status: Literal["complete", "blocked", "paused"]


class GoalKeeper(Extension):
    """One session's goal. Only the user's own thread has one."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._wants_turn = False
        self._turn: ActiveTurn | None = None
        self._terms: dict[str, GoalTerms] = {}  # By the id of the input that is to become a goal.
        self._set_by_client = False
        self._timed_at = 0.0
        self._progress = Progress()
        self._told_parts = 0  # Of the budget.
        self._is_wrapping_up = self._gave_up = False

    @property
    def goal(self) -> Goal | None:
        return self._journal.state.goal

    @property
    def active(self) -> Goal | None:
        return self.goal if self.goal and self.goal.status == "active" else None

    @property
    def in_force(self) -> Goal | None:
        """The goal that the running turn works on. In plan mode there is none."""
        planning = self._turn and self._turn.config.settings.config.collaboration_mode == "plan"
        return self.active if self._turn and not planning else None

    @property
    def _finishes_round(self) -> bool:
        """The goal is paused, but the round that it began still costs tokens and time."""
        return bool(self._turn and self._journal.state.works_on_goal and not self.active)

    @property
    def next_turn(self) -> Message | None:
        """The note that begins a turn for the goal, if one is due."""
        return goals.go_on_note(self.active) if self.active and self._wants_turn else None

    @property
    def layer(self) -> str:
        if not (self._turn and (goal := self.in_force)):
            return ""
        return self._journal.redactor.redact(goals.goal_layer(goal, self._turn.has_code_mode))

    def updates(self) -> list[GoalUpdated]:
        turn_id = self._turn.id if self._turn else None
        return [GoalUpdated(self._journal.thread_id, self.goal, turn_id)] if self.goal else []

    def expect(self, input_id: str, terms: GoalTerms) -> None:
        """That input becomes the goal, once the hooks have let it through."""
        self._terms[input_id] = terms

    async def set(self, request: ThreadGoalSet) -> GoalResult:
        check_terms(request.objective, request.check, request.token_budget)
        goal, objective = self.goal, request.objective and valid_unicode(request.objective.strip())
        if objective and not (goal and goal.objective == objective and goal.status != "complete"):
            goal = self._new_goal(objective, GoalTerms())
        elif goal and (self.in_force or self._finishes_round):
            goal = self._timed(goal)
        if goal is None:
            raise TriodeError("this thread has no goal; give an objective")
        goal = replace(
            goal,
            status=request.status or goal.status,
            token_budget=request.token_budget or goal.token_budget,
            check=valid_unicode(request.check) if request.check else goal.check,
        )
        if goal.status in ("active", "budgetLimited"):
            goal = replace(goal, status="budgetLimited" if tokens_left(goal) == 0 else "active")
        self._set_by_client = self._wants_turn = True
        await self._begin(goal)
        return GoalResult(self.goal)

    async def clear(self) -> Cleared:
        if had_one := self.goal is not None:
            await self._journal.record(GoalRecord(None), GoalCleared(self._journal.thread_id))
        return Cleared(had_one)

    async def end_round(self) -> Message | None:
        """The model has stopped. Returns the note that begins the next round in this turn."""
        if not (self._turn and (goal := self.in_force)):
            return None
        if goal.check:
            return await self._check(self._turn, goal, goal.check)
        self._progress.end_round(None)
        if tokens_left(goal) == 0:
            await self._change(status="budgetLimited")
        elif reason := self._progress.stalled:
            await self._change(status="blocked")
            await self._journal.warn(f"The goal is blocked: {reason}.")
        elif self._set_by_client:
            self._wants_turn = True
        else:
            return goals.go_on_note(goal)
        return None

    def begin_turn(self, turn: ActiveTurn) -> None:
        self._turn, self._timed_at, self._wants_turn = turn, trio.current_time(), False

    async def before_step(self) -> Sequence[Message]:
        """Tells the model of its budget. Once that is spent, it has one step left to report."""
        if not (goal := self.in_force):
            return ()
        await self._remember_tests()
        await self._journal.record(*self.updates())
        if not goal.token_budget:
            return ()
        if self._is_wrapping_up:
            raise await self._over_budget(goal)
        if tokens_left(goal) == 0:
            self._is_wrapping_up = True
            return [goals.BUDGET_SPENT]
        spent = goal.tokens_used * _BUDGET_NOTES // goal.token_budget
        told, self._told_parts = self._told_parts, spent
        return [goals.progress_note(goal)] if spent > told else ()

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        if terms := self._terms.pop(typed.id, None):
            objective = clip(valid_unicode(typed.text.strip()), goals.MAX_OBJECTIVE_CHARACTERS)
            self._set_by_client = True
            await self._begin(self._new_goal(objective, terms))
        elif self.goal and self.goal.status == "blocked":  # It has been waiting for the user.
            await self._begin(replace(self.goal, status="active"))
        else:
            self._progress = Progress()
            return ()
        await self._remember_tests()
        return [note("goal", self.layer)] if self.layer else ()

    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        if self.in_force and tool.name not in _NO_WORK:
            self._progress.count_call(f"{tool.name} {arguments!r}\n{output.text}")
        return output

    async def end_turn(self, status: TurnStatus, answer: str | None) -> None:
        if goal := self.in_force:
            await self._change(status="budgetLimited" if tokens_left(goal) == 0 else "active")
        elif self._finishes_round:
            await self._change()
        if status != "completed":
            self._start_afresh()
        self._turn = None

    def tools(self) -> Iterable[Tool]:
        create = "Set a goal that you keep working on until it is met. Only if the user asks."
        update = (
            "End the goal: complete once you have verified all of it, blocked once the same "
            "obstacle has stopped you three times, paused if the user asks."
        )
        get = "Show the goal, its status and the tokens that remain."
        return [
            Tool(name, description, kind, partial(self._run_tool, name), "independent")
            for name, description, kind in (
                ("create_goal", create, CreateGoal),
                ("get_goal", get, GetGoal),
                ("update_goal", update, UpdateGoal),
            )
        ]

    async def _run_tool(self, name: str, call: Call, arguments: object) -> ToolOutput:
        return await run_shown(call, name, arguments, partial(self._answer, arguments))

    async def _answer(self, arguments: object) -> str:
        """The model can neither replace the user's goal, nor end one that has a check."""
        match arguments:
            case CreateGoal(objective, budget):
                if self.goal and self.goal.status != "complete":
                    raise TriodeError("There is an unfinished goal. Only the user can replace it.")
                check_terms(objective, None, budget)
                terms = GoalTerms(token_budget=budget)
                await self._begin(self._new_goal(valid_unicode(objective.strip()), terms))
            case UpdateGoal(status):
                if not (goal := self.in_force):
                    raise TriodeError("No goal is active.")
                if goal.check:
                    self._gave_up = status != "complete"
                    if self._gave_up:
                        return "Tell the user what is in the way. The check then runs a last time."
                    return "The check decides that. Give your answer now, and it will run."
                await self._change(status=status)
        left = tokens_left(self.goal) if self.goal else None
        return msgspec.json.encode({"goal": self.goal, "remainingTokens": left}).decode()

    async def _check(self, turn: ActiveTurn, began: Goal, check: str) -> Message | None:
        """Raises if the check fails and there is to be no further round."""
        await self._remember_tests()
        result = await turn.run_check(check)
        changes = await self._changed_tests(turn, check)
        goal = self.in_force
        if not (goal and (goal.objective, goal.check) == (began.objective, check)):
            return goals.go_on_note(goal) if goal else None  # The user has changed it meanwhile.
        changed = goals.changed_tests_text(changes)
        if changes and (result.passed or changes != goal.changed_tests):
            await self._journal.warn(changed)
        await self._change(status="complete" if result.passed else "active", changed_tests=changes)
        if result.passed:
            return None
        self._progress.end_round(result.output)
        if tokens_left(goal) == 0:
            raise await self._over_budget(goal)
        if reason := self._why_to_stop(turn.config.settings.config.max_checks):
            await self._change(status="blocked")
            raise LimitReached("check_failed", f"`{check}` still fails: {reason}")
        failed = f"The check failed: {check}\n{result.output.rstrip()}"
        return goals.progress_note(goal, failed, self._progress.warning, changed)

    def _why_to_stop(self, max_checks: int) -> str | None:
        if self._gave_up:
            return "the model says that it cannot go on"
        if self._progress.rounds >= max_checks:
            return f"the turn reached its limit of {max_checks} checks (max_checks)"
        return self._progress.stalled

    async def _over_budget(self, goal: Goal) -> TriodeError:
        await self._change(status="budgetLimited")
        reason = f"the goal has used its budget of {goal.token_budget:,} tokens"
        return LimitReached("max_tokens", reason, "raise the budget to go on")

    async def _remember_tests(self) -> None:
        """Notes how the check's tests are before the model can change them."""
        goal, known = self.in_force, self._journal.state.goal_tests
        if self._turn and goal and goal.check and not (known and known.check == goal.check):
            files = await _fingerprints(self._turn, goal.check)
            await self._journal.record(GoalTestsRecord(goal.check, files))

    async def _changed_tests(self, turn: ActiveTurn, check: str) -> dict[str, str]:
        from triode.actors.extensions.goals.watched import differences

        known = self._journal.state.goal_tests
        return differences(known.files, await _fingerprints(turn, check)) if known else {}

    def _new_goal(self, objective: str, terms: GoalTerms) -> Goal:
        now, check = int(time.time()), terms.check and valid_unicode(terms.check)
        return Goal(self._journal.thread_id, objective, now, now, check, terms.token_budget)

    def _start_afresh(self) -> None:
        self._progress, self._told_parts = Progress(), 0
        self._is_wrapping_up = self._gave_up = False

    async def _begin(self, goal: Goal) -> None:
        self._start_afresh()
        self._timed_at = trio.current_time()
        await self._save(goal)

    async def _change(self, **changes: Any) -> None:
        assert self.goal
        await self._save(replace(self._timed(self.goal), **changes))

    def _timed(self, goal: Goal) -> Goal:
        """Adds the whole seconds of work since the last change."""
        seconds = int(trio.current_time() - self._timed_at)
        self._timed_at += seconds
        return replace(goal, time_used_seconds=goal.time_used_seconds + seconds)

    async def _save(self, goal: Goal) -> None:
        goal = replace(goal, updated_at=int(time.time()))
        updated = GoalUpdated(goal.thread_id, goal, self._turn.id if self._turn else None)
        await self._journal.record(GoalRecord(goal), updated)


async def _fingerprints(turn: ActiveTurn, check: str) -> dict[str, str]:
    from triode.actors.extensions.goals.watched import fingerprints

    if turn.remote_fingerprints:
        return await turn.remote_fingerprints(check)
    permissions = turn.config.permissions
    return await trio.to_thread.run_sync(fingerprints, check, permissions, abandon_on_cancel=True)
