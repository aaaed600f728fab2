"""Decides which engine and model a local run uses."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.keys import endpoint_for
from triode.actors.providers.local.embedded import EmbeddedEngines
from triode.actors.providers.local.servers import (
    SERVERS,
    LlamaServer,
    LocalServer,
    NotServed,
    ServedModel,
)
from triode.pipeline.config.schema import Config, ModelOverrides, Provider
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import local_url
from triode.pipeline.models.truncation import DEFAULT_WINDOW, configured_window
from triode.pipeline.paths import is_absolute

EMBEDDED = "embedded"
EMBEDDED_PROVIDER = Provider(name="The embedded engine", wire_api="chat")
LOCAL_PROVIDERS = (*SERVERS, EMBEDDED)
DEFAULT_MODEL = "ggml-org/gpt-oss-20b-GGUF"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
SMALL_BELOW_PARAMETERS = 2e9
# A small model garbles its tool calls at a higher temperature, and without a limit on its output
# it can repeat itself until the window is full.
SMALL_TEMPERATURE = 0.0
SMALL_MAX_OUTPUT = 2048


class LocalModel(Struct, frozen=True):
    """Given back as `model_provider` and `model`, `provider_id` and `name` select it again."""

    provider_id: str
    provider: Provider
    name: str
    facts: ModelOverrides
    served_as: str | None = None


def wants_local(config: Config) -> bool:
    return config.oss or config.model_provider in LOCAL_PROVIDERS


@asynccontextmanager
async def open_local_engines() -> AsyncIterator["LocalEngines"]:
    async with trio.open_nursery() as nursery:
        yield LocalEngines(EmbeddedEngines(nursery))
        nursery.cancel_scope.cancel()


class LocalEngines:
    """Tries the user's own servers in order, and then the embedded engine."""

    def __init__(self, embedded: EmbeddedEngines) -> None:
        self._embedded = embedded

    async def resolve(self, settings: Settings) -> LocalModel:
        """Returns once the model is ready. An embedded engine that has died is started again."""
        name = _wanted_model(settings)
        refusals = []
        for provider_id in _wanted_providers(settings):
            try:
                if provider_id == EMBEDDED:
                    return await self._on_embedded(name or DEFAULT_MODEL, settings)
                server = _server(provider_id, settings)
                served = await server.serve(name, partial(configured_window, settings.config))
                return _local_model(server, served)
            except TriodeError as refusal:
                refusals.append(str(refusal))
                if not isinstance(refusal, NotServed):
                    break
        raise TriodeError("\n".join(refusals))

    async def offered(self, settings: Settings) -> list[LocalModel]:
        """What could be chosen. Nothing is loaded or downloaded, so some facts are unknown."""
        models = []
        for provider_id in _wanted_providers(settings):
            if provider_id == EMBEDDED:
                name = _wanted_model(settings) or ""
                name = name if _is_file(name) or REPOSITORY.fullmatch(name) else DEFAULT_MODEL
                facts = ModelOverrides(context_window=_window(name, settings.config))
                models.append(LocalModel(EMBEDDED, EMBEDDED_PROVIDER, name, facts))
                continue
            server = _server(provider_id, settings)
            with suppress(NotServed):
                models += [_local_model(server, served) for served in await server.models()]
        return models

    async def _on_embedded(self, name: str, settings: Settings) -> LocalModel:
        name = _file_or_repository(name, settings.caller)
        engine = await self._embedded.serve(name, _window(name, settings.config), settings.caller)
        provider = replace(
            EMBEDDED_PROVIDER, base_url=f"{engine.address}/v1", experimental_bearer_token=engine.key
        )
        server = LlamaServer(endpoint_for(EMBEDDED, provider, settings.caller))
        return _local_model(server, replace(await server.serve(None, lambda _: None), name=name))


def _wanted_providers(settings: Settings) -> tuple[str, ...]:
    config = settings.config
    flagged = "local_provider" in settings.caller.overrides
    if config.model_provider in LOCAL_PROVIDERS and not flagged:
        return (config.model_provider,)
    return (config.local_provider,) if config.local_provider else LOCAL_PROVIDERS


def _wanted_model(settings: Settings) -> str | None:
    """`--oss` without `-m` sets aside a model that was configured for a hosted provider."""
    config, flags = settings.config, settings.caller.overrides
    switched = "oss" in flags and config.model_provider not in LOCAL_PROVIDERS
    return None if switched and "model" not in flags else config.model


def _window(name: str, config: Config) -> int:
    """What the embedded engine is asked for. It keeps to the model's own limit."""
    return configured_window(config, name) or DEFAULT_WINDOW


def _is_file(name: str) -> bool:
    return name.lower().endswith(".gguf") or is_absolute(name) or name.startswith((".", "~"))


def _file_or_repository(name: str, caller: Caller) -> str:
    """A file is named in full, so that a thread can be resumed from any folder."""
    if _is_file(name):
        path = caller.locate(name)
        if not path.is_file():
            raise TriodeError(f"There is no model file {path}.")
        return str(path)
    if not REPOSITORY.fullmatch(name):
        raise TriodeError(
            "The embedded engine takes a GGUF file or a Hugging Face repository "
            f"(OWNER/NAME or OWNER/NAME:QUANT), not {name!r}."
        )
    return name


def _server(provider_id: str, settings: Settings) -> LocalServer:
    kind = SERVERS[provider_id]
    configured = settings.config.model_providers.get(provider_id, Provider())
    provider = replace(
        configured,
        name=configured.name or kind.title,
        base_url=configured.base_url or local_url(provider_id, settings.caller.env),
        wire_api=configured.wire_api or "chat",
    )
    return kind(endpoint_for(provider_id, provider, settings.caller))


def _local_model(server: LocalServer, served: ServedModel) -> LocalModel:
    endpoint = server.endpoint
    return LocalModel(
        endpoint.provider_id, endpoint.provider, served.name, _facts(served), served.served_as
    )


def _facts(served: ServedModel) -> ModelOverrides:
    facts = ModelOverrides(context_window=served.window, images=served.images)
    if served.parameters and served.parameters < SMALL_BELOW_PARAMETERS:
        return replace(
            facts, small=True, temperature=SMALL_TEMPERATURE, max_output_tokens=SMALL_MAX_OUTPUT
        )
    return facts
