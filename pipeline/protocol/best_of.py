"""Best of N: one task, tried in several worktrees at once. All of this is ours."""

import math
from typing import Any

from triode.pipeline.protocol.base import Notification, Request, WireStruct
from triode.pipeline.protocol.items import Input
from triode.pipeline.protocol.requests import ClientContext, Page, ThreadOpening
from triode.pipeline.protocol.threads import GoalTerms, TurnStatus
from triode.pipeline.protocol.worktrees import Merged, Worktree


class Attempt(WireStruct):
    """One try at the task. It is stored, so its fields' names can never change."""

    worktree: Worktree
    thread_id: str | None = None  # None until its thread has started, or if it could not.
    model: str | None = None
    status: TurnStatus = "inProgress"  # With a check, it is completed only if that passed.
    error: str | None = None
    answer: str | None = None
    changed_tests: tuple[str, ...] = ()  # The check's tests that it changed or deleted.
    tokens: int = 0
    cost: float | None = None
    # The size of its change, once it has ended. `worktree/read` has the change itself.
    files: int = 0
    added: int = 0
    removed: int = 0
    extends_tests: bool = False  # It only added lines to `changed_tests`, and none that skips.

    @property
    def name(self) -> str:
        return self.worktree.name

    def rank(self) -> tuple[float, ...]:
        """The least is best. Doing nothing, or deleting a test, must not win for being small."""
        failed = self.status != "completed"
        may_cheat = bool(self.changed_tests) and not self.extends_tests
        flaws = (failed, not self.thread_id, not self.files, may_cheat, bool(self.changed_tests))
        cost = math.inf if self.cost is None else self.cost
        return *flaws, self.added + self.removed, cost, self.tokens


class BestOf(WireStruct):
    id: str
    cwd: str  # The folder that was copied.
    count: int  # How many attempts were asked for.
    check: str | None = None
    preview: str = ""  # The start of the prompt, once hooks have let it through.
    attempts: tuple[Attempt, ...] = ()  # In the order of their start, and best first once ended.
    ended: bool = False
    error: str | None = None  # Why the project could not be copied. There are no attempts then.


class BestOfStart(ThreadOpening[BestOf], kw_only=True):
    """It is answered at once. The client is subscribed to each attempt's thread until that ends.

    The settings of `thread/start` apply to every attempt.
    """

    method = "bestOf/start"
    input: tuple[Input, ...]
    count: int = 1  # For each of the `models`.
    models: tuple[str, ...] = ()
    goal: GoalTerms | None = None
    output_schema: dict[str, Any] | None = None
    thread_id: str | None = None  # Each attempt is a fork of this thread, with its settings.
    additional_context: ClientContext | None = None  # As in `TurnStart`.


class BestOfUpdated(Notification):
    method = "bestOf/updated"
    best_of: BestOf


class BestOfList(Request[Page[BestOf]]):
    """Those of the repository around `cwd` that have not been closed, oldest first."""

    method = "bestOf/list"
    cwd: str | None = None


class BestOfInterrupt(Request[BestOf]):
    """Stops every attempt, and is answered once they have ended. Their work so far stays."""

    method = "bestOf/interrupt"
    id: str


class BestOfMerge(Request[Merged]):
    """Moves an attempt's thread to the folder that was copied, and merges its worktree there."""

    method = "bestOf/merge"
    id: str
    name: str  # Of the attempt's worktree.
    cwd: str | None = None
    with_conflicts: bool = False


class Closed(WireStruct):
    kept: tuple[str, ...]  # The worktrees that remain.


class BestOfClose(Request[Closed]):
    """Ends the comparison, and removes the worktrees in which nothing was done.

    With `discard` it removes the others too. One in which another client has a thread open stays.
    """

    method = "bestOf/close"
    id: str
    cwd: str | None = None
    discard: bool = False
