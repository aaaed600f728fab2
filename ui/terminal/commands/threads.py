"""Commands that switch or change the thread, and commands about its files and text."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from triode.actors.server.client import Client
from triode.pipeline.config.settings import Caller
from triode.pipeline.diffs import changed_files
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.diffs import Diff, ThreadDiffRead, WorkingTreeDiffRead
from triode.pipeline.protocol.items import AgentMessage
from triode.pipeline.protocol.requests import (
    FilesReverted,
    ThreadCompactStart,
    ThreadDiffsList,
    ThreadFork,
    ThreadNameSet,
    ThreadRead,
    ThreadRedo,
    ThreadResume,
    ThreadRevert,
    ThreadStart,
    ThreadUndo,
    UndoOptions,
)
from triode.ui.reverting import Verb, heading, path_line, reverted_with_consent
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.connection import Listener
from triode.ui.terminal.device.screen import Screen
from triode.ui.terminal.dialogs.setup import ThreadPicker
from triode.ui.terminal.dialogs.widgets import Menu, TextEntry, paragraphs
from triode.ui.terminal.input.composer import Composer
from triode.ui.terminal.input.draft import TypedMessage
from triode.ui.terminal.outbox import UserOutbox
from triode.ui.terminal.render.cells import Note, notice, warning
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import FAINT, GOOD, PLAIN, WARN
from triode.ui.terminal.view import TerminalView
from triode.ui.text import one_line
from triode.ui.threads import find_thread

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


@dataclass(frozen=True)
class ThreadCommands:
    """/new, /resume, /fork, /rename, /compact and /rewind."""

    client: Client
    chat: Chat
    view: TerminalView
    composer: Composer
    listener: Listener
    caller: Caller

    async def new(self, _: str = "") -> None:
        await self.listener.open_thread(ThreadStart(config=self.chat.chosen_config), "New thread")

    async def resume(self, name: str) -> None:
        if name:
            thread_id: str | None = await find_thread(self.client, name, None)
        else:
            picker = ThreadPicker(self.client, self.caller)
            thread_id = await picker.pick(self.view.dialogs, "Resume a thread")
        if thread_id and thread_id != self.chat.thread_id:
            await self.listener.open_thread(ThreadResume(thread_id=thread_id), "Resumed")

    async def fork(self, _: str) -> None:
        await self.listener.open_thread(
            ThreadFork(thread_id=self.chat.thread_id), "Forked", replay=False
        )

    async def rename(self, name: str) -> None:
        chosen = name or await self.view.dialogs.ask(
            TextEntry("Name this thread", text=self.chat.name or "")
        )
        if chosen:
            await self.client.call(ThreadNameSet(self.chat.thread_id, chosen))
            self.view.show(notice(f"This thread is now “{chosen}”."))

    async def compact(self, focus: str) -> None:
        await self.client.call(ThreadCompactStart(self.chat.thread_id, focus or None))

    async def rewind(self, _: str) -> None:
        prompts = self.chat.transcript.prompts
        if not prompts:
            raise TriodeError("There is no earlier prompt to go back to.")
        turns = [
            Choice(one_line(prompt.text, PREVIEW_LENGTH), turn_id)
            for turn_id, prompt in prompts.items()
        ]
        menu = Menu("Rewind to before…", turns, selected=len(turns) - 1)
        menu.closes_on_text = True  # One Esc too many opens it by accident.
        if (turn_id := await self.view.dialogs.ask(menu)) is None:
            return
        prompt = prompts[turn_id]
        place = f"before “{one_line(prompt.text, PREVIEW_LENGTH)}”"
        quote = paragraphs([(FAINT, f"To {place}")])
        if (scope := await self.view.dialogs.ask(Menu("Rewind what?", _SCOPES, quote))) is None:
            return

        async def revert(options: UndoOptions) -> FilesReverted | None:
            request = ThreadRevert(self.chat.thread_id, turn_id, scope, options)
            return (await self.client.call(request)).files

        files = await reverted_with_consent(revert, UndoOptions(), partial(_confirm, self.view))
        if files and not files.applied:
            return
        if scope != "files":
            self.view.show(notice(f"Rewound to {place}. The model forgets the rest."))
            self.composer.give_back([TypedMessage.of(prompt)])
        if files:
            self.view.show(_reverted_note("undo", files))


@dataclass(frozen=True)
class FileCommands:
    """/diff, /undo, /redo, /init, /copy and /export."""

    client: Client
    chat: Chat
    view: TerminalView
    screen: Screen
    outbox: UserOutbox
    caller: Caller

    async def diff(self, _: str) -> None:
        """The working tree shows as soon as it is known, and the thread's diffs follow."""
        from triode.ui.terminal.diff_viewer import Comparison, DiffViewer

        tree = Diff(())
        try:
            tree = await self.client.call(WorkingTreeDiffRead(self.chat.cwd))
        except TriodeError as error:
            self.view.show(warning(f"Cannot compare the working tree. {error}"))
        viewer = DiffViewer(Comparison(lambda: tree))
        if tree.files:
            self.view.open(viewer)
        turns = (await self.client.call(ThreadDiffsList(self.chat.thread_id))).data
        for reason in {turn.missing for turn in turns if turn.missing}:
            self.view.show(warning(f"The thread's changes are not all shown. {reason}"))
        if turns := tuple(turn for turn in turns if turn.diff):
            thread = await self.client.call(ThreadDiffRead(self.chat.thread_id))
            each = [Comparison(partial(_diff_of, turn.diff), turn.prompt) for turn in turns]
            viewer.add_thread(Comparison(lambda: thread), each)
        if not tree.files and turns:
            self.view.open(viewer)
        elif not tree.files:
            self.view.show(notice("No changes to show, in the working tree or by this thread."))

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
        self.outbox.send(TypedMessage(INIT_PROMPT))

    async def copy(self, _: str) -> None:
        cells = reversed(self.chat.transcript.cells)
        answers = (cell.text for cell in cells if isinstance(cell, AgentMessage) and cell.text)
        if (answer := next(answers, None)) is None:
            raise TriodeError("There is no answer to copy yet.")
        self.screen.copy(answer)
        self.view.show(notice("Sent the last answer to your terminal's clipboard."))

    async def export(self, name: str) -> None:
        from triode.ui.export import as_markdown

        read = await self.client.call(ThreadRead(self.chat.thread_id, include_turns=True))
        name = name or f"triode-{read.thread.id}.md"
        path = self.caller.locate(name)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(as_markdown(read.thread))
        except OSError as error:
            raise TriodeError(
                f"Cannot create {name}: {error.strerror}. Try /export NAME."
            ) from None
        self.view.show(notice(f"Saved this thread as {name}."))


async def _confirm(view: TerminalView, question: str, lines: list[str]) -> bool | None:
    choices = [Choice("No", False), Choice("Yes", True)]
    body = paragraphs([(PLAIN, "\n".join(lines))])
    return await view.dialogs.ask(Menu(question, choices, body, escape="cancel"))


def _reverted_note(verb: Verb, files: FilesReverted) -> Note:
    shown = sorted(files.files, key=lambda file: not file.reason)[:_SHOWN_PATHS]
    records = [[[(WARN if file.reason else PLAIN, path_line(file))]] for file in shown]
    more = len(files.files) - len(shown)
    remarks = [*[f"and {more:,} more"] * (more > 0), *files.problems]
    records += [[[(WARN, remark)]] for remark in remarks]
    return Note(
        [(PLAIN, heading(verb, files))], (GOOD, "✓ ") if files.whole else (WARN, "! "), records
    )


def _diff_of(git_diff: str) -> Diff:
    return Diff(tuple(changed_files(git_diff)))
