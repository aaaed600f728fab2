"""An MCP server over HTTP that wants an OAuth token, and the authorization server that gives it."""

import base64
import hashlib
import json
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.support.web import LocalServer, QuietHandler


class GuardedServer(LocalServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url = f"{self.origin}/mcp"
        self.token = "token-0"  # The only one that it takes.
        self.session = "first"
        self.client_secret = None
        self.refreshes = True
        self.authorization = {}
        self.grants, self.calls = [], []


class _Handler(QuietHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        if "oauth-protected-resource" in url.path:
            self.answer(200, {"resource": server.url, "authorization_servers": [server.origin]})
        elif "oauth-authorization-server" in url.path:
            paths = ("authorization", "token", "registration")
            endpoints = {f"{path}_endpoint": f"{server.origin}/{path}" for path in paths}
            able = {
                "code_challenge_methods_supported": ["S256"],
                "response_types_supported": ["code"],
                "client_id_metadata_document_supported": True,
            }
            self.answer(200, {"issuer": server.origin, **endpoints, **able})
        elif url.path == "/authorization":
            asked = server.authorization = dict(parse_qsl(url.query))
            back = urlencode({"code": "the-code", "state": asked["state"]})
            self.answer(302, Location=f"{asked['redirect_uri']}?{back}")
        else:
            self.answer(405)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        secret = self.server.client_secret
        if self.path == "/registration":
            self.answer(201, json.loads(body) | {"client_id": "registered-just-now"})
        elif self.path == "/token" and dict(parse_qsl(body)).get("client_secret") != secret:
            self.answer(401, {"error": "invalid_client"})
        elif self.path == "/token" and "refresh_token" in body and not self.server.refreshes:
            self.answer(400, {"error": "invalid_grant"})
        elif self.path == "/token":
            self.issue(dict(parse_qsl(body)))
        elif self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.answer(401, **{"WWW-Authenticate": "Bearer"})
        elif self.headers.get("Mcp-Session-Id", self.server.session) != self.server.session:
            self.answer(404)
        else:
            self.serve(json.loads(body))

    def issue(self, form):
        if form["grant_type"] == "authorization_code":
            proof = base64.urlsafe_b64encode(
                hashlib.sha256(form["code_verifier"].encode()).digest()
            )
            assert proof.decode().rstrip("=") == self.server.authorization["code_challenge"]
        self.server.grants.append(form["grant_type"])
        token = self.server.token = f"token-{len(self.server.grants)}"
        self.answer(200, {"access_token": token, "token_type": "Bearer", "refresh_token": "again"})

    def serve(self, message):
        self.server.calls += [self.headers] * (message["method"] == "tools/call")
        tool = {
            "name": "whoami",
            "inputSchema": {"type": "object"},
            "annotations": {"readOnlyHint": True},
        }
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "guarded", "version": "1"},
            },
            "tools/list": {"tools": [tool]},
            "tools/call": {"content": [{"type": "text", "text": "you are you"}]},
        }.get(message["method"])
        reply = result and {"jsonrpc": "2.0", "id": message["id"], "result": result}
        self.answer(200 if result else 202, reply, **{"Mcp-Session-Id": self.server.session})

    def answer(self, status, body=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")
