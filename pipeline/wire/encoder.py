"""Builds the requests of one thread to one model, encoding each item only once.

Every request repeats the whole history, so encoding it afresh would cost more with each step. But
the history only grows, so the `Encoder` keeps the bytes of the last request's items and encodes
only what was added. That also keeps the prefix byte-identical, which the provider's cache needs.

The unit of encoding is a run: adjacent items from one side, the model's or ours. Some formats make
one message of a run, so its bytes are final only once the other side has followed it. The kept
bytes are therefore reused only if the last request ended with our run and the new items begin with
the model's. In any other case, or if the instructions, the tools or earlier items changed,
everything is encoded again.

A server may refuse a part of a request that triode can do without, such as an image or reasoning
that it cannot decrypt. `leave_out` then leaves that part out of this request and all later ones.
The thread's history is not changed, so another model still gets all of it.

Over a WebSocket the server remembers its last response. `Increments` then sends only the items that
came after it, and falls back to the whole request whenever anything else differs.

What differs between the wire formats is in their `Codec`.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Raw, Struct
from msgspec.structs import replace

from triode.pipeline.config.schema import Wire
from triode.pipeline.history import BYTES_PER_TOKEN, Hosted, Item, Message, Text, tokens_in
from triode.pipeline.models.facts import Target
from triode.pipeline.sampling import Finished, ModelRequest
from triode.pipeline.wire import anthropic, chat, responses
from triode.pipeline.wire.adapt import (
    Run,
    by_model,
    images_in,
    runs_of,
    with_usable_schema,
    without_images,
    without_native,
    without_these_images,
)
from triode.pipeline.wire.anthropic import AnthropicParser
from triode.pipeline.wire.chat import ChatParser
from triode.pipeline.wire.faults import Objection
from triode.pipeline.wire.parser import Parser
from triode.pipeline.wire.payload import Json, encode, present
from triode.pipeline.wire.responses import ResponsesParser

_log = logging.getLogger(__name__)

# Outside Responses, a request that ends with the model's words is refused, or they are extended.
_CONTINUE: Run = [Message("user", (Text("Continue."),))]


class Codec(Struct, frozen=True):
    """One wire format: its URL path, its encoding functions and its stream parser."""

    path: Callable[[Target], str]
    encode_run: Callable[[Run, Target], list[Json]]
    body: Callable[[ModelRequest, Target, list[Raw]], Json]
    parser: type[Parser]


CODECS: dict[Wire, Codec] = {
    "responses": Codec(
        lambda _: "responses", responses.encode_run, responses.body, ResponsesParser
    ),
    "chat": Codec(lambda _: "chat/completions", chat.encode_run, chat.body, ChatParser),
    "anthropic": Codec(anthropic.path, anthropic.encode_run, anthropic.body, AnthropicParser),
}


class Encoder:
    """Encodes the successive requests of one thread for one `Target`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.codec = CODECS[target.wire]
        self.path = self.codec.path(target)
        self._last: ModelRequest | None = None
        self._history: list[Raw] = []
        # What is sent in place of items that the server refused. Each entry keeps its original
        # alive, so that the id stays taken.
        self._substitutes: dict[int, tuple[Item, Item | None]] = {}

    def body(self, request: ModelRequest) -> Json:
        history = self._encoded_history(request)
        return self.codec.body(with_usable_schema(request, self.target), self.target, history)

    def encode_items(self, items: Iterable[Item]) -> list[Raw]:
        return self._encode(self._runs(items))

    def leave_out(self, objection: Objection, request: ModelRequest) -> bool:
        """Leaves out what the server objects to, from now on. False if there is no such thing."""
        before = self.target
        match objection:
            case "reasoning":
                return self._replace_items(request, _without_reasoning)
            case "images":
                return self._replace_items(request, without_images)
            case "size":
                return self._leave_out_old_images(request)
            case "encryption":
                self.target = replace(before, encrypted_reasoning=False)
            case "effort":
                self.target = replace(before, effort=None, summary=None)
            case "roles" if before.wire == "chat":
                self.target = replace(before, facts=replace(before.facts, chat_dialect="mistral"))
                self._last = None
            case "extensions" if before.service == "anthropic":
                self.target = replace(before, service=None)
            case "summary":
                self.target = replace(before, summary=None)
            case "schema" if request.output_schema:
                self.target = replace(before, facts=replace(before.facts, structured_output=False))
        return self.target != before

    def _leave_out_old_images(self, request: ModelRequest) -> bool:
        """Leaves out the older half. Where text is most of the request, only compaction helps."""
        images = [image for item in request.items for image in images_in(self._as_sent(item))]
        if sum(len(image.url) for image in images) < tokens_in(request.items) * BYTES_PER_TOKEN:
            return False
        older = images[: (len(images) + 1) // 2]
        return self._replace_items(request, partial(without_these_images, older))

    def _replace_items(self, request: ModelRequest, change: Callable[[Item], Item | None]) -> bool:
        changed = False
        for item in request.items:
            if (sent := self._as_sent(item)) and (substitute := change(sent)) is not sent:
                self._substitutes[id(item)] = item, substitute
                self._last, changed = None, True
        return changed

    def _as_sent(self, item: Item) -> Item | None:
        return self._substitutes.get(id(item), (item, item))[1]

    def _runs(self, items: Iterable[Item]) -> list[Run]:
        return runs_of(filter(None, map(self._as_sent, items)), self.target)

    def _encode(self, runs: list[Run]) -> list[Raw]:
        if runs and by_model(runs[-1][0]) and self.target.wire != "responses":
            runs = [*runs, _CONTINUE]
        return [Raw(encode(m)) for run in runs for m in self.codec.encode_run(run, self.target)]

    def _encoded_history(self, request: ModelRequest) -> list[Raw]:
        last, self._last = self._last, request
        if last and (change := _prefix_change(last, request)):
            _log.info("The provider's cache for %s restarts: %s.", self.target.thread_id, change)
        elif last and self._runs(last.items[-1:]) and not by_model(last.items[-1]):
            # The old history ends one of our runs, so it stands if the model's run comes next.
            added = self._runs(request.items[len(last.items) :])
            if not added or by_model(added[0][0]):
                self._history = self._history + self._encode(added)
                return self._history
        self._history = self.encode_items(request.items)
        return self._history


class Increments:
    """What the server at the other end of one connection remembers."""

    def __init__(self) -> None:
        self._response_id: str | None = None
        self._items: tuple[Item, ...] = ()
        self._setting: object = None

    def frame(self, request: ModelRequest, encoder: Encoder, turn_state: Json) -> Json:
        frame = {"type": "response.create", **encoder.body(request)}
        frame |= present(client_metadata=turn_state)
        if request.purpose == "warm_up":
            frame["generate"] = False
        setting = encoder.target, replace(request, items=(), turn_id="", purpose="sample")
        known = len(self._items)
        if self._response_id and setting == self._setting and request.items[:known] == self._items:
            frame["previous_response_id"] = self._response_id
            frame["input"] = encoder.encode_items(request.items[known:])
        self._response_id, self._setting = None, setting
        return frame

    def remember(self, response: Parser) -> None:
        if isinstance(response.outcome, Finished) and response.outcome.reason != "length":
            self._response_id = response.response_id
            self._items = (*response.request.items, *response.items)


def _without_reasoning(item: Item) -> Item | None:
    # A compaction is all that is left of the early history, so it is never given up silently.
    return item if isinstance(item, Hosted) and not by_model(item) else without_native(item)


def _prefix_change(last: ModelRequest, request: ModelRequest) -> str | None:
    if request.instructions != last.instructions:
        return "the instructions changed"
    if request.tools != last.tools:
        return "the tools changed"
    return None if request.items[: len(last.items)] == last.items else "the history was replaced"
