"""The models that can be chosen."""

from contextlib import aclosing

from msgspec import Struct

from triode.actors.providers.keys import chosen_provider, endpoint_for
from triode.actors.providers.local import wants_local
from triode.actors.providers.model import ProviderConnection
from triode.actors.providers.shared import Providers
from triode.pipeline.config.schema import ModelOverrides
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import provider_named
from triode.pipeline.models.choice import default_model, facts_on, offered_models
from triode.pipeline.models.facts import ModelFacts
from triode.pipeline.wire.faults import Fault, with_advice


class OfferedModel(Struct, frozen=True):
    provider_id: str
    name: str
    facts: ModelFacts
    # These settings select it.
    is_default: bool


async def list_models(providers: Providers, settings: Settings) -> list[OfferedModel]:
    """The chosen provider's models, the selected one first. Raises `TriodeError`."""
    if wants_local(settings.config):
        return await _local_models(providers, settings)
    config, provider_id = settings.config, chosen_provider(settings)
    provider = provider_named(provider_id, config, settings.caller.env)
    endpoint = endpoint_for(provider_id, provider, settings.caller)
    async with aclosing(ProviderConnection(providers, endpoint, settings.caller)) as connection:
        served = await _served_models(connection)
    selected = config.model or default_model(provider_id)
    listed = []
    for name in offered_models(provider_id, selected, served):
        facts = facts_on(provider_id, provider, name, config, served.get(name))
        listed.append(OfferedModel(provider_id, name, facts, name == selected))
    return listed


async def _served_models(connection: ProviderConnection) -> dict[str, ModelOverrides]:
    """Many servers have no list of models, which is no error. A bad key or a dead server is one."""
    answer = await connection.ask_for_models()
    if not isinstance(answer, Fault):
        return answer
    if answer.kind == "connection" or answer.status == 401:
        raise TriodeError(connection.redact(with_advice(answer, connection.endpoint, 1).message))
    return {}


async def _local_models(providers: Providers, settings: Settings) -> list[OfferedModel]:
    listed = []
    for model in await providers.engines.offered(settings):
        facts = facts_on(
            model.provider_id, model.provider, model.name, settings.config, model.facts
        )
        is_default = model.name == settings.config.model
        listed.append(OfferedModel(model.provider_id, model.name, facts, is_default))
    return listed
