"""Commands that change the thread's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import trio

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.facts import EFFORTS
from triode.pipeline.protocol.overrides import provider_overrides
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ListedModel, ModelList, ModelPage, ModelSave
from triode.pipeline.protocol.threads import SandboxPolicy
from triode.ui.terminal import status
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.dialogs.widgets import Menu, Picker, paragraphs, search_labels
from triode.ui.terminal.render.cells import notice, warning
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import WARN
from triode.ui.terminal.view import TerminalView

_SAVE = "--save"
_PERMISSIONS = (
    Choice("Read-only", SandboxPolicy("readOnly"), "asks before any write"),
    Choice("Workspace", SandboxPolicy("workspaceWrite"), "writes here; asks for more"),
    Choice("Workspace and network", SandboxPolicy("workspaceWrite", True), "reaches any host"),
    Choice("Full access", SandboxPolicy("dangerFullAccess", True), "no sandbox"),
)


class _ModelChoice(NamedTuple):
    name: str
    provider: str | None = None  # Without one, the name may be `provider/model`.
    effort: str | None = None


@dataclass(frozen=True)
class SettingsCommands:
    """/model and /permissions."""

    client: Client
    chat: Chat
    view: TerminalView

    async def model(self, argument: str) -> None:
        """`/model NAME [EFFORT]` skips the questions, and `--save` keeps the choice."""
        words = [word for word in argument.split() if word != _SAVE]
        name, _, effort = " ".join(words).partition(" ")
        if name.startswith("-") or (effort and effort not in EFFORTS):
            usage = f"/model [NAME [EFFORT]], with an effort of {', '.join(EFFORTS)}"
            raise TriodeError(f"Write it as {usage}. Add {_SAVE} to make it your default.")
        saves = _SAVE in argument.split()
        if name:
            await self._switch(_ModelChoice(name, effort=effort or None), saves)
        elif not saves and (choice := await self._pick_model()):
            await self._switch(choice, saves)
        if saves:
            await self._save_model()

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

    def _announce(self, change: str, hint: str = "") -> None:
        when = ", from the next turn on" if self.chat.turn else ""
        self.view.show(notice(f"{change}{when}.{hint}"))

    async def _confirm_no_sandbox(self) -> bool | None:
        risk = "Commands will run with all of your rights: your files, your keys and the network."
        choices = [Choice("No, keep the sandbox", False), Choice("Yes, for this thread", True)]
        menu = Menu("Turn the sandbox off?", choices, paragraphs([(WARN, risk)]))
        return await self.view.dialogs.ask(menu)

    async def _switch(self, choice: _ModelChoice, saves: bool) -> None:
        name, provider, effort = choice
        change = ThreadSettingsUpdate(
            self.chat.thread_id, model=name, model_provider=provider, effort=effort
        )
        now = self.chat.settings = await self.client.call(change)
        self.chat.chosen_config.update(provider_overrides(now.model_provider), model=now.model)
        if effort:
            self.chat.chosen_config.update(model_reasoning_effort=effort)
        hint = "" if saves else f" /model {_SAVE} makes it your default."
        self._announce(f"The model is now {status.model_name(now)} on {now.model_provider}", hint)

    async def _save_model(self) -> None:
        now = self.chat.current_settings
        effort = self.chat.chosen_config.get("model_reasoning_effort")
        saved = await self.client.call(ModelSave(now.model_provider, now.model, effort))
        self.view.show(notice(f"Saved {now.model_provider}/{now.model} in {saved.file}."))
        if saved.overridden_by:
            self.view.show(warning(f"Here, {saved.overridden_by} still chooses another model."))

    async def _pick_model(self) -> _ModelChoice | None:
        now = self.chat.current_settings
        in_use = _ModelChoice(now.model, now.model_provider)
        listed: dict[_ModelChoice, ListedModel] = {}
        asked = trio.Event()

        async def ask() -> None:
            models = await self._models()
            listed.update({_ModelChoice(each.model, each.model_provider): each for each in models})
            asked.set()

        async def search(query: str) -> Sequence[Choice[_ModelChoice]]:
            await asked.wait()
            choices = [
                Choice(f"{each.provider}/{each.name}", each, "in use" * (each == in_use))
                for each in dict.fromkeys([in_use, *listed])
            ]
            found = await search_labels(choices)(query)
            return found or [Choice(query, _ModelChoice(query), "not listed; use it anyway")]

        # Each key restarts the search, so the providers are asked outside it.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            chosen = await self.view.dialogs.ask(Picker("Models", search))
            nursery.cancel_scope.cancel()
        if chosen is None or chosen not in listed:
            return chosen
        efforts = [option.reasoning_effort for option in listed[chosen].supported_reasoning_efforts]
        if not efforts:
            return chosen
        usual = now.reasoning_effort or listed[chosen].default_reasoning_effort
        choices = [Choice(effort, effort) for effort in efforts]
        selected = efforts.index(usual) if usual in efforts else 0
        effort = await self.view.dialogs.ask(Menu("Reasoning effort", choices, selected=selected))
        return chosen._replace(effort=effort) if effort else None

    async def _models(self) -> Sequence[ListedModel]:
        now = self.chat.current_settings
        try:
            page = await self.client.call(
                ModelList(now.model_provider, now.model, all_providers=True)
            )
        except TriodeError as error:
            page = ModelPage((), (str(error),))
        for problem in page.problems:
            self.view.show(warning(problem))
        return page.data
