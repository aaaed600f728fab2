"""The state of one running turn."""

import time
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from triode.actors.code_mode.tools import ScriptTurn
from triode.actors.extensions.base import ActiveTurn
from triode.actors.stream_reader import Sampler
from triode.actors.system.clock import new_id
from triode.actors.tools.approvals import Approvals
from triode.actors.tools.tool import CallContext
from triode.actors.turn.inbox import Inbox
from triode.actors.turn.resources import RootTurn, SessionResources
from triode.actors.turn.setup import TurnSetup
from triode.actors.undo.recorder import TurnRecorder
from triode.pipeline.history import BYTES_PER_TOKEN
from triode.pipeline.limits import Budget
from triode.pipeline.output import HeadAndTail
from triode.pipeline.prompt import context
from triode.pipeline.protocol.extensions import ROOT
from triode.pipeline.protocol.goals import CheckResult
from triode.pipeline.protocol.items import AgentMessage
from triode.pipeline.protocol.questions import Approval, ApprovalRequest
from triode.pipeline.transcript.records import TurnStartRecord

if TYPE_CHECKING:
    from triode.pipeline.output_schema import OutputSchema

_SCRIPT_MEMORY_BYTES = 4 * 2**20


class Turn:
    """One turn: everything from a prompt to the model's final answer, or to an interrupt.

    The turn controller creates it, and `run_turn` runs it. All of its tasks run inside `scope`,
    so cancelling that stops the request, the calls and the sub-agents together.
    """

    nursery: trio.Nursery  # For tasks beside the steps. `run_turn` opens it, inside `scope`.

    def __init__(
        self, session: SessionResources, setup: TurnSetup, schema: "OutputSchema | None"
    ) -> None:
        config, journal, parent = setup.config, session.journal, session.parent
        self.id = new_id()
        self.began = TurnStartRecord(self.id, time.time())
        self.setup = setup
        self.config = config
        self.settings = config.settings
        self.journal = journal
        self.schema = schema
        self.agent_path = parent.path if parent else ROOT
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.inbox = Inbox(journal.state.waiting.values())
        self.answer: AgentMessage | None = None
        self._started = trio.current_time()
        self.limits_began = self._started  # `max_time` counts from here.
        self.hands_over = False  # It was interrupted so that its steers are answered at once.
        self._extensions = session.extensions
        self._goals = session.goals
        self._machine = session.machine.in_use
        self.shell = self._machine or session.tools.shell
        self._context_window = session.context_window

        budget = parent.root.sampler.budget.shared() if parent else Budget(self.settings.config)
        request = replace(setup.empty_request(self.id), output_schema=schema and schema.schema)
        self.sampler = Sampler(journal, setup.model, request, setup.overhead, budget)
        self.root = parent.root if parent else self._as_root(session)
        self.approvals = Approvals(
            config, journal, session.grants, self._answer_for_user, self.root.interrupt
        )

    @property
    def is_root(self) -> bool:
        """Whether this is the user's own turn, and not a sub-agent's."""
        return self.agent_path == ROOT

    @property
    def seconds(self) -> float:
        """How long it has run, whatever has happened to the wall clock."""
        return trio.current_time() - self._started

    @property
    def steps(self) -> int:
        return self.sampler.budget.steps

    @property
    def answer_text(self) -> str | None:
        return self.answer.text if self.answer else None

    @property
    def layers(self) -> context.Layers:
        """The standing context. Only the grants and the goal can change while the turn runs."""
        granted = "" if self.config.target.facts.small else context.grants(self.approvals.granted)
        return self.setup.layers | {
            "grants": self.journal.redactor.redact(granted),
            "goal": self._goals.layer,
        }

    def share_limits(self, earlier: "Turn") -> None:
        """For a turn that nobody asked for, so that a run of them cannot outgrow the limits."""
        self.sampler.budget = earlier.sampler.budget.shared()
        self.limits_began = earlier.limits_began

    def interrupt(self, send_steers: bool = False) -> None:
        self.hands_over |= send_steers and self.inbox.has_steer
        self.inbox.open = False
        self.scope.cancel()

    async def run_check(self, script: str) -> CheckResult:
        return await self.shell.run_check(self.call_context(), script)

    def call_context(self, in_script: bool = False) -> CallContext:
        """The part of this turn that tools get."""
        # One result may take a fifth of the context window at most.
        usable = self._context_window.size.usable
        tokens = min(self.settings.config.tool_output_token_limit, usable // 5)
        return CallContext(
            self.config,
            self.journal,
            self.approvals,
            self.root.recorder,
            self.inbox,
            output_limit=tokens * BYTES_PER_TOKEN,
            in_script=in_script,
            read_by_script=HeadAndTail(_SCRIPT_MEMORY_BYTES) if in_script else None,
            may_escalate=self.setup.may_escalate,
        )

    def for_extensions(self) -> ActiveTurn:
        """The part of this turn that extensions get."""
        return ActiveTurn(
            self.id,
            self.config,
            self.interrupt,
            self.setup.toolbox.has_code_mode,
            self.run_check,
            self.root.recorder,
            self._machine.fingerprints if self._machine else None,
        )

    def for_scripts(self) -> ScriptTurn:
        """The part of this turn that code mode gets."""
        toolbox, extensions = self.setup.toolbox, self._extensions.active
        call_context = partial(self.call_context, in_script=True)
        return ScriptTurn(self.nursery, self.config.permissions, toolbox, call_context, extensions)

    def _as_root(self, session: SessionResources) -> RootTurn:
        # On another machine the executor records the turn, and this one must not.
        turn_id = "" if self._machine else self.id
        recorder = TurnRecorder(turn_id, self.settings, self.journal, session.secrets)
        return RootTurn(
            self.config, self.journal, self.inbox, self.sampler, recorder, self.interrupt
        )

    async def _answer_for_user(self, request: ApprovalRequest, action: str) -> Approval | None:
        for extension in self._extensions.active:
            if answer := await extension.on_approval(request):
                return answer
        if self.settings.config.approvals_reviewer != "auto_review":
            return None
        from triode.actors.turn.auto_review import review

        cwd = self.config.shown_cwd if self._machine else self.config.cwd
        return await review(request, action, cwd, self.sampler, self.journal)
