"""A side question: the model answers it from the thread so far, and the thread never learns."""

import time

from msgspec.structs import replace

from triode.actors.stream_reader import sample_once
from triode.actors.system.clock import new_id
from triode.actors.transcript_writer import Journal
from triode.actors.turn.inbox import read_input
from triode.actors.turn.setup import TurnSetup
from triode.pipeline.errors import TriodeError
from triode.pipeline.prompt import context, notes
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.requests import SideAnswer
from triode.pipeline.transcript.records import UsageRecord


async def ask_aside(question: str, setup: TurnSetup, journal: Journal) -> SideAnswer:
    """The request begins as the turn's own do, so the provider's cache serves most of it."""
    asked = await read_input([TextInput(question)], setup.config.cwd, None)
    history = journal.state.history_so_far() or context.changed_layers(setup.layers, {})
    items = (*history, notes.SIDE_QUESTION, asked.message)
    request = replace(
        setup.empty_request(new_id()), items=items, tool_choice="none", purpose="side"
    )
    model = setup.model
    sample = await sample_once(model, request)
    if sample.failure:
        raise TriodeError(sample.failure.message)
    cost = model.cost(sample.usage)
    await journal.record(UsageRecord(time.time(), model.name, sample.usage, cost, step=False))
    if not sample.text.strip():
        raise TriodeError("The model gave no answer. It cannot use tools for a side question.")
    return SideAnswer(sample.text)
