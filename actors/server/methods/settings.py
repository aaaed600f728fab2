"""Requests about settings, models and first-run setup: folder trust and the provider."""

from contextlib import suppress
from pathlib import Path

import trio

from triode.actors.config.edit import write_values
from triode.actors.config.load import load_settings
from triode.actors.config.trust import save_trust, trust_question
from triode.actors.providers import listing
from triode.actors.providers.keys import save_key
from triode.actors.sandbox.protected import git_folders
from triode.actors.server.connection import Connection, Handlers
from triode.actors.system.project_root import marked_root
from triode.actors.system.refs import read_ref
from triode.pipeline.config.environments import SSH, chosen_environment
from triode.pipeline.config.keys import Key, join_key
from triode.pipeline.config.permission_profiles import BUILT_IN_PROFILES
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.simple import simple_settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import BUILT_IN
from triode.pipeline.protocol import settings as protocol
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.extensions import CollaborationModeList, OfferedMode
from triode.pipeline.protocol.overrides import provider_overrides, with_overrides
from triode.pipeline.protocol.requests import Page
from triode.pipeline.protocol.settings import (
    PermissionProfile,
    RequirementsResult,
)


async def read_requirements(connection: Connection, _: object) -> RequirementsResult:
    return RequirementsResult(protocol.bounds(connection.settings().requirements))


async def list_profiles(
    connection: Connection, request: protocol.PermissionProfileList
) -> Page[PermissionProfile]:
    allowed = connection.settings(request.cwd).requirements.allowed_sandbox_modes
    modes = BUILT_IN_PROFILES.items()
    return Page(tuple(PermissionProfile(name, mode in allowed) for name, mode in modes))


async def read_setup(connection: Connection, request: protocol.SetupRead) -> protocol.FrontEndSetup:
    settings = connection.settings(request.cwd)
    if not settings.caller.cwd.is_dir():
        cwd = settings.caller.cwd
        raise TriodeError(
            f"{cwd} is not a folder." if cwd.exists() else f"The folder {cwd} does not exist."
        )
    trust = await trio.to_thread.run_sync(_trust_request, settings)
    config = settings.config
    return protocol.FrontEndSetup(
        trust, _provider_offers(settings), config.tui, config.hide_agent_reasoning
    )


async def trust_folder(connection: Connection, request: protocol.TrustSave) -> Empty:
    grants = [FileGrant(Path(grant.file), grant.lines) for grant in request.shown.grants]
    folder = Path(request.shown.folder)
    await trio.to_thread.run_sync(save_trust, connection.caller, folder, True, grants)
    return Empty()


async def save_provider(connection: Connection, request: protocol.ProviderSave) -> Empty:
    caller, chosen = connection.caller, {"model_provider": request.provider}
    if request.key is None:
        local = with_overrides(caller, {"oss": True, "local_provider": request.provider}, None)
        engines = connection.threads.services.providers.engines
        chosen["model"] = (await engines.resolve(load_settings(local))).name
    else:
        await trio.to_thread.run_sync(
            save_key, request.provider, request.key, load_settings(caller)
        )
    values: dict[Key, str] = {(name,): value for name, value in chosen.items()}
    await trio.to_thread.run_sync(write_values, caller, values)
    return Empty()


async def list_settings(
    connection: Connection, request: protocol.SettingsList
) -> Page[protocol.ListedSetting]:
    settings = connection.settings(request.cwd)
    found = {join_key(each.key): each for each in simple_settings(settings.config)}
    return Page(
        tuple(
            protocol.ListedSetting(key, each.value, each.choices, settings.origins.get(key))
            for key, each in found.items()
        )
    )


async def list_models(connection: Connection, request: protocol.ModelList) -> protocol.ModelPage:
    given = provider_overrides(request.model_provider) if request.model_provider else {}
    given |= {"model": request.model} if request.model else {}
    providers = connection.threads.services.providers
    settings = load_settings(with_overrides(connection.caller, given, None))
    settings = await listing.with_name_split(providers, settings)
    if request.all_providers:
        found = await listing.list_every_provider(providers, settings, connection.settings())
    else:
        found = await listing.list_models(providers, settings)
    return protocol.ModelPage(tuple(map(_listed_model, found.models)), found.problems)


async def read_branch(connection: Connection, request: protocol.BranchRead) -> protocol.Branch:
    """It reads HEAD itself, since a front end asks often and git would cost a process."""
    head = ""
    with suppress(OSError, ValueError, TriodeError):
        root = marked_root(connection.caller.cwd / request.cwd, [".git"])
        if root and (folders := git_folders(root)):
            head = read_ref(folders[0], "HEAD")
    name = head.removeprefix("ref: refs/heads/") if head.startswith("ref: ") else head[:8]
    return protocol.Branch(name or None)


async def list_modes(connection: Connection, request: CollaborationModeList) -> Page[OfferedMode]:
    return Page((OfferedMode("Plan", "plan"), OfferedMode("Default", "default")))


def _trust_request(settings: Settings) -> protocol.TrustRequest | None:
    if "sandbox_mode" in settings.origins and not settings.project_folders:
        return None  # Trust would change nothing.
    if (question := trust_question(settings)) is None:
        return None
    grants = tuple(protocol.ShownGrant(str(grant.file), grant.lines) for grant in question.grants)
    place = chosen_environment(settings.config)
    remote = f"{place.ssh.removeprefix(SSH)}:{place.cwd or '~'}" if place.ssh else None
    return protocol.TrustRequest(str(question.folder), question.changed, grants, remote)


def _provider_offers(settings: Settings) -> tuple[protocol.ProviderOffer, ...]:
    """The providers that the user could give a key for, if none is usable yet."""
    if listing.is_any_usable(settings):
        return ()
    return tuple(
        protocol.ProviderOffer(name, known.provider.name, known.usual_key_variable)
        for name, known in BUILT_IN.items()
        if known.needs_key and known.provider.base_url and known.usual_key_variable
    )


def _listed_model(model: listing.OfferedModel) -> protocol.ListedModel:
    facts = model.facts
    return protocol.ListedModel(
        id=model.name,
        model=model.name,
        display_name=model.name,
        description=f"{model.provider_id}, {facts.context_window:,} tokens of context",
        is_default=model.is_default,
        default_reasoning_effort=facts.default_effort or facts.effort_for("medium") or "none",
        supported_reasoning_efforts=tuple(map(protocol.EffortOption, facts.efforts)),
        model_provider=model.provider_id,
    )


HANDLERS: Handlers = {
    protocol.RequirementsRead: read_requirements,
    protocol.PermissionProfileList: list_profiles,
    protocol.SetupRead: read_setup,
    protocol.TrustSave: trust_folder,
    protocol.ProviderSave: save_provider,
    protocol.SettingsList: list_settings,
    protocol.BranchRead: read_branch,
    protocol.ModelList: list_models,
    CollaborationModeList: list_modes,
}
