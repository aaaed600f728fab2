"""What an MCP server asks of the user: a form, or a visit to a page."""

from typing import Any, Literal

from triode.pipeline.mcp.forms import FormField, fields_in
from triode.pipeline.protocol.mcp import Elicitation, Elicited
from triode.pipeline.text import spelled_out
from triode.ui.terminal.dialogs.kinds import Menu, TextEntry, paragraphs
from triode.ui.terminal.dialogs.stack import Dialogs
from triode.ui.terminal.look.choices import Choice
from triode.ui.terminal.look.rows import ACCENT, WARN

# In a list, so that an answer of None can be told from backing out.
Answer = list[Any] | None


async def elicit(dialogs: Dialogs, request: Elicitation) -> Elicited:
    fields = fields_in(request.requested_schema or {})
    yes = "I have opened it in my browser" if request.url else "Answer…" if fields else "Yes"
    choices: list[Choice[Literal["accept", "decline"]]] = [
        Choice(yes, "accept"),
        Choice("No", "decline", key="n"),
    ]
    body = paragraphs(request.message, [(ACCENT, spelled_out(request.url))] if request.url else "")
    menu = Menu(f"The MCP server {request.server_name} asks", choices, body, escape="cancel")
    if (action := await dialogs.interpose(menu)) != "accept":
        return Elicited(action or "cancel")
    content: dict[str, Any] = {}
    for place, field in enumerate(fields, 1):
        title = f"{field.title} ({place} of {len(fields)})"
        if (answer := await (_pick if field.options else _type)(dialogs, field, title)) is None:
            return Elicited("cancel")
        if answer[0] is not None:
            content[field.name] = answer[0]
    return Elicited("accept", None if request.url else content)


async def _pick(dialogs: Dialogs, field: FormField, title: str) -> Answer:
    options = field.options + ([] if field.required else [("Leave it out", None)])
    choices = [Choice(label, [value]) for label, value in options]
    usual = (place for place, (_, value) in enumerate(options) if value == field.default)
    body = paragraphs(field.description)
    return await dialogs.ask(Menu(title, choices, body, next(usual, 0), escape="cancel"))


async def _type(dialogs: Dialogs, field: FormField, title: str) -> Answer:
    body = paragraphs(field.description, field.hint)
    while (text := await dialogs.ask(TextEntry(title, body))) is not None:
        try:
            return [field.parse(text)]
        except ValueError as error:
            body = paragraphs(field.description, field.hint, [(WARN, str(error))])
    return None
