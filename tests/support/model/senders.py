"""The two ways a scripted reply leaves: as an HTTP response, or as WebSocket frames."""

import json

from wsproto import ConnectionType, WSConnection, events

from tests.support.model.formatters import as_json, as_sse


def _error_body(error):
    code = error.code or "error"
    return {"type": "error", "error": {"type": code, "code": code, "message": error.message}}


class HttpSender:
    def __init__(self, handler):
        self.handler = handler
        self.bytewise = False

    def whole(self, status, body, headers=None):
        self._head(status, {"Content-Type": "application/json", **(headers or {})}, len(body))
        self.handler.wfile.write(body)

    def refuse(self, error):
        body = json.dumps(_error_body(error)).encode() if error.body is None else error.body
        self.whole(error.status, body, error.headers)

    def begin(self, headers):
        self._head(200, {"Content-Type": "text/event-stream", **headers})

    def _head(self, status, headers, length=None):
        framing = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
        self.handler.send_response(status)
        for name, value in (headers | framing).items():
            self.handler.send_header(name, str(value))
        self.handler.end_headers()

    def send(self, stream_events):
        data = b"".join(map(as_sse, stream_events))
        for piece in [bytes([byte]) for byte in data] if self.bytewise else filter(None, [data]):
            self.handler.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))

    def heartbeat(self):
        self.send([b": keep-alive\n\n"])

    def end(self):
        self.handler.wfile.write(b"0\r\n\r\n")


class WebSocketSender:
    def __init__(self, handler):
        self.handler = handler
        self.bytewise = False
        self.protocol = WSConnection(ConnectionType.SERVER)
        headers = [(name.lower().encode(), v.encode()) for name, v in handler.headers.items()]
        self.protocol.initiate_upgrade_connection(headers, handler.path)
        list(self.protocol.events())
        self._write(events.AcceptConnection())

    def messages(self):
        text = ""
        while data := self.handler.rfile.read1():
            self.protocol.receive_data(data)
            for event in self.protocol.events():
                if isinstance(event, events.CloseConnection):
                    self._write(event.response())
                    return
                if isinstance(event, events.TextMessage):
                    text += event.data
                    if event.message_finished:
                        yield text.encode()
                        text = ""

    def _write(self, event):
        data = self.protocol.send(event)
        for piece in [bytes([byte]) for byte in data] if self.bytewise else [data]:
            self.handler.wfile.write(piece)

    def refuse(self, error):
        self.send([_error_body(error) | {"status": error.status, "headers": error.headers}])

    def begin(self, headers):
        if headers:
            self.send([{"type": "response.metadata", "headers": headers}])

    def send(self, stream_events):
        for event in stream_events:
            data = event if isinstance(event, bytes) else as_json(event)
            self._write(events.TextMessage(data.decode()))

    def heartbeat(self):
        self.send([{"type": "keepalive"}])

    def end(self):
        self.bytewise = False
