import socket

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rpc import WebLink
from triode.actors.server.websocket import accept_websocket
from triode.actors.system.streams import Lines
from triode.pipeline.protocol import jsonrpc


async def lines_in(data, chunk, **options):
    sending, receiving = trio.testing.memory_stream_one_way_pair()
    await sending.send_all(data)
    await sending.aclose()
    whole = receiving.receive_some
    receiving.receive_some = lambda: whole(chunk)
    lines, found = Lines(receiving, sending, **options), []
    while messages := await lines.receive():
        found += messages
    return found


@given(st.lists(st.sampled_from([b"{}", b"x", b"\n", b"\r\n", b" "])), st.integers(1, 9))
async def test_lines_are_the_same_however_they_are_cut(pieces, chunk):
    data = b"".join(pieces)
    assert await lines_in(data, chunk) == [line for line in data.split(b"\n") if line.strip()]


async def test_of_an_endless_line_only_enough_to_refuse_it_is_kept():
    long, after = await lines_in(b"x" * 100_000 + b"\nnext", 100, max_bytes=1000)
    assert 1000 < len(long) <= 1100
    assert after == b"next"


async def test_a_frame_past_the_limit_closes_the_connection_with_the_reason(monkeypatch, nursery):
    monkeypatch.setattr(jsonrpc, "MAX_MESSAGE_BYTES", 1000)
    ours, theirs = socket.socketpair()

    async def serve():
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(theirs))
        async with stream, accept_websocket(stream, trio.current_time() + 60) as frames:
            assert await frames.receive() == []

    def flood():
        link = WebLink(ours)
        link.send([b"x" * 2**21])
        link.receive()

    nursery.start_soon(serve)
    with ours, pytest.raises(EOFError, match=r"1009.*1000 bytes"):
        await trio.to_thread.run_sync(flood)
