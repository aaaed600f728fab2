"""Drives the codecs directly, with no network."""

import json

from msgspec.structs import replace

from tests.support.model.speakers import as_sse
from tests.support.sampling import Sampled, request
from triode.pipeline.models.facts import facts_of
from triode.pipeline.wire.encoder import CODECS, Encoder
from triode.pipeline.wire.parser import EventSplitter
from triode.pipeline.wire.payload import Target, encode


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
