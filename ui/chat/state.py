"""The state of the open thread, as a front end knows it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar
from uuid import uuid4

import trio
from msgspec.structs import replace

from triode.pipeline.config.environments import LOCAL
from triode.pipeline.goals import changed_tests_text
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.best_of import BestOf, BestOfUpdated
from triode.pipeline.protocol.extensions import (
    AgentSummary,
    AgentUpdated,
    HookCompleted,
    HookStarted,
)
from triode.pipeline.protocol.goals import GoalCleared, GoalUpdated
from triode.pipeline.protocol.queue import QueueChanged, QueuedSubmission
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.settings import SettingsUpdated, UpdatedSettings
from triode.pipeline.protocol.threads import (
    BackgroundJob,
    Goal,
    SandboxPolicy,
    Thread,
    ThreadSettings,
    TokenUsage,
)
from triode.ui.best_of import activity, attempt_of
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import TurnEnd, ended_note, goal_note, notice, warning
from triode.ui.chat.transcript import Transcript
from triode.ui.looks import looks_of


@dataclass
class RunningTurn:
    """What the status rows show during a turn, and what its summary shows afterwards."""

    id: str
    began: float = field(default_factory=trio.current_time)
    tokens: int = 0
    diff: str = ""
    files: int = 0
    last_exit_code: int | None = None
    retry: tuple[notifications.TurnErrored, float] | None = (
        None  # With the time of the next attempt.
    )
    stopping: bool = False
    is_review: bool = False  # A message then waits for the findings: the reviewer gets none.
    hooks: dict[str, str] = field(default_factory=dict)  # The status message of each running hook.
    waiting: str | None = None
    agents: dict[str, AgentSummary] = field(default_factory=dict)


@dataclass
class RunningAttempts:
    """A best of N that stands in for a turn, from its start until the user has chosen."""

    best_of: BestOf
    began: float = field(default_factory=trio.current_time)
    stopping: bool = False
    doing: dict[str, str] = field(default_factory=dict)  # By attempt, its latest command or edit.
    patches: dict[str, items.FileChange] = field(default_factory=dict)  # Those that may be asked.
    ended: trio.Event = field(default_factory=trio.Event)

    def apply(self, event: Notification) -> None:
        if isinstance(event, BestOfUpdated) and event.best_of.id == self.best_of.id:
            self.best_of = event.best_of
            if event.best_of.ended:
                self.ended.set()
        elif attempt := attempt_of(self.best_of, event):
            if line := activity(attempt, event):
                self.doing[attempt.name] = line
            if isinstance(event, notifications.ItemCompleted):
                self.patches.pop(event.item.id, None)
            elif isinstance(patch := getattr(event, "item", None), items.FileChange):
                self.patches[patch.id] = patch


@dataclass(eq=False)
class SideQuestion:
    """A `/side` question that waits for its answer."""

    text: str
    waiting: trio.CancelScope = field(default_factory=trio.CancelScope)


class RunningVoice(Protocol):
    """Dictation or a spoken conversation. See voice.py, which is imported only when it is used."""

    is_dictation: bool
    is_recording: bool

    @property
    def is_speaking(self) -> bool: ...

    @property
    def status(self) -> str: ...

    def apply(self, event: Notification) -> None: ...

    def finish(self) -> None: ...

    def cancel(self) -> None: ...

    async def interrupt(self) -> None: ...


Shown = TypeVar("Shown", bound=Transcript, covariant=True)


class Chat(Generic[Shown]):
    """What the server has reported about the open thread, and the input that it has yet to take.

    The terminal has one for its whole run, which `open` points at another thread, and the app has
    one for each open thread. It never waits or calls the server.
    """

    def __init__(
        self,
        transcript: Shown,
        initial_cwd: str,
        on_turn_end: Callable[[notifications.TurnCompleted], None],
    ) -> None:
        self.transcript = transcript
        self.thread: Thread | None = None
        self.settings: ThreadSettings | None = None
        self.name: str | None = None
        self.branch: str | None = None
        self.turn: RunningTurn | None = None
        self.attempts: RunningAttempts | None = None
        self.voice: RunningVoice | None = None
        self.usage: TokenUsage | None = None
        self.jobs: tuple[BackgroundJob, ...] = ()
        self.sent: dict[str, TypedMessage] = {}  # By id, until a turn takes them.
        self.turn_of: dict[str, str] = {}  # The turn that took each. Empty for the next to start.
        self.stored: tuple[QueuedSubmission, ...] = ()  # The server's queue.
        self.queued: list[TypedMessage] = []  # On its way into that queue, or out of it.
        self.side_questions: list[SideQuestion] = []
        self.goal: Goal | None = None
        self._awaits_turn = False  # The server answers a request before it announces the turn.
        self.goal_goes_on = False  # The last turn has left the goal to the next.
        self.proposed = ""  # The plan that the last turn ended with.
        self.rewound_here = ""  # The turn before which this front end has last gone back.
        self.shows_reasoning = True
        self.chosen_config: dict[str, Any] = {}  # What /model has set, which /new carries over.
        self.own_sandbox: SandboxPolicy | None = None  # What this client has outside plan mode.
        self._initial_cwd = initial_cwd
        self._on_turn_end = on_turn_end

    @property
    def thread_id(self) -> str:
        return self.thread.id if self.thread else ""

    @property
    def current_settings(self) -> ThreadSettings:
        """`settings`, for code that runs only once a thread is open."""
        assert self.settings
        return self.settings

    @property
    def cwd(self) -> str:
        return self.settings.cwd if self.settings else self._initial_cwd

    @property
    def files_cwd(self) -> str:
        return self.settings.files_cwd if self.settings else self._initial_cwd

    @property
    def host(self) -> str | None:
        return self.settings.host if self.settings else None

    @property
    def folder_thread_id(self) -> str:
        """The `thread_id` of a request about the folder. It is empty for this machine's."""
        return self.thread_id if self.host else ""

    @property
    def next_config(self) -> dict[str, Any]:
        """For a thread that follows this one, which must find the same files."""
        place = self.settings and self.settings.environment
        return self.chosen_config | {"environment": place.environment_id if place else LOCAL}

    @property
    def busy(self) -> bool:
        """Whether a turn or a best of N is running, or a request is on its way to start a turn."""
        return bool(self.turn or self.sent or self.attempts or self._awaits_turn)

    @property
    def sent_label(self) -> str:
        """What is happening to the messages in `sent`."""
        if not self.turn:
            return "sending"
        return "after the review" if self.turn.is_review else "steering"

    @property
    def has_queue(self) -> bool:
        return bool(self.stored or self.queued)

    def goes_on_after(self, ended: notifications.TurnCompleted) -> bool:
        """Whether another turn will follow without the user."""
        takes_queue = ended.turn.status == "completed" and self.has_queue
        return ended.input_follows or takes_queue or self.goal_goes_on

    @property
    def waits_for_command(self) -> bool:
        """Whether the model waits for a command or sub-agent that could go on in the background."""
        jobs = {job.item_id for job in self.jobs}
        live = (item for item in self.transcript.live.values() if item.id not in jobs)
        return any(map(_holds_up_the_model, live))

    @property
    def has_running_agents(self) -> bool:
        agents = self.turn.agents.values() if self.turn else ()
        return any(agent.status == "running" for agent in agents)

    def open(self, opened: ThreadOpened, replay: bool = True) -> None:
        if self.voice and opened.thread.id != self.thread_id:
            self.voice.cancel()
        self.thread, self.settings, self.name = opened.thread, opened, opened.thread.name
        self.usage, self.jobs, self.stored, self.goal = None, (), (), None
        self.goal_goes_on, self._awaits_turn, self.own_sandbox = False, False, None
        self._note_sandbox()
        self.transcript.load(opened.thread.turns, replay)
        running = (turn for turn in opened.thread.turns if turn.status == "inProgress")
        self.turn = next(
            (RunningTurn(turn.id, is_review=_is_in_review(turn.items)) for turn in running), None
        )

    def expect(self, message: TypedMessage) -> str:
        """Shows the message as pending until the server echoes it under the returned id."""
        self.sent[client_id := str(uuid4())] = message
        return client_id

    @contextmanager
    def starting_turn(self) -> Iterator[None]:
        """Surrounds a request that starts a turn with no message, so that the queue waits."""
        self._awaits_turn = not self.turn
        try:
            yield
        except BaseException:
            self._awaits_turn = False
            raise

    def cancel_side_questions(self) -> bool:
        """False if there were none."""
        cancelled, self.side_questions = self.side_questions, []
        for question in cancelled:
            question.waiting.cancel()
        return bool(cancelled)

    def apply(self, event: Notification) -> None:
        if self.voice:
            self.voice.apply(event)
        match event:
            case notifications.TurnStarted():
                self.turn, self._awaits_turn = RunningTurn(event.turn.id), False
                self.transcript.number_of(event.turn.id)
                self.turn_of = {key: taker or event.turn.id for key, taker in self.turn_of.items()}
            case QueueChanged():
                self.stored = event.data
                if started := event.started:
                    self.sent[started.client_user_message_id] = queued_message(started)
                    self.turn_of[started.client_user_message_id] = ""
            case GoalUpdated(goal=goal) if not self.goal and self._has_gone_past(goal):
                self.goal = goal
            case GoalUpdated(goal=goal):
                if _is_news(self.goal, goal):
                    self.transcript.add(goal_note(goal))
                if not self.goal and goal.changed_tests:  # The user may have missed the warning.
                    self.transcript.add(warning(changed_tests_text(goal.changed_tests)))
                self.goal = goal
                self.goal_goes_on &= goal.status == "active"
            case GoalCleared():
                self.goal, self.goal_goes_on = None, False
            case notifications.TurnCompleted():
                if event.input_follows:
                    self.turn_of |= dict.fromkeys(self.sent, "")
                self.proposed = (event.turn.answer or "") if event.proposes_plan else ""
                has_goal = bool(self.goal and self.goal.status == "active")
                went_well = event.turn.status == "completed" and not event.proposes_plan
                self.goal_goes_on = has_goal and went_well
                self._end_turn(event)
            case notifications.TokenUsageUpdated():
                if self.turn and self.turn.id == event.turn_id:
                    self.turn.tokens += _spent(self.usage, event.token_usage)
                self.usage = event.token_usage
            case AgentUpdated(agent=agent) if self.turn:
                self.turn.agents[agent.path] = agent
                if agent.status != "running":
                    self.transcript.add(ended_note(agent))
            case SettingsUpdated():
                self._follow(event.thread_settings)
            case notifications.JobsUpdated():
                self.jobs = event.data
            case notifications.JobListening():
                self.transcript.add(notice(str(event)))
            case notifications.ThreadNameUpdated():
                self.name = event.thread_name
            case notifications.ThreadWarning():
                self.transcript.add(warning(event.message))
            case notifications.DiffUpdated() if self.turn:
                self.turn.diff, self.turn.files = event.diff, event.files
            case notifications.TurnErrored(will_retry=True) if self.turn:
                self.turn.retry = event, trio.current_time() + (event.delay_ms or 0) / 1000
            case notifications.TurnWaiting() if self.turn:
                self.turn.waiting = event.reason
            case HookStarted(run=run) if self.turn and run.status_message:
                self.turn.hooks[run.id] = run.status_message
            case HookCompleted(run=run) if self.turn:
                self.turn.hooks.pop(run.id, None)
            case notifications.TurnEvent():
                self._apply_to_item(event)

    def _follow(self, now: UpdatedSettings) -> None:
        """Any client may have made the change. Each keeps its own permissions."""
        self._note_sandbox()
        mode = now.collaboration_mode.mode
        self.settings = replace(
            self.current_settings,
            model=now.model,
            model_provider=now.model_provider,
            reasoning_effort=now.effort,
            model_context_window=now.model_context_window,
            cwd=now.cwd,
            mode=mode,
            sandbox=(mode != "plan" and self.own_sandbox) or now.sandbox_policy,
        )

    def _note_sandbox(self) -> None:
        if self.current_settings.mode != "plan":
            self.own_sandbox = self.current_settings.sandbox

    def _apply_to_item(self, event: notifications.TurnEvent) -> None:
        if isinstance(getattr(event, "item", None), items.Reasoning) and not self.shows_reasoning:
            return
        match event:
            case notifications.ItemStarted():
                if self.turn:
                    self.turn.retry = None
                self.transcript.start(event.turn_id, event.item)
            case notifications.ItemCompleted():
                self._complete(event.turn_id, event.item)
            case notifications.Delta():
                self.transcript.extend(event.item_id, event.delta)
            case notifications.ReasoningSummaryPartAdded():
                self.transcript.extend(event.item_id, "\n\n")
            case notifications.PatchUpdated():
                self.transcript.start(event.turn_id, items.FileChange(event.item_id, event.changes))
            case notifications.PlanUpdated():
                self.transcript.add(event)

    def _complete(self, turn_id: str, item: items.ThreadItem) -> None:
        if isinstance(item, items.UserMessage):
            self.sent.pop(item.client_id or "", None)
        elif isinstance(item, items.EnteredReviewMode | items.ExitedReviewMode) and self.turn:
            self.turn.is_review = isinstance(item, items.EnteredReviewMode)
        elif isinstance(item, items.CommandExecution) and self.turn and _has_verdict(item):
            self.turn.last_exit_code = None if item.stopped else item.exit_code
        self.transcript.complete(turn_id, item)

    def _has_gone_past(self, goal: Goal) -> bool:
        """Whether the thread, when it was opened, had a turn from after the goal was met."""
        turns = self.thread.turns[-1:] if self.thread and goal.status == "complete" else ()
        return any((turn.started_at or 0) > goal.updated_at for turn in turns)

    def _end_turn(self, ended: notifications.TurnCompleted) -> None:
        turn = ended.turn
        ran, self.turn = self.turn or RunningTurn(turn.id), None
        self.transcript.end_turn()
        # A turn that only ran the user's shell command or a compaction needs no summary.
        asked_model = turn.id in self.transcript.prompts or (self.goal and turn.answer)
        if asked_model or ran.diff or turn.status != "completed":
            self.transcript.add(TurnEnd(turn, ran.diff, ran.tokens, ran.last_exit_code, ran.files))
        has_goal = (
            self.goal and self.goal.status == "active" and self.current_settings.mode != "plan"
        )
        if has_goal and turn.status == "interrupted" and not ended.input_follows:
            self.transcript.add(
                notice("The goal waits. A message or /goal resume goes on with it.")
            )
        self._on_turn_end(ended)


