"""The table of slash commands, from which they are run, suggested and listed by /help."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from triode.pipeline.errors import TriodeError
from triode.ui.terminal.commands.agents import AgentCommands, PlanCommands
from triode.ui.terminal.commands.config import ConfigCommands
from triode.ui.terminal.commands.extensions import ExtensionCommands
from triode.ui.terminal.commands.goal import GoalCommands
from triode.ui.terminal.commands.reports import ReportCommands
from triode.ui.terminal.commands.settings import SettingsCommands
from triode.ui.terminal.commands.threads import FileCommands, ThreadCommands
from triode.ui.terminal.commands.worktrees import WorktreeCommands
from triode.ui.terminal.render.cells import Note
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import ACCENT, BOLD, FAINT
from triode.ui.terminal.view import TerminalView

ALIASES = {"exit": "quit", "clear": "new"}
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
    "ctrl+t": "the full transcript",
    "ctrl+c": "clear, stop, or quit",
}


class SlashCommand(NamedTuple):
    run: Callable[[str], Awaitable[None]]  # It is given the text after the command's name.
    summary: str
    takes: str = ""  # How /help describes that text. If empty, the command accepts none.
    between_turns: bool = False  # It is refused while a turn is running.
    at_once: bool = False  # It needs no thread, so it skips the queue of actions.


class SlashCommands:
    """Every slash command by name. A new one is a method of a group and a row in `table`."""

    def __init__(
        self,
        settings: SettingsCommands,
        config: ConfigCommands,
        plan: PlanCommands,
        goal: GoalCommands,
        agents: AgentCommands,
        files: FileCommands,
        threads: ThreadCommands,
        worktrees: WorktreeCommands,
        reports: ReportCommands,
        extensions: ExtensionCommands,
        view: TerminalView,
        on_quit: Callable[[], None],
    ) -> None:
        self._view = view
        self._on_quit = on_quit
        self.table = {
            "help": SlashCommand(
                self._help, "list the commands and keys", "[all|COMMAND]", at_once=True
            ),
            "model": SlashCommand(
                settings.model, "choose the provider, model and effort", "[NAME [EFFORT]]"
            ),
            "login": SlashCommand(settings.login, "sign in with ChatGPT"),
            "permissions": SlashCommand(
                settings.permissions, "choose the sandbox, or revoke what you approved"
            ),
            "add-dir": SlashCommand(
                settings.add_dir, "let it write in another folder", "FOLDER [--save]"
            ),
            "config": SlashCommand(config.config, "change a saved setting", "[KEY [VALUE]]"),
            "vim": SlashCommand(config.vim, "turn vim keys on or off"),
            "plan": SlashCommand(plan.plan, "plan without changing anything", "[TASK]"),
            "review": SlashCommand(
                agents.review, "find the faults in a change", "[INSTRUCTIONS]", between_turns=True
            ),
            "agents": SlashCommand(agents.agents, "watch, message or stop a sub-agent"),
            "goal": SlashCommand(
                goal.goal,
                "work until it is met; --until 'CHECK', --budget N",
                "[GOAL|pause|resume|clear]",
            ),
            "side": SlashCommand(agents.side, "ask without disturbing the thread", "QUESTION"),
            "diff": SlashCommand(files.diff, "review the changes, in all or by turn"),
            "undo": SlashCommand(
                files.undo, "take back the last turn's file changes", between_turns=True
            ),
            "redo": SlashCommand(files.redo, "bring back what was undone", between_turns=True),
            "new": SlashCommand(threads.new, "start a new thread", between_turns=True),
            "resume": SlashCommand(
                threads.resume, "go back to an earlier thread", "[NAME]", between_turns=True
            ),
            "fork": SlashCommand(
                threads.fork, "go on in a copy of this thread", between_turns=True
            ),
            "rewind": SlashCommand(
                threads.rewind, "go back to an earlier prompt", between_turns=True
            ),
            "worktree": SlashCommand(
                worktrees.worktree,
                "work in a copy of the project, and merge it back",
                "[ACTION] [NAME]",
                between_turns=True,
            ),
            "rename": SlashCommand(threads.rename, "name this thread", "[NAME]"),
            "compact": SlashCommand(
                threads.compact,
                "summarise the conversation to free room",
                "[FOCUS]",
                between_turns=True,
            ),
            "status": SlashCommand(reports.status, "show this thread's settings and totals"),
            "usage": SlashCommand(reports.usage, "show tokens and cost by day"),
            "context": SlashCommand(reports.context, "show what fills the context window"),
            "skills": SlashCommand(extensions.skills, "choose a skill to use"),
            "plugins": SlashCommand(extensions.plugins, "list the plugins"),
            "memory": SlashCommand(extensions.memory, "show this project's notes"),
            "mcp": SlashCommand(
                extensions.mcp, "list MCP servers, or use one's prompt", "[SERVER [PROMPT]]"
            ),
            "hooks": SlashCommand(extensions.hooks, "list the hooks"),
            "ps": SlashCommand(reports.jobs, "list background jobs"),
            "stop": SlashCommand(reports.stop, "stop one background job, or all", "[JOB|all]"),
            "init": SlashCommand(
                files.init, "write an AGENTS.md for this project", between_turns=True
            ),
            "copy": SlashCommand(files.copy, "copy the last answer"),
            "export": SlashCommand(files.export, "save this thread as Markdown", "[FILE]"),
            "quit": SlashCommand(self._quit, "leave triode", at_once=True),
        }

    def named(self, name: str) -> SlashCommand | None:
        return self.table.get(ALIASES.get(name.lower(), name.lower()))

    def suggest(self, prefix: str) -> list[Choice[str]]:
        names = [name for name in self.table if name.startswith(prefix.lower())]
        names.sort(key=lambda name: name != prefix)
        return [Choice(self._usage(name), f"/{name} ", self.table[name].summary) for name in names]

    def _usage(self, name: str) -> str:
        return f"/{name} {self.table[name].takes}".strip()

    async def _help(self, topic: str) -> None:
        """The overview has only the commands' names, so that it fits a small screen."""
        names, asked = sorted(self.table), topic.removeprefix("/").lower()
        keys = _listing("Keys", KEYS, in_columns=True)
        if asked == "all":
            summaries = {self._usage(name): self.table[name].summary for name in names}
            self._view.page("Help", [_listing("Commands", summaries), keys])
        elif command := self.named(asked):
            usage = self._usage(ALIASES.get(asked, asked))
            self._view.show(Note([(ACCENT, usage), (FAINT, f"  {command.summary}")]))
        elif asked:
            raise TriodeError(f"There is no /{asked}. /help lists the commands.")
        else:
            title = [(BOLD, "Commands"), (FAINT, "  type / to choose one; /help all explains them")]
            listed = [(ACCENT, " ".join(f"/{name}" for name in names))]
            overview = [Note(title, records=[[listed]]), keys]
            if self._view.fits(overview):
                self._view.show(*overview)
            else:
                self._view.page("Help", overview)

    async def _quit(self, _: str) -> None:
        self._on_quit()


def _listing(title: str, entries: dict[str, str], in_columns: bool = False) -> Note:
    records = [[[(ACCENT, name)], [(FAINT, text)]] for name, text in entries.items()]
    return Note([(BOLD, title)], records=records, in_columns=in_columns)
