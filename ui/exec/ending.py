"""What a run of `triode exec` has to tell at its end: why it ended, its cost and its changes."""

from dataclasses import dataclass
from typing import Literal

from triode.pipeline.errors import Reason
from triode.pipeline.protocol import notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.items import ExitedReviewMode

EndReason = Reason | Literal["completed", "findings", "interrupted", "bad_arguments"]


@dataclass
class Tally:
    """Follows the run's turn. None stands for what is not known, never for nothing."""

    cost: float | None = 0  # In dollars, without what a resumed thread had cost before.
    changes: tuple[ChangedFile, ...] | None = ()
    review: ExitedReviewMode | None = None
    _cost_before: float = 0
    _diff: notifications.DiffUpdated | None = None

    def add(self, event: Notification, turn_id: str) -> None:
        match event:
            case notifications.TokenUsageUpdated(token_usage=usage) if event.turn_id != turn_id:
                self._cost_before = usage.cost or 0
            case notifications.TokenUsageUpdated(token_usage=usage):
                self.cost = usage.cost and round(usage.cost - self._cost_before, 9)
            case notifications.TurnStarted():
                self.changes = None  # Until the turn's end is seen.
            case notifications.DiffUpdated():
                self._diff = event
            case notifications.ItemCompleted(item=ExitedReviewMode() as review):
                self.review = review

    def end_turn(self, is_stored: bool) -> None:
        """Only a stored thread keeps a journal of its changes. A review makes none."""
        if is_stored or self.review:
            self.changes = self._diff.changes if self._diff else ()
