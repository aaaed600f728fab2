"""The models that can be chosen, and what a name such as `provider/model` chooses."""

import math
from collections.abc import Collection, Mapping
from contextlib import aclosing, suppress
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.providers.keys import (
    chosen_provider,
    endpoint_for,
    has_key,
    key_of_another,
    provider_to_ask,
)
from triode.actors.providers.local import LOCAL_PROVIDERS, wants_local
from triode.actors.providers.model import ProviderConnection
from triode.actors.providers.shared import Providers
from triode.pipeline.config.schema import ModelOverrides
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import BUILT_IN, is_vendor
from triode.pipeline.models.choice import default_model, facts_on, offered_models
from triode.pipeline.models.facts import ModelFacts
from triode.pipeline.protocol.overrides import provider_overrides, with_overrides
from triode.pipeline.wire.faults import Fault, with_advice, without_thread

# A provider that is not in use must not hold up a picker, whatever its sign-in waits for.
_OTHERS_SECONDS = 4


class OfferedModel(Struct, frozen=True):
    provider_id: str
    name: str
    facts: ModelFacts
    # These settings select it.
    is_default: bool


class Listing(Struct, frozen=True):
    """A provider that does not answer has a problem, and is listed with its usual models."""

    models: tuple[OfferedModel, ...] = ()
    problems: tuple[str, ...] = ()


async def list_models(providers: Providers, settings: Settings) -> Listing:
    """The chosen provider's models, the selected one first."""
    try:
        if wants_local(settings.config):
            return await _local_models(providers, settings)
        return await _hosted_models(providers, settings)
    except TriodeError as error:
        return Listing(problems=(str(error),))


async def list_every_provider(providers: Providers, settings: Settings, usual: Settings) -> Listing:
    """The chosen provider's models, then those of the `usual` one and all that are set up."""
    found: dict[str | None, Listing] = {}

    async def ask(provider_id: str | None, its_settings: Settings) -> None:
        with trio.move_on_after(_OTHERS_SECONDS if provider_id else math.inf):
            found[provider_id] = await list_models(providers, its_settings)
        late = f"{provider_id} did not list its models within {_OTHERS_SECONDS} s."
        found.setdefault(provider_id, Listing(problems=(late,)))

    asked = {each: _settings_for(each, settings) for each in set_up_providers(settings)}
    usual = await with_name_split(providers, usual)
    if usual_id := provider_in_use(usual) or usual.config.local_provider:
        asked[usual_id] = usual  # Its configured model may be in no list.
    others = [each for each in asked if each != provider_in_use(settings)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, None, settings)
        for provider_id in others:
            nursery.start_soon(ask, provider_id, asked[provider_id])
    chosen = found[None]
    listed = {model.provider_id for model in chosen.models}  # `oss` covers several providers.
    rest = [found[each] for each in others if each not in listed]
    models = (replace(model, is_default=False) for each in rest for model in each.models)
    problems = (problem for each in rest for problem in each.problems)
    return Listing((*chosen.models, *models), (*chosen.problems, *problems))


def is_any_usable(settings: Settings) -> bool:
    """False on a first start, when the user has yet to sign in or to choose a model."""
    return settings.config.oss or provider_in_use(settings) is not None


def name_to_split(overrides: Mapping[str, Any]) -> str | None:
    """The model's name, if it may begin with a provider's id. Beside a provider, it is whole."""
    name = overrides.get("model")
    has_provider = any(map(overrides.get, ("model_provider", "oss", "local_provider")))
    return name if isinstance(name, str) and "/" in name and not has_provider else None


async def split_name(
    providers: Providers, name: str, settings: Settings, is_switch: bool = False
) -> dict[str, Any]:
    """The overrides that choose the model `name`, which may be written as `provider/model`.

    Gateways and local servers have names such as `openai/gpt-oss-20b` of their own. So the name is
    whole if the provider in use lists such names. It is also whole if there is no telling, unless
    the user asked for a switch and will see its result before anything is sent.
    """
    prefix, _, model = name.partition("/")
    config, in_use = settings.config, provider_in_use(settings)
    is_built_in = prefix in BUILT_IN or prefix in LOCAL_PROVIDERS
    if not model or not (is_built_in or prefix in config.model_providers):
        return {}
    is_local = wants_local(config)
    if is_local or (in_use and not is_vendor(in_use, config, settings.caller.env)):
        served = await _served_names(providers, settings)
        if prefix == in_use:
            is_whole = name in served
        else:
            is_clear = served and not is_local and prefix in set_up_providers(settings)
            is_whole = any(each.startswith(f"{prefix}/") for each in served)
            is_whole |= is_built_in and not (is_switch or is_clear)
        if is_whole:
            return {"model": name} | (provider_overrides(in_use) if in_use else {})
    if prefix != in_use and (obstacle := _obstacle(prefix, settings)):
        raise TriodeError(obstacle)
    return {"model": model} | provider_overrides(prefix)


