"""The promises that Linux and macOS share, tried on the back end that this machine has."""

import os
import sys

from tests.actors.sandbox import test_guarantees as table
from tests.support.requirements import need
from tests.support.sandbox import processes_of, read_until
from triode.actors.sandbox import describe_backend

ONLY_ON_LINUX = {
    *("write /tmp", "own unix socket", "own abstract socket", "own loopback server"),
    *("set an attribute outside", "trace", "host abstract socket", "host TCP"),
    *("read another's variables", "list a credential folder", "signal another process"),
}
IN_TEMP = "os.environ['TMPDIR'] + '/own.sock'"
WORKS = {
    **{row: script for row, script in table.WORKS.items() if row not in ONLY_ON_LINUX},
    "own unix socket": table.serve_and_call("AF_UNIX", IN_TEMP),
    "a temp folder by prefix": "d=$(mktemp -d -t probeXXXXXX) && echo > $d/f",
    "a hard link in the workspace": "echo > one && ln one two",
    "a process pool": table.python(
        "import concurrent.futures as f; assert f.ProcessPoolExecutor(1).submit(abs, -1).result()"
    ),
}
BLOCKED = {
    **{row: script for row, script in table.BLOCKED.items() if row not in ONLY_ON_LINUX},
    "host TCP": "curl -fsS --noproxy '*' $UNLISTED",
    "read another's variables": table.python(
        "import psutil; assert psutil.Process(int(os.environ['NEIGHBOUR'])).environ()['A']", ""
    ),
}
if sys.platform == "darwin":
    WORKS["Apple's git"] = '[ -z "$(/usr/bin/git --version 2>&1 > /dev/null)" ]'
    BLOCKED |= {
        "set an attribute outside": "/usr/bin/xattr -w name value ../out/file",
        "list a credential folder": "ls ~/.ssh",
        "signal another process": "kill -0 $NEIGHBOUR",
    }
SERVER = (
    "import http.server as h; a = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler); "
    "print(a.server_port, 'up'); a.serve_forever()"
)


def session_on(host):
    return host.session(
        sandbox={"deny_read": ["../out/private"]},
        sandbox_workspace_write={"writable_roots": [str(host.root / "added")]},
        network={"allow": [f"localhost:{host.env['ALLOWED'].rpartition(':')[2]}"]},
    )


async def test_the_promises_hold_on_this_machine():
    need("node", "cc", "curl", "git")
    with table.staged_host() as host:
        os.remove(host.work / ".agents/large")
        assert "no: " not in (report := await describe_backend(host.settings())), report
        before, failures = table.state_of(host), []
        async with session_on(host) as session:
            for row, script in (WORKS | BLOCKED).items():
                result = await session.run(script)
                if (result.status == 0) != (row in WORKS) or result.status == 127:
                    failures.append(f"{row}: {result}")
            job = await session.spawn(table.python(SERVER, "-u"))
            port = (await read_until(job, "up")).split()[0]
            assert (await session.run(f"curl -fsS localhost:{port}/tracked")).output == "two\n"
            assert (await session.run("sleep 300 & (sleep 300 &)")).status == 0
        assert failures == []
        assert table.state_of(host) == before and processes_of(host) == []
