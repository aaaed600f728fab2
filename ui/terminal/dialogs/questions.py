"""The dialogs for the server's questions: approvals, the model's questions and MCP forms."""

from functools import partial
from typing import Any, Literal

from triode.pipeline.mcp import FormField, fields_in
from triode.pipeline.protocol.extensions import Elicitation, Elicited
from triode.pipeline.protocol.items import FileChange
from triode.pipeline.protocol.questions import (
    Answer,
    Answers,
    Approval,
    ApprovalRequest,
    CommandApproval,
    Decision,
    UserInputRequest,
    UserQuestion,
)
from triode.pipeline.text import spelled_out
from triode.ui.chat.notes import ACCENT, FAINT, PLAIN, WARN, Choice, Row
from triode.ui.chat.questions import approval_choices, approval_reason, approval_title, asked_script
from triode.ui.terminal.dialogs.widgets import Body, Dialogs, Menu, TextEntry, paragraphs
from triode.ui.terminal.render.cells import cell_rows
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.rows import Layout, wrap
from triode.ui.wording import command_setting, typed_text

# A form field's value is wrapped in a list, to tell a value of None from backing out.
_FieldValue = list[Any] | None


async def approve(
    dialogs: Dialogs, request: ApprovalRequest, patch: FileChange | None, cwd: str
) -> Approval:
    def menu() -> Menu[Decision | Literal["note"]]:
        body = _details(request, patch, cwd)
        choices: list[Choice[Decision | Literal["note"]]] = [*approval_choices(request)]
        choices.append(Choice("No, and say what to do instead…", "note"))
        return Menu(approval_title(request), choices, body, escape="refuse and stop")

    while (decision := await dialogs.ask_unprompted(menu())) == "note":
        note = await dialogs.ask(TextEntry("Refuse. What should it do instead?", for_model=True))
        if note is not None:
            return Approval("decline", note or None)
    return Approval(decision or "cancel")


async def answer(dialogs: Dialogs, request: UserInputRequest) -> Answers | None:
    """Asks each of the model's questions. None if the user would rather stop the turn."""
    answers = {}
    for number, question in enumerate(request.questions, 1):
        place = f" ({number} of {len(request.questions)})" if len(request.questions) > 1 else ""
        title = (question.header or "A question") + place
        if (text := await _answer_one(dialogs, question, title)) is None:
            return None
        answers[question.id] = Answer((text,))
    return Answers(answers)


async def elicit(dialogs: Dialogs, request: Elicitation) -> Elicited:
    """Asks the user to fill in an MCP server's form, or to visit its page."""
    fields = fields_in(request.requested_schema or {})
    yes = "I have opened it in my browser" if request.url else "Answer…" if fields else "Yes"
    choices: list[Choice[Literal["accept", "decline"]]] = [
        Choice(yes, "accept"),
        Choice("No", "decline", key="n"),
    ]
    body = paragraphs(request.message, [(ACCENT, spelled_out(request.url))] if request.url else "")
    menu = Menu(f"The MCP server {request.server_name} asks", choices, body, escape="cancel")
    if (action := await dialogs.ask_unprompted(menu)) != "accept":
        return Elicited(action or "cancel")
    content: dict[str, Any] = {}
    for place, field in enumerate(fields, 1):
        title = f"{field.title} ({place} of {len(fields)})"
        if (
            answer := await (_pick_field if field.options else _type_field)(dialogs, field, title)
        ) is None:
            return Elicited("cancel")
        if answer[0] is not None:
            content[field.name] = answer[0]
    return Elicited("accept", None if request.url else content)


async def _answer_one(dialogs: Dialogs, question: UserQuestion, title: str) -> str | None:
    body = paragraphs(question.question)
    entry = partial(TextEntry, title, body, question.is_secret, for_model=True)
    if not question.options:
        return await dialogs.ask_unprompted(entry())
    choices = [Choice(each.label, each.label, each.description) for each in question.options]
    choices += [Choice("Something else…", "")] if question.is_other else []
    while (label := await dialogs.ask_unprompted(Menu(title, choices, body, escape="stop"))) == "":
        if text := await dialogs.ask(entry()):
            return text
    return label


def _details(request: ApprovalRequest, patch: FileChange | None, cwd: str) -> Body:
    """The grant comes first, so that a long command or reason cannot push it off the screen."""

    def rows(width: int) -> list[Row]:
        style = WARN if request.grant else PLAIN
        rows = wrap([(FAINT, "Yes lets it "), (style, spelled_out(f"{request.grant}."))], width)
        rows.append([])
        if isinstance(request, CommandApproval):
            rows += wrap([(PLAIN, asked_script(request))], width, [(FAINT, "$ ")])
            if setting := command_setting(request.cwd, request.shell, cwd):
                rows += wrap([(WARN, setting)], width)
            if request.stdin:
                rows += wrap([(PLAIN, typed_text(request.stdin))], width, [(FAINT, "input: ")])
        elif patch:
            rows += cell_rows(patch, Layout(width, cwd, full=True))
        reason = approval_reason(request)
        return rows + (wrap([(FAINT, reason)], width) if reason else [])

    return lambda width: or_plain(lambda: rows(width), (request, patch), width)


async def _pick_field(dialogs: Dialogs, field: FormField, title: str) -> _FieldValue:
    options = field.options + ([] if field.required else [("Leave it out", None)])
    choices = [Choice(label, [value]) for label, value in options]
    defaults = (place for place, (_, value) in enumerate(options) if value == field.default)
    body = paragraphs(field.description)
    return await dialogs.ask(Menu(title, choices, body, next(defaults, 0), escape="cancel"))


async def _type_field(dialogs: Dialogs, field: FormField, title: str) -> _FieldValue:
    body = paragraphs(field.description, field.hint)
    while (text := await dialogs.ask(TextEntry(title, body))) is not None:
        try:
            return [field.parse(text)]
        except ValueError as error:
            body = paragraphs(field.description, field.hint, [(WARN, str(error))])
    return None
