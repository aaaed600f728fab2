"""The table of slash commands, from which they are run, suggested and listed by /help."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from triode.actors.server.client import Client
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.agents import AgentCommands, PlanCommands
from triode.ui.chat.commands.apps import AppCommands
from triode.ui.chat.commands.config import ConfigCommands
from triode.ui.chat.commands.extensions import ExtensionCommands
from triode.ui.chat.commands.goal import GOAL_FORMS, GoalCommands
from triode.ui.chat.commands.reports import ReportCommands
from triode.ui.chat.commands.settings import SettingsCommands
from triode.ui.chat.commands.threads import FileCommands, ThreadCommands, ThreadOpener
from triode.ui.chat.commands.worktrees import WORKTREE_FORMS, WorktreeCommands
from triode.ui.chat.frontend import Composer, View
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import Choice
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.sign_in import SignIn
from triode.ui.chat.state import AnyChat

ALIASES = {"exit": "quit", "clear": "new"}


class SlashCommand(NamedTuple):
    run: Callable[[str], Awaitable[None]]  # It is given the text after the command's name.
    summary: str
    takes: str = ""  # How /help describes that text. If empty, the command accepts none.
    between_turns: bool = False  # It is refused while a turn is running.
    takes_back: bool = False  # It acts on the latest turns, so queueing it pauses a goal.
    at_once: bool = False  # It needs no thread, so it skips the queue of actions.
    forms: Mapping[str, str] = {}  # For /help COMMAND: each way to write it, and what that does.
    any_time: tuple[str, ...] = ()  # First words with which `between_turns` does not apply.
    # It replaces `run` if the text goes to the model, and so takes images and an editor's context.
    with_message: Callable[[TypedMessage], Awaitable[None]] | None = None

    def waits_for_turn(self, argument: str) -> bool:
        return self.between_turns and argument.lower().partition(" ")[0] not in self.any_time


class OwnCommands(Protocol):
    """The commands that each front end carries out in its own way."""

    @property
    def extra(self) -> dict[str, SlashCommand]:
        """Those that only this front end has."""

    async def help(self, commands: "SlashCommands", topic: str, /) -> None: ...

    async def agents(self, _: str, /) -> None: ...

    async def diff(self, _: str, /) -> None: ...

    async def resume(self, name: str, /) -> None: ...

    async def export(self, name: str, /) -> None: ...


class SlashCommands:
    """Every slash command by name. A new one is a method of a group and a row in `table`."""

    def __init__(
        self,
        client: Client,
        chat: AnyChat,
        view: View,
        composer: Composer,
        outbox: UserOutbox,
        actions: Actions,
        own: OwnCommands,
        sign_in: SignIn,
        open_thread: ThreadOpener,
        on_move: Callable[[], None],
        user_home: Path,
    ) -> None:
        self.plan = plan = PlanCommands(client, chat, view, outbox, actions, open_thread)
        self.worktrees = worktrees = WorktreeCommands(client, chat, view, on_move)
        settings = SettingsCommands(client, chat, view, sign_in)
        config = ConfigCommands(client, chat, view, user_home)
        goal = GoalCommands(client, chat, view, outbox)
        agents = AgentCommands(client, chat, view, actions)
        files = FileCommands(client, chat, view, outbox)
        self.threads = threads = ThreadCommands(client, chat, view, composer, open_thread)
        reports = ReportCommands(client, chat, view, user_home)
        extensions = ExtensionCommands(client, chat, view, composer, user_home)
        apps = AppCommands(client, chat, view, composer, sign_in.browser_env)
        self.table = {
            "help": SlashCommand(
                partial(own.help, self), "list the commands and keys", "[all|COMMAND]", at_once=True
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
            "plan": SlashCommand(
                plan.plan, "plan without changing anything", "[TASK]", with_message=plan.plan_task
            ),
            "review": SlashCommand(
                agents.review, "find the faults in a change", "[INSTRUCTIONS]", between_turns=True
            ),
            "agents": SlashCommand(own.agents, "watch, message or stop a sub-agent"),
            "goal": SlashCommand(
                goal.goal,
                "work until it is met; --until 'CHECK', --budget N",
                "[GOAL|pause|resume|clear]",
                forms=GOAL_FORMS,
                with_message=goal.goal_of,
            ),
            "side": SlashCommand(agents.side, "ask without disturbing the thread", "QUESTION"),
            "diff": SlashCommand(own.diff, "review the changes, in all or by turn"),
            "undo": SlashCommand(
                files.undo,
                "take back the last turn's file changes",
                between_turns=True,
                takes_back=True,
            ),
            "redo": SlashCommand(
                files.redo, "bring back what was undone", between_turns=True, takes_back=True
            ),
            "new": SlashCommand(threads.new, "start a new thread", between_turns=True),
            "resume": SlashCommand(
                own.resume, "go back to an earlier thread", "[NAME]", between_turns=True
            ),
            "fork": SlashCommand(
                threads.fork, "go on in a copy of this thread", between_turns=True
            ),
            "rewind": SlashCommand(
                threads.rewind, "go back to an earlier prompt", between_turns=True, takes_back=True
            ),
            "worktree": SlashCommand(
                worktrees.worktree,
                "work in a copy of the project, and merge it back",
                "[ACTION] [NAME]",
                between_turns=True,
                forms=WORKTREE_FORMS,
                any_time=("diff",),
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
            "memory": SlashCommand(
                extensions.memory,
                "show, edit or search what is remembered",
                "[edit|add NOTE|search TEXT]",
            ),
            "mcp": SlashCommand(
                extensions.mcp, "list MCP servers, or use one's prompt", "[SERVER [PROMPT]]"
            ),
            "apps": SlashCommand(apps.apps, "connect or use a remote MCP server", "[NAME [URL]]"),
            "hooks": SlashCommand(extensions.hooks, "list the hooks"),
            "ps": SlashCommand(reports.jobs, "list background jobs"),
            "stop": SlashCommand(reports.stop, "stop one background job, or all", "[JOB|all]"),
            "init": SlashCommand(
                files.init,
                "write an AGENTS.md for this project",
                between_turns=True,
                with_message=files.init_with,
            ),
            "copy": SlashCommand(files.copy, "copy the last answer"),
            "export": SlashCommand(own.export, "save this thread as Markdown", "[FILE]"),
            **own.extra,
        }

    def named(self, name: str) -> SlashCommand | None:
        return self.table.get(ALIASES.get(name.lower(), name.lower()))

    def suggest(self, prefix: str) -> list[Choice[str]]:
        names = [name for name in self.table if name.startswith(prefix.lower())]
        names.sort(key=lambda name: name != prefix)
        return [Choice(self.usage(name), f"/{name} ", self.table[name].summary) for name in names]

    def usage(self, name: str) -> str:
        return f"/{name} {self.table[name].takes}".strip()
