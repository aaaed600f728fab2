"""The conversation as a model sees it, in a form that belongs to no provider."""

import binascii
import re
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

Phase = Literal["commentary", "partial_answer", "final_answer"]


class _Frozen(Struct, frozen=True, omit_defaults=True):
    pass


class Text(_Frozen, frozen=True, tag="text"):
    text: str


class Image(_Frozen, frozen=True, tag="image"):
    url: str  # data: or https:


Part = Text | Image


class Native(_Frozen, frozen=True):
    """A provider's own ids, signatures and encrypted state, sent back only to that `issuer`."""

    issuer: str
    fields: dict[str, Any]


class Message(_Frozen, frozen=True, tag="message"):
    """Text and images from the user, the model, or triode itself."""

    role: Literal["developer", "user", "assistant"]
    content: tuple[Part, ...]
    phase: Phase | None = None
    # Set on what triode wrote itself, to tell it from what the user typed.
    topic: str | None = None
    native: Native | None = None


class Reasoning(_Frozen, frozen=True, tag="reasoning"):
    """The model's thinking: a summary of it, its raw text, or only encrypted state."""

    summary: tuple[str, ...] = ()
    text: str = ""
    native: Native | None = None


class ToolCall(_Frozen, frozen=True, tag="call"):
    """The model asks for a tool to be run."""

    call_id: str
    name: str
    # A JSON object, or raw text if the call is freeform.
    arguments: str
    freeform: bool = False
    native: Native | None = None

    def failed(self, why: str) -> "ToolResult":
        return ToolResult(self.call_id, (Text(why),), failed=True, freeform=self.freeform)


class ToolResult(_Frozen, frozen=True, tag="result"):
    """The answer to the `ToolCall` with the same id."""

    call_id: str
    content: tuple[Part, ...]
    failed: bool = False
    freeform: bool = False


class Hosted(_Frozen, frozen=True, tag="hosted"):
    """Work that the provider did on its side. It needs no result."""

    kind: Literal["web_search", "image_generation", "compaction"]
    native: Native
    # The query, or the prompt of the image.
    description: str = ""
    image: Image | None = None


Item = Message | Reasoning | ToolCall | ToolResult | Hosted


def from_model(item: Item) -> bool:
    if isinstance(item, Message):
        return item.role == "assistant"
    return not isinstance(item, ToolResult)


def text_of(parts: tuple[Part, ...]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, Text))


def image_at(url: str) -> Image | None:
    """The image, or None if its address is invalid.

    An invalid image in the history would fail every later request.
    """
    if url.startswith(("https://", "http://")):
        return Image(url)
    head, _, data = url.partition(";base64,")
    if not re.fullmatch(r"data:image/[\w.+-]{1,40}(;[\w=.-]{1,100}){0,4}", head, re.ASCII):
        return None
    data = data.replace("\n", "").replace("\r", "")
    try:
        decoded = binascii.a2b_base64(data := data + "=" * (-len(data) % 4), strict_mode=True)
    except ValueError:
        return None
    return Image(f"{head};base64,{data}") if decoded else None


# Estimated sizes, for what no provider has counted yet

BYTES_PER_TOKEN = 4
_PER_IMAGE = 1500
_PER_ITEM = 8


def text_tokens(text: str) -> int:
    return -(-len(text.encode()) // BYTES_PER_TOKEN)


def item_tokens(item: Item) -> int:
    match item:
        case Message(content=parts) | ToolResult(content=parts):
            size = sum(text_tokens(p.text) if isinstance(p, Text) else _PER_IMAGE for p in parts)
        case ToolCall():
            size = text_tokens(item.arguments)
        case Reasoning():
            size = text_tokens(item.text) + sum(map(text_tokens, item.summary))
        case Hosted():
            size = text_tokens(item.description)
    return size + _PER_ITEM


def tokens_in(items: Iterable[Item]) -> int:
    return sum(map(item_tokens, items))
