"""Commands that show the user's skills, plugins, memory, MCP servers and hooks."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.extensions import (
    HooksList,
    ListedHook,
    McpPromptGet,
    McpServerStatus,
    McpServerStatusList,
    MemoryRead,
    MemorySearch,
    MemoryWrite,
    SkillsList,
)
from triode.pipeline.protocol.plugins import PluginInstalled
from triode.pipeline.text import spelled_out
from triode.ui import humanize
from triode.ui.chat.frontend import Composer, View, search_labels
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import (
    ACCENT,
    BAD,
    BOLD,
    FAINT,
    GOOD,
    PLAIN,
    WARN,
    Choice,
    Note,
    Row,
    failure,
    notice,
    warning,
)
from triode.ui.chat.state import AnyChat
from triode.ui.text import typable
from triode.ui.wording import SERVER_STATES

_MARKS = {
    "connected": (GOOD, "✓ "),
    "starting": (ACCENT, "○ "),
    "disabled": (FAINT, "· "),
    "failed": (BAD, "✗ "),
    "authenticationRequired": (WARN, "! "),
}


@dataclass(frozen=True)
class ExtensionCommands:
    """/skills, /plugins, /memory, /mcp and /hooks."""

    client: Client
    chat: AnyChat
    view: View
    composer: Composer
    user_home: Path

    async def skills(self, _: str) -> None:
        [listed] = (await self.client.call(SkillsList((self.chat.cwd,)))).data
        self.view.show(*(warning(error.message) for error in listed.errors))
        choices = [Choice(s.name, s.name, s.description) for s in listed.skills if s.enabled]
        if not choices:
            self.view.show(
                notice("There are no skills. One is a folder with a SKILL.md in .agents/skills.")
            )
        elif name := await self.view.dialogs.pick("Use a skill", search_labels(choices)):
            self.composer.insert(f"${name} ")

    async def plugins(self, _: str) -> None:
        markets = (await self.client.call(PluginInstalled((self.chat.cwd,)))).marketplaces
        records = [
            [
                [(ACCENT, f"{p.name} {p.local_version or ''}".strip())],
                [(PLAIN, p.state or "")],
                [(FAINT, p.interface.short_description)],
            ]
            for market in markets
            for p in market.plugins
        ]
        none = notice("No plugin is installed. `triode plugin add` installs one.")
        self.view.show(Note([(BOLD, "Plugins")], records=records) if records else none)

    async def memory(self, argument: str) -> None:
        action, _, text = argument.partition(" ")
        if action == "search":
            found = await self.client.call(MemorySearch(text, self.chat.cwd, self.chat.thread_id))
            self._list([(BOLD, "Remembered"), (FAINT, f"  {text}")], found.text)
            return
        if action == "add":
            notes = await self.client.call(
                MemoryWrite(text, cwd=self.chat.cwd, thread_id=self.chat.thread_id)
            )
        elif argument in ("", "edit"):
            notes = await self.client.call(MemoryRead(self.chat.cwd, self.chat.thread_id))
            if argument and (change := await self._edited_note(notes.text)):
                notes = await self.client.call(change)
        else:
            raise TriodeError("Use /memory, /memory edit, /memory add NOTE or /memory search TEXT.")
        place = humanize.short_path(notes.path, self.user_home, "~")
        title = [(BOLD, "Memory" if notes.enabled else "Memory (off)"), (FAINT, f"  {place}")]
        self._list(title, notes.text.strip() or "No notes yet. Ask it to remember something.")

    async def _edited_note(self, notes: str) -> MemoryWrite | None:
        choices = [Choice(line, line) for line in notes.splitlines() if line.strip()]
        dialogs = self.view.dialogs
        if choices and (old := await dialogs.pick("Edit a note", search_labels(choices))):
            hint = "Leave it empty to forget it."
            new = await dialogs.enter("Edit the note", hint, text=old.removeprefix("- "))
            return (
                None if new is None else MemoryWrite(new, old, self.chat.cwd, self.chat.thread_id)
            )
        return None

    def _list(self, title: Row, text: str) -> None:
        self.view.show(Note(title, records=[[[(PLAIN, line)]] for line in text.splitlines()]))

    async def mcp(self, argument: str) -> None:
        try:
            asked = shlex.split(argument)
        except ValueError as error:
            raise TriodeError(f"/mcp: {error}.") from None
        if len(asked) > 1:
            await self._use_prompt(*asked)
            return
        request = McpServerStatusList(self.chat.thread_id, asked[0] if asked else None)
        servers = (await self.client.call(request)).data
        if asked and not servers:
            raise TriodeError(f"There is no MCP server named {asked[0]}.")
        self.view.show(*map(_server_note, servers))
        if not servers:
            self.view.show(notice("There are no MCP servers. Add one with `triode mcp add`."))

    async def hooks(self, _: str) -> None:
        found = (await self.client.call(HooksList((self.chat.cwd,)))).data[0]
        records = [_hook_record(hook, self.user_home) for hook in found.hooks]
        self.view.show(
            Note([(BOLD, "Hooks")], records=records) if records else notice("No hook is set.")
        )
        self.view.show(
            *map(warning, found.warnings), *(failure(error.message) for error in found.errors)
        )
        if not all(hook.enabled for hook in found.hooks):
            self.view.show(warning("Read the skipped ones, then approve them with `triode trust`."))

    async def _use_prompt(self, server: str, name: str, *pairs: str) -> None:
        """Puts an MCP prompt in the composer, so that the user reads it before it is sent."""
        if not all("=" in pair for pair in pairs):
            raise TriodeError("Write it as /mcp SERVER PROMPT name=value ...")
        arguments = dict(pair.split("=", 1) for pair in pairs)
        prompt = await self.client.call(McpPromptGet(server, name, arguments, self.chat.thread_id))
        # The server's text must not pass for a command.
        self.composer.give_back([TypedMessage(typable(prompt.text).lstrip("!/ \t\n"))])


def _server_note(server: McpServerStatus) -> Note:
    mark, state = _MARKS[server.runtime_status], SERVER_STATES[server.runtime_status]
    lines = {
        "why": server.tools_error,
        "tools": ", ".join(server.tools),
        "resources": server.resources and str(len(server.resources)),
        "prompts": ", ".join(prompt["name"] for prompt in server.prompts),
    }
    records = [[[(FAINT, name)], [(PLAIN, text)]] for name, text in lines.items() if text]
    return Note([(BOLD, server.name), (FAINT, f"  {state}")], mark, records)


def _hook_record(hook: ListedHook, user_home: Path) -> list[Row]:
    event = hook.event_name[0].upper() + hook.event_name[1:]
    skipped = [] if hook.enabled else [(WARN, f"  skipped: {hook.trust_status}")]
    return [
        [(ACCENT, event), (FAINT, f" {hook.matcher or ''}")],
        [(PLAIN, spelled_out(hook.command)), *skipped],
        [(FAINT, humanize.short_path(hook.source_path, user_home, "~"))],
    ]
