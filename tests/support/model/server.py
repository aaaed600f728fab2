"""The scripted model's server. It runs in threads, so sync and trio tests can both use it."""

import contextlib
import json
import re
import socket
import threading
from collections import deque

import trio

from tests.support.model import parts
from tests.support.model.formatters import FORMATTERS
from tests.support.model.seen import SeenRequest
from tests.support.model.senders import HttpSender, WebSocketSender
from tests.support.waiting import PATIENCE
from tests.support.web import LocalServer, QuietHandler

_WIRES = {"responses": "responses", "completions": "chat", "messages": "anthropic"}
_WIRES["streamRawPredict"] = "anthropic"
_POLL = 0.01


class ScriptedModel:
    """Answers each request with the next reply of its script, unless a provider would refuse it.

    A reply is a part, a list of parts, a string to say, or a function from the request to one.
    """

    def __init__(self, *replies, max_request_bytes=None, tls=None):
        self.requests = []
        # Why each refused request was refused. These use up no reply.
        self.rejections = []
        self.max_request_bytes = max_request_bytes
        # What GET answers, by path.
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}}
        self.warm_ups = []
        self.connections = []
        # An HTTP status with which to refuse WebSocket upgrades.
        self.upgrade_refusal = None
        self._replies = deque(replies)
        self._default = None
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._server = _Server(self, tls)
        self.port = self._server.port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        self._server.__enter__()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.__exit__()
        self.drop_connections()

    def script(self, *replies):
        """Adds replies, one for each request."""
        self._replies.extend(replies)

    def always(self, reply):
        """Sets the reply for when the script is used up."""
        self._default = reply

    def config(self, wire="responses", model="scripted", **provider):
        """The text of a config.toml that uses this model. It ends in the provider's table."""
        provider = {"name": "Scripted", "base_url": self.url, "wire_api": wire, **provider}
        lines = [f'model = "{model}"', 'model_provider = "scripted"', "[model_providers.scripted]"]
        return "\n".join([*lines, *(f"{k} = {json.dumps(v)}" for k, v in provider.items()), ""])

    def wait_for_requests(self, count, timeout=PATIENCE):
        with self._changed:
            arrived = self._changed.wait_for(lambda: len(self.requests) >= count, timeout)
        assert arrived, f"{len(self.requests)} of {count} requests came; {self.rejections=}"
        return self.requests[count - 1]

    async def requests_arrive(self, count, timeout=PATIENCE):
        wait = self.wait_for_requests
        return await trio.to_thread.run_sync(wait, count, timeout, abandon_on_cancel=True)

    def drop_connections(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _reply_to(self, request):
        with self._changed:
            reply = self._refusal(request)
            if reply is None:
                reply = self._replies.popleft() if self._replies else self._default
            self.requests.append(request)
            self._changed.notify_all()
        reply = reply(request) if callable(reply) else reply
        reply = reply if isinstance(reply, list | tuple) else [reply]
        return [parts.say(part) if isinstance(part, str) else part for part in reply]

    def _refusal(self, request):
        size = len(request.raw) + (len(json.dumps(request.earlier)) if request.earlier else 0)
        code, message = "invalid_request_error", request.objection()
        if self.max_request_bytes and size > self.max_request_bytes:
            code, message = "context_length_exceeded", "The input exceeds the context window."
        elif not message and not self._replies and self._default is None:
            message = "the script has no more replies"
        if not message:
            return None
        self.rejections.append(message)
        return parts.HttpError(400, message, code)

    def _play(self, reply, formatter, sender):
        script = deque(reply)
        while script and _holds_back_headers(script[0]):
            self._act(script.popleft(), sender)
        if script and isinstance(script[0], parts.HttpError):
            return sender.refuse(script[0])
        sender.begin({p.name: p.value for p in script if isinstance(p, parts.Header)})
        sender.send(formatter.start())
        for part in script:
            if not self._act(part, sender):
                sender.send(formatter.part(part))
            if isinstance(part, parts.StreamError):
                return sender.end()
        if not any(isinstance(part, parts.Raw) for part in list(script)[-1:]):
            sender.send(formatter.end())
        return sender.end()

    def _act(self, part, sender):
        """Carries out a part that is not content. Returns whether it was one."""
        match part:
            case parts.Delay():
                self._closed.wait(part.seconds)
            case parts.Gate():
                part.reached.set()
                while not part.opened.wait(_POLL) and not self._closed.is_set():
                    pass
            case parts.Stall():
                while not self._closed.wait(_POLL if part.heartbeat else None):
                    sender.heartbeat()
                raise ConnectionAbortedError
            case parts.Cut():
                raise ConnectionAbortedError
            case parts.Bytewise():
                sender.bytewise = True
            case parts.Raw():
                sender.send(part.events)
            case _:
                return isinstance(part, parts.Header)
        return True


def _holds_back_headers(part):
    return isinstance(part, parts.Delay | parts.Gate | parts.Cut) or part == parts.Stall()


class _Server(LocalServer):
    request_queue_size = 1024

    def __init__(self, model, tls):
        super().__init__(_Handler)
        self.model = model
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)


class _Handler(QuietHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.model = self.server.model
        self.model.connections.append(self.connection)
        with contextlib.suppress(OSError):
            super().handle()

    def _seen(self, wire, raw, **more):
        headers = {name.lower(): value for name, value in self.headers.items()}
        return SeenRequest(wire, self.path, headers, raw, json.loads(raw), **more)

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        wire = _WIRES.get(re.split("[/:]", self.path.partition("?")[0])[-1])
        if wire is None:
            return self.do_GET()
        request = self._seen(wire, raw)
        reply = self.model._reply_to(request)
        return self.model._play(reply, FORMATTERS[wire](request.tools), HttpSender(self))

    def do_GET(self):
        if "Upgrade" in self.headers and self.model.upgrade_refusal:
            HttpSender(self).refuse(parts.HttpError(self.model.upgrade_refusal))
        elif "Upgrade" in self.headers:
            self.close_connection = True
            self._converse(WebSocketSender(self))
        elif (page := self.model.pages.get(self.path.partition("?")[0])) is not None:
            HttpSender(self).whole(200, json.dumps(page).encode())
        else:
            HttpSender(self).refuse(parts.HttpError(404, "no such page"))

    def _converse(self, sender):
        known = {None: []}
        for raw in sender.messages():
            request = self._seen("responses", raw, websocket=True)
            request.earlier = known.get(request.body.get("previous_response_id"))
            if request.earlier is None:
                sender.refuse(parts.HttpError(400, "Unknown id.", "previous_response_not_found"))
                continue
            formatter = FORMATTERS["responses"](request.tools)
            if request.body.get("generate") is False:
                self.model.warm_ups.append(request)
                self.model._play([], formatter, sender)
            else:
                self.model._play(self.model._reply_to(request), formatter, sender)
            known = {
                None: [],
                formatter.id: request.earlier + request.body["input"] + formatter.output,
            }
