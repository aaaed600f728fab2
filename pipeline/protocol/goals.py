"""Goals, which keep a thread at work, and the checks that can end them."""

from triode.pipeline.protocol.base import WireStruct
from triode.pipeline.protocol.notifications import ThreadEvent
from triode.pipeline.protocol.requests import SessionRequest
from triode.pipeline.protocol.threads import Goal, GoalStatus


class GoalResult(WireStruct):
    goal: Goal | None


class ThreadGoalSet(SessionRequest[GoalResult]):
    """A new objective begins a new goal. An active goal starts a turn, if none is running."""

    method = "thread/goal/set"
    objective: str | None = None
    status: GoalStatus | None = None
    token_budget: int | None = None
    check: str | None = None  # Ours


class ThreadGoalGet(SessionRequest[GoalResult]):
    method = "thread/goal/get"


class Cleared(WireStruct):
    cleared: bool


class ThreadGoalClear(SessionRequest[Cleared]):
    method = "thread/goal/clear"


class GoalUpdated(ThreadEvent):
    method = "thread/goal/updated"
    goal: Goal
    turn_id: str | None = None


class GoalCleared(ThreadEvent):
    method = "thread/goal/cleared"


class CheckResult(WireStruct):
    passed: bool
    exit_code: int | None
    output: str  # Redacted and shortened, as a model would read it.


class ThreadCheck(SessionRequest[CheckResult]):
    """Ours: runs a command in the thread's sandbox, as a turn that asks no model."""

    method = "thread/check"
    command: str
