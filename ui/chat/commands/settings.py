"""Commands that change the thread's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import trio

from triode.actors.server.client import Client
from triode.pipeline.config.keys import GIVEN
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import CHATGPT
from triode.pipeline.models.facts import EFFORTS
from triode.pipeline.protocol.overrides import provider_overrides
from triode.pipeline.protocol.questions import Right
from triode.pipeline.protocol.requests import GrantsList, GrantsRevoke, ThreadSettingsUpdate
from triode.pipeline.protocol.settings import (
    ConfigBatchWrite,
    ConfigEdit,
    ListedModel,
    ModelList,
    ModelPage,
)
from triode.pipeline.protocol.threads import SandboxPolicy
from triode.pipeline.text import spelled_line
from triode.ui.chat.frontend import View, search_labels
from triode.ui.chat.notes import WARN, Choice, notice, warning
from triode.ui.chat.sign_in import SignIn
from triode.ui.chat.state import AnyChat
from triode.ui.wording import grant_scope, model_name, paths_to_add, permissions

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
    """/model, /login, /permissions and /add-dir."""

    client: Client
    chat: AnyChat
    view: View
    sign_in: SignIn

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

    async def login(self, _: str) -> None:
        if await self.sign_in.run() and self.chat.current_settings.model_provider != CHATGPT:
            self.view.show(notice(f"/model now lists the plan's models, under {CHATGPT}/."))

    async def permissions(self, _: str) -> None:
        """Offers the sandbox's modes, and then each grant, to be revoked."""
        settings = self.chat.current_settings
        kept = (await self.client.call(GrantsList(self.chat.thread_id))).data
        modes = () if settings.mode == "plan" else _PERMISSIONS
        choices: list[Choice[SandboxPolicy | Right]] = [*modes]
        for each in kept:
            choices.append(
                Choice(f"Revoke: {spelled_line(str(each.right))}", each.right, grant_scope(each))
            )
        if not choices:
            raise TriodeError("Plan mode is always read-only. /plan leaves it.")
        same_kind = [n for n, each in enumerate(modes) if each.value.type == settings.sandbox.type]
        current = same_kind[-1 if settings.sandbox.network_access else 0] if modes else 0
        chosen = await self.view.dialogs.choose("Permissions", choices, selected=current)
        if isinstance(chosen, Right):
            await self.client.call(GrantsRevoke(self.chat.thread_id, chosen))
            self.view.show(
                notice(spelled_line(f"New commands need an approval again to {chosen}."))
            )
        elif chosen:
            await self._set_sandbox(chosen)

    async def add_dir(self, argument: str) -> None:
        before = (await self.client.call(GrantsList(self.chat.thread_id))).data
        after = (await self.client.call(paths_to_add(self.chat.thread_id, argument))).data
        added = [
            f"Commands may {each.right}, {grant_scope(each)}."
            for each in after
            if each not in before
        ]
        self.view.show(notice(spelled_line(" ".join(added) or "That is granted already.")))

    async def _set_sandbox(self, policy: SandboxPolicy) -> None:
        now = self.chat.current_settings.sandbox
        if policy.type == "dangerFullAccess" and not await self._confirm_no_sandbox():
            return
        policy = SandboxPolicy(policy.type, policy.network_access, now.writable_roots)
        change = ThreadSettingsUpdate(self.chat.thread_id, sandbox_policy=policy)
        settings = self.chat.settings = await self.client.call(change)
        self.chat.own_sandbox = settings.sandbox  # The change's event may have come before this.
        self._announce(f"Permissions are now {permissions(settings)}")

    def _announce(self, change: str, hint: str = "") -> None:
        when = ", from the next turn on" if self.chat.turn else ""
        self.view.show(notice(f"{change}{when}.{hint}"))

    async def _confirm_no_sandbox(self) -> bool | None:
        risk = "Commands will run with all of your rights: your files, your keys and the network."
        choices = [Choice("No, keep the sandbox", False), Choice("Yes, for this thread", True)]
        return await self.view.dialogs.choose("Turn the sandbox off?", choices, [(WARN, risk)])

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
        self._announce(f"The model is now {model_name(now)} on {now.model_provider}", hint)

    async def _save_model(self) -> None:
        now = self.chat.current_settings
        values = {"model": now.model, "model_provider": now.model_provider, "oss": None}
        if effort := self.chat.chosen_config.get("model_reasoning_effort"):
            values["model_reasoning_effort"] = effort
        edits = tuple(ConfigEdit(*pair) for pair in values.items())
        saved = await self.client.call(ConfigBatchWrite(edits=edits))
        self.view.show(notice(f"Saved {now.model_provider}/{now.model} in {saved.file_path}."))
        # This run's own flags have no say in the next.
        if (stronger := saved.overridden_metadata) and stronger.source != GIVEN:
            self.view.show(warning(f"Here, {stronger.source} still chooses another model."))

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
            chosen = await self.view.dialogs.pick("Models", search)
            nursery.cancel_scope.cancel()
        if chosen is None or chosen not in listed:
            return chosen
        efforts = [option.reasoning_effort for option in listed[chosen].supported_reasoning_efforts]
        if not efforts:
            return chosen
        usual = now.reasoning_effort or listed[chosen].default_reasoning_effort
        choices = [Choice(effort, effort) for effort in efforts]
        selected = efforts.index(usual) if usual in efforts else 0
        effort = await self.view.dialogs.choose("Reasoning effort", choices, selected=selected)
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
