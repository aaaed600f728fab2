"""The transcript writer alone: entries go in on its channel, and reach a file and the clients."""

import errno
import json

import pytest
import trio

from tests.support.actors import THREAD, new_state
from triode.actors.storage.store import ThreadStore
from triode.actors.system.channels import Reply
from triode.actors.transcript_writer import Flush, write_transcript
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.notifications import ThreadWarning
from triode.pipeline.transcript.records import NameRecord, TurnStartRecord

BEGIN = TurnStartRecord("turn-1", 0.0)


class Writer:
    def __init__(self, folder):
        self.file = ThreadStore(folder).creating(THREAD)
        self.file.add([new_state(folder).header])
        self.sender, self._receiver = trio.open_memory_channel(0)
        self.published = []  # Each warning, with what the file held when it was published.

    async def run(self):
        await write_transcript(THREAD, self.file, self._receiver, self._publish)

    async def flush(self, *entries):
        await self.sender.send((*entries, Flush(reply := Reply())))
        await reply.wait()

    def stored(self):
        lines = self.file.path.read_text().splitlines() if self.file.path.exists() else []
        return [json.loads(line)["type"] for line in lines]

    async def _publish(self, events):
        self.published += [(event.message, self.stored()) for event in events]


@pytest.fixture
async def writer(tmp_path):
    writer = Writer(tmp_path)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(writer.run)
        with writer.sender:
            yield writer
    writer.file.close()


async def test_an_event_is_published_only_after_the_records_before_it_are_written(writer):
    await writer.flush(BEGIN, NameRecord("mine"), ThreadWarning(THREAD, "Named."))
    await writer.flush()
    assert writer.published == [("Named.", ["thread", "turn_began", "name"])]


async def test_a_thread_that_takes_no_turn_leaves_no_file(writer):
    await writer.flush(NameRecord("mine"))
    assert not writer.file.path.exists()
    await writer.flush(BEGIN)
    assert writer.stored() == ["thread", "name", "turn_began"]


async def test_what_could_not_be_written_is_reported_once_and_written_later(
    writer, monkeypatch, autojump_clock
):
    def full_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer.file, "write", full_disk)
        for record in (BEGIN, NameRecord("mine")):
            with pytest.raises(TriodeError, match="No space left"):
                await writer.flush(record)
    await writer.flush()
    assert writer.stored() == ["thread", "turn_began", "name"]
    assert [message.endswith("retrying") for message, _ in writer.published] == [True]
