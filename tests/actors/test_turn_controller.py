"""The turn controller with no server or client: submissions go in, and events come out."""

import pytest
import trio

from tests.support.actors import THREAD, new_state
from tests.support.model import Gate, say, stall
from tests.support.waiting import eventually
from triode.actors.session import open_services, run_session
from triode.actors.system.channels import Reply
from triode.actors.turn_controller import Submission
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.notifications import TurnCompleted


class Controller:
    def __init__(self):
        self.sender, self.receiver = trio.open_memory_channel(0)
        self.stop = trio.CancelScope()
        self.endings = []

    async def publish(self, events):
        self.endings += [event.turn.status for event in events if isinstance(event, TurnCompleted)]

    async def ask(self, request):
        await self.sender.send(Submission(request, reply := Reply()))
        return await reply.wait()

    async def say(self, text):
        return (await self.ask(requests.TurnStart(THREAD, input=(TextInput(text),)))).turn.id


@pytest.fixture
async def controller(harness):
    controller = Controller()
    thread = (harness.caller(), new_state(harness.work), None)
    ends = (controller.receiver, controller.publish, controller.stop)
    async with open_services() as services, trio.open_nursery() as nursery:
        nursery.start_soon(run_session, services, *thread, *ends)
        yield controller
        controller.stop.cancel()


async def test_input_joins_a_running_turn_and_starts_a_new_one_after_it(controller, model):
    model.script([gate := Gate(), say("One.")], "Two.", "Three.")
    first = await controller.say("First.")
    await eventually(gate.reached.is_set)
    assert await controller.say("Second.") == first
    gate.open()
    await eventually(lambda: controller.endings)
    assert await controller.say("Third.") != first
    await eventually(lambda: controller.endings == ["completed"] * 2)

    assert [seen.texts("user")[-1] for seen in model.requests] == ["First.", "Second.", "Third."]


async def test_an_interrupt_ends_only_the_turn_that_it_names(controller, model):
    model.script([stall()])
    turn_id = await controller.say("Go.")
    with pytest.raises(TriodeError, match="expected active turn id other"):
        await controller.ask(requests.TurnInterrupt(THREAD, "other"))
    await controller.ask(requests.TurnInterrupt(THREAD, turn_id))

    await eventually(lambda: controller.endings == ["interrupted"])


@pytest.mark.parametrize("needs_idle", [requests.ThreadCompactStart, requests.ThreadUndo])
async def test_work_on_the_history_is_refused_while_a_turn_runs(controller, model, needs_idle):
    model.script([stall()])
    await controller.say("Go.")
    with pytest.raises(TriodeError, match="a turn is running"):
        await controller.ask(needs_idle(THREAD))
    assert (await controller.ask(requests.JobsList(THREAD))).data == ()


async def test_stopping_the_session_interrupts_its_turn_and_reports_that(controller, model):
    model.script([stall()])
    await controller.say("Go.")
    controller.stop.cancel()

    await eventually(lambda: controller.endings == ["interrupted"])


async def test_a_request_that_it_has_no_case_for_is_an_error_and_not_a_hang(controller):
    class Forgotten:
        pass

    with pytest.raises(TriodeError, match="cannot handle Forgotten"):
        await controller.ask(Forgotten())
