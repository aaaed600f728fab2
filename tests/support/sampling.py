"""Runs the stream reader against a scripted model, or a codec alone, with no session around it."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import msgspec
import trio
from msgspec.structs import replace

from tests.support.model.formatters import as_sse
from triode.actors.providers.model import open_model_link
from triode.actors.providers.shared import open_providers
from triode.actors.stream_reader import read_stream
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.history import Message, Text, ToolCall, ToolResult, text_of
from triode.pipeline.models.facts import Target, facts_of
from triode.pipeline.sampling import ItemDone, ModelRequest, ToolSpec
from triode.pipeline.wire.encoder import CODECS, Encoder
from triode.pipeline.wire.parser import EventSplitter
from triode.pipeline.wire.payload import encode

TRANSPORTS = ["responses", "websocket", "chat", "anthropic"]
PIXEL = "data:image/png;base64,iVBORw0KGgo="


def _one_string(name):
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


SHELL = ToolSpec("shell", "Runs a shell command.", _one_string("cmd"))
PATCH = ToolSpec("apply_patch", "Edits files.", _one_string("input"), grammar="start: /.+/s")


def user(text, *more):
    return Message("user", (Text(text), *more))


def result(call, text="ok", *more):
    return ToolResult(call.call_id, (Text(text), *more), freeform=call.freeform)


def request(*items, **fields):
    fields = {"instructions": "Be brief.", "tools": (SHELL, PATCH), "turn_id": "turn-1"} | fields
    return ModelRequest(items=items or (user("hi"),), **fields)


def settings_with(home, env=None, **config):
    caller = Caller(cwd=home, env={"HOME": str(home), "TRIODE_HOME": str(home), **(env or {})})
    return Settings(caller=caller, config=msgspec.convert(config, Config))


def settings_for(server, home, transport="responses", provider=None, env=None, **config):
    table = {"name": "Scripted", "base_url": server.url, "wire_api": transport}
    if transport == "websocket":
        table |= {"wire_api": "responses", "supports_websockets": True}
    config = {"model": "scripted", "model_provider": "scripted"} | config
    tables = {config["model_provider"]: table | (provider or {})}
    return settings_with(home, env, model_providers=tables, **config)


@asynccontextmanager
async def open_link():
    async with open_providers() as providers, open_model_link(providers, "thread-1") as link:
        yield link


@asynccontextmanager
async def open_model(settings):
    async with open_link() as link:
        yield await link.choose(settings)


@dataclass
class Sampled:
    events: list = field(default_factory=list)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def ending(self):
        return self.events[-1]

    @property
    def items(self):
        return [event.item for event in self.of(ItemDone)]

    @property
    def calls(self):
        return [item for item in self.items if isinstance(item, ToolCall)]

    @property
    def text(self):
        return "".join(text_of(i.content) for i in self.items if isinstance(i, Message))

    def continuing(self, *earlier):
        """The history after this response, with a result for each call."""
        return (*earlier, *self.items, *map(result, self.calls))


async def sample(model, asked=None, on_event=None):
    sampled = Sampled()
    sender, receiver = trio.open_memory_channel(0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_stream, model, asked or request(), sender)
        async for batch in receiver:
            sampled.events += batch
            for event in batch if on_event else ():
                on_event(event)
    return sampled


def target(wire, model="m", facts=None, **options):
    facts = replace(facts_of(model), **facts or {})
    return Target(wire=wire, model=model, issuer=wire, thread_id="t", facts=facts, **options)


def parse(target, *chunks, asked=None):
    """Reads chunks of bytes, or events. The parser's outcome comes last."""
    parser = CODECS[target.wire].parser(asked or request(), target)
    splitter = EventSplitter()
    events = [event for chunk in chunks for event in parser.feed(splitter.feed(as_sse(chunk)))]
    return Sampled([*events, *parser.feed(splitter.end()), *parser.end(), parser.outcome])


def body(target, *items, **fields):
    return json.loads(encode(Encoder(target).body(request(*items, **fields))))
