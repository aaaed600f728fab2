"""Every slash command. A new one is a function and a row here."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from triode.ui.terminal.commands import agents, extensions, reports, settings, threads
from triode.ui.terminal.render.cells import Note
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import ACCENT, BOLD, FAINT

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


class SlashCommand(NamedTuple):
    run: Callable[["App", str], Awaitable[None]]  # Also given the words after the name.
    summary: str
    takes: str = ""  # Those words, as the help shows them.
    between_turns: bool = False
    at_once: bool = False  # It needs no thread, so it waits for nothing.


KEYS = {
    "enter": "send; during a turn, steer it",
    "tab": "queue for after the turn",
    "shift+tab": "turn plan mode on or off",
    "shift+←": "edit the last queued message",
    "ctrl+j": "new line (also shift+enter, \\ enter)",
    "esc": "stop the turn",
    "esc esc": "rewind to an earlier prompt",
    "@ $ ! /": "name a file or a skill, run in your shell, commands",
    "↑ ↓ ctrl+r": "recall or search earlier prompts",
    "ctrl+g": "write in your editor",
    "ctrl+t": "full transcript, with search",
    "ctrl+c": "clear the draft, stop, or twice to quit",
}


async def show_help(app: "App", _: str) -> None:
    summaries = {_usage(name): command.summary for name, command in COMMANDS.items()}
    for title, entries in (("Commands", summaries), ("Keys", KEYS)):
        records = [[[(ACCENT, name)], [(FAINT, text)]] for name, text in entries.items()]
        app.show(Note([(BOLD, title)], records=records))


async def leave(app: "App", _: str) -> None:
    app.quit()


COMMANDS = {
    "help": SlashCommand(show_help, "list the commands and keys", at_once=True),
    "model": SlashCommand(settings.model, "choose the model and its effort", "[NAME [EFFORT]]"),
    "permissions": SlashCommand(settings.permissions, "choose what it may do without asking"),
    "plan": SlashCommand(agents.plan, "plan without changing anything", "[TASK]"),
    "review": SlashCommand(
        agents.review, "find the faults in a change", "[INSTRUCTIONS]", between_turns=True
    ),
    "agents": SlashCommand(agents.agents, "show the sub-agents and their answers"),
    "diff": SlashCommand(threads.diff, "show what each turn changed"),
    "undo": SlashCommand(
        threads.undo, "take back the last turn's file changes", between_turns=True
    ),
    "redo": SlashCommand(threads.redo, "bring back what was undone", between_turns=True),
    "new": SlashCommand(threads.new, "start a new thread", between_turns=True),
    "resume": SlashCommand(
        threads.resume, "go back to an earlier thread", "[NAME]", between_turns=True
    ),
    "fork": SlashCommand(threads.fork, "go on in a copy of this thread", between_turns=True),
    "rewind": SlashCommand(threads.rewind, "go back to an earlier prompt", between_turns=True),
    "rename": SlashCommand(threads.rename, "name this thread", "[NAME]"),
    "compact": SlashCommand(
        threads.compact, "summarise the conversation to free room", "[FOCUS]", between_turns=True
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
    "init": SlashCommand(threads.init, "write an AGENTS.md for this project", between_turns=True),
    "copy": SlashCommand(threads.copy, "copy the last answer"),
    "export": SlashCommand(threads.export, "save this thread as Markdown", "[FILE]"),
    "quit": SlashCommand(leave, "leave triode", at_once=True),
}
ALIASES = {"exit": "quit", "clear": "new"}


def command_named(name: str) -> SlashCommand | None:
    return COMMANDS.get(ALIASES.get(name.lower(), name.lower()))


def suggest_commands(start: str) -> list[Choice[str]]:
    names = [name for name in COMMANDS if name.startswith(start.lower())]
    names.sort(key=lambda name: name != start)
    return [Choice(_usage(name), f"/{name} ", COMMANDS[name].summary) for name in names]


def _usage(name: str) -> str:
    return f"/{name} {COMMANDS[name].takes}".strip()
