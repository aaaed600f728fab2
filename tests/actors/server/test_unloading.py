"""Unloading a thread, while other requests want it or its transcript is behind."""

import errno
from contextlib import contextmanager

import pytest
import trio

from tests.support.clients import open_clients
from tests.support.embedded import drive
from tests.support.model import stall
from tests.support.waiting import eventually
from triode.actors.server.methods import opening
from triode.actors.storage import store
from triode.actors.storage.store import ThreadStore, TranscriptFile
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import handshake, queue, requests
from triode.pipeline.protocol.items import TextInput


@contextmanager
def full_disk():
    def refuse(self, records):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TranscriptFile, "_encoded", refuse)
        yield


def is_stored(harness, text):
    return any(text in path.read_text() for path in harness.transcripts())


async def fail_and_leave(thread):
    assert (await thread.turn("UNWRITTEN")).status == "failed"
    await thread.call(requests.ThreadUnsubscribe(thread.id))
    assert (await thread.call(requests.ThreadLoadedList())).data == ()


async def test_an_idle_thread_is_written_once_there_is_space(harness, model):
    model.always("ok")
    async with drive(harness) as thread:
        with full_disk():
            assert (await thread.turn("UNWRITTEN")).status == "failed"
            await thread.call(requests.ThreadLoadedList())
        await eventually(lambda: is_stored(harness, "turn_ended"))


@pytest.mark.parametrize("then", ["wait", "resume", "archive", "stop"])
async def test_what_a_full_disk_refused_outlasts_the_session(harness, model, then):
    model.always("ok")
    async with drive(harness) as thread:
        await thread.turn("first")
        with full_disk():
            await fail_and_leave(thread)
            assert (await thread.call(handshake.ServerStatusRead())).busy_threads == (thread.id,)
            with pytest.raises(TriodeError, match="No space"):
                await thread.call(requests.ThreadResume(thread_id=thread.id))
        if then == "wait":
            await eventually(lambda: is_stored(harness, "UNWRITTEN"))
        elif then == "resume":
            await thread.call(requests.ThreadResume(thread_id=thread.id))
        elif then == "archive":
            await thread.call(requests.ThreadArchive(thread.id))
            await thread.call(requests.ThreadUnarchive(thread.id))
    async with drive(harness, resume=thread.id) as again:
        await again.turn("last")
    assert model.requests[-1].text.count("UNWRITTEN") == 1 and not again.warnings()


async def test_a_thread_that_is_behind_can_be_deleted_and_stays_so(harness, model):
    model.always("ok")
    async with drive(harness) as thread:
        with full_disk():
            await fail_and_leave(thread)
            await thread.call(requests.ThreadDelete(thread.id))
    assert not harness.transcripts()


async def test_a_message_that_is_queued_just_before_leaving_is_answered(harness, model):
    model.always("ANSWERED")
    async with drive(harness) as thread:
        await thread.call(queue.QueueAdd(thread.id, "mine", (TextInput("go"),)))
        await thread.call(requests.ThreadUnsubscribe(thread.id))
        await eventually(lambda: is_stored(harness, "turn_ended"))
    assert is_stored(harness, "ANSWERED")


async def test_leaving_does_not_cut_off_another_clients_request(harness, model):
    model.script("ok", stall())
    async with open_clients(harness) as clients:
        first, other = await clients.join(), await clients.join()
        await first.turn("go")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.call, requests.ThreadSideAsk(first.id, "Why?"))
            await model.requests_arrive(2)
            await first.call(requests.ThreadUnsubscribe(first.id))
            assert first.id in clients.server.threads.loaded
            nursery.cancel_scope.cancel()


async def test_a_resume_does_not_get_between_unloading_and_archiving(harness, model):
    model.always("ok")
    async with open_clients(harness) as clients:
        thread = await clients.join()
        await thread.turn("go")
        loaded = clients.server.threads.get(thread.id)
        for _ in range(8):  # Which of the two wakes first is random.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(thread.call, requests.ThreadArchive(thread.id))
                while not loaded.stop.cancel_called:
                    await trio.lowlevel.checkpoint()
                with pytest.raises(TriodeError, match="is archived"):
                    await clients.server.threads.load(thread.id, harness.caller())
            await thread.call(requests.ThreadUnarchive(thread.id))
            loaded = await clients.server.threads.load(thread.id, harness.caller())


async def test_a_refused_archive_leaves_an_ephemeral_thread_open(harness, model):
    model.always("ok")
    async with open_clients(harness) as clients:
        thread = await clients.join(ephemeral=True)
        with pytest.raises(TriodeError, match="nothing to archive"):
            await thread.call(requests.ThreadArchive(thread.id))
        assert (await thread.turn("go")).status == "completed"


async def test_a_resume_that_fails_keeps_no_lock(harness, model, monkeypatch):
    def no_descriptors(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    model.always("ok")
    async with drive(harness) as thread:
        await thread.turn("go")
        await thread.call(requests.ThreadUnsubscribe(thread.id))
        monkeypatch.setattr(opening, "_turns", no_descriptors)
        with pytest.raises(TriodeError, match="Too many"):
            await thread.call(requests.ThreadResume(thread_id=thread.id))
        ThreadStore(harness.home).writing(thread.id).close()


async def test_bad_settings_cost_no_subscription_and_leave_no_fork(harness, model):
    model.always("ok")
    async with drive(harness) as thread:
        await thread.turn("go")
        for kind in (requests.ThreadResume, requests.ThreadFork):
            with pytest.raises(TriodeError, match="nowhere"):
                await thread.call(kind(thread_id=thread.id, model_provider="nowhere"))
        assert (await thread.turn("again")).status == "completed"
    assert len(harness.transcripts()) == 1


async def test_a_transcript_that_is_deleted_as_it_is_opened_is_refused(harness, model, monkeypatch):
    model.always("ok")
    async with drive(harness) as thread:
        await thread.turn("go")
    monkeypatch.setattr(store, "lock", lambda _: harness.transcripts()[0].unlink())
    with pytest.raises(TriodeError, match="archived or deleted"):
        ThreadStore(harness.home).writing(thread.id)
