"""Requests that list model providers, change them and choose the default one."""

from itertools import count
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from triode.actors.providers.keys import endpoint_for, provider_for
from triode.actors.providers.listing import provider_in_use, set_up_providers
from triode.actors.providers.local import LOCAL_PROVIDERS
from triode.actors.server.connection import Connection, Handlers
from triode.actors.server.methods.config import save
from triode.pipeline.config.keys import Key
from triode.pipeline.config.schema import Provider
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import BUILT_IN, origin_of, provider_named
from triode.pipeline.models.choice import target_of
from triode.pipeline.models.clouds import VERTEX
from triode.pipeline.models.facts import ModelFacts
from triode.pipeline.protocol import providers as protocol
from triode.pipeline.protocol.settings import Saved


async def list_providers(connection: Connection, _: object) -> protocol.ProviderListing:
    settings = connection.settings()
    default = _default(settings)
    ids = dict.fromkeys([default, *settings.config.model_providers, *set_up_providers(settings)])
    is_free = settings.requirements.model_provider is None
    return protocol.ProviderListing(tuple(_summary(id, settings) for id in ids), default, is_free)


async def write_provider(
    connection: Connection, request: protocol.ProviderWrite
) -> protocol.ProviderWritten:
    tables = connection.settings().config.model_providers
    given: dict[Key, Any]
    match change := request.settings:
        case protocol.GatewayChange():
            unused = (name for n in count(1) if (name := f"gateway-{n}") not in tables)
            id = change.provider_id or next(unused)
            given = {(key,): getattr(change, key) for key in ("name", "base_url", "env_key")}
            url = (
                tables.get(id, Provider()).base_url if change.base_url is UNSET else change.base_url
            )
            if url or id not in BUILT_IN:
                origin_of(id, Provider(base_url=url or ""))  # Raises for an unusable address.
        case protocol.BedrockChange():
            id = change.provider_id
            given = {("aws", "profile"): change.profile, ("aws", "region"): change.region}
        case protocol.GoogleChange():
            id = VERTEX
            given = {
                ("google", "project"): change.project_id,
                ("google", "location"): change.location,
            }
    values = {("model_providers", id, *key): v for key, v in given.items() if v is not UNSET}
    await save(connection, values)
    return protocol.ProviderWritten(_summary(id, connection.settings()))


async def set_default(connection: Connection, request: protocol.DefaultProviderSet) -> Saved:
    """The saved model goes with the provider that it was chosen for."""
    settings = connection.settings()
    if (required := settings.requirements.model_provider) not in (None, request.provider_id):
        raise TriodeError(f"The administrator allows only the provider {required}.")
    values: dict[Key, Any] = {("model_provider",): request.provider_id, ("oss",): None}
    is_moving = request.provider_id != _default(settings) and request.provider_id in BUILT_IN
    return await save(connection, values | ({("model",): None} if is_moving else {}))


async def read_capabilities(connection: Connection, _: object) -> protocol.ProviderCapabilities:
    settings = connection.settings()
    if (id := provider_in_use(settings)) is None or id in LOCAL_PROVIDERS:
        return protocol.ProviderCapabilities(False, False)
    endpoint = endpoint_for(id, provider_for(id, settings), settings.caller)
    asking = replace(settings.config, web_search="live", image_generation=True)
    target = target_of(endpoint, "", ModelFacts(), asking, "")
    makes_images = target.image_generation and target.wire == "responses"
    return protocol.ProviderCapabilities(makes_images, target.web_search != "disabled")


def _default(settings: Settings) -> str:
    config = settings.config
    return provider_in_use(settings) or config.local_provider or config.model_provider or "openai"


def _summary(id: str, settings: Settings) -> protocol.ProviderSummary:
    config, provider = settings.config, Provider(name=id)
    if id in BUILT_IN or id in config.model_providers:
        provider = provider_named(id, config, settings.caller.env)
    if aws := provider.aws:
        about = protocol.ProviderSettings("bedrock", profile=aws.profile, region=aws.region)
    elif google := provider.google:
        about = protocol.ProviderSettings(
            "gcp", project_id=google.project, location=google.location
        )
    elif id in ("openai", "chatgpt"):
        about = protocol.ProviderSettings("openai")
    else:
        has_own = provider.auth or provider.experimental_bearer_token or provider.http_headers
        other: Any = "environmentVariable" if provider.env_key else "none"
        auth = protocol.GatewayAuth("externallyConfigured" if has_own else other, provider.env_key)
        about = protocol.ProviderSettings("customGateway", auth)
    url = None if {*"@?#"} & {*provider.base_url} else provider.base_url or None
    return protocol.ProviderSummary(id, provider.name, url, about.type != "openai", about)


HANDLERS: Handlers = {
    protocol.ProviderList: list_providers,
    protocol.ProviderWrite: write_provider,
    protocol.DefaultProviderSet: set_default,
    protocol.CapabilitiesRead: read_capabilities,
}