async def with_name_split(providers: Providers, settings: Settings) -> Settings:
    """For work outside a thread: the settings, with the provider that the model's name chooses."""
    if (name := name_to_split(settings.caller.overrides)) is None:
        return settings
    chosen = await split_name(providers, name, settings)
    return load_settings(with_overrides(settings.caller, chosen, None))


def provider_in_use(settings: Settings) -> str | None:
    """None if nothing is set up, or if `oss` leaves open which local server it will be."""
    if not settings.config.oss:
        with suppress(TriodeError):
            return chosen_provider(settings)
    return None


def set_up_providers(settings: Settings) -> list[str]:
    """The providers that have a key or, if they need none, a table in the user's settings."""
    tables, found = settings.config.model_providers, []
    for provider_id in dict.fromkeys([*tables, *BUILT_IN]):
        known = BUILT_IN.get(provider_id)
        needs_key = known.needs_key if known else bool(tables[provider_id].env_key)
        with suppress(TriodeError):
            is_ready = (provider_id in tables and not needs_key) or has_key(provider_id, settings)
            if is_ready and not _obstacle(provider_id, settings):
                found.append(provider_id)
    return found


def _obstacle(provider_id: str, settings: Settings) -> str | None:
    """Why triode must not turn to this provider, although it may have a key."""
    if (required := settings.requirements.model_provider) not in (None, provider_id):
        return f"The administrator allows only the provider {required}."
    if problem := key_of_another(provider_id, settings):
        flag = f"`-c model_provider={provider_id}`"
        return f"{problem} If it is meant for both, start triode with {flag}."
    return None


def _settings_for(provider_id: str, settings: Settings) -> Settings:
    config = replace(settings.config, model=None, **provider_overrides(provider_id))
    return replace(settings, config=config)


def _connect(providers: Providers, settings: Settings) -> "aclosing[ProviderConnection]":
    provider_id, caller = chosen_provider(settings), settings.caller
    provider = provider_to_ask(provider_id, settings)
    endpoint = endpoint_for(provider_id, provider, caller)
    return aclosing(ProviderConnection(providers, endpoint, caller))


async def _served_names(providers: Providers, settings: Settings) -> Collection[str]:
    with suppress(TriodeError):
        if wants_local(settings.config):
            return [model.name for model in await providers.engines.offered(settings)]
        async with _connect(providers, settings) as connection:
            return await connection.known_models()
    return ()


async def _hosted_models(providers: Providers, settings: Settings) -> Listing:
    served: dict[str, ModelOverrides] = {}
    problems: tuple[str, ...] = ()
    async with _connect(providers, settings) as connection:
        try:
            served = await _served_models(connection)
        except TriodeError as error:
            problems = (str(error),)
    config, endpoint = settings.config, connection.endpoint
    selected = config.model or default_model(endpoint.provider_id)
    listed = []
    for name in offered_models(endpoint.provider_id, selected, served):
        facts = facts_on(endpoint.provider_id, endpoint.provider, name, config, served.get(name))
        listed.append(OfferedModel(endpoint.provider_id, name, facts, name == selected))
    return Listing(tuple(listed), problems)


async def _served_models(connection: ProviderConnection) -> dict[str, ModelOverrides]:
    """Many servers have no list of models, which is no error. A bad key or a dead server is one."""
    answer = await connection.ask_for_models()
    if not isinstance(answer, Fault):
        return answer
    if answer.kind == "connection" or answer.status == 401:
        message = with_advice(answer, connection.endpoint, 1).message
        raise TriodeError(connection.redact(without_thread(message, "try again")))
    return {}


async def _local_models(providers: Providers, settings: Settings) -> Listing:
    listed = []
    for model in await providers.engines.offered(settings):
        facts = facts_on(
            model.provider_id, model.provider, model.name, settings.config, model.facts
        )
        is_default = model.name == settings.config.model
        listed.append(OfferedModel(model.provider_id, model.name, facts, is_default))
    return Listing(tuple(listed))
