"""A message as the user entered it."""

import re
import shlex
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
