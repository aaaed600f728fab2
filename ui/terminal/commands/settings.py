"""Commands that change the thread's settings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from triode.pipeline.errors import TriodeError
from triode.pipeline.models.facts import EFFORTS
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ListedModel, ModelList
from triode.pipeline.protocol.threads import SandboxPolicy
from triode.ui.terminal import view
from triode.ui.terminal.dialogs.widgets import Menu, Picker, among, paragraphs
from triode.ui.terminal.render.cells import notice, warning
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import WARN

if TYPE_CHECKING:
    from triode.ui.terminal.app import App

_PERMISSIONS = (
    Choice("Read-only", SandboxPolicy("readOnly"), "asks before any write"),
    Choice("Workspace", SandboxPolicy("workspaceWrite"), "writes here; asks for more"),
    Choice("Workspace and network", SandboxPolicy("workspaceWrite", True), "reaches any host"),
    Choice("Full access", SandboxPolicy("dangerFullAccess", True), "no sandbox"),
)


async def model(app: "App", argument: str) -> None:
    """`/model NAME [EFFORT]` skips the questions."""
    name, _, effort = " ".join(argument.split()).partition(" ")
    if effort and effort not in EFFORTS:
        efforts = ", ".join(EFFORTS)
        raise TriodeError(f"Write it as /model [NAME [EFFORT]], with an effort of {efforts}.")
    if not name:
        if (choice := await _pick_model(app)) is None:
            return
        name, effort = choice
    change = ThreadSettingsUpdate(app.chat.thread_id, model=name, effort=effort or None)
    settings = app.chat.settings = await app.client.call(change)
    app.chosen |= {"model": settings.model, "model_provider": settings.model_provider}
    app.chosen |= {"model_reasoning_effort": change.effort} if change.effort else {}
    app.show(notice(f"The model is now {view.model_name(settings)}{_when(app)}."))


async def permissions(app: "App", _: str) -> None:
    if app.settings.mode == "plan":
        raise TriodeError("Plan mode is always read-only. Shift+Tab leaves it.")
    now = app.settings.sandbox
    same_kind = [index for index, each in enumerate(_PERMISSIONS) if each.value.type == now.type]
    current = same_kind[-1 if now.network_access else 0]
    policy = await app.dialogs.ask(Menu("Permissions", _PERMISSIONS, selected=current))
    if policy is None or (policy.type == "dangerFullAccess" and not await _confirm_no_sandbox(app)):
        return
    policy = SandboxPolicy(policy.type, policy.network_access, now.writable_roots)
    change = ThreadSettingsUpdate(app.chat.thread_id, sandbox_policy=policy)
    settings = app.chat.settings = await app.client.call(change)
    app.show(notice(f"Permissions are now {view.permissions(settings)}{_when(app)}."))


def _when(app: "App") -> str:
    return ", from the next turn on" if app.chat.turn else ""


async def _confirm_no_sandbox(app: "App") -> bool | None:
    risk = "Commands will run with all of your rights: your files, your keys and the network."
    choices = [Choice("No, keep the sandbox", False), Choice("Yes, for this thread", True)]
    return await app.dialogs.ask(Menu("Turn the sandbox off?", choices, paragraphs([(WARN, risk)])))


async def _pick_model(app: "App") -> tuple[str, str] | None:
    now = app.settings
    listed: dict[str, ListedModel] = {}
    asked = False

    async def search(query: str) -> Sequence[Choice[str]]:
        nonlocal asked
        if not asked:
            listed.update({each.model: each for each in await _models(app)})
            asked = True
        names = dict.fromkeys([now.model, *listed])
        choices = [Choice(name, name, "in use" * (name == now.model)) for name in names]
        return await among(choices)(query) or [Choice(query, query, "not listed; use it anyway")]

    if (name := await app.dialogs.ask(Picker(f"Models of {now.model_provider}", search))) is None:
        return None
    if name not in listed or not (options := listed[name].supported_reasoning_efforts):
        return name, ""
    efforts = [option.reasoning_effort for option in options]
    usual = now.reasoning_effort or listed[name].default_reasoning_effort
    choices = [Choice(effort, effort) for effort in efforts]
    selected = efforts.index(usual) if usual in efforts else 0
    effort = await app.dialogs.ask(Menu("Reasoning effort", choices, selected=selected))
    return (name, effort) if effort else None


async def _models(app: "App") -> Sequence[ListedModel]:
    try:
        return (
            await app.client.call(ModelList(app.settings.model_provider, app.settings.model))
        ).data
    except TriodeError as error:
        app.show(warning(f"{error} You can still type a model's name."))
        return ()
