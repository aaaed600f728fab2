"""Commands that switch or change the thread, and commands about its files and text."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.goals import ThreadGoalGet
from triode.pipeline.protocol.items import AgentMessage
from triode.pipeline.protocol.requests import (
    FilesReverted,
    ThreadCompactStart,
    ThreadFork,
    ThreadNameSet,
    ThreadOpened,
    ThreadOpening,
    ThreadRedo,
    ThreadRevert,
    ThreadStart,
    ThreadUndo,
    UndoOptions,
)
from triode.ui.chat.frontend import Composer, View
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import FAINT, GOOD, PLAIN, WARN, Choice, Note, notice, warning
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.state import AnyChat
from triode.ui.reverting import Verb, heading, path_line, reverted_with_consent
from triode.ui.text import one_line

INIT_PROMPT = (
    "Write an AGENTS.md at the root of this project, for a coding agent that is new to it. Read "
    "the project first. Give the commands that build, test and lint it, its layout, and the "
    "conventions that the code does not make obvious. State only what you have checked, in under "
    "60 lines. If the file exists, keep what is right in it and improve the rest."
)

PREVIEW_LENGTH = 64
_SHOWN_PATHS = 200
_SCOPES: list[Choice[Literal["conversation", "files", "both"]]] = [
    Choice("The conversation and the files", "both"),
    Choice("Only the conversation", "conversation"),
    Choice("Only the files", "files"),
]


class ThreadOpener(Protocol):
    async def __call__(
        self,
        request: ThreadOpening[ThreadOpened],
        heading: str,
        replay: bool = True,
        has_task: bool = False,
    ) -> UserOutbox:
        """Starts or forks a thread, shows it in place of this one, and returns its outbox.

        With `has_task`, the caller is about to send its first message.
        """


@dataclass(frozen=True)
class ThreadCommands:
    """/new, /fork, /rename, /compact and /rewind."""

    client: Client
    chat: AnyChat
    view: View
    composer: Composer
    open_thread: ThreadOpener

    async def new(self, _: str = "") -> None:
        before = self.chat.settings and self.chat.cwd
        await self.open_thread(ThreadStart(config=self.chat.next_config), "New thread")
        if before and self.chat.cwd != before:  # Above all, it has left a worktree.
            self.view.show(warning(f"This thread works in {self.chat.cwd}, unlike the last one."))

    async def fork(self, _: str) -> None:
        await self.open_thread(ThreadFork(thread_id=self.chat.thread_id), "Forked", replay=False)

    async def rename(self, name: str) -> None:
        chosen = name or await self.view.dialogs.enter(
            "Name this thread", text=self.chat.name or ""
        )
        if chosen:
            await self.client.call(ThreadNameSet(self.chat.thread_id, chosen))
            self.view.show(notice(f"This thread is now “{chosen}”."))

    async def compact(self, focus: str) -> None:
        with self.chat.starting_turn():
            await self.client.call(ThreadCompactStart(self.chat.thread_id, focus or None))

    async def rewind(self, _: str) -> None:
        prompts, number_of = self.chat.transcript.prompts, self.chat.transcript.number_of
        if not prompts:
            raise TriodeError("There is no earlier prompt to go back to.")
        turns = [
            Choice(one_line(prompt.text, PREVIEW_LENGTH), turn_id, number=number_of(turn_id))
            for turn_id, prompt in prompts.items()
        ]
        # One Esc too many opens it by accident, so typing closes it.
        if turn_id := await self.view.dialogs.choose(
            "Rewind to before…", turns, selected=len(turns) - 1, closes_on_text=True
        ):
            await self.rewind_to(turn_id)

    async def rewind_to(self, turn_id: str) -> None:
        prompt = self.chat.transcript.prompts[turn_id]
        place = f"before “{one_line(prompt.text, PREVIEW_LENGTH)}”"
        quote = [(FAINT, f"To {place}")]
        if (scope := await self.view.dialogs.choose("Rewind what?", _SCOPES, quote)) is None:
            return

        async def revert(options: UndoOptions) -> FilesReverted | None:
            request = ThreadRevert(self.chat.thread_id, turn_id, scope, options)
            return (await self.client.call(request)).files

        goal = self.chat.goal
        files = await reverted_with_consent(revert, UndoOptions(), partial(_confirm, self.view))
        if files and not files.applied:
            return
        if scope != "files":
            self.chat.rewound_here = turn_id
            self.view.show(notice(f"Rewound to {place}. The model forgets the rest."))
            if not prompt.is_label:
                self.composer.give_back([TypedMessage.of(prompt)])
            if goal and not (await self.client.call(ThreadGoalGet(self.chat.thread_id))).goal:
                self.view.show(notice("The goal is cleared, since it was set after that."))
        if files:
            self.view.show(_reverted_note("undo", files))


@dataclass(frozen=True)
class FileCommands:
    """/undo, /redo, /init and /copy."""

    client: Client
    chat: AnyChat
    view: View
    outbox: UserOutbox

    async def undo(self, _: str) -> None:
        await self._revert(ThreadUndo, "undo")

    async def redo(self, _: str) -> None:
        await self._revert(ThreadRedo, "redo")

    async def _revert(self, kind: type[ThreadUndo] | type[ThreadRedo], verb: Verb) -> None:
        async def revert(options: UndoOptions) -> FilesReverted:
            return await self.client.call(kind(self.chat.thread_id, options=options))

        confirm = partial(_confirm, self.view)
        files = await reverted_with_consent(revert, UndoOptions(), confirm, offers_skip=True)
        if files and files.applied:
            self.view.show(_reverted_note(verb, files))

    async def init(self, _: str) -> None:
        await self.init_with(TypedMessage(""))

    async def init_with(self, message: TypedMessage) -> None:
        self.outbox.send(message._replace(text=INIT_PROMPT))

    async def copy(self, _: str) -> None:
        cells = reversed(self.chat.transcript.cells)
        answers = (cell.text for cell in cells if isinstance(cell, AgentMessage) and cell.text)
        if (answer := next(answers, None)) is None:
            raise TriodeError("There is no answer to copy yet.")
        self.view.show(notice(f"Sent the last answer to {self.view.copy(answer)}."))


async def _confirm(view: View, question: str, lines: list[str]) -> bool | None:
    choices = [Choice("No", False), Choice("Yes", True)]
    body = [(PLAIN, "\n".join(lines))]
    return await view.dialogs.choose(question, choices, body, escape="cancel")


def _reverted_note(verb: Verb, files: FilesReverted) -> Note:
    shown = sorted(files.files, key=lambda file: not file.reason)[:_SHOWN_PATHS]
    records = [[[(WARN if file.reason else PLAIN, path_line(file))]] for file in shown]
    more = len(files.files) - len(shown)
    remarks = [*[f"and {more:,} more"] * (more > 0), *files.problems]
    records += [[[(WARN, remark)]] for remark in remarks]
    return Note(
        [(PLAIN, heading(verb, files))], (GOOD, "✓ ") if files.whole else (WARN, "! "), records
    )
