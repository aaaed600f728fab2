"""Tools that a client declares for a thread and runs on its own side."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import image_at
from triode.pipeline.protocol.base import WireStruct
from triode.pipeline.protocol.items import DynamicToolCall
from triode.pipeline.protocol.questions import DynamicToolRequest, DynamicToolResult


class _Declaration(WireStruct):
    """A function, or a namespace of them."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    description: str = ""
    input_schema: dict[str, Any] | None = None
    tools: "tuple[_Declaration, ...] | None" = None


def declared(declarations: tuple[dict[str, Any], ...]) -> Iterator[Tool]:
    try:
        checked = msgspec.convert(declarations, list[_Declaration]) if declarations else []
    except msgspec.ValidationError as error:
        raise TriodeError(f"dynamicTools: {error}") from None
    for outer in checked:
        namespace = None if outer.tools is None else outer.name
        for tool in (outer,) if outer.tools is None else outer.tools:
            name = f"{namespace}__{tool.name}"[-64:] if namespace else tool.name
            schema = tool.input_schema or {"type": "object", "properties": {}}
            yield Tool(name, tool.description, schema, partial(_ask_client, namespace, tool.name))


async def _ask_client(namespace: str | None, name: str, call: Call, arguments: Any) -> ToolOutput:
    item = DynamicToolCall(call.id, name, arguments, namespace)
    await call.start(item)
    request = DynamicToolRequest(*call.journal.ids, call.id, name, arguments, namespace)
    async with call.acting(may_write=True):
        call.if_interrupted = lambda: call.failure(
            TriodeError("Interrupted; the tool may have run.")
        )
        result: DynamicToolResult = await call.journal.ask(request)
    parts = result.content_items
    images = [image_at(str(part["imageUrl"])) for part in parts if "imageUrl" in part]
    texts = [str(part["text"]) for part in parts if "text" in part]
    texts += ("[An image was left out: its url is not valid.]" for i in images if i is None)
    status: Any = "completed" if result.success else "failed"
    return ToolOutput(
        "\n".join(texts),
        failed=not result.success,
        item=replace(item, status=status, content_items=parts, success=result.success),
        images=tuple(filter(None, images)),
    )
