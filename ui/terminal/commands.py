"""The slash commands that the terminal carries out in its own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import trio
from msgspec.structs import replace

from triode.actors.server.client import Client
from triode.pipeline.config.settings import Caller
from triode.pipeline.diffs import changed_files
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, items
from triode.pipeline.protocol.diffs import Diff, ThreadDiffRead, WorkingTreeDiffRead
from triode.pipeline.protocol.extensions import AgentRead, AgentsList, AgentSummary, ThreadExport
from triode.pipeline.protocol.items import agent_name
from triode.pipeline.protocol.requests import (
    ThreadDiffsList,
    ThreadResume,
)
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands import best_of
from triode.ui.chat.commands.table import ALIASES, SlashCommand, SlashCommands
from triode.ui.chat.notes import (
    ACCENT,
    BOLD,
    FAINT,
    Choice,
    Note,
    agent_details,
    branches,
    notice,
    warning,
)
from triode.ui.chat.state import AnyChat
from triode.ui.terminal.agent_viewer import AgentViewer, Wish
from triode.ui.terminal.connection import Listener
from triode.ui.terminal.dialogs.setup import ThreadPicker
from triode.ui.terminal.dialogs.widgets import Menu, TextEntry
from triode.ui.terminal.input.composer import Composer
from triode.ui.terminal.render.rows import Layout
from triode.ui.terminal.view import TICK, TerminalView
from triode.ui.terminal.voice import VoiceControls
from triode.ui.threads import find_thread

KEYS = {
    "enter": "send, or steer the turn",
    "tab": "queue for after the turn",
    "shift+tab": "plan mode on or off",
    "shift+←": "edit what is queued",
    "esc": "stop the turn",
    "esc esc": "rewind to an earlier prompt",
    "@ $ !": "a path, a skill, your shell",
    "ctrl+b": "command to the background",
    "ctrl+j": "new line",
    "ctrl+r ↑": "earlier prompts",
    "ctrl+v": "paste an image",
    "ctrl+g": "write in your editor",
    "ctrl+s": "dictate",
    "ctrl+t": "the full transcript",
    "ctrl+c": "clear, stop, or quit",
}


@dataclass(frozen=True)
class TerminalCommands:
    client: Client
    chat: AnyChat
    view: TerminalView
    composer: Composer
    listener: Listener
    actions: Actions
    voice: VoiceControls
    caller: Caller
    on_quit: Callable[[], None]

    @property
    def extra(self) -> dict[str, SlashCommand]:
        return {
            "best-of": SlashCommand(
                self.best_of,
                best_of.SUMMARY,
                "[N TASK]",
                between_turns=True,
                forms={
                    "/best-of 3 TASK": "make three attempts at once",
                    "/best-of 3 TASK --until 'CHECK'": "each works until that command passes",
                    "/best-of -m A -m B TASK": "make one attempt with each model",
                    "/best-of": "return to the latest attempts",
                },
            ),
            "voice": SlashCommand(self.voice.toggle_conversation, "talk with a voice model"),
            "vim": SlashCommand(self.vim, "turn vim keys on or off"),
            "quit": SlashCommand(self.quit, "leave triode", at_once=True),
        }

    async def quit(self, _: str) -> None:
        self.on_quit()

    async def help(self, commands: SlashCommands, topic: str) -> None:
        """The overview has only the commands' names, so that it fits a small screen."""
        names, asked = sorted(commands.table), topic.removeprefix("/").lower()
        keys = _listing("Keys", KEYS, in_columns=True)
        if asked == "all":
            summaries = {commands.usage(name): commands.table[name].summary for name in names}
            self.view.page("Help", [_listing("Commands", summaries), keys])
        elif command := commands.named(asked):
            usage = commands.usage(ALIASES.get(asked, asked))
            self.view.show(Note([(ACCENT, usage), (FAINT, f"  {command.summary}")]))
            if command.forms:
                self.view.show(_listing("Ways to write it", command.forms))
        elif asked:
            raise TriodeError(f"There is no /{asked}. /help lists the commands.")
        else:
            title = [(BOLD, "Commands"), (FAINT, "  type / to choose one; /help all explains them")]
            listed = [(ACCENT, " ".join(f"/{name}" for name in names))]
            overview = [Note(title, records=[[listed]]), keys]
            if self.view.fits(overview):
                self.view.show(*overview)
            else:
                self.view.page("Help", overview)

    async def best_of(self, argument: str) -> None:
        from triode.ui.terminal.best_of import BestOfCommand

        parts = self.client, self.chat, self.view, self.composer, self.listener, self.actions
        await BestOfCommand(*parts).run(argument)

    async def vim(self, _: str) -> None:
        self.composer.use_vim(is_on := self.composer.vim is None)
        keep = f"/config tui.vim_mode_default {str(is_on).lower()} saves that"
        self.view.show(notice(f"Vim keys are {'on' if is_on else 'off'}. {keep}."))

    async def resume(self, name: str) -> None:
        if name:
            thread_id: str | None = await find_thread(self.client, name, None)
        else:
            picker = ThreadPicker(self.client, self.caller)
            thread_id = await picker.pick(self.view.dialogs, "Resume a thread")
        if thread_id and thread_id != self.chat.thread_id:
            await self.listener.open_thread(ThreadResume(thread_id=thread_id), "Resumed")

    async def diff(self, _: str) -> None:
        """The working tree shows as soon as it is known, and the thread's diffs follow."""
        from triode.ui.terminal.diff_viewer import Comparison, DiffViewer

        tree = Diff(())
        try:
            tree = await self.client.call(
                WorkingTreeDiffRead(self.chat.cwd, self.chat.folder_thread_id)
            )
        except TriodeError as error:
            self.view.show(warning(f"Cannot compare the working tree. {error}"))
        viewer = DiffViewer(Comparison(lambda: tree))
        if tree.files:
            self.view.open(viewer)
        turns = (await self.client.call(ThreadDiffsList(self.chat.thread_id))).data
        for reason in {turn.missing for turn in turns if turn.missing}:
            self.view.show(warning(f"The thread's changes are not all shown. {reason}"))
        if turns := tuple(turn for turn in turns if not turn.missing):
            thread = await self.client.call(ThreadDiffRead(self.chat.thread_id))
            each = [Comparison(partial(_diff_of, t.diff), t.prompt, t.number) for t in turns]
            viewer.add_thread(Comparison(lambda: thread), each)
        if not tree.files and turns:
            self.view.open(viewer)
        elif not tree.files:
            self.view.show(notice("No changes to show, in the working tree or by this thread."))

    async def export(self, name: str) -> None:
        from triode.ui.export import as_markdown

        read = await self.client.call(ThreadExport(self.chat.thread_id))
        name = name or f"triode-{read.thread.id}.md"
        path = self.caller.locate(name)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(as_markdown(read))
        except OSError as error:
            raise TriodeError(
                f"Cannot create {name}: {error.strerror}. Try /export NAME."
            ) from None
        self.view.show(notice(f"Saved this thread as {name}."))

    async def agents(self, _: str) -> None:
        listed = (await self.client.call(AgentsList(self.chat.thread_id))).data
        if not listed:
            self.view.show(notice("This thread has no sub-agents. Ask the model to delegate."))
            return
        choices = [
            Choice(
                lines + each.path.rpartition("/")[2], each, f"{each.status} · {agent_details(each)}"
            )
            for lines, each in branches(listed)
        ]
        if agent := await self.view.dialogs.ask(Menu("Sub-agents", choices)):
            while wish := await self._watch(agent):
                await self._carry_out(wish, agent)

    async def _watch(self, agent: AgentSummary) -> Wish | None:
        """Shows its work as it happens, until the user leaves or wants something of it."""
        viewer = AgentViewer(agent, Layout(0, self.chat.cwd, full=True))
        request = AgentRead(self.chat.thread_id, agent.path)
        with viewer.while_open:
            while True:
                viewer.show(read := await self.client.call(request))
                self.view.open(viewer)
                request = replace(request, skip=len(viewer.completed), revision=read.revision)
                await trio.sleep(TICK)
        return viewer.wish

    async def _carry_out(self, wish: Wish, agent: AgentSummary) -> None:
        thread_id, name = self.chat.thread_id, agent_name(agent.path)
        if wish == "stop":
            await self.client.call(extensions.AgentInterrupt(thread_id, agent.path))
        elif text := await self.view.dialogs.ask(TextEntry(f"Message to {name}")):
            try:
                steer = extensions.AgentSteer(thread_id, agent.path, (items.TextInput(text),))
                await self.client.call(steer)
            except TriodeError as error:
                raise TriodeError(f"{error} Not sent: {text}") from None


def _listing(title: str, entries: Mapping[str, str], in_columns: bool = False) -> Note:
    records = [[[(ACCENT, name)], [(FAINT, text)]] for name, text in entries.items()]
    return Note([(BOLD, title)], records=records, in_columns=in_columns)


def _diff_of(git_diff: str) -> Diff:
    return Diff(tuple(changed_files(git_diff)))
