"""The server's questions, as cards that the user answers in a thread or in the inbox."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar
from uuid import uuid4

from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.extensions import Elicitation, Elicited
from triode.pipeline.protocol.questions import (
    Answer,
    Answers,
    Approval,
    ApprovalRequest,
    CommandApproval,
    Decision,
    UserInputRequest,
)
from triode.pipeline.text import spelled_line
from triode.ui.chat.notes import Choice, Note
from triode.ui.chat.questions import (
    answer_notes,
    approval_choices,
    approval_reason,
    approval_title,
    asked_script,
    decision_note,
)
from triode.ui.wording import command_setting, typed_text

Fields = dict[str, str]


@dataclass(eq=False)
class Card:
    """It stays until the server says that the question is resolved, by whichever client."""

    macro: ClassVar[str] = "approval"  # The one in inbox.html that draws it.

    question: Question
    show: Callable[[Note], None]
    id: str = field(default_factory=lambda: f"card-{uuid4().hex}")
    is_answered: bool = False  # In the app.

    @property
    def title(self) -> str:
        return "A question for you"

    @property
    def draft(self) -> str:
        """The name under which the browser keeps an answer that is half written."""
        return f"{self.question.request.turn_id}:{self.question.id}"

    def _reply(self, answer: object, *notes: Note) -> None:
        if not self.question.reply.answered:
            self.question.reply.send(answer)
            self.is_answered = True
            for note in notes:
                self.show(note)


class ApprovalCard(Card):
    @property
    def request(self) -> ApprovalRequest:
        assert isinstance(self.question.request, ApprovalRequest)
        return self.question.request

    @property
    def title(self) -> str:
        return approval_title(self.request)

    @property
    def reason(self) -> str:
        return approval_reason(self.request)

    @property
    def grant(self) -> str:
        return spelled_line(str(self.request.grant))

    @property
    def choices(self) -> list[Choice[Decision]]:
        return [*approval_choices(self.request)]

    def command(self, usual_cwd: str) -> tuple[str, str, str] | None:
        """Its script, where it runs if that is unusual, and what would be typed into it."""
        if not isinstance(request := self.request, CommandApproval):
            return None
        setting = command_setting(request.cwd, request.shell, usual_cwd)
        return asked_script(request), setting, typed_text(request.stdin or "")

    async def decide(self, decision: Decision, note: str | None = None) -> None:
        approval = Approval(decision, note)
        self._reply(approval, decision_note(self.request, approval))

    async def refuse(self, fields: Fields) -> None:
        decision: Decision = "cancel" if "stops" in fields else "decline"
        await self.decide(decision, fields["note"].strip() or None)


class InputCard(Card):
    macro = "questions"

    @property
    def request(self) -> UserInputRequest:
        assert isinstance(self.question.request, UserInputRequest)
        return self.question.request

    async def answer(self, fields: Fields) -> None:
        """All that the form shows is sent: a chosen option, the user's own words, or both."""
        given = {}
        for place, each in enumerate(self.request.questions):
            option = fields.get(f"option-{place}")
            label = each.options[int(option)].label if each.options and option else ""
            text = fields.get(f"text-{place}", "").strip()
            if not (label or text):
                raise TriodeError(f"This one has no answer yet: {each.question}")
            given[each.id] = Answer(tuple(filter(None, (label, text))))
        self._reply(Answers(given), *answer_notes(self.request, Answers(given)))


class FormCard(Card):
    """An MCP server's form, or a page that it wants visited."""

    macro = "form"

    @property
    def request(self) -> Elicitation:
        assert isinstance(self.question.request, Elicitation)
        return self.question.request

    @property
    def title(self) -> str:
        return f"The MCP server {self.request.server_name} asks"

    @property
    def fields(self) -> list[Any]:
        from triode.pipeline.mcp import fields_in

        return [*fields_in(self.request.requested_schema or {})]

    async def accept(self, fields: Fields) -> None:
        content = {}
        for place, each in enumerate(self.fields):
            text = fields[f"field-{place}"].strip()
            try:
                value = each.options[int(text)][1] if each.options and text else each.parse(text)
            except ValueError as error:
                raise TriodeError(f"{each.title}: {error}") from None
            if value is not None:
                content[each.name] = value
        self._reply(Elicited("accept", None if self.request.url else content))

    async def decline(self) -> None:
        self._reply(Elicited("decline"))


def card_for(question: Question, show: Callable[[Note], None]) -> Card | None:
    """None for the call of a tool that only another client has."""
    if isinstance(question.request, ApprovalRequest):
        return ApprovalCard(question, show)
    kind = {UserInputRequest: InputCard, Elicitation: FormCard}.get(type(question.request))
    return kind(question, show) if kind else None
