"""The dialogs that come before a thread opens: trust, the provider, and which thread."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from triode.actors.server.client import Client
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import AgentMessage, UserMessage
from triode.pipeline.protocol.requests import ALL_SOURCES, ThreadList, ThreadTurnsList
from triode.pipeline.protocol.settings import ProviderOffer, ProviderSave, TrustRequest, TrustSave
from triode.pipeline.protocol.threads import Thread
from triode.pipeline.text import spelled_out
from triode.ui import humanize
from triode.ui.chat.notes import ACCENT, BAD, FAINT, PLAIN, WARN, Choice, Row
from triode.ui.terminal.dialogs.widgets import Body, Dialogs, Menu, Picker, TextEntry, paragraphs
from triode.ui.terminal.render.rows import clip, text_of
from triode.ui.text import one_line
from triode.ui.wording import LOCAL_SERVERS, SIGN_IN, meaning_of_trust
from triode.ui.worktrees import worktree_at

_PROVIDER_KINDS = (
    Choice(SIGN_IN, "chatgpt", "uses your Plus or Pro plan"),
    Choice("An API key", "key", "OpenAI, Anthropic and others"),
    Choice("A local server", "server", "Ollama, LM Studio or llama-server"),
    Choice("The embedded engine", "embedded", "downloads a model of about 12 GB"),
)
_SERVERS = [Choice(name, provider) for provider, name in LOCAL_SERVERS.items()]

PREVIEW_LENGTH = 400


async def ask_trust(client: Client, dialogs: Dialogs, asked: TrustRequest, home: Path) -> bool:
    """Asks whether to trust the folder, and saves a yes. False if the user quits."""
    lines: list[Row | str] = [[(ACCENT, humanize.short_path(asked.folder, home, "~"))]]
    if asked.changed:
        title, refusal = "Allow this project's new settings?", "No, go on without them"
    else:
        title, refusal = "Trust this folder?", "No, go on without trusting it"
        lines.append(meaning_of_trust(asked.remote))
    for grant in asked.grants:
        lines.append(f"{humanize.short_path(grant.file, asked.folder)} asks for:")
        lines += ([(PLAIN, "  "), (WARN, spelled_out(line))] for line in grant.lines)
    choices = [Choice("Yes, and remember it", True, key="y"), Choice(refusal, False, key="n")]
    trusted = await dialogs.ask_unprompted(Menu(title, choices, paragraphs(*lines), escape="quit"))
    if trusted:
        await client.call(TrustSave(asked))
    return trusted is not None


async def ask_provider(
    client: Client,
    dialogs: Dialogs,
    offers: tuple[ProviderOffer, ...],
    sign_in: Callable[[], Awaitable[bool]],
) -> bool:
    """Asks for a model provider, and saves it. False if the user quits."""
    body = paragraphs("Your choice is saved as the default.")
    while kind := await dialogs.ask_unprompted(
        Menu("Choose a model", _PROVIDER_KINDS, body, escape="quit")
    ):
        try:
            if kind == "chatgpt":
                if await sign_in():
                    return True
            elif choice := await _provider(dialogs, kind, offers):
                await client.call(choice)
                return True
        except TriodeError as error:
            body = paragraphs([(BAD, str(error))])
    return False


class ThreadPicker:
    """A searchable list of stored threads, with a preview of the selected one."""

    def __init__(self, client: Client, caller: Caller, everywhere: bool = False) -> None:
        self._client = client
        self._caller = caller
        self._everywhere = everywhere

    async def pick(self, dialogs: Dialogs, title: str) -> str | None:
        toggle = "this folder or all", self._toggle
        return await dialogs.ask(Picker(title, self._search, self._preview, toggle))

    def _toggle(self) -> None:
        self._everywhere = not self._everywhere

    async def _search(self, query: str) -> list[Choice[str]]:
        cwd = () if self._everywhere else str(self._caller.cwd)
        request = ThreadList(
            cwd,
            query,
            source_kinds=ALL_SOURCES,
            or_in_worktrees=True,
            or_renamed=True,
            sort_key="updated_at",
            limit=100,
        )
        return [
            Choice(thread.title or "(empty)", thread.id, self._detail(thread))
            for thread in (await self._client.call(request)).data
        ]

    def _detail(self, thread: Thread) -> str:
        folder = humanize.short_path(thread.cwd, self._caller.user_home, "~")
        if not self._everywhere and (name := worktree_at(thread.cwd, self._caller.home)):
            folder = f"in {name}"
        is_elsewhere = self._everywhere or thread.cwd != str(self._caller.cwd)
        return humanize.age(time.time() - thread.updated_at) + f" · {folder}" * is_elsewhere

    async def _preview(self, thread_id: str) -> Body:
        try:
            turns = await self._client.call(ThreadTurnsList(thread_id, "full", limit=2))
        except TriodeError as error:
            return paragraphs([(BAD, str(error))])
        lines: list[Row] = [
            [(PLAIN, f"› {preview}") if isinstance(item, UserMessage) else (FAINT, f"• {preview}")]
            for turn in reversed(turns.data)
            for item in turn.items
            if isinstance(item, UserMessage | AgentMessage)
            and (preview := plain_preview(item.text))
        ]
        return lambda width: [clip(line, width) for line in lines[-6:]]


async def _provider(
    dialogs: Dialogs, kind: str, offers: tuple[ProviderOffer, ...]
) -> ProviderSave | None:
    if kind != "key":
        local = await dialogs.ask(Menu("Which server?", _SERVERS)) if kind == "server" else kind
        return ProviderSave(local) if local else None
    offer = await dialogs.ask(Menu("Whose key?", [Choice(each.name, each) for each in offers]))
    if offer is None:
        return None
    body = paragraphs(f"It is saved where only you can read it. {offer.key_variable} also works.")
    key = await dialogs.ask(TextEntry(f"Paste your {offer.name} key", body, secret=True))
    return ProviderSave(offer.id, key) if key else None


def plain_preview(markdown: str) -> str:
    from triode.ui.terminal.render.markdown import markdown_rows

    return one_line(
        " ".join(map(text_of, markdown_rows(markdown[:PREVIEW_LENGTH], PREVIEW_LENGTH))),
        PREVIEW_LENGTH,
    )