AnyChat = Chat[Transcript]


def queued_message(submission: QueuedSubmission) -> TypedMessage:
    message = TypedMessage.of(items.UserMessage(submission.id, submission.input))
    return message._replace(is_command=submission.is_command)


def _is_news(before: Goal | None, goal: Goal) -> bool:
    if before is None:
        return goal.status != "complete" or bool(goal.changed_tests)
    return (before.objective, before.status) != (goal.objective, goal.status)


def _is_in_review(so_far: Sequence[items.ThreadItem]) -> bool:
    kinds = set(map(type, so_far))
    return items.EnteredReviewMode in kinds and items.ExitedReviewMode not in kinds


def _holds_up_the_model(item: items.ThreadItem) -> bool:
    if isinstance(item, items.CommandExecution):
        return not (item.is_check or item.agent_path)
    return isinstance(item, items.CollabAgentToolCall) and item.tool == "wait"


def _has_verdict(command: items.CommandExecution) -> bool:
    """Reading a file after a failed test does not mean that all went well.

    Nor can a sub-agent's command be taken for the last, since most of them are not reported.
    """
    return command.status != "declined" and not (command.agent_path or looks_of(command))


def _spent(before: TokenUsage | None, after: TokenUsage) -> int:
    """The tokens used between two reports."""
    if before is None:
        return after.last.total_tokens or after.total.total_tokens
    return after.total.total_tokens - before.total.total_tokens
