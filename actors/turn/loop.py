"""The turn loop: sample, run the calls, record the results, and go round again."""

import trio

from triode.actors.stream_reader import read_stream
from triode.actors.tool_pool import Admitted, run_tool_pool
from triode.actors.turn.delivery import deliver_mail
from triode.actors.turn.response import Response
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import TriodeError
from triode.pipeline.limits import Repeats
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.failures import ModelFailed
from triode.pipeline.sampling import Failed, StreamEvent


async def converse(turn: Turn) -> None:
    """Takes steps until the model asks for nothing more."""
    journal, room = turn.journal, turn.around.room
    repeats, may_repair = Repeats(), True
    turn.snapshots.begin_early(turn.nursery)
    while await deliver_mail(turn):
        await journal.say(*turn.budget.next_step(turn.seconds))
        await room.make(turn)

        response = await _step(turn)

        match response.end:
            case Failed(kind="overflow") as overflow:
                await room.recover(turn, overflow)
                continue
            case Failed() as failure:
                raise ModelFailed(failure)
        room.fitted()
        calls = response.calls_and_results()
        repeats.count_cut(response.hit_output_limit and not calls)
        await journal.say(*repeats.check(calls))
        if response.wants_more:
            continue

        await _before_stop(turn)
        if turn.inbox.has_input or (problem := _mismatch(turn)) is None:
            return
        if not may_repair:
            raise TriodeError(f"The answer does not match the output schema: {problem}")
        may_repair = False
        await journal.say(notes.schema_mismatch(problem))


async def _step(turn: Turn) -> Response:
    """One sampling request. Each call starts as soon as it has streamed in whole."""
    response = Response(turn)
    # One batch may wait, so that the reader gets on with the next meanwhile.
    to_turn, events = trio.open_memory_channel[list[StreamEvent]](1)
    # The pool takes each call at once, so the buffer only saves a wait for the scheduler.
    to_pool, calls = trio.open_memory_channel[Admitted](turn.config.max_parallel_tools)
    try:
        async with trio.open_nursery() as step:
            step.start_soon(read_stream, turn.setup.model, turn.request(), to_turn)
            step.start_soon(run_tool_pool, turn, calls, response.results)
            await response.follow(events, to_pool)
    finally:
        await response.close()
    return response


async def _before_stop(turn: Turn) -> None:
    """The model has asked for nothing more. An extension may still send it on, by mail."""
    if turn.inbox.has_input:
        return
    if not (turn.answer and turn.answer.text.strip()):
        await turn.journal.warn("The model ended its turn without an answer.")
    for extension in turn.around.extensions:
        await extension.before_stop(turn)


def _mismatch(turn: Turn) -> str | None:
    answer = turn.answer.text if turn.answer else ""
    return turn.schema.problem_with(answer) if turn.schema else None
