"""Takes what an executor sends into the thread, as far as a call on that machine could cause it.

The other machine is not trusted. It chooses no id of a thread or a turn, and it can send neither a
message in the user's or the model's name nor a grant, so nothing that it says gives it a right on
this machine. All of its text is redacted again, with the secrets that only this side knows.
"""

from collections.abc import Callable
from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.ssh import messages
from triode.actors.tools.capture import Log
from triode.actors.tools.rewrites import check_here
from triode.actors.tools.tool import Call, CallContext, ToolOutput
from triode.actors.transcript_writer import Journal
from triode.pipeline.history import Message, Text, image_at
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.questions import Approval
from triode.pipeline.protocol.threads import BackgroundJob
from triode.pipeline.transcript import records
from triode.pipeline.undo.stack import ELSEWHERE

_Item = items.CommandExecution | items.FileChange | items.DynamicToolCall | items.ImageView


class Relay:
    """One session's receiver. It outlasts each connection."""

    def __init__(self, journal: Journal) -> None:
        self.host = ""
        # That of the running turn's latest call. A question outside a turn is declined.
        self.context: Call | CallContext | None = None
        self.interrupt: Callable[[], None] = lambda: None
        self.outputs: dict[str, messages.Output | None] = {}  # For the calls that are running.
        self.reversing: set[str] = set()  # The turns that are being undone or redone.
        self.jobs: tuple[BackgroundJob, ...] = ()
        self.may_have_notes = False
        self.tells_output = True  # See `Jobs.tell_output`.
        self._journal = journal
        self._open_items: dict[str, _Item] = {}
        self._waits: set[trio.CancelScope] = set()

    async def handle(self, message: messages.FromExecutor) -> object:
        journal = self._journal
        match message:
            case messages.Ask() | messages.WaitForInput() | messages.WaitForUser():
                return await self._within_turn(message)
            case messages.CheckRewrites(rewrites):
                by_script = self.context.read_by_script if self.context else None
                return await check_here(rewrites, journal, by_script)
            case messages.StoreUndo(record) if record.turn_id in self.reversing:
                # Deleting a thread goes by these names, so none may be that of a local journal.
                name = f"{ELSEWHERE}{record.journal}" if record.journal else ""
                await journal.record(replace(record, journal=name))
                await journal.flush()
            case messages.Recorded(records.ChangesRecord() as changes):
                await self.record_changes(changes)
            case messages.Recorded(record):
                await journal.record(record)
            case messages.Noted(note) if self.context:
                if self._is_news(told := self.message_of(note)):
                    self.context.inbox.add_note(told)
            case messages.Output() if message.key in self.outputs:
                self.outputs[message.key] = replace(message, output=self._checked(message))
            case _ if isinstance(message, messages.Event):
                await self._show(message)
        return Empty()

    def message_of(self, note: messages.Note) -> Message:
        return Message("user", (Text(self._journal.redactor.redact(note.text)),), topic=note.topic)

    def _is_news(self, note: Message) -> bool:
        is_waiting = self.context and self.context.inbox.holds(note.topic or "")
        return not is_waiting and self._journal.state.latest_by_topic.get(note.topic or "") != note

    async def record_changes(self, changes: records.ChangesRecord) -> None:
        turn_id, workspace = self._journal.ids[1], ELSEWHERE + changes.workspace
        await self._journal.record(replace(changes, turn_id=turn_id, workspace=workspace))

    async def end_turn(self, why: str) -> None:
        """Withdraws the open questions, and fails the items that the executor never completed."""
        self.context = None
        for wait in self._waits:
            wait.cancel()
        await self.fail_open_items(why)

    async def fail_open_items(self, why: str) -> None:
        left, self._open_items = self._open_items, {}
        for item in left.values():
            match item:
                case items.CommandExecution():
                    item = replace(item, status="failed", aggregated_output=why)
                case items.FileChange():
                    item = replace(item, status="failed", error=why)
                case items.DynamicToolCall():
                    item = replace(item, status="failed", success=False)
            await self._journal.complete(item)

    async def end_jobs(self, ending: str) -> list[Message]:
        """For when the connection is gone. Returns the notes that the model must read."""
        ended, self.jobs, self.may_have_notes = self.jobs, (), False
        if ended:
            await self._journal.record(notifications.JobsUpdated(self._journal.thread_id, ()))
        return [
            notes.job_ended(
                _number(job), job.command, ending, job.tail if self.tells_output else ""
            )
            for job in ended
        ]

    def shown(self, jobs: tuple[BackgroundJob, ...]) -> tuple[BackgroundJob, ...]:
        """Their URLs are left out, since `localhost` means another machine to the user."""
        redact = self._journal.redactor.redact
        return tuple(replace(job, tail=redact(job.tail), urls=()) for job in jobs)

    async def _within_turn(
        self, request: messages.Ask | messages.WaitForInput | messages.WaitForUser
    ) -> object:
        if context := self.context:
            with trio.CancelScope() as wait:
                self._waits.add(wait)
                try:
                    match request:
                        case messages.Ask():
                            return await self._ask(request, context)
                        case messages.WaitForInput():
                            await context.inbox.wait_for_input()
                        case messages.WaitForUser():
                            await context.inbox.wait_for_user(request.steers)
                    return Empty()
                finally:
                    self._waits.discard(wait)
        raise ProtocolError("The turn has ended.")

    async def _ask(self, request: messages.Ask, context: Call | CallContext) -> Approval:
        """The answer goes only to the executor, which keeps what is to last."""
        if (question := request.command or request.patch) is None:
            raise ProtocolError("The question is empty.")
        question = replace(self._ours(question), reason=f"On {self.host}: {question.reason}")
        answer = await context.approvals.ask(
            question, self._journal.redactor.redact(request.action)
        )
        if answer.decision == "cancel":
            self.interrupt()
        return answer

    async def _show(self, event: messages.Event) -> None:
        journal, redact = self._journal, self._journal.redactor.redact
        match event:
            case notifications.ItemStarted():
                self._open_items[event.item.id] = item = _of_a_call(event.item)
                await journal.start(item)
            case notifications.ItemCompleted():
                if self._open_items.pop(event.item.id, None):
                    await journal.complete(_of_a_call(event.item))
            case notifications.CommandOutputDelta():
                await journal.stream(replace(self._ours(event), delta=redact(event.delta)))
            case notifications.DiffUpdated():
                await journal.record(replace(self._ours(event), diff=redact(event.diff)))
            case notifications.JobsUpdated():
                self.jobs, self.may_have_notes = self.shown(event.data), True
                await journal.record(notifications.JobsUpdated(journal.thread_id, self.jobs))
            case notifications.JobListening():
                await journal.warn(
                    f"Job {event.process_id} listens on {self.host}, at {event.url} there. To open "
                    "it here, forward that port with `ssh -L`."
                )
            case notifications.ThreadWarning():
                await journal.warn_once(f"On {self.host}: {event.message}")
            case _:
                await journal.record(self._ours(event))

    def _ours(self, event: Any) -> Any:
        thread_id, turn_id = self._journal.ids
        return replace(event, thread_id=thread_id, turn_id=turn_id)

    def _checked(self, message: messages.Output) -> ToolOutput:
        """The tool pool completes its item from here on."""
        output, redact = message.output, self._journal.redactor.redact
        # The provider would fetch any other kind of address.
        if not all(i.url.startswith("data:image/") and image_at(i.url) for i in output.images):
            raise ProtocolError("It sent an image that is not valid.")
        item = output.item and _of_a_call(output.item)
        item = item if item and self._open_items.pop(item.id, None) else None
        log = output.log and Log(*map(redact, output.log))
        return replace(output, item=item, log=log, notice=redact(output.notice))


def _of_a_call(item: items.ThreadItem) -> _Item:
    if not isinstance(item, _Item):
        raise ProtocolError("It sent an item that no command, edit or read has.")
    return item


def _number(job: BackgroundJob) -> int:
    return int(job.process_id[:9]) if job.process_id.isdecimal() else 0
