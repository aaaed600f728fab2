"""Input that waits for a turn's next step boundary."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.system.clock import new_id
from triode.actors.system.images import load_image
from triode.pipeline.history import Image, Message, Part, Text, image_at
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol import items
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.transcript.records import InputRecord

MAX_INPUT_CHARS = 2**20


class PendingInput(Struct, frozen=True):
    message: Message
    typed: items.UserMessage | None = None  # Set if it is the user's input.
    wakes: bool = False  # The model must see it before the turn ends.


async def read_input(
    inputs: Sequence[items.Input], cwd: Path, client_id: str | None
) -> InputRecord:
    size = sum(len(part.text) for part in inputs if isinstance(part, items.TextInput))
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
    parts = tuple([await _part(part, cwd) for part in inputs])
    if not any(isinstance(part, Image) or part.text.strip() for part in parts):
        raise ProtocolError("the input is empty")
    typed = items.UserMessage(new_id(), tuple(inputs), client_id)
    return InputRecord(Message("user", parts), typed)


async def _part(part: items.Input, cwd: Path) -> Part:
    match part:
        case items.TextInput():
            return Text(valid_unicode(part.text))
        case items.LocalImageInput():
            return await load_image(cwd / part.path)
        case items.ImageInput():
            if not part.url.startswith(("data:image/", "https://", "http://")):
                raise ProtocolError("an image's url must begin with data:image/ or https://")
            if (image := image_at(part.url)) is None:
                raise ProtocolError("an image's data: url must hold its type and valid base64")
            return image
    return Text(valid_unicode(f"{part.name} ({part.path})"))


class Inbox:
    """Each piece of mail is taken exactly once. The turn ends by closing it, in one step."""

    def __init__(self, left_over: Iterable[InputRecord]) -> None:
        """Input that an earlier turn's end overtook comes first, but starts no step by itself."""
        self.open = True
        self._mail = [PendingInput(received.message, received.typed) for received in left_over]
        self._expected = 0
        self._changed = trio.Event()

    @property
    def has_input(self) -> bool:
        return any(mail.wakes for mail in self._mail)

    def put(self, mail: PendingInput) -> None:
        self._mail.append(mail)
        self._wake()

    def holds(self, topic: str) -> bool:
        return any(mail.message.topic == topic for mail in self._mail)

    def expect(self) -> None:
        """Keeps the turn going until `fulfil`."""
        self._expected += 1

    def fulfil(self, mail: PendingInput) -> None:
        self._expected -= 1
        self.put(mail)

    def peek(self) -> PendingInput | None:
        """Mail stays until it is dealt with, so that an interrupt meanwhile loses none."""
        return self._mail[0] if self._mail else None

    def pop(self) -> None:
        del self._mail[0]

    def drain(self) -> list[PendingInput]:
        mail, self._mail = self._mail, []
        return mail

    async def wait_for_input(self) -> None:
        while not self.has_input:
            await self._changed.wait()

    async def input_or_close(self) -> bool:
        while self._expected and not self.has_input:
            await self._changed.wait()
        self.open = self.has_input
        return self.open

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
