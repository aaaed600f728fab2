"""One session's way to one provider."""

from typing import TYPE_CHECKING

import trio

from triode.actors.providers.http import HttpClient
from triode.actors.providers.pool import Providers
from triode.pipeline.config.providers import ModelOverrides
from triode.pipeline.config.settings import Launch
from triode.pipeline.headers import is_header_value
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.models.told import models_in
from triode.pipeline.wire.faults import Fault, dropped
from triode.pipeline.wire.retry import RetryPolicy

if TYPE_CHECKING:
    from triode.actors.providers.websocket import ResponsesSocket

_TURN_STATE = "x-codex-turn-state"
_LISTING_SECONDS = 5


class ProviderConnection:
    def __init__(self, providers: Providers, endpoint: Endpoint, launch: Launch) -> None:
        self.endpoint = endpoint
        self.policy = RetryPolicy.of(endpoint.provider)
        self.cool_down = providers.cool_down(endpoint, launch)
        self.http = HttpClient(endpoint)
        self.socket = _socket_for(providers.nursery, endpoint)
        self._providers = providers
        self._launch = launch
        self.key = endpoint.key
        self._refused_key: str | None = None
        self._turn_state = ("", "")

    async def aclose(self) -> None:
        if self.socket:
            self.socket.close()
        await self.http.aclose()

    async def headers(self) -> dict[str, str]:
        if auth := self.endpoint.provider.auth:
            self.key = await self._providers.tokens.get(auth, self._launch, self._refused_key)
            self._refused_key = None
        return self.endpoint.headers(self.key)

    def renew_key(self) -> bool:
        """Asks for a new token before the next request. False if the key is a fixed one."""
        self._refused_key = self.key
        if self.socket and not self.socket.lock.locked():
            self.socket.close()
        return self.endpoint.provider.auth is not None

    def redact(self, text: str) -> str:
        return self.endpoint.redact(text, self.key)

    def turn_state(self, turn_id: str) -> dict[str, str]:
        """What keeps the requests of one turn on the server that holds its cache."""
        turn, state = self._turn_state
        return {_TURN_STATE: state} if state and turn == turn_id else {}

    def note_turn_state(self, turn_id: str, headers: dict[str, str]) -> None:
        state = headers.get(_TURN_STATE)
        if state and is_header_value(state) and not self.turn_state(turn_id):
            self._turn_state = turn_id, state

    async def ask_for_models(self) -> dict[str, ModelOverrides] | Fault:
        headers = await self.headers()
        with trio.move_on_after(_LISTING_SECONDS):
            page = await self.http.ask("models", headers)
            return page if isinstance(page, Fault) else models_in(page)
        return dropped(f"No answer came within {_LISTING_SECONDS} s.")

    async def known_models(self) -> dict[str, ModelOverrides]:
        """Asks once for each process. Empty if the server does not say."""
        listings, url = self._providers.listings, self.endpoint.provider.base_url
        if url not in listings:
            answer = await self.ask_for_models()
            if isinstance(answer, Fault) and answer.transient:
                return {}
            listings[url] = {} if isinstance(answer, Fault) else answer
        return listings[url]


def _socket_for(nursery: trio.Nursery, endpoint: Endpoint) -> "ResponsesSocket | None":
    # The WebSocket library cannot go through a proxy.
    if (
        endpoint.provider.supports_websockets
        and endpoint.wire == "responses"
        and not endpoint.proxy
    ):
        from triode.actors.providers.websocket import ResponsesSocket

        return ResponsesSocket(nursery, endpoint)
    return None
