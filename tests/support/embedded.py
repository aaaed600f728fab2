"""A client of the embedded app server that keeps everything it is told."""

from contextlib import asynccontextmanager

import trio

from tests.support.waiting import PATIENCE, describe_tasks
from triode.actors.server.client import Question, open_client
from triode.pipeline.protocol import notifications, requests
from triode.pipeline.protocol.items import TextInput


class Driver:
    def __init__(self, client, thread_id):
        self.client = client
        self.call = client.call
        self.id = thread_id
        self.turn_id = None
        self.events = []
        self._read = 0

    async def start(self, text, **settings):
        started = await self.call(requests.TurnStart(self.id, input=(TextInput(text),), **settings))
        self.turn_id = started.turn.id

    async def next(self, kind, where=lambda event: True):
        """The next such event after the last one that was waited for."""
        with trio.move_on_after(PATIENCE):
            while True:
                while self._read < len(self.events):
                    event, self._read = self.events[self._read], self._read + 1
                    if isinstance(event, kind) and where(event):
                        return event
                self.events += await self.client.receive()
        raise AssertionError(f"No {kind} came. The tasks wait here:\n{describe_tasks()}")

    async def question(self):
        return await self.next(Question)

    async def output(self, text):
        await self.next(notifications.Delta, lambda event: text in event.delta)

    async def end(self):
        return (await self.next(notifications.TurnCompleted)).turn

    async def turn(self, text, **settings):
        await self.start(text, **settings)
        return await self.end()

    async def interrupt(self):
        await self.call(requests.TurnInterrupt(self.id, self.turn_id))
        return await self.end()

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def items(self, kind):
        return [e.item for e in self.seen(notifications.ItemCompleted) if isinstance(e.item, kind)]

    def warnings(self):
        return [event.message for event in self.seen(notifications.ThreadWarning)]

    def check_items_are_paired(self):
        started = sorted(event.item.id for event in self.seen(notifications.ItemStarted))
        assert started == sorted(event.item.id for event in self.seen(notifications.ItemCompleted))


@asynccontextmanager
async def drive(harness, resume=None, **overrides):
    async with open_client(harness.caller(**overrides), "test") as client:
        opening = requests.ThreadResume(thread_id=resume) if resume else requests.ThreadStart()
        yield Driver(client, (await client.call(opening)).thread.id)
