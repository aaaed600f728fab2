"""Asks Ollama, LM Studio and llama-server what they serve, each in its own dialect."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.http import HttpClient
from triode.pipeline.config.schema import Provider
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.models.truncation import DEFAULT_WINDOW, LEAST_WINDOW
from triode.pipeline.wire.faults import Fault, dropped

Answer = TypeVar("Answer")

ANSWER_SECONDS = 5
LOAD_SECONDS = 600
MAGNITUDES = {"M": 1e6, "B": 1e9, "T": 1e12}
# Ends the name of a model that triode has derived from one of Ollama's, for a larger window.
_DERIVED = re.compile(r"-triode-\d+$")


class NotServed(TriodeError):
    """This engine is absent or lacks the model. Another may do."""


class ServedModel(Struct, frozen=True, kw_only=True):
    name: str
    # The name of the loaded instance, which requests must give.
    served_as: str | None = None
    loaded: bool = True
    # The window that the model was loaded with, which may be far below what it was trained for.
    window: int | None = None
    trained_window: int | None = None
    parameters: float | None = None
    images: bool = False
    # The server passes requests on to a cloud service.
    remote: bool = False


def _is_named(listed: str, name: str) -> bool:
    return listed.casefold() in (name.casefold(), f"{name}:latest".casefold())


def _choose(models: list[ServedModel], name: str | None) -> ServedModel | None:
    """The named model; with no name, a loaded one, or else the first that runs on the server."""
    if name:
        return next((model for model in models if _is_named(model.name, name)), None)
    local = (model for model in models if not model.remote)
    return max(local, key=lambda model: model.loaded, default=None)


class LocalServer(ABC):
    """A model server that the user runs. Each subclass knows one product's own API."""

    title: str
    how_to_add: str

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        # Its own API lies beside the one that models are asked through.
        root = endpoint.provider.base_url.rstrip("/").removesuffix("/v1")
        self._root = replace(endpoint, provider=Provider(base_url=root))

    async def serve(
        self, name: str | None, configured_window: Callable[[str], int | None]
    ) -> ServedModel:
        if model := await self.find(name):
            try:
                model = await self.load(model)
            except NotServed as error:
                # Going on to another engine would hide this behind a large download.
                raise TriodeError(f"Cannot load {model.name}. {error}") from error
            return await self._with_enough_room(model, configured_window(model.name))
        usable = ", ".join(model.name for model in await self.models()) or "none"
        raise NotServed(
            f"{self.title} cannot serve {name or 'a local model'}. "
            f"Its models that can call tools: {usable}. {self.how_to_add}"
        )

    @abstractmethod
    async def models(self) -> list[ServedModel]: ...

    async def find(self, name: str | None) -> ServedModel | None:
        return _choose(await self.models(), name)

    @abstractmethod
    async def load(self, model: ServedModel) -> ServedModel:
        """Makes the model ready, if it is not. Only then is its window known."""

    @abstractmethod
    async def enlarge(self, model: ServedModel, window: int) -> ServedModel:
        """Loads the model again with this window, if the server can."""

    async def _with_enough_room(self, model: ServedModel, configured: int | None) -> ServedModel:
        """The server's own choice stands, unless it is too small for an agent or for the user."""
        if not model.window or model.window >= (configured or LEAST_WINDOW):
            return model
        window = configured or DEFAULT_WINDOW
        window = min(window, model.trained_window or window)
        try:
            return await self.enlarge(model, window) if window > model.window else model
        except NotServed as error:
            raise TriodeError(
                f"Cannot load {model.name} with a window of {window:,} tokens. {error}\n"
                f"Set model_context_window to less, such as {model.window}."
            ) from error

    async def _ask(self, path: str, answer_type: type[Answer], post: Any = None) -> Answer:
        endpoint = self.endpoint
        where, answer = f"{self.title} at {endpoint.origin}", dropped()
        async with aclosing(HttpClient(self._root)) as http:
            with trio.move_on_after(LOAD_SECONDS if post else ANSWER_SECONDS):
                answer = await http.request_json(path, endpoint.headers(endpoint.key), post)
        match answer:
            case Fault(kind="connection", transient=True):
                raise NotServed(f"{where} does not answer.")
            case Fault(kind="connection"):
                raise NotServed(answer.message)
            case Fault(status=int(status)):
                text = endpoint.redact(answer.message, endpoint.key)[:200]
                raise NotServed(f"{where} answered {status}: {text!r}")
        try:
            return msgspec.convert(answer, answer_type)
        except msgspec.ValidationError as error:
            raise NotServed(f"{endpoint.origin} does not answer like {self.title}.") from error


