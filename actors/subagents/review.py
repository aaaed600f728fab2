"""A review: a turn in which a read-only sub-agent, with a clean context, judges a change."""

from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.sandbox import Sandboxes
from triode.actors.subagents.git import SandboxedGit, hidden_in, sandboxed_git
from triode.actors.subagents.team import Team
from triode.actors.system.clock import new_id
from triode.actors.turn.turn import Turn
from triode.pipeline import review
from triode.pipeline.compaction import Window
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import BYTES_PER_TOKEN, Message, Text
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import BaseBranch, Commit, Custom, ReviewTarget
from triode.pipeline.subagents import Role, role_named
from triode.pipeline.transcript.records import HistoryRecord

_PLAIN = ("--no-ext-diff", "--no-textconv", "--no-color", "--ignore-submodules=dirty")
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
            exited = replace(exited, review=review.as_markdown(verdict), findings=verdict.findings)
        finally:
            await journal.emit_item(exited)
        turn.answer = items.AgentMessage(new_id(), exited.review, "final_answer")
        await journal.emit_item(
            turn.answer,
            HistoryRecord(note("review", f"The user had a reviewer look at this: {subject}")),
            HistoryRecord(Message("assistant", (Text(exited.review),))),
        )

    async def _verdict(self, target: ReviewTarget, window: Window) -> review.ReviewVerdict:
        if (task := await self._task(target, window)) is None:
            return review.ReviewVerdict((), "There are no changes to review.")
        turn = self._turn
        role = role_named(self._roles, "reviewer")
        role = replace(
            role, sandbox_mode="read-only", model=turn.settings.config.review_model or role.model
        )
        reviewer = await self._team.run_and_wait(turn, role, task, review.VERDICT_SCHEMA)
        if reviewer.status != "completed":
            # This raises if a limit stopped the reviewer, so the turn ends as usual at a limit.
            turn.sampler.budget.next_step(0)
            raise TriodeError(f"The review failed: {reviewer.message}")
        return review.read_verdict(reviewer.message, turn.config.cwd)

    async def _task(self, target: ReviewTarget, window: Window) -> str | None:
        if isinstance(target, Custom):
            if not target.instructions.strip():
                raise TriodeError("Say what to review.")
            return target.instructions
        changes = await self._changes(target)
        tokens = min(window.usable // 4, _MAX_DIFF_TOKENS)
        if changes.diff or changes.untracked:
            return review.brief(target, changes, tokens * BYTES_PER_TOKEN)
        return None

    async def _changes(self, target: ReviewTarget) -> review.Changes:
        config = self._turn.config
        git = sandboxed_git(self._sandboxes, config.settings, config.cwd, "read-only")
        [root] = await git.lines("rev-parse", "--show-toplevel")
        hidden = hidden_in(Path(root), config.permissions)
        paths = [":/", *(f":(top,exclude,literal){name}" for name in hidden)]
        git = await git.without_filters()
        revisions = await _revisions(git, target)
        diff = await git("diff", *_PLAIN, "--no-relative", *revisions, "--", *paths)
        listing = ("ls-files", "--others", "--exclude-standard", "--", *paths)
        untracked = [] if isinstance(target, Commit) else await git.lines(*listing)
        await self._secrets.refresh(diff)
        diff = self._secrets.redactor.redact(diff)
        return review.Changes(f"git diff {' '.join(revisions)}", diff, untracked)


async def _revisions(git: SandboxedGit, target: ReviewTarget) -> list[str]:
    """With one revision, the other side of the diff is the working tree."""
    match target:
        case Commit(sha):
            commit = await _require_commit(git, sha)
            return [await git.commit(f"{commit}~") or await git.empty_tree(), commit]
        case BaseBranch(branch):
            fork = await git("merge-base", "HEAD", await _require_commit(git, branch), otherwise="")
            if not fork:
                raise TriodeError(f"HEAD shares no history with {branch}. Is the clone shallow?")
            return [fork.strip()]
    return [await git.commit("HEAD") or await git.empty_tree()]


async def _require_commit(git: SandboxedGit, name: str) -> str:
    if commit := await git.commit(name) or await git.commit(f"origin/{name}"):
        return commit
    raise TriodeError(f"There is no branch or commit {name!r} in this repository.")
