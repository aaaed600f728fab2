"""Applies the approval policy, and asks the user where it says so. Questions never time out."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import trio
from msgspec.structs import replace

from triode.actors.config.rules import save_allow_rule
from triode.actors.sandbox import Command
from triode.actors.sandbox.grants import for_own_checkout, with_rights
from triode.actors.tools.grants import Grants
from triode.actors.transcript_writer import Journal, now_ms
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_powershell
from triode.pipeline.policy import approval
from triode.pipeline.policy.approval import Ruling
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.rules import propose_prefix
from triode.pipeline.protocol import questions
from triode.pipeline.protocol.items import CommandAction, CommandExecution, FileChange
from triode.pipeline.protocol.questions import (
    AcceptAlways,
    Approval,
    ApprovalRequest,
    Decision,
    Grant,
    Right,
)
from triode.pipeline.transcript.records import ApprovalRecord
from triode.pipeline.turn_config import TurnConfig

# Answers in the user's place, as a hook or the automatic review may. The text is the action.
AnswerForUser = Callable[[ApprovalRequest, str], Awaitable[Approval | None]]


class Declined(TriodeError):
    """A rule, the policy, a hook or the user said no."""


class NobodyToAsk(Declined):
    """The client said no because it has no user, as in a headless run."""


class Approvals:
    """Decides whether one turn's actions may go ahead, and asks where the policy says so.

    Each `require_` method returns if the action may go ahead, and else raises `Declined`.
    """

    def __init__(
        self,
        config: TurnConfig,
        journal: Journal,
        grants: Grants,
        answer_for_user: AnswerForUser,
        interrupt: Callable[[], None],
    ) -> None:
        self._journal = journal
        self._settings = config.settings
        self._base = config.permissions
        self._users = config.root.permissions  # Not the same, if this is a sub-agent's turn.
        self._widened: tuple[tuple[Right, ...], Permissions] = (), config.permissions
        self._rules = config.rules
        self._powershell = config.shell if is_powershell(config.shell) else None
        self._grants = grants
        self._answer_for_user = answer_for_user
        self._interrupt = interrupt
        self._asking: Counter[str] = Counter()
        # A background job asks about hosts from outside the turn's scope, so `close` cancels these.
        self._host_questions: set[trio.CancelScope] | None = set()
        self._explained_read_only = False

    @property
    def granted(self) -> Grant:
        """What earlier answers allow every command."""
        return Grant.of(self._held()) if self._base.confined else Grant()

    @property
    def permissions(self) -> Permissions:
        """The turn's own, with all that is `granted`."""
        if (held := self._held()) != self._widened[0]:
            self._widened = held, with_rights(self._base, held)
        return self._widened[1]

    def ruling_on(self, command: Command, wanted: Grant, justification: str = "") -> Ruling:
        """What the policy says, before anyone is asked."""
        if wanted.rights and self._holds(wanted.rights):
            wanted = Grant()
        shell = command.shell or self._powershell
        return approval.rule_on_command(
            self._settings,
            self._rules,
            self.permissions,
            command.script,
            shell,
            wanted,
            justification,
            is_own_shell=bool(shell) and shell == self._powershell,
        )

    async def require_command(
        self,
        item: CommandExecution,
        command: Command,
        wanted: Grant,
        justification: str,
        suggested_prefix: tuple[str, ...],
    ) -> None:
        ruling = self.ruling_on(command, wanted, justification)
        if ruling.action == "run":
            return
        if wanted.unconfined and self.permissions.in_image:
            wanted = replace(wanted, in_image=True)
        prefix = propose_prefix(command.script, list(suggested_prefix)) if ruling.may_save else None
        request = self._about_command(item, ruling, wanted, tuple(prefix or ()))
        # A yes for the session covers a path or host for any command. Leaving the sandbox
        # is approved only for this same command.
        narrow = ruling.by_grant and not wanted.unconfined
        extra = f", and let it {wanted}" if wanted else ""
        rights = wanted.rights if narrow else _action(f"run {item.command} in {item.cwd!r}{extra}")
        decision = await self._decide(ruling, request, rights, item.command)
        if isinstance(decision, AcceptAlways):
            words = list(decision.prefix.words)
            await trio.to_thread.run_sync(save_allow_rule, self._settings.caller, words)
            self._rules = self._rules.allowing(words)

    async def require_typing(self, item: CommandExecution, command: Command, chars: str) -> None:
        """What is typed into a shell is a command too, so the rules see it."""
        ruling = approval.rule_on_typing(self._settings, self._rules, command.script, chars)
        if ruling.action != "run":
            request = self._about_command(item, ruling, Grant())
            rights = _action(f"type {chars!r} into {item.command}")
            await self._decide(ruling, request, rights, chars)

    async def require_patch(self, item: FileChange, wanted: Grant) -> None:
        ruling = approval.rule_on_patch(self._settings, wanted)
        if ruling.action == "run":
            return
        if self._settings.config.sandbox_mode == "read-only":
            await self.explain_read_only()
        ids = self._journal.ids
        request = questions.FileChangeApproval(*ids, item.id, now_ms(), ruling.reason, wanted)
        paths = sorted({path for c in item.changes for path in (c.path, c.final_path)})
        rights = wanted.rights or _action(*(f"patch {path}" for path in paths))
        action = "\n".join(f"{c.kind.type} {c.path}\n{c.diff}" for c in item.changes)
        await self._decide(ruling, request, rights, action)

    async def require_other(
        self, call_id: str, action: str, reason: str, kept_as: str, grant: Grant | None = None
    ) -> None:
        """Asks on behalf of an extension. A yes for the session is listed as `kept_as`."""
        ruling = approval.asking(self._settings, reason)
        cwd = str(self._settings.caller.cwd)
        item = CommandExecution(call_id, action, cwd, (CommandAction(action),))
        request = self._about_command(item, ruling, grant or Grant())
        await self._decide(ruling, request, _action(kept_as), action)

    async def allows(
        self,
        item: CommandExecution,
        refusals: dict[str, str],
        wanted: Grant,
        reason: str,
        context: questions.NetworkContext | None = None,
    ) -> bool:
        """Asks for a command that is running. Unlike the `require_` methods, it never raises.

        If somebody says no, `refusals` gets what the model is to read of that, for each host.
        """
        if self._host_questions is None:
            return self._holds(wanted.rights)
        ruling = approval.rule_on_grant(self._settings, wanted, reason)
        request = self._about_command(item, ruling, wanted, context=context)
        with trio.CancelScope() as question:
            (waiting := self._host_questions).add(question)
            try:
                await self._decide(ruling, request, wanted.rights, item.command)
            except TriodeError as error:
                if ruling.action != "refuse" and not isinstance(error, NobodyToAsk):
                    ports = (f"localhost:{port}" for port in wanted.ports)
                    refusals.update(dict.fromkeys([*wanted.hosts, *ports], str(error)))
                return False
            finally:
                waiting.discard(question)
        return not question.cancelled_caught

    async def explain_read_only(self) -> None:
        if not (self._explained_read_only or self._settings.read_only_reason):
            self._explained_read_only = True
            await self._journal.warn(f"A write was blocked. {approval.READ_ONLY_HINT}")

    async def ask(self, request: ApprovalRequest, action: str) -> Approval:
        """Puts the question to whoever may answer it, and keeps nothing of the answer."""
        try:
            return await self._answer_for_user(request, action) or await self._journal.ask(request)
        except TriodeError as error:
            return Approval("decline", f"No valid answer came: {error}")

    def is_asking(self, item_id: str) -> bool:
        return self._asking[item_id] > 0

    def close(self) -> None:
        for question in self._host_questions or ():
            question.cancel()
        self._host_questions = None

    def _about_command(
        self,
        item: CommandExecution,
        ruling: Ruling,
        grant: Grant,
        prefix: tuple[str, ...] = (),
        context: questions.NetworkContext | None = None,
    ) -> questions.CommandApproval:
        always = [AcceptAlways(questions.Prefix(prefix))] if prefix else []
        return questions.CommandApproval(
            *self._journal.ids,
            item_id=item.id,
            started_at_ms=now_ms(),
            # Codex's clients show the reason but not the grant.
            reason=f"{ruling.reason} Approving lets it {grant}." if grant else ruling.reason,
            grant=grant,
            command=item.command,
            cwd=item.cwd,
            command_actions=item.command_actions,
            available_decisions=("accept", "acceptForSession", *always, "decline", "cancel"),
            proposed_execpolicy_amendment=prefix or None,
            network_approval_context=context,
            shell=item.shell,
            stdin=item.stdin,
        )

    async def _decide(
        self, ruling: Ruling, request: ApprovalRequest, rights: Sequence[Right], action: str
    ) -> Decision:
        """`rights` are what is kept if the yes is for more than this call."""
        self._asking[request.item_id] += 1
        try:
            async with self._grants.asking_about(rights):
                by, answer = await self._answer(ruling, request, rights, action)
        finally:
            self._asking[request.item_id] -= 1
        decision = answer.decision
        name = decision if isinstance(decision, str) else "acceptAlways"
        await self._journal.record(
            ApprovalRecord(request.item_id, str(request.grant), name, by, answer.note)
        )
        if decision == "cancel":
            self._interrupt()
        if decision in ("decline", "cancel"):
            refusal = NobodyToAsk if answer.unattended else Declined
            raise refusal(approval.refusal(ruling, request.grant, answer.note))
        return decision

    async def _answer(
        self, ruling: Ruling, request: ApprovalRequest, rights: Sequence[Right], action: str
    ) -> tuple[str, Approval]:
        """Who decided, and what. A yes that is to last is kept."""
        if ruling.action == "refuse":
            return "policy", Approval("decline", ruling.reason)
        if self._holds(rights):
            return "session", Approval("accept")
        request = replace(request, for_project=self._grants.may_keep_for_project(rights))
        answer = await self.ask(request, action)
        if answer.decision == "acceptForProject" and request.for_project:
            await self._grants.keep_for_project(rights)
        elif answer.decision in ("acceptForSession", "acceptForProject"):
            await self._grants.keep_for_session(rights)
        return self._settings.config.approvals_reviewer, answer

    def _held(self) -> tuple[Right, ...]:
        held = self._grants.held(self._settings)
        if self._base.workspace == self._users.workspace:
            return held
        return tuple(for_own_checkout(held, self._users, self._base))

    def _holds(self, rights: Sequence[Right]) -> bool:
        return {*rights} <= {*self._held()}


def _action(*described: str) -> tuple[Right, ...]:
    return tuple(Right("action", each) for each in described)
