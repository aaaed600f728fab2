"""The pickers that an editor shows for a session: the model, and its reasoning effort."""

from collections import defaultdict
from contextlib import suppress

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ListedModel, ModelList
from triode.ui.acp.messages import Json, SetConfigOption
from triode.ui.api import Thread


class ConfigOptions:
    """One session's pickers. Until the providers answer, they hold only the present model."""

    def __init__(self, client: Client, thread: Thread) -> None:
        self.is_loaded = False
        self._client = client
        self._thread = thread
        self._models: dict[str, ListedModel] = {}

    async def load(self) -> None:
        now = self._thread.settings
        request = ModelList(now.model_provider, now.model, all_providers=True)
        with suppress(TriodeError):  # The session works without a choice.
            listed = (await self._client.call(request)).data
            self._models = {f"{each.model_provider}/{each.model}": each for each in listed}
        self.is_loaded = True

    def as_json(self) -> list[Json]:
        groups = defaultdict[str, list[Json]](list)
        for value, model in self._models.items():
            groups[model.model_provider].append({"value": value, "name": model.model})
        if self._current not in self._models:
            groups[self._thread.settings.model_provider].append(_choice(self._current))
        models = [{"group": name, "name": name, "options": of} for name, of in groups.items()]
        pickers = [_picker("model", "Model", "model", self._current, models)]
        if efforts := self._efforts:
            usual = self._models[self._current].default_reasoning_effort
            effort = self._thread.settings.reasoning_effort or usual
            choices = list(map(_choice, efforts))
            pickers.append(_picker("effort", "Reasoning effort", "thought_level", effort, choices))
        return pickers

    async def set(self, request: SetConfigOption) -> None:
        thread, value = self._thread, request.value
        if not self.is_loaded:  # An editor may apply a choice that it remembers.
            await self.load()
        if request.config_id == "model" and (model := self._models.get(value)):
            change = ThreadSettingsUpdate(
                thread.id, model=model.model, model_provider=model.model_provider
            )
        elif request.config_id == "effort" and value in self._efforts:
            change = ThreadSettingsUpdate(thread.id, effort=value)
        else:
            message = f"{value} is not one of the choices for {request.config_id}"
            raise ProtocolError(message, ProtocolError.BAD_PARAMS)
        thread.settings = await self._client.call(change)

    @property
    def _current(self) -> str:
        return f"{self._thread.settings.model_provider}/{self._thread.settings.model}"

    @property
    def _efforts(self) -> list[str]:
        model = self._models.get(self._current)
        return (
            [each.reasoning_effort for each in model.supported_reasoning_efforts] if model else []
        )


def _choice(value: str) -> Json:
    return {"value": value, "name": value}


def _picker(id: str, name: str, category: str, current: str, options: list[Json]) -> Json:
    about = {"id": id, "name": name, "category": category, "type": "select"}
    return about | {"currentValue": current, "options": options}