def _parameter_count(size: str | None) -> float | None:
    """Reads a size such as "7.6B"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([MBT])", size or "")
    return float(match[1]) * MAGNITUDES[match[2]] if match else None


class OllamaModel(Struct):
    class Details(Struct):
        parameter_size: str | None = None

    name: str = ""
    remote_host: str | None = None
    context_length: int | None = None
    capabilities: tuple[str, ...] = ()
    model_info: dict[str, Any] | None = None
    details: Details = msgspec.field(default_factory=Details)


class OllamaList(Struct):
    models: list[OllamaModel]


class Ollama(LocalServer):
    title = "Ollama"
    how_to_add = "Get one with `ollama pull NAME`."

    async def models(self) -> list[ServedModel]:
        running, served = await self._running(), []
        for model in await self._stored():
            with suppress(NotServed):  # A retired cloud model stays in the list, and has no card.
                served += await self._described(model, running)
        return served

    async def find(self, name: str | None) -> ServedModel | None:
        if not name:
            return await super().find(name)
        for model in await self._stored():
            if _is_named(model.name, name):
                return _choose(await self._described(model, await self._running()), name)
        return None

    async def load(self, model: ServedModel) -> ServedModel:
        """Another program may have loaded it with a window that would not last past our request."""
        name = model.served_as or model.name
        await self._ask("api/generate", dict, {"model": name, "stream": False})
        running = (await self._running()).get(model.name)
        return replace(model, window=running.context_length if running else None)

    async def enlarge(self, model: ServedModel, window: int) -> ServedModel:
        """A Chat Completions request cannot give a window, so a derived model has to carry it."""
        name = f"{model.name}-triode-{window}"
        derived = {"model": name, "from": model.name, "parameters": {"num_ctx": window}}
        await self._ask("api/create", dict, derived | {"stream": False})
        return await self.load(replace(model, served_as=name))

    async def _stored(self) -> list[OllamaModel]:
        stored = await self._ask("api/tags", OllamaList)
        return [model for model in stored.models if not _DERIVED.search(model.name)]

    async def _running(self) -> dict[str, OllamaModel]:
        running = await self._ask("api/ps", OllamaList)
        return {_DERIVED.sub("", model.name): model for model in running.models}

    async def _described(
        self, model: OllamaModel, running: dict[str, OllamaModel]
    ) -> list[ServedModel]:
        """Empty for a model that cannot call tools, since Ollama refuses a request with any."""
        card = await self._ask("api/show", OllamaModel, {"model": model.name})
        instance, info = running.get(model.name), card.model_info or {}
        trained = info.get(f"{info.get('general.architecture')}.context_length")
        served = ServedModel(
            name=model.name,
            served_as=instance.name if instance else None,
            loaded=instance is not None,
            window=instance.context_length if instance else None,
            trained_window=trained if isinstance(trained, int) else None,
            parameters=_parameter_count(model.details.parameter_size),
            images="vision" in card.capabilities,
            remote=bool(model.remote_host),
        )
        return [served] if "tools" in card.capabilities else []


class StudioInstance(Struct):
    class Config(Struct):
        context_length: int | None = None

    id: str | None = None
    config: Config = msgspec.field(default_factory=Config)


class StudioModel(Struct):
    key: str
    type: str
    params_string: str | None = None
    max_context_length: int | None = None
    loaded_instances: list[StudioInstance] = []
    capabilities: dict[str, Any] = {}

    def as_served(self) -> ServedModel:
        instances = self.loaded_instances or [StudioInstance()]
        widest = max(instances, key=lambda instance: instance.config.context_length or 0)
        return ServedModel(
            name=self.key,
            loaded=bool(self.loaded_instances),
            served_as=widest.id,
            window=widest.config.context_length,
            trained_window=self.max_context_length,
            parameters=_parameter_count(self.params_string),
            images=bool(self.capabilities.get("vision")),
        )


class StudioList(Struct):
    models: list[StudioModel]


class LmStudio(LocalServer):
    title = "LM Studio"
    how_to_add = "Get one with `lms get NAME`."

    async def models(self) -> list[ServedModel]:
        listing = await self._ask("api/v1/models", StudioList)
        return [model.as_served() for model in listing.models if model.type == "llm"]

    async def load(self, model: ServedModel) -> ServedModel:
        return model if model.loaded else await self._load(model)

    async def enlarge(self, model: ServedModel, window: int) -> ServedModel:
        """A second instance would need the memory for the weights twice."""
        await self._ask("api/v1/models/unload", dict, {"instance_id": model.served_as})
        return await self._load(model, context_length=window)

    async def _load(self, model: ServedModel, **options: int) -> ServedModel:
        await self._ask("api/v1/models/load", dict, {"model": model.name, **options})
        return await self.find(model.name) or model


class LlamaModel(Struct):
    id: str
    owned_by: str
    meta: dict[str, Any] | None = None
    architecture: dict[str, Any] = {}

    def as_served(self) -> ServedModel:
        meta = self.meta or {}
        return ServedModel(
            name=self.id,
            loaded=bool(meta),
            window=meta.get("n_ctx"),
            parameters=meta.get("n_params"),
            images="image" in self.architecture.get("input_modalities", ()),
        )


class LlamaList(Struct):
    data: list[LlamaModel]


class LlamaServer(LocalServer):
    title = "llama-server"
    how_to_add = "Start it with `-m FILE`."

    async def models(self) -> list[ServedModel]:
        listing = await self._ask("v1/models", LlamaList)
        # Many programs listen on this port, and some would pass the prompt on to the cloud.
        return [model.as_served() for model in listing.data if model.owned_by == "llamacpp"]

    async def load(self, model: ServedModel) -> ServedModel:
        """With several models, it loads one at the first request."""
        return model

    async def enlarge(self, model: ServedModel, window: int) -> ServedModel:
        """Its window is fixed when it starts."""
        return model


SERVERS: dict[str, type[LocalServer]] = {
    "ollama": Ollama,
    "lmstudio": LmStudio,
    "llamacpp": LlamaServer,
}
