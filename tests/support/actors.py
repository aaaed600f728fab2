"""The parts that a test needs to run one actor alone, with the test at the end of its channels."""

import math

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.transcript_writer import Flush, Journal
from triode.pipeline.transcript.records import FORMAT, HeaderRecord
from triode.pipeline.transcript.state import ThreadState

THREAD = "019b0000-0000-7000-8000-000000000001"


def new_state(folder):
    return ThreadState(HeaderRecord(FORMAT, THREAD, 0.0, str(folder), "cli", "0"))


class WriterEnd:
    """Takes the transcript writer's place: it keeps what a journal sends, and answers flushes."""

    def __init__(self, folder, nursery):
        sender, receiver = trio.open_memory_channel(math.inf)
        self.secrets = Secrets(folder)
        self.journal = Journal(new_state(folder), sender, self.secrets)
        self.entries = []
        nursery.start_soon(self._receive, receiver)

    async def sent(self, kind):
        await self.journal.flush()
        return [entry for entry in self.entries if isinstance(entry, kind)]

    async def _receive(self, receiver):
        async for entries in receiver:
            self.entries += entries
            for entry in entries:
                if isinstance(entry, Flush):
                    entry.reply.send(None)
