"""A side question: the model answers it from the thread so far, and the thread never learns."""

import time
from collections import defaultdict

import trio
from msgspec.structs import replace

from triode.actors.stream_reader import sample_once
from triode.actors.system.clock import new_id
from triode.actors.transcript_writer import Journal
from triode.actors.turn.inbox import read_input
from triode.actors.turn.setup import TurnSetup
from triode.pipeline.errors import TriodeError
from triode.pipeline.prompt import context, notes
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.requests import SideAnswer, ThreadSideAsk
from triode.pipeline.transcript.records import UsageRecord


class SideQuestions:
    """Those of one thread. A cancellation can come first, while hooks still screen its question."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._scopes = defaultdict[str, trio.CancelScope](trio.CancelScope)
        self._asking: set[str] = set()

    async def ask(self, request: ThreadSideAsk, setup: TurnSetup) -> SideAnswer:
        if (key := request.question_id or new_id()) in self._asking:
            raise TriodeError("another side question has that questionId")
        self._asking.add(key)
        try:
            with self._scopes[key]:
                return await _ask(request.question, setup, self._journal)
            raise TriodeError("The side question was cancelled.")
        finally:
            self._asking.remove(key)
            del self._scopes[key]

    def cancel(self, question_id: str) -> None:
        self._scopes[question_id].cancel()


async def _ask(question: str, setup: TurnSetup, journal: Journal) -> SideAnswer:
    """The request begins as the turn's own do, so the provider's cache serves most of it."""
    asked = await read_input([TextInput(question)], setup.config.cwd, None)
    history = journal.state.history_so_far() or context.changed_layers(setup.layers, {})
    items = (*history, notes.SIDE_QUESTION, asked.message)
    request = replace(
        setup.empty_request(new_id()), items=items, tool_choice="none", purpose="side"
    )
    model = setup.model
    sample = await sample_once(model, request)
    if sample.failure is None or sample.usage.total:
        cost = model.cost(sample.usage)
        await journal.record(UsageRecord(time.time(), model.name, sample.usage, cost, step=False))
    if sample.failure:
        raise TriodeError(sample.failure.message)
    if not sample.text.strip():
        raise TriodeError("The model gave no answer. It cannot use tools for a side question.")
    return SideAnswer(sample.text)
