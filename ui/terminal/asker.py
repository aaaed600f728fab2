"""Puts the server's questions to the user, one at a time, for as long as it takes."""

from typing import TYPE_CHECKING

import trio

from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.extensions import Elicitation
from triode.pipeline.protocol.items import FileChange
from triode.pipeline.protocol.questions import CommandApproval, FileChangeApproval, UserInputRequest
from triode.ui.terminal.dialogs import questions
from triode.ui.terminal.dialogs.questions import elicit

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


class Asker:
    def __init__(self, app: "App") -> None:
        self._app = app
        self._waiting: dict[int, tuple[Question, trio.CancelScope]] = {}

    def add(self, question: Question) -> None:
        self._waiting[question.id] = question, trio.CancelScope()
        if len(self._waiting) == 1:
            self._app.start(self._ask_in_order)

    def withdraw(self, question_id: int) -> None:
        if question_id in self._waiting:
            self._waiting[question_id][1].cancel()

    async def _ask_in_order(self) -> None:
        while self._waiting:
            question, scope = next(iter(self._waiting.values()))
            with scope:
                await trio.lowlevel.checkpoint()
                await self._ask(question)
            self._app.chat.transcript.in_question = ""
            del self._waiting[question.id]

    async def _ask(self, question: Question) -> None:
        app = self._app
        match request := question.request:
            case CommandApproval() | FileChangeApproval():
                app.alert("approval-requested", "Approval needed")
                item = app.chat.transcript.live.get(request.item_id)
                patch = item if isinstance(item, FileChange) else None
                app.chat.transcript.in_question = request.item_id
                approval = await questions.approve(app.dialogs, request, patch, app.cwd)
                app.show(questions.decision_note(request, approval))
                question.reply.send(approval)
            case UserInputRequest():
                app.alert("user-input-requested", "A question for you")
                if answers := await questions.answer(app.dialogs, request):
                    app.show(*questions.answer_notes(request, answers))
                    question.reply.send(answers)
                else:
                    app.outbox.interrupt()
            case Elicitation():
                app.alert("user-input-requested", "A question for you")
                question.reply.send(await elicit(app.dialogs, request))
            case _:
                question.reply.fail(TriodeError(f"The terminal cannot answer {request.method}."))
