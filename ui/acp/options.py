"""The pickers that an editor shows for a session: the model, and its reasoning effort."""

from collections import defaultdict

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ListedModel, ModelList
from triode.ui.acp.messages import Json, SetConfigOption
from triode.ui.api import Thread


class ConfigOptions:
    """One session's pickers. The providers are asked for their models once, when it opens."""

    def __init__(self, client: Client, thread: Thread, models: tuple[ListedModel, ...]) -> None:
        self._client = client
        self._thread = thread
        self._models = {f"{each.model_provider}/{each.model}": each for each in models}

    @classmethod
    async def of(cls, client: Client, thread: Thread) -> "ConfigOptions":
        now = thread.settings
        try:
            listed = await client.call(ModelList(now.model_provider, now.model, all_providers=True))
        except TriodeError:  # The session works without a choice.
            return cls(client, thread, ())
        return cls(client, thread, listed.data)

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
