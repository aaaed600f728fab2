"""A message as the user entered it."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from triode.pipeline.protocol.items import (
    ImageInput,
    Input,
    LocalImageInput,
    TextInput,
    UserMessage,
)
from triode.pipeline.protocol.requests import ClientContext

_COMMAND = re.compile(r"!|/[\w-]+(\s|\Z)")  # Not a path, such as /usr/bin.

Image = Path | ImageInput  # A file, or what was on the clipboard.


class TypedMessage(NamedTuple):
    """What the user entered, with every paste chip expanded."""

    text: str
    images: tuple[Image, ...] = ()
    is_command: bool = False  # It was typed with a leading / or !. Text in a chip never counts.
    context: ClientContext | None = None  # What an editor showed when it was entered.

    @classmethod
    def of(cls, item: UserMessage) -> "TypedMessage":
        parts = (part for part in item.content if isinstance(part, LocalImageInput | ImageInput))
        images = (part if isinstance(part, ImageInput) else Path(part.path) for part in parts)
        return cls(item.text, tuple(images))

    @classmethod
    def typed(cls, text: str, images: tuple[Image, ...] = ()) -> "TypedMessage":
        return cls(text, images, is_command(text))

    @classmethod
    def joined(cls, messages: Sequence["TypedMessage"]) -> "TypedMessage":
        """One draft from several. It is no command, since the others would become part of that."""
        parts = [message for message in messages if message.text or message.images]
        if len(parts) == 1:
            return parts[0]
        text = "\n\n".join(part.text for part in parts if part.text)
        space = " " if parts and parts[0].is_command else ""
        return cls(space + text, tuple(image for part in parts for image in part.images))

    @property
    def editable(self) -> str:
        """Its text for a draft. A space keeps a message that begins with `!` out of the shell."""
        return f" {self.text}" if self.text.startswith("!") and not self.is_command else self.text

    @property
    def slash_name(self) -> str:
        """Empty unless it is a slash command."""
        is_slash = self.is_command and self.text.startswith("/")
        return self.text.split(maxsplit=1)[0][1:] if is_slash else ""

    @property
    def inputs(self) -> tuple[Input, ...]:
        images = (LocalImageInput(str(i)) if isinstance(i, Path) else i for i in self.images)
        return (TextInput(self.text), *images)


def is_command(typed: str) -> bool:
    return bool(_COMMAND.match(typed))


def mention(path: str) -> str:
    """What a path that was chosen after `@` becomes in the draft."""
    return (shlex.quote(path) if re.search(r"\s", path) else path) + " "
