"""What the composer suggests: /commands and custom prompts, $skills, and @files or folders."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, islice, repeat
from typing import NamedTuple

from triode.actors.server.client import Client
from triode.pipeline.protocol.extensions import ListedSkill, PromptsList, SkillsList
from triode.pipeline.protocol.settings import FilesList
from triode.pipeline.text import spelled_out
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.table import SlashCommands
from triode.ui.chat.frontend import Composer
from triode.ui.chat.notes import Choice
from triode.ui.chat.state import AnyChat

MAX_SUGGESTIONS = 30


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
        self._files = FileFinder()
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
                lambda query: self._files.suggest(query),
                is_path=True,
                prepare=partial(actions.start, self._load_files),
                narrows=lambda path: path.endswith("/") and path.split() == [path],
            ),
        )

    async def prompt_names(self) -> set[str]:
        """Fetches the names of the custom prompts, case-folded."""
        await self._load_prompts()
        return {name.casefold() for prompt in self._prompts for name in _names(prompt)}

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

    async def _load_files(self) -> None:
        self._files = FileFinder((await self._client.call(FilesList(self._chat.cwd))).data)
        self._composer.refresh()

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


class FileFinder:
    """Finds files and their folders by a few letters of their paths. A folder ends with a slash.

    It sorts once, so that a key costs no more than finding the first few matches.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = sorted(sorted(_with_folders(paths)), key=len)
        self._lower = [path.lower() for path in self._paths]
        self._names = [path.rstrip("/").rpartition("/")[2] for path in self._lower]

    def suggest(self, query: str) -> list[Choice[str]]:
        """Paths that have the query's letters in order, with matches in the file name first."""
        best = islice(_unique(self._matches(query.lower())), MAX_SUGGESTIONS)
        return [Choice(spelled_out(path), path) for path in best]

    def _matches(self, query: str) -> Iterator[str]:
        if query.endswith("/"):
            below = compress(self._paths, map(str.startswith, self._lower, repeat(query)))
            yield from (path for path in below if "/" not in path[len(query) : -1])
        yield from compress(self._paths, map(str.startswith, self._names, repeat(query)))
        for texts in (self._names, self._lower):
            yield from compress(self._paths, map(str.__contains__, texts, repeat(query)))

        from rapidfuzz import process
        from rapidfuzz.distance import LCSseq

        scattered = process.extract_iter(
            query, self._lower, scorer=LCSseq.similarity, score_cutoff=len(query)
        )
        yield from (self._paths[position] for _, _, position in scattered)


def _with_folders(files: Iterable[str]) -> list[str]:
    paths, folders = [], {""}
    for file in files:
        paths.append(file)
        folder = file.rstrip("/").rpartition("/")[0]
        while folder not in folders:
            folders.add(folder)
            paths.append(f"{folder}/")
            folder = folder.rpartition("/")[0]
    return paths


def _unique(paths: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for path in paths:
        if path not in seen:
            seen.add(path)
            yield path


def _names(skill: ListedSkill) -> tuple[str, str]:
    """A plugin's skill can also be named without the plugin's prefix."""
    return skill.name, skill.name.rpartition(":")[2]


def _starting(prefix: str, skills: list[ListedSkill]) -> list[ListedSkill]:
    return [skill for skill in skills if any(name.startswith(prefix) for name in _names(skill))]
