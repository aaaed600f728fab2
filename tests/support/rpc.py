"""An app server as an outside program meets it: plain JSON, over each transport."""

import itertools
import json
import os
import select
import socket
import ssl
from collections import deque
from contextlib import contextmanager, suppress
from subprocess import PIPE
from urllib.parse import urlsplit

import trustme
import wsproto
from wsproto import events

from tests.support.waiting import PATIENCE

TRANSPORTS = ("stdio", "unix", "unix-lines", "ws", "wss")


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code, self.data = error["code"], error.get("data")


class LineLink:
    def __init__(self, read, write):
        self._read, self._write = read, write
        self._rest = b""

    def send(self, messages):
        self._write(b"".join(message + b"\n" for message in messages))

    def receive(self):
        if not (data := self._read()):
            raise EOFError
        *lines, self._rest = (self._rest + data).split(b"\n")
        return lines


class WebLink:
    def __init__(self, connected, headers=()):
        self._socket = connected
        self._protocol = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
        self._parts = []
        request = events.Request("localhost", "/any/path", extra_headers=list(headers))
        connected.sendall(self._protocol.send(request))
        while self._protocol.state.name == "CONNECTING":
            self.receive()

    def send(self, messages):
        frames = (self._protocol.send(events.TextMessage(m.decode())) for m in messages)
        self._socket.sendall(b"".join(frames))

    def receive(self):
        if not (data := self._socket.recv(2**16)):
            raise EOFError
        self._protocol.receive_data(data)
        messages = []
        for event in self._protocol.events():
            match event:
                case events.RejectConnection():
                    raise Refused({"code": event.status_code, "message": "no upgrade"})
                case events.CloseConnection() if not messages:
                    raise EOFError(event.code, event.reason)
                case events.TextMessage():
                    self._parts.append(event.data)
                    if event.message_finished:
                        messages.append("".join(self._parts))
                        self._parts = []
        return messages


class Rpc:
    """Keeps all that it is sent in `log`, and in `methods` what each of its ids asked for."""

    def __init__(self, link, close):
        self.link, self.close = link, close
        self.log, self.methods = [], {}
        self._ids = itertools.count(1)
        self._unread = deque()
        self._passed = 0

    def initialize(self, **params):
        self.call("initialize", clientInfo={"name": "test", "version": "1"}, **params)
        self.send({"method": "initialized"})
        return self

    def send(self, *messages):
        self.link.send([m if isinstance(m, bytes) else json.dumps(m).encode() for m in messages])

    def ask(self, method, **params):
        self.methods[id := next(self._ids)] = method
        self.send({"id": id, "method": method, "params": params})
        return id

    def read(self):
        while not self._unread:
            self._unread += self.link.receive()
        self.log.append(json.loads(self._unread.popleft()))
        return self.log[-1]

    def answer_to(self, id):
        later = iter(self.read, None)
        answers = (m for m in itertools.chain(list(self.log), later) if "method" not in m)
        answer = next(message for message in answers if message["id"] == id)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["result"]

    def call(self, method, **params):
        return self.answer_to(self.ask(method, **params))

    def next(self, method, where=lambda params: True):
        """The next such message after the last one that was waited for."""
        while True:
            message = self.log[self._passed] if self._passed < len(self.log) else self.read()
            self._passed += 1
            if message.get("method") == method and where(message["params"]):
                return message

    def seen(self, method):
        return [message["params"] for message in self.log if message.get("method") == method]

    def items(self, kind):
        return [e["item"] for e in self.seen("item/completed") if e["item"]["type"] == kind]

    def forget(self):
        self.log, self._passed = [], 0

    def thread(self, **params):
        return self.call("thread/start", **{"sandbox": "workspace-write", **params})["thread"]["id"]

    def start(self, thread, text="Go on.", **params):
        prompt = [{"type": "text", "text": text}]
        return self.call("turn/start", threadId=thread, input=prompt, **params)["turn"]["id"]

    def end(self):
        return self.next("turn/completed")["params"]["turn"]

    def turn(self, thread, text="Go on.", **params):
        self.start(thread, text, **params)
        return self.end()


def over_stdio(process):
    def read():
        assert select.select([process.stdout], [], [], PATIENCE)[0], "the server is silent"
        return os.read(process.stdout.fileno(), 2**16)

    def write(data):
        with suppress(BrokenPipeError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:
            pipe.write(data)

    return Rpc(LineLink(read, write), process.stdin.close)


class Server:
    def __init__(self, harness, transport, *arguments, host="127.0.0.1"):
        self.transport = transport
        self.authority = harness.folder / "authority.pem"
        self._clients = []
        listen = {"stdio": "stdio://", "ws": f"ws://{host}:0", "wss": f"wss://{host}:0"}
        if transport == "wss":
            authority, both = trustme.CA(), harness.folder / "server.pem"
            authority.cert_pem.write_to_path(self.authority)
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
            arguments += ("--tls-cert", both, "--tls-key", both)
        address = listen.get(transport, f"unix://{harness.folder}/s")
        self.process = harness.start(
            "app-server", "--listen", address, *arguments, stdin=PIPE, encoding=None, bufsize=0
        )
        if transport != "stdio":
            words = self.process.stderr.readline().decode().split()
            assert words[:2] == ["Listening", "on"], words
            self.url, self.token_file = words[2].replace(host, "127.0.0.1"), words[-1]

    @property
    def token(self):
        with open(self.token_file) as file:
            return file.read().strip()

    def socket(self):
        url = urlsplit(self.url)
        connected = socket.socket(socket.AF_UNIX if url.scheme == "unix" else socket.AF_INET)
        connected.settimeout(PATIENCE)
        connected.connect(url.path or (url.hostname, url.port))
        if url.scheme == "wss":
            context = ssl.create_default_context(cafile=self.authority)
            connected = context.wrap_socket(connected, server_hostname=url.hostname)
        self._clients.append(connected)
        return connected

    def connect(self, headers=None):
        if self.transport == "stdio":
            return over_stdio(self.process)
        connected = self.socket()
        if self.transport == "unix-lines":
            return Rpc(LineLink(lambda: connected.recv(2**16), connected.sendall), connected.close)
        if headers is None and self.transport != "unix":
            headers = {"Authorization": f"Bearer {self.token}"}
        return Rpc(WebLink(connected, (headers or {}).items()), connected.close)

    def client(self, **params):
        return self.connect().initialize(**params)

    def stop(self):
        for connected in self._clients:
            connected.close()
        with self.process:
            self.process.terminate()
            try:
                return self.process.wait(PATIENCE)
            finally:
                self.process.kill()


@contextmanager
def serving(harness, transport, *arguments, exit_code=0, **options):
    server = Server(harness, transport, *arguments, **options)
    try:
        yield server
    finally:
        ended = server.stop()
    assert ended == exit_code
