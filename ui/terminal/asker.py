"""Shows the server's questions to the user, and sends back the answers."""

from collections.abc import Callable, Mapping

import trio

from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.extensions import Elicitation
from triode.pipeline.protocol.items import FileChange
from triode.pipeline.protocol.questions import CommandApproval, FileChangeApproval, UserInputRequest
from triode.ui.best_of import attempt_of
from triode.ui.chat.actions import Actions
from triode.ui.chat.notes import notice
from triode.ui.chat.questions import answer_notes, decision_note
from triode.ui.chat.state import Chat
from triode.ui.terminal.dialogs import questions
from triode.ui.terminal.transcript import ShownTranscript
from triode.ui.terminal.view import TerminalView


class Asker:
    """Asks one question at a time, in the order they came, and with no time limit.

    Its task runs only while a question is waiting. If the terminal quits, those that remain go
    unanswered.
    """

    def __init__(
        self,
        chat: Chat[ShownTranscript],
        view: TerminalView,
        actions: Actions,
        interrupt: Callable[[], object],
    ) -> None:
        self._chat = chat
        self._view = view
        self._actions = actions
        self._interrupt = interrupt
        self._waiting: dict[int, tuple[Question, trio.CancelScope]] = {}

    def add(self, question: Question) -> None:
        self._waiting[question.id] = question, trio.CancelScope()
        if len(self._waiting) == 1:
            self._actions.start(self._ask_in_order)

    def withdraw(self, question_id: int) -> None:
        """Closes a question that no longer needs an answer, such as one whose turn has ended."""
        if question_id in self._waiting:
            self._waiting[question_id][1].cancel()

    async def _ask_in_order(self) -> None:
        while self._waiting:
            question, scope = next(iter(self._waiting.values()))
            if not scope.cancel_called:  # A withdrawn question is never shown.
                with scope:
                    await self._ask(question)
                if scope.cancelled_caught and (turn := self._chat.turn) and not turn.stopping:
                    self._view.show(notice("The question was answered elsewhere, or withdrawn."))
            self._chat.transcript.in_dialog = ""
            del self._waiting[question.id]

    async def _ask(self, question: Question) -> None:
        view, transcript = self._view, self._chat.transcript
        cwd, attempts = self._chat.files_cwd, self._chat.attempts
        live: Mapping[str, object] = transcript.live
        if attempts and (attempt := attempt_of(attempts.best_of, question)):
            cwd, live = attempt.worktree.cwd, attempts.patches
            view.show(notice(f"The attempt {attempt.name} asks:"))
        match request := question.request:
            case CommandApproval() | FileChangeApproval():
                view.alert("approval-requested", "Approval needed")
                item = live.get(request.item_id)
                patch = item if isinstance(item, FileChange) else None
                transcript.in_dialog = request.item_id
                approval = await questions.approve(view.dialogs, request, patch, cwd)
                view.show(decision_note(request, approval))
                if approval.decision == "cancel" and self._chat.turn and self._chat.sent:
                    self._interrupt()  # Unlike the answer, this also sends the waiting steer.
                else:
                    question.reply.send(approval)
            case UserInputRequest():
                view.alert("user-input-requested", "A question for you")
                if answers := await questions.answer(view.dialogs, request):
                    view.show(*answer_notes(request, answers))
                    question.reply.send(answers)
                else:
                    self._interrupt()
            case Elicitation():
                view.alert("user-input-requested", "A question for you")
                question.reply.send(await questions.elicit(view.dialogs, request))
            case _:
                question.reply.fail(TriodeError(f"The terminal cannot answer {request.method}."))
