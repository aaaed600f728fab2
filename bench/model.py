"""The scripted model: a Responses server in its own process that notes when requests arrive.

It parses only as much HTTP as the agents send, because its own time is part of every step.
"""

import re
import resource
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import msgspec
import trio
from msgspec import Struct

from bench import system
from bench.script import Reply, summary
from bench.workload import WorkNotDone, check

CHECKOUT = Path(__file__).parents[1]
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
CONVERSATION = re.compile(rb'"prompt_cache_key": ?"([^"]+)"')
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
ASKS_FOR_SUMMARY = b'"tool_choice":"none"'
LAST_CHUNK = b"0\r\n\r\n"
RELAY_POLL_SECONDS = 0.1


class Conversation(Struct):
    """Times are `time.monotonic`, which all processes share."""

    arrivals: list[float] = []
    ends: list[float] = []
    first_request_bytes: int = 0
    last_request: bytes = b""
    summaries: int = 0
    writes: int = 0

    @property
    def steps(self) -> list[float]:
        """Seconds from the end of each response to the next request."""
        return [arrival - end for end, arrival in zip(self.ends, self.arrivals[1:], strict=False)]

    @property
    def outputs(self) -> dict[str, str]:
        """The tools' results by call id, as the model last saw them."""
        return tool_outputs(self.last_request)


def tool_outputs(request: bytes) -> dict[str, str]:
    items = msgspec.json.decode(request)["input"]
    return {item["call_id"]: str(item["output"]) for item in items if "output" in item}


class Model:
    """The harness's handle on the server."""

    def __init__(self, pid: int, port: int) -> None:
        self.pid = pid
        self.url = f"http://127.0.0.1:{port}"
        self._client = httpx.Client(base_url=self.url, trust_env=False, timeout=None)

    def play(self, replies: list[Reply]) -> None:
        """Forgets earlier conversations. Each new one gets these replies, in order."""
        self._ask("PUT", "/script", msgspec.msgpack.encode(replies))

    def relay(self) -> None:
        """Until the next `play`, each request waits for `next_request` and `answer`."""
        self._ask("PUT", "/relay")

    def next_request(self) -> bytes:
        """Its body, or nothing if none comes soon."""
        return self._ask("GET", "/request")

    def answer(self, reply: Reply) -> None:
        self._ask("PUT", "/reply", b"".join(write.data for write in reply))

    def conversations(self) -> list[Conversation]:
        return msgspec.msgpack.decode(self._ask("GET", "/log"), type=list[Conversation])

    def only_conversation(self) -> Conversation:
        conversations = self.conversations()
        check(len(conversations) == 1, f"the model saw {len(conversations)} threads")
        return conversations[0]

    def _ask(self, method: str, path: str, body: bytes = b"") -> bytes:
        try:
            return self._client.request(method, path, content=body).raise_for_status().content
        except httpx.HTTPError as error:
            raise WorkNotDone(f"the scripted model does not answer: {error}") from None


@contextmanager
def start_model() -> Iterator[Model]:
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        argv = [sys.executable, "-m", "bench.model"]
        process = subprocess.Popen(argv, stdin=listener.fileno(), cwd=CHECKOUT)
        # Our copy closes here, or a request to a dead model would wait for ever.
        model = Model(process.pid, listener.getsockname()[1])
    with process:
        try:
            yield model
        finally:
            process.kill()


class Relay:
    """Hands requests to the harness, for replies that depend on them."""

    def __init__(self) -> None:
        self._arrived, self._waiting = trio.open_memory_channel[tuple[trio.SocketStream, bytes]](0)

    async def hold(self, stream: trio.SocketStream, body: bytes) -> None:
        await stream.send_all(STREAM_HEAD)
        await self._arrived.send((stream, body))

    async def next_request(self) -> bytes:
        with trio.move_on_after(RELAY_POLL_SECONDS):
            self._stream, body = await self._waiting.receive()
            return body
        return b""

    async def answer(self, chunks: bytes) -> None:
        await self._stream.send_all(chunks + LAST_CHUNK)


class Server:
    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._relay: Relay | None = None
        self._conversations: defaultdict[bytes, Conversation] = defaultdict(Conversation)

    async def serve(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError, EOFError):
            while True:
                await self._answer(stream, *await _read_request(stream))

    async def _answer(self, stream: trio.SocketStream, line: bytes, body: bytes) -> None:
        if line.startswith(b"POST /responses "):
            await (self._relay.hold if self._relay else self._sample)(stream, body)
        elif line.startswith(b"PUT /script "):
            self._replies = msgspec.msgpack.decode(body, type=list[Reply])
            self._relay = None
            self._conversations.clear()
            await _respond(stream, b"200 OK")
        elif line.startswith(b"PUT /relay "):
            self._relay = Relay()
            await _respond(stream, b"200 OK")
        elif line.startswith(b"GET /request ") and self._relay:
            await _respond(stream, b"200 OK", await self._relay.next_request())
        elif line.startswith(b"PUT /reply ") and self._relay:
            await self._relay.answer(body)
            await _respond(stream, b"200 OK")
        elif line.startswith(b"GET /log "):
            log = msgspec.msgpack.encode(list(self._conversations.values()))
            await _respond(stream, b"200 OK", log)
        else:
            await _respond(stream, b"404 Not Found")

    async def _sample(self, stream: trio.SocketStream, body: bytes) -> None:
        arrival = time.monotonic()
        key = CONVERSATION.search(body)
        conversation = self._conversations[key[1] if key else b""]
        if ASKS_FOR_SUMMARY in body:
            conversation.summaries += 1
            await stream.send_all(b"".join([STREAM_HEAD, *(w.data for w in summary()), LAST_CHUNK]))
            return
        position = len(conversation.arrivals)
        conversation.arrivals.append(arrival)
        conversation.first_request_bytes = conversation.first_request_bytes or len(body)
        conversation.last_request = body
        if position >= len(self._replies):
            await _respond(stream, b"400 Bad Request", b"The script has no more replies.")
            return
        *earlier, last = self._replies[position]
        await stream.send_all(STREAM_HEAD)
        for write in earlier:
            await trio.sleep(write.pause)
            await stream.send_all(write.data)
            conversation.writes += 1
        await trio.sleep(last.pause)
        conversation.ends.append(time.monotonic())
        await stream.send_all(last.data + LAST_CHUNK)


async def _read_request(stream: trio.SocketStream) -> tuple[bytes, bytes]:
    data = bytearray()
    while (head_end := data.find(b"\r\n\r\n")) < 0:
        data += await _receive(stream)
    length = CONTENT_LENGTH.search(data, 0, head_end)
    body_start = head_end + 4
    total = body_start + (int(length[1]) if length else 0)
    while len(data) < total:
        data += await _receive(stream)
    return bytes(data[:head_end]), bytes(data[body_start:])


async def _receive(stream: trio.SocketStream) -> bytes:
    if data := await stream.receive_some(2**18):
        return data
    raise EOFError


async def _respond(stream: trio.SocketStream, status: bytes, body: bytes = b"") -> None:
    await stream.send_all(
        b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
    )


async def main() -> None:
    system.die_with_parent()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = trio.SocketListener(trio.socket.socket(fileno=sys.stdin.fileno()))
    await trio.serve_listeners(Server().serve, [listener])


if __name__ == "__main__":
    trio.run(main)
