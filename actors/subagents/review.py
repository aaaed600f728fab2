"""A review: a turn in which a read-only sub-agent, with a clean context, judges a change."""

from msgspec.structs import asdict, replace

from triode.actors.config.secrets import Secrets
from triode.actors.sandbox import Sandboxes
from triode.actors.subagents.reviewed import Reviewed
from triode.actors.subagents.team import Team
from triode.actors.system.clock import new_id
from triode.actors.turn.turn import Turn
from triode.pipeline import review
from triode.pipeline.compaction import Window
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import BYTES_PER_TOKEN, Message, Text
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import Custom, ReviewTarget
from triode.pipeline.subagents import Role, role_named
from triode.pipeline.transcript.records import HistoryRecord

_MAX_DIFF_TOKENS = 40_000


class Review:
    """The task of a turn that `/review` started."""

    def __init__(
        self, turn: Turn, team: Team, roles: list[Role], sandboxes: Sandboxes, secrets: Secrets
    ) -> None:
        self._turn = turn
        self._team = team
        self._roles = roles
        self._sandboxes = sandboxes
        self._secrets = secrets

    async def run(self, target: ReviewTarget, window: Window) -> None:
        """The findings join the history, so that the next turn can be asked to fix them."""
        turn, journal, subject = self._turn, self._turn.journal, review.subject(target)
        asked = subject if isinstance(target, Custom) else f"Review {subject}."
        await journal.emit_item(items.UserMessage(new_id(), (items.TextInput(asked),)))
        await journal.emit_item(items.EnteredReviewMode(new_id(), subject))
        exited = items.ExitedReviewMode(new_id(), "The review did not finish.")
        try:
            verdict = await self._verdict(target, window)
            exited = replace(exited, review=review.as_markdown(verdict), **asdict(verdict))
        finally:
            await journal.emit_item(exited)
        turn.answer = items.AgentMessage(new_id(), exited.review, "final_answer")
        await journal.emit_item(
            turn.answer,
            HistoryRecord(note("review", f"The user had a reviewer look at this: {subject}")),
            HistoryRecord(Message("assistant", (Text(exited.review),))),
        )

    async def _verdict(self, target: ReviewTarget, window: Window) -> review.ReviewVerdict:
        reviewed = Reviewed(self._sandboxes, self._turn.config, target)
        if isinstance(target, Custom):
            if not (task := target.instructions).strip():
                raise TriodeError("Say what to review.")
            changes = review.Changes("", "")
        else:
            changes = await reviewed.changes()
            if not (changes.diff or changes.untracked):
                return review.ReviewVerdict((), "There are no changes to review.", changes.unread)
            await self._secrets.refresh(changes.diff)
            shown = replace(changes, diff=self._secrets.redactor.redact(changes.diff))
            tokens = min(window.usable // 4, _MAX_DIFF_TOKENS)
            task = review.brief(target, shown, tokens * BYTES_PER_TOKEN)
        verdict = review.read_verdict(await self._ask_reviewer(task))
        findings = await reviewed.placed(verdict.findings, changes.paths())
        return review.ReviewVerdict(review.ranked(findings), verdict.summary, changes.unread)

    async def _ask_reviewer(self, task: str) -> str:
        turn = self._turn
        role = role_named(self._roles, "reviewer")
        role = replace(
            role, sandbox_mode="read-only", model=turn.settings.config.review_model or role.model
        )
        reviewer = await self._team.run_and_wait(turn, role, task, review.VERDICT_SCHEMA)
        if reviewer.summary.status != "completed":
            # This raises if a limit stopped the reviewer, so the turn ends as usual at a limit.
            turn.sampler.budget.next_step(0)
            failure = TriodeError(f"The review failed: {reviewer.summary.message}")
            failure.reason = reviewer.error.reason if reviewer.error else "error"
            raise failure
        return reviewer.summary.message
