"""A thread's state, as a fold over its records.

`ThreadState.apply` is the only way in which the state changes. A live session applies each record
as it writes it, and a resumed one applies the same records from the file, so a resumed thread makes
the very request that the live one would have made. A state record holds the whole state, so reading
begins at the last one. Compaction and rewind replace the history by writing one.

Providers refuse a call that has no result. Results are recorded as their calls end, in any order,
and are held until the step ends, the turn ends or a message from our side arrives. Then every open
call gets exactly one result, in call order: the recorded one, or a note that it was lost. So the
history is valid whatever was cancelled, killed or damaged.

The user's input is recorded before it is acknowledged, but joins the history only between steps,
once the extensions have seen it. This is its life:

    from       record                    to           when
    (none)     InputRecord               waiting      the input is received
    waiting    HistoryRecord(input_id)   in history   the next step begins (it is shown too)
    waiting    ItemRecord                shown        its turn ends before another step
    shown      HistoryRecord(input_id)   in history   the next turn begins
    waiting    DroppedInputRecord        dropped      a hook blocks it
    shown      DroppedInputRecord        dropped      a hook blocks it in the next turn

A shown input is still in `waiting`. Clients have seen it but the model has not, so it is not shown
again. The lines of a blocked input are also overwritten with empty ones, which the fold ignores.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from triode.pipeline.history import Item, Message, Reasoning, ToolCall, ToolResult, item_tokens
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.items import FileChange, UserMessage
from triode.pipeline.protocol.threads import Goal
from triode.pipeline.sampling import Usage
from triode.pipeline.transcript import records
from triode.pipeline.transcript.records import Conversation, Record


def preview_of(message: UserMessage) -> str:
    return message.text.strip()[:200]


class ThreadState:
    """What a thread's records add up to. A live one is changed only by its session's journal."""

    _files: tuple[tuple[str, ...], tuple[str, ...]]  # Those read, and those changed.

    def __init__(self, header: records.HeaderRecord) -> None:
        self.header = header
        self.name: str | None = None
        self.preview = ""
        self.settings: records.SettingsRecord | None = None
        self.instructions: records.InstructionsRecord | None = None
        self.grants: records.GrantsRecord | None = None
        self.goal: Goal | None = None
        self.works_on_goal = False  # Also after a pause, until the turn ends.
        self.goal_tests: records.GoalTestsRecord | None = None
        self.queue: dict[str, records.InputRecord] = {}
        self.open_turn: records.TurnStartRecord | None = None
        self.last_turn_id = ""
        self.usage = self.last_usage = Usage()
        self.cost: float | None = None
        self.history: list[Item] = []
        self.open_calls: dict[str, ToolCall] = {}
        self._results: dict[str, ToolResult] = {}
        self._answered = False
        self._restore(Conversation())

    def apply(self, record: Record) -> None:
        match record:
            case records.HistoryRecord(item):
                self._add_to_history(item)
                if record.input_id:
                    self.waiting.pop(record.input_id, None)
            case records.ResultRecord(result):
                self._results[result.call_id] = result
            case records.StepEndRecord():
                self._pair_calls()
            case records.UsageRecord():
                self._add_usage(record)
            case records.TurnStartRecord():
                self.open_turn, self.last_turn_id = record, record.turn_id
                self.works_on_goal = self.goal is not None and self.goal.status == "active"
                self._answered = False
            case records.TurnEndRecord():
                self._pair_calls()
                self.open_turn, self.works_on_goal = None, False
                # A turn that only compacts, or runs the user's own command, finishes no request.
                if record.status == "completed" and self._answered:
                    self._live_from = len(self.history)
            case records.ItemRecord(UserMessage() as message):
                self.preview = self.preview or preview_of(message)
                if received := self.waiting.get(message.id):
                    self.waiting[message.id] = replace(received, shown=True)
            case records.InputRecord():
                self.queue.pop(record.typed.id, None)
                self._add_waiting(record)
            case records.QueuedRecord(received):
                self._add_queued(received)
            case records.QueueOrderRecord(ids):
                self.queue = {key: self.queue[key] for key in ids if key in self.queue}
            case records.GoalRecord(goal):
                self._set_goal(goal)
            case records.GoalTestsRecord():
                self.goal_tests = record
            case records.DroppedInputRecord(input_id):
                dropped = self.waiting.pop(input_id, None)
                if dropped and dropped.shown and self.preview == preview_of(dropped.typed):
                    # Otherwise the next state record would store the blocked text again.
                    self.preview = ""
            case records.ChangesRecord():
                self._add_changed(record.files)
            case records.ItemRecord(FileChange(agent_path=str(), status="completed") as patch):
                # Its call is in another history, and undo's journal may be off or leave it out.
                self._add_changed([change.final_path for change in patch.changes])
            case records.PlanRecord(plan):
                self.plan = plan
            case records.NameRecord(name):
                self.name = name
            case records.SettingsRecord():
                self.settings = record
            case records.InstructionsRecord():
                self.instructions = record
            case records.GrantsRecord():
                self.grants = record
            case records.StateRecord():
                self._restore(record.conversation)
                self.usage, self.cost = record.usage, record.cost
                self.name, self.preview = record.name, record.preview
                self.settings, self.instructions = record.configured, record.instructed
                self.open_turn, self._answered = record.open_turn, False
                self.grants, self.goal_tests, self.queue = record.grants, record.goal_tests, {}
                self._set_goal(record.goal)
                for received in record.queue:
                    self._add_queued(received)

    def tokens_used(self, overhead: int) -> int:
        """The next request's size, given that of the instructions and tools.

        The provider's last count is trusted only upwards, since some silently truncate.
        """
        return self._estimated + max(overhead, self._counted_beyond_estimate)

    def conversation(self) -> Conversation:
        history, waiting = tuple(self.history), tuple(self.waiting.values())
        return Conversation(history, self._live_from, self.plan, *self._files, waiting)

    def history_so_far(self) -> tuple[Item, ...]:
        """The history as a request can have it in the middle of a step."""
        results = (
            self._results.get(call_id) or call.failed(notes.NO_RESULT_YET)
            for call_id, call in self.open_calls.items()
        )
        history = list(self.history)
        while history and isinstance(history[-1], Reasoning):  # Providers refuse it at the end.
            history.pop()
        return (*history, *results)

    def unshown_input(self) -> list[UserMessage]:
        return [received.typed for received in self.waiting.values() if not received.shown]

    def state_record(self, conversation: Conversation) -> records.StateRecord:
        """The record that keeps this state, but with `conversation` in place of its own."""
        return records.StateRecord(
            conversation=conversation,
            usage=self.usage,
            cost=self.cost,
            name=self.name,
            preview=self.preview,
            configured=self.settings,
            instructed=self.instructions,
            open_turn=self.open_turn,
            grants=self.grants,
            goal=self.goal,
            goal_tests=self.goal_tests,
            queue=tuple(self.queue.values()),
        )

    def _set_goal(self, goal: Goal | None) -> None:
        is_same = bool(goal and self.goal and goal.objective == self.goal.objective)
        if not (goal and goal.status == "paused" and is_same):
            self.works_on_goal = bool(goal and goal.status == "active" and self.open_turn)
        self.goal = goal and replace(goal, thread_id=self.header.id)  # This may be a fork.
        if goal is None or goal.status == "complete":
            self.goal_tests = None

    def _add_queued(self, received: records.InputRecord) -> None:
        if received.message.content:  # Or else it has been erased.
            self.queue[received.typed.id] = received

    def _add_waiting(self, received: records.InputRecord) -> None:
        # An erased input is empty. Its drop cannot be relied on, since a rewind or a fork can go
        # back to before that record.
        if received.message.content:
            self.waiting[received.typed.id] = received

    def _add_changed(self, paths: Sequence[str]) -> None:
        self._files = self._files[0], records.latest_files(self._files[1], paths)

    def _restore(self, conversation: Conversation) -> None:
        self.history = []
        self.latest_by_topic: dict[str, Message] = {}  # The latest message on each topic.
        self.call_ids: set[str] = set()
        self.waiting: dict[str, records.InputRecord] = {}
        for received in conversation.waiting:
            self._add_waiting(received)
        self.plan = conversation.plan
        self._live_from = conversation.live_from
        self._files = conversation.files_read, conversation.files_changed
        self._estimated = self._counted_beyond_estimate = 0
        self.open_calls.clear()
        for item in conversation.history:
            self._append(item)

    def _add_to_history(self, item: Item) -> None:
        if isinstance(item, ToolCall):
            self.open_calls[item.call_id] = item
        elif isinstance(item, Message) and item.role == "assistant":
            self._answered = True
        elif isinstance(item, Message):
            self._pair_calls()
        self._append(item)

    def _append(self, item: Item) -> None:
        self.history.append(item)
        self._estimated += item_tokens(item)
        if isinstance(item, Message) and item.topic:
            self.latest_by_topic[item.topic] = item
        elif isinstance(item, ToolCall):
            self.call_ids.add(item.call_id)

    def _pair_calls(self) -> None:
        """Gives every call exactly one result, whatever was killed or lost."""
        for call_id, call in self.open_calls.items():
            self._append(self._results.get(call_id) or call.failed(notes.RESULT_LOST))
        self.open_calls.clear()
        self._results.clear()

    def _add_usage(self, record: records.UsageRecord) -> None:
        self.usage += record.usage
        if self.goal and self.works_on_goal and self.open_turn:
            # The budget must also hold on a server that reports no usage.
            unreported = self._estimated if record.step and not record.usage.total else 0
            spent = record.usage.total - record.usage.cached + unreported
            self.goal = replace(self.goal, tokens_used=self.goal.tokens_used + spent)
        if record.cost is not None:
            self.cost = (self.cost or 0) + record.cost
        if record.step:
            self.last_usage = record.usage
            self._counted_beyond_estimate = record.usage.total - self._estimated
