"""The questions of a first run: whether to trust the folder, and which model to use."""

from pathlib import Path

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.setup import ProviderOffer, ProviderSave, TrustRequest, TrustSave
from triode.pipeline.text import spelled_out
from triode.ui.terminal.dialogs.kinds import Menu, TextEntry, paragraphs
from triode.ui.terminal.dialogs.stack import Dialogs
from triode.ui.terminal.look import words
from triode.ui.terminal.look.choices import Choice
from triode.ui.terminal.look.rows import ACCENT, BAD, PLAIN, WARN, Row

_WAYS = (
    Choice("An API key", "key", "OpenAI, Anthropic and others"),
    Choice("A local server", "server", "Ollama, LM Studio or llama-server"),
    Choice("The embedded engine", "embedded", "downloads a model of about 12 GB"),
)
_SERVERS = (
    Choice("Ollama", "ollama"),
    Choice("LM Studio", "lmstudio"),
    Choice("llama-server", "llamacpp"),
)


async def settle_trust(client: Client, dialogs: Dialogs, asked: TrustRequest, home: Path) -> bool:
    """False if the user would rather quit."""
    lines: list[Row | str] = [[(ACCENT, words.short_path(asked.folder, home, "~"))]]
    if asked.changed:
        title, refusal = "Allow this project's new settings?", "No, go on without them"
    else:
        title, refusal = "Trust this folder?", "No, go on without trusting it"
        lines.append("triode may then edit its files without asking, and follows its settings.")
    for grant in asked.grants:
        lines.append(f"{words.short_path(grant.file, asked.folder)} asks for:")
        lines += ([(PLAIN, "  "), (WARN, spelled_out(line))] for line in grant.lines)
    choices = [Choice("Yes, and remember it", True, key="y"), Choice(refusal, False, key="n")]
    trusted = await dialogs.interpose(Menu(title, choices, paragraphs(*lines), escape="quit"))
    if trusted:
        await client.call(TrustSave(asked))
    return trusted is not None


async def settle_provider(
    client: Client, dialogs: Dialogs, offers: tuple[ProviderOffer, ...]
) -> bool:
    """False if the user would rather quit."""
    body = paragraphs("Your choice is saved as the default.")
    while way := await dialogs.interpose(Menu("Choose a model", _WAYS, body, escape="quit")):
        try:
            if choice := await _provider(dialogs, way, offers):
                await client.call(choice)
                return True
        except TriodeError as error:
            body = paragraphs([(BAD, str(error))])
    return False


async def _provider(
    dialogs: Dialogs, way: str, offers: tuple[ProviderOffer, ...]
) -> ProviderSave | None:
    if way != "key":
        local = await dialogs.ask(Menu("Which server?", _SERVERS)) if way == "server" else way
        return ProviderSave(local) if local else None
    offer = await dialogs.ask(Menu("Whose key?", [Choice(each.name, each) for each in offers]))
    if offer is None:
        return None
    body = paragraphs(f"It is saved where only you can read it. {offer.key_variable} also works.")
    key = await dialogs.ask(TextEntry(f"Paste your {offer.name} key", body, secret=True))
    return ProviderSave(offer.id, key) if key else None
