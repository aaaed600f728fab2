"""Asks Ollama, LM Studio and llama-server what they serve, each in its own dialect."""

import re
from abc import ABC, abstractmethod
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.http import HttpClient
from triode.pipeline.config.schema import Provider
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.wire.faults import Fault, dropped

Answer = TypeVar("Answer")

ANSWER_SECONDS = 5
LOAD_SECONDS = 600
MAGNITUDES = {"M": 1e6, "B": 1e9, "T": 1e12}


class NotServed(TriodeError):
    """This engine is absent or lacks the model. Another may do."""


class ServedModel(Struct, frozen=True, kw_only=True):
    name: str
    loaded: bool = True
    # The window that the model was loaded with, which may be far below what it was trained for.
    window: int | None = None
    parameters: float | None = None
    images: bool = False
    # The server passes requests on to a cloud service.
    remote: bool = False


def _choose(models: list[ServedModel], name: str | None) -> ServedModel | None:
    """The named model; with no name, a loaded one, or else the first that runs on the server."""
    if name:
        names = (name.casefold(), f"{name}:latest".casefold())
        return next((model for model in models if model.name.casefold() in names), None)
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

    async def serve(self, name: str | None) -> ServedModel:
        models = await self.models()
        if model := _choose(models, name):
            try:
                return model if model.loaded else await self.load(model)
            except NotServed as error:
                # Going on to another engine would hide this behind a large download.
                raise TriodeError(f"Cannot load {model.name}. {error}") from error
        usable = ", ".join(model.name for model in models) or "none"
        raise NotServed(
            f"{self.title} cannot serve {name or 'a local model'}. "
            f"Its models that can call tools: {usable}. {self.how_to_add}"
        )

    @abstractmethod
    async def models(self) -> list[ServedModel]: ...

    @abstractmethod
    async def load(self, model: ServedModel) -> ServedModel:
        """Makes the model ready. Only then is its window known."""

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
    details: Details = msgspec.field(default_factory=Details)


class OllamaList(Struct):
    models: list[OllamaModel]


class Ollama(LocalServer):
    title = "Ollama"
    how_to_add = "Get one with `ollama pull NAME`."

    async def models(self) -> list[ServedModel]:
        stored = await self._ask("api/tags", OllamaList)
        windows = await self._windows()
        served = []
        for model in stored.models:
            card = await self._ask("api/show", OllamaModel, {"model": model.name})
            # Ollama refuses a request with tools for any other model.
            if "tools" in card.capabilities:
                served.append(
                    ServedModel(
                        name=model.name,
                        loaded=model.name in windows,
                        window=windows.get(model.name),
                        parameters=_parameter_count(model.details.parameter_size),
                        images="vision" in card.capabilities,
                        remote=bool(model.remote_host),
                    )
                )
        return served

    async def load(self, model: ServedModel) -> ServedModel:
        await self._ask("api/generate", dict, {"model": model.name, "stream": False})
        return replace(model, window=(await self._windows()).get(model.name))

    async def _windows(self) -> dict[str, int | None]:
        running = await self._ask("api/ps", OllamaList)
        return {model.name: model.context_length for model in running.models}


class StudioInstance(Struct):
    config: dict[str, Any] = {}


class StudioModel(Struct):
    key: str
    type: str
    params_string: str | None = None
    loaded_instances: list[StudioInstance] = []
    capabilities: dict[str, Any] = {}

    def as_served(self) -> ServedModel:
        windows = (instance.config.get("context_length") for instance in self.loaded_instances)
        return ServedModel(
            name=self.key,
            loaded=bool(self.loaded_instances),
            window=next(windows, None),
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
        await self._ask("api/v1/models/load", dict, {"model": model.name})
        return _choose(await self.models(), model.name) or model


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


SERVERS: dict[str, type[LocalServer]] = {
    "ollama": Ollama,
    "lmstudio": LmStudio,
    "llamacpp": LlamaServer,
}
