"""An MCP server that logs what it receives and misbehaves on request: `mcp_stub.py LOG QUIRK...`"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

LOG, QUIRKS = Path(sys.argv[1]), sys.argv[2:]
READS = {"readOnlyHint": True}
TOOLS = {
    **dict.fromkeys(("reply", "wait", "die", "env", "ask", "grow"), READS),
    "erase": {},
    "add-note": {"destructiveHint": False, "openWorldHint": False},
}
SLOPPY = [
    {"name": "empty", "inputSchema": {}, "annotations": READS, "outputSchema": {"type": "array"}},
    {"name": "bare", "description": None, "annotations": {"readOnlyHint": "yes"}},
    {"name": "old", "inputSchema": {"type": "object", "properties": [], "required": True}},
    {"name": "text", "inputSchema": {"type": "string"}},
]
asking = []


def log(entry):
    with LOG.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def send(**message):
    if "modern" in QUIRKS and "result" in message:
        message["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    line = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False)
    sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def call(request_id, name, arguments):
    match name:
        case "reply" if "flood" in arguments:
            send(id=request_id, result=text("x" * arguments["flood"] + "THE END"))
        case "reply" if "half_an_emoji" in arguments:
            send(id=request_id, result=text("cut \ud83d"))
        case "reply":
            send(id=request_id, **arguments)
        case "die":
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(7)
        case "env":
            send(id=request_id, result=text(json.dumps([os.getpid(), dict(os.environ)])))
        case "ask":
            asking.append(request_id)
            send(id="question", method="elicitation/create", params=arguments)
        case "grow":
            TOOLS["grown"] = READS
            send(method="notifications/tools/list_changed")
            send(id=request_id, result=text("grew"))
        case _ if name != "wait":
            send(id=request_id, result=text(f"did {name}"))


def tools(cursor):
    """One tool to a page."""
    name, *rest = cursor.split() if cursor else random.sample(list(TOOLS), len(TOOLS))
    tool = {"name": name, "inputSchema": {"type": "object"}, "annotations": TOOLS[name]}
    return {"tools": [tool], **({"nextCursor": " ".join(rest)} if rest else {})}


def handle(message):
    request_id, params = message.get("id"), message.get("params") or {}
    match message.get("method"):
        case "initialize" if "modern" in QUIRKS:
            send(id=request_id, error={"code": -32601, "message": "no such method"})
        case "server/discover":
            able = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
            send(id=request_id, result=able)
        case "initialize":
            while "slow" in QUIRKS and not LOG.with_suffix(".go").exists():
                time.sleep(0.01)
            about = {"serverInfo": {"name": "stub", "version": "1"}, "capabilities": {"tools": {}}}
            send(id=request_id, result={"protocolVersion": params["protocolVersion"], **about})
        case "tools/list" if "sloppy" in QUIRKS:
            send(id=request_id, result={"tools": SLOPPY})
        case "tools/list" if "mute" not in QUIRKS:
            send(id=request_id, result=tools(params.get("cursor")))
        case "tools/call":
            call(request_id, params["name"], params.get("arguments", {}))
        case "notifications/cancelled":
            send(id=params["requestId"], result=text("too late"))
        case None if asking:
            send(id=asking.pop(), result=text(json.dumps(message.get("result"))))


log({"method": "start"})
print("A banner that is not JSON\n{}", flush=True)
if "broken" in QUIRKS:
    sys.exit("the database is missing")
if "stubborn" in QUIRKS:
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
for line in sys.stdin.buffer:
    log(message := json.loads(line))
    handle(message)
if "stubborn" in QUIRKS:
    time.sleep(600)
