"""Input that waits for a turn's next step boundary."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import trio
from msgspec import Struct

from triode.actors.config.secrets import Secrets
from triode.actors.system.clock import new_id
from triode.actors.system.files import as_spelled_on_disk
from triode.actors.system.images import image_from, load_image
from triode.pipeline.history import Image, Message, Part, Text, image_at
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.prompt.context import Layers, client_layers
from triode.pipeline.protocol import items
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.requests import ClientContext
from triode.pipeline.transcript.records import InputRecord

MAX_INPUT_CHARS = 2**20


class PendingInput(Struct, frozen=True):
    """A message that waits to join the history: the user's, a sub-agent's, or a note."""

    message: Message
    typed: items.UserMessage | None = None  # Set if it is the user's own input.
    needs_answer: bool = False  # The turn must take another step for it.
    steers: bool = False  # The user sent it while the turn was running.


async def read_input(
    inputs: Sequence[items.Input], cwd: Path, client_id: str | None
) -> InputRecord:
    """Checks what a client sent, and loads its images."""
    _check_size(sum(len(part.text) for part in inputs if isinstance(part, items.TextInput)))
    parts = tuple([await _part(part, cwd) for part in inputs])
    if not any(isinstance(part, Image) or part.text.strip() for part in parts):
        raise ProtocolError("the input is empty")
    typed = items.UserMessage(new_id(), tuple(inputs), client_id)
    return InputRecord(Message("user", parts), typed)


async def read_context(entries: ClientContext, secrets: Secrets) -> Layers:
    """It is redacted, unlike the input, since the user may not have seen what was attached."""
    layers = client_layers([(e.kind, e.name or source, e.value) for source, e in entries.items()])
    _check_size(sum(map(len, layers.values())))
    await secrets.prepare()
    return {topic: secrets.redactor.redact(valid_unicode(text)) for topic, text in layers.items()}


async def read_injected(entries: Sequence[dict[str, Any]], cwd: Path) -> list[Message]:
    """Only messages, since a call or a result from a client could leave the history unpaired."""
    messages = []
    for entry in entries:
        match entry:
            case {"role": "user" | "developer" | "assistant" as role, "content": content}:
                listed = content if isinstance(content, list) else [{"text": content}]
                parts = (await read_input([*map(_as_input, listed)], cwd, None)).message.content
                # The topic keeps a reviewer from taking it for the user's own words.
                topic = None if role == "assistant" else "injected"
                messages.append(Message(role, parts, topic=topic))
            case _:
                raise ProtocolError(
                    "only a user's, developer's or assistant's message can be added"
                )
    return messages


def _as_input(part: object) -> items.Input:
    match part:
        case {"text": str(text)}:
            return items.TextInput(text)
        case {"image_url": str(url)}:
            return items.ImageInput(url)
    raise ProtocolError("each part of a message needs a text or an image_url")


def _check_size(size: int) -> None:
    if size > MAX_INPUT_CHARS:
        raise ProtocolError(
            f"the input has {size:,} characters; the limit is {MAX_INPUT_CHARS:,}",
            ProtocolError.BAD_PARAMS,
            {
                "input_error_code": "input_too_large",
                "max_chars": MAX_INPUT_CHARS,
                "actual_chars": size,
            },
        )


async def _part(part: items.Input, cwd: Path) -> Part:
    match part:
        case items.TextInput():
            return Text(valid_unicode(part.text))
        case items.LocalImageInput():
            return await load_image(as_spelled_on_disk(cwd / part.path))
        case items.ImageInput():
            if not part.url.startswith(("data:image/", "https://", "http://")):
                raise ProtocolError("an image's url must begin with data:image/ or https://")
            if (image := image_at(part.url)) is None:
                raise ProtocolError("an image's data: url must hold its type and valid base64")
            if not image.url.startswith("data:"):
                return image
            return await image_from(b64decode(image.url.partition(",")[2]), "the attachment")
    return Text(valid_unicode(f"{part.name} ({part.path})"))


class Inbox:
    """The input that waits for one turn's next step.

    The turn ends by closing it, in the same instant in which it finds nothing waiting. So input
    either joins this turn or finds it closed and starts the next, and is never lost in between.
    """

    def __init__(self, left_over: Iterable[InputRecord]) -> None:
        """`left_over` is what an earlier turn ended too soon to read.

        What clients were shown as a part of that turn starts no step itself.
        """
        self.open = True
        self._pending = [
            PendingInput(each.message, each.typed, not each.shown) for each in left_over
        ]
        self._expected = 0
        self.releases = 0  # How often `release_calls` has been called.
        self._changed = trio.Event()

    @property
    def has_input(self) -> bool:
        return any(pending.needs_answer for pending in self._pending)

    @property
    def has_steer(self) -> bool:
        return any(pending.steers for pending in self._pending)

    def put(self, pending: PendingInput) -> None:
        self._pending.append(pending)
        self._wake()

    def release_calls(self) -> None:
        """Has the calls that are now waiting for a command return, as a steer would."""
        self.releases += 1
        self._wake()

    def add_note(self, note: Message) -> None:
        self.put(PendingInput(note))

    def holds(self, topic: str) -> bool:
        return any(pending.message.topic == topic for pending in self._pending)

    def expect(self) -> None:
        """Keeps the turn open until `fulfil`, such as while a sub-agent works."""
        self._expected += 1

    def fulfil(self, pending: PendingInput) -> None:
        self._expected -= 1
        self.put(pending)

    def peek(self) -> PendingInput | None:
        """The input stays until `pop`, so an interrupt while hooks check it does not lose it."""
        return self._pending[0] if self._pending else None

    def pop(self) -> None:
        del self._pending[0]

    def drain(self) -> list[PendingInput]:
        pending, self._pending = self._pending, []
        return pending

    async def wait_for_input(self) -> None:
        """Also ends at `release_calls`."""
        releases = self.releases
        await self.wait_until(lambda: self.has_input or self.releases > releases)

    async def wait_for_user(self, steers: bool) -> None:
        """Until `release_calls`, or with `steers` also until a steer is waiting."""
        releases = self.releases
        await self.wait_until(lambda: (steers and self.has_steer) or self.releases > releases)

    async def wait_for_expected(self) -> None:
        """Until every `expect` is fulfilled, or some input needs an answer."""
        await self.wait_until(lambda: self.has_input or not self._expected)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def input_or_close(self) -> bool:
        """Returns True as soon as some input needs an answer from the model.

        If there is none once every `expect` is fulfilled, closes the inbox and returns False.
        """
        await self.wait_for_expected()
        self.open = self.has_input
        return self.open

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
