"""What the composer suggests: /commands and custom prompts, $skills, and @files or apps."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import trio

from triode.actors.server.client import Client
from triode.pipeline.file_search import FileFinder
from triode.pipeline.protocol.apps import AppInstalled
from triode.pipeline.protocol.extensions import ListedSkill, PromptsList, SkillsList
from triode.pipeline.protocol.files import FuzzyFileSearch
from triode.pipeline.text import spelled_out
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.table import SlashCommands
from triode.ui.chat.frontend import Composer
from triode.ui.chat.notes import Choice
from triode.ui.chat.state import AnyChat


class Completer(NamedTuple):
    """Suggestions for the word before the caret."""

    word: str  # A pattern for it, with its sigil. The first group is the query.
    suggest: Callable[[str], Sequence[Choice[str]]]
    is_path: bool = False  # The values are paths, and not the text to insert.
    prepare: Callable[[], None] | None = None  # Called when such a word begins.
    in_shell: bool = True  # It also completes in a command that begins with !.
    submits: bool = False  # Enter also sends what it completes.
    narrows: Callable[[str], bool] | None = None  # Whether Tab goes on to what is below a value.


def word_at_end(
    completers: Sequence[Completer], text: str
) -> tuple[Completer, re.Match[str]] | None:
    """The word that the text before the caret ends with, if one of the completers knows it."""
    for completer in completers:
        applies = completer.in_shell or not text.startswith("!")
        if applies and (word := re.search(rf"{completer.word}\Z", text)):
            return completer, word
    return None


class Completions:
    """The composer's completers. Each list is fetched again when the user begins such a word."""

    def __init__(
        self,
        client: Client,
        chat: AnyChat,
        composer: Composer,
        commands: SlashCommands,
        actions: Actions,
    ) -> None:
        self._client = client
        self._chat = chat
        self._composer = composer
        self._commands = commands
        self._skills: list[ListedSkill] = []
        self._prompts: list[ListedSkill] = []
        self._apps: list[str] = []
        self._actions = actions
        self._files = FileSuggestions(client, chat, composer, actions)
        self.completers = (
            Completer(
                r"\A/([\w-]*)",
                self._suggest_commands,
                prepare=partial(actions.enqueue, self._load_prompts),
                submits=True,
            ),
            Completer(
                r"(?<!\S)\$([\w:.-]*)",
                self._suggest_skills,
                prepare=partial(actions.enqueue, self._load_skills),
                in_shell=False,
            ),
            Completer(
                r"(?<!\S)@(\S*)",
                self._suggest_mentions,
                is_path=True,
                prepare=self._begin_mention,
                narrows=lambda path: path.endswith("/") and path.split() == [path],
            ),
        )

    async def prompt_names(self) -> set[str]:
        """Fetches the names of the custom prompts, case-folded."""
        await self._load_prompts()
        return {name.casefold() for prompt in self._prompts for name in _names(prompt)}

    def _begin_mention(self) -> None:
        self._files.begin()
        self._actions.enqueue(self._load_apps)

    def _suggest_mentions(self, query: str) -> list[Choice[str]]:
        apps = (name for name in self._apps if name.casefold().startswith(query.casefold()))
        return [*(Choice(f"@{n}", f"@{n}", "app") for n in apps), *self._files.suggest(query)]

    async def _load_apps(self) -> None:
        installed = await self._client.call(AppInstalled(self._chat.thread_id))
        if self._apps != (names := [app.id for app in installed.apps if app.enabled]):
            self._apps = names
            self._composer.refresh()

    def _suggest_skills(self, prefix: str) -> list[Choice[str]]:
        """Suggests nothing for a complete name, so that Enter sends."""
        found = _starting(prefix, self._skills)
        if any(skill.name == prefix for skill in found):
            return []
        return [Choice(f"${skill.name}", f"${skill.name} ", skill.description) for skill in found]

    def _suggest_commands(self, prefix: str) -> list[Choice[str]]:
        own = [
            Choice(f"/{each.name} {each.argument_hint}".strip(), f"/{each.name} ", each.description)
            for each in _starting(prefix, self._prompts)
            if not self._commands.named(each.name)
        ]
        return sorted(
            [*self._commands.suggest(prefix), *own], key=lambda c: c.value != f"/{prefix} "
        )

    async def _load_skills(self) -> None:
        [listed] = (await self._client.call(SkillsList((self._chat.cwd,)))).data
        self._update(self._skills, listed.skills)

    async def _load_prompts(self) -> None:
        self._update(self._prompts, (await self._client.call(PromptsList(self._chat.cwd))).skills)

    def _update(self, known: list[ListedSkill], listed: Iterable[ListedSkill]) -> None:
        nearest: dict[str, ListedSkill] = {}
        for skill in (skill for skill in listed if skill.enabled):
            nearest.setdefault(skill.name, skill)
        if known != (fresh := list(nearest.values())):  # A refresh resets the selection.
            known[:] = fresh
            self._composer.refresh()


class FileSuggestions:
    """Asks the server once for each query. A folder ends with a slash.

    Until the answer comes, it shows those of the last answer that still match, so the list does not
    blink with every key.
    """

    def __init__(self, client: Client, chat: AnyChat, composer: Composer, actions: Actions) -> None:
        self._client = client
        self._chat = chat
        self._composer = composer
        self._actions = actions
        self._asking = trio.StrictFIFOLock()
        self.begin()

    def begin(self) -> None:
        self._found: dict[str, list[str]] = {}  # By query.
        self._latest: list[str] | None = None

    def suggest(self, query: str) -> list[Choice[str]]:
        if query not in self._found:
            self._found[query] = FileFinder(self._latest or ()).find(query)
            self._actions.start(partial(self._ask, query))
        return [Choice(spelled_out(path), path) for path in self._found[query]]

    async def _ask(self, query: str) -> None:
        async with self._asking:
            if self._latest is None and query:
                await self._search("")  # This has the server list the folder afresh.
            self._latest = await self._search(query)
        if self._found.get(query) != self._latest:  # A refresh resets the selection.
            self._found[query] = self._latest
            self._composer.refresh()

    async def _search(self, query: str) -> list[str]:
        search = FuzzyFileSearch(query, (self._chat.cwd,), self._chat.folder_thread_id)
        found = await self._client.call(search)
        return [file.path + "/" * (file.match_type == "directory") for file in found.files]


def _names(skill: ListedSkill) -> tuple[str, str]:
    """A plugin's skill can also be named without the plugin's prefix."""
    return skill.name, skill.name.rpartition(":")[2]


def _starting(prefix: str, skills: list[ListedSkill]) -> list[ListedSkill]:
    return [skill for skill in skills if any(name.startswith(prefix) for name in _names(skill))]
