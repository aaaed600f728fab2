"""Commands that change the thread's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.facts import EFFORTS
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ListedModel, ModelList
from triode.pipeline.protocol.threads import SandboxPolicy
from triode.ui.terminal import status
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.dialogs.widgets import Menu, Picker, paragraphs, search_labels
from triode.ui.terminal.render.cells import notice, warning
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import WARN
from triode.ui.terminal.view import TerminalView

_PERMISSIONS = (
    Choice("Read-only", SandboxPolicy("readOnly"), "asks before any write"),
    Choice("Workspace", SandboxPolicy("workspaceWrite"), "writes here; asks for more"),
    Choice("Workspace and network", SandboxPolicy("workspaceWrite", True), "reaches any host"),
    Choice("Full access", SandboxPolicy("dangerFullAccess", True), "no sandbox"),
)


@dataclass(frozen=True)
class SettingsCommands:
    """/model and /permissions."""

    client: Client
    chat: Chat
    view: TerminalView

    async def model(self, argument: str) -> None:
        """`/model NAME [EFFORT]` skips the questions."""
        name, _, effort = " ".join(argument.split()).partition(" ")
        if effort and effort not in EFFORTS:
            efforts = ", ".join(EFFORTS)
            raise TriodeError(f"Write it as /model [NAME [EFFORT]], with an effort of {efforts}.")
        if not name:
            if (choice := await self._pick_model()) is None:
                return
            name, effort = choice
        change = ThreadSettingsUpdate(self.chat.thread_id, model=name, effort=effort or None)
        settings = self.chat.settings = await self.client.call(change)
        self.chat.chosen_config.update(model=settings.model, model_provider=settings.model_provider)
        if effort:
            self.chat.chosen_config.update(model_reasoning_effort=effort)
        self._announce(f"The model is now {status.model_name(settings)}")

    async def permissions(self, _: str) -> None:
        if self.chat.current_settings.mode == "plan":
            raise TriodeError("Plan mode is always read-only. Shift+Tab leaves it.")
        now = self.chat.current_settings.sandbox
        same_kind = [n for n, each in enumerate(_PERMISSIONS) if each.value.type == now.type]
        current = same_kind[-1 if now.network_access else 0]
        policy = await self.view.dialogs.ask(Menu("Permissions", _PERMISSIONS, selected=current))
        if policy is None:
            return
        if policy.type == "dangerFullAccess" and not await self._confirm_no_sandbox():
            return
        policy = SandboxPolicy(policy.type, policy.network_access, now.writable_roots)
        change = ThreadSettingsUpdate(self.chat.thread_id, sandbox_policy=policy)
        settings = self.chat.settings = await self.client.call(change)
        self._announce(f"Permissions are now {status.permissions(settings)}")

    def _announce(self, change: str) -> None:
        when = ", from the next turn on" if self.chat.turn else ""
        self.view.show(notice(f"{change}{when}."))

    async def _confirm_no_sandbox(self) -> bool | None:
        risk = "Commands will run with all of your rights: your files, your keys and the network."
        choices = [Choice("No, keep the sandbox", False), Choice("Yes, for this thread", True)]
        menu = Menu("Turn the sandbox off?", choices, paragraphs([(WARN, risk)]))
        return await self.view.dialogs.ask(menu)

    async def _pick_model(self) -> tuple[str, str] | None:
        now = self.chat.current_settings
        listed: dict[str, ListedModel] = {}
        asked = False

        async def search(query: str) -> Sequence[Choice[str]]:
            nonlocal asked
            if not asked:
                listed.update({each.model: each for each in await self._models()})
                asked = True
            names = dict.fromkeys([now.model, *listed])
            choices = [Choice(name, name, "in use" * (name == now.model)) for name in names]
            found = await search_labels(choices)(query)
            return found or [Choice(query, query, "not listed; use it anyway")]

        name = await self.view.dialogs.ask(Picker(f"Models of {now.model_provider}", search))
        if name is None:
            return None
        if name not in listed or not (options := listed[name].supported_reasoning_efforts):
            return name, ""
        efforts = [option.reasoning_effort for option in options]
        usual = now.reasoning_effort or listed[name].default_reasoning_effort
        choices = [Choice(effort, effort) for effort in efforts]
        selected = efforts.index(usual) if usual in efforts else 0
        effort = await self.view.dialogs.ask(Menu("Reasoning effort", choices, selected=selected))
        return (name, effort) if effort else None

    async def _models(self) -> Sequence[ListedModel]:
        now = self.chat.current_settings
        try:
            return (await self.client.call(ModelList(now.model_provider, now.model))).data
        except TriodeError as error:
            self.view.show(warning(f"{error} You can still type a model's name."))
            return ()
