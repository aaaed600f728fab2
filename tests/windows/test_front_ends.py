"""The daemon, the app and the terminal on Windows, through the installed command."""

import os
import re
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import trio
from pygments.lexer import RegexLexer
from pygments.token import Keyword, Text
from trio_websocket import open_websocket_url

from tests.support.harness import TRIODE
from tests.support.model.calls import patch
from tests.support.rpc import LineLink, Rpc
from tests.support.waiting import PATIENCE
from triode.actors.windows.pipes import child_pipe
from triode.actors.windows.processes import Child
from triode.ui import syntax

# Under Wine, a program in a pseudo console has to open that by name.
IN_CONSOLE = """
import os, subprocess, sys
keys, screen = os.open("CONIN$", os.O_RDWR), os.open("CONOUT$", os.O_RDWR)
sys.exit(subprocess.call(sys.argv[1:], stdin=keys, stdout=screen, stderr=screen))
"""


def test_the_app_server_speaks_on_stdio(harness, model):
    model.script("Héllo.")
    with harness.start("app-server", stdin=subprocess.PIPE, encoding=None, bufsize=0) as server:
        link = LineLink(lambda: server.stdout.read(2**16), server.stdin.write)
        rpc = Rpc(link, server.stdin.close).initialize()
        rpc.turn(rpc.thread())
        rpc.close()
    assert rpc.items("agentMessage")[0]["text"] == "Héllo." and server.returncode == 0


async def test_the_app_shows_a_thread_that_the_daemon_ran(harness, model):
    model.script("Done.")
    with harness.start("app", "--no-open") as app:
        try:
            address = urlsplit(app.stdout.readline().strip())
            assert harness.exec("Count the sheep").stdout.strip() == "Done."
            assert "Loaded threads" in harness.run("daemon", "status").stdout
            async with open_websocket_url(
                f"ws://{address.netloc}/socket",
                subprotocols=["triode", address.fragment.removeprefix("token=")],
                extra_headers=[(b"origin", f"http://{address.netloc}".encode())],
            ) as page:
                with trio.fail_after(PATIENCE):
                    while b"Count the sheep" not in await page.get_message():
                        pass
        finally:
            app.kill()
            stopped = harness.run("daemon", "stop").stdout
    assert "The daemon has stopped." in stopped


async def test_a_turn_is_typed_into_the_terminal(harness, model):
    model.script(patch("*** Add File: a.py\n+x"), "```python\nx = 1\n```\nFinished.")
    (output, their_output), (keys, their_keys) = child_pipe(True), child_pipe(False)
    argv = [sys.executable, "-c", IN_CONSOLE, TRIODE, "--trust"]
    shown = bytearray()

    def text():
        """Wine's console does not act on escape codes. It passes them on, in rows."""
        return re.sub(r"\r\n|\x1b\[\?25[hl]", "", shown.decode(errors="replace"))

    async def sees(word):
        with trio.move_on_after(PATIENCE):
            while word not in text() and (data := await output.receive_some()):
                shown.extend(data)
        assert word in text()

    with closing(
        Child(argv, harness.env, harness.work, [their_keys, their_output], tty=True)
    ) as child:
        os.close(their_output)
        os.close(their_keys)
        await sees("scripted")
        await keys.send_all("héllo".encode())
        await sees("héllo")
        await keys.send_all(b"\r")
        await sees("Finished.")
        await keys.send_all(b"\x04")
        await sees("again")
        await keys.send_all(b"\x04")
        await sees("resume")
        with trio.fail_after(PATIENCE):
            await trio.lowlevel.WaitForSingleObject(int(child.handle))
        assert child.status == 0
    assert model.requests[0].texts("user")[-1] == "héllo"
    assert (harness.work / "a.py").read_bytes() == b"x\n"


def test_code_is_coloured_and_an_endless_lexer_is_given_up(monkeypatch):
    class Endless(RegexLexer):
        name = "Endless"
        tokens = {"root": [(r"(a+)+b", Keyword)]}

    assert syntax.tokens_of("pass", "python")[0] == (Keyword, "pass")
    monkeypatch.setattr(syntax, "_lexer", lambda language: Endless())
    assert syntax.tokens_of("a" * 99, "python") == [(Text, "a" * 99 + "\n")]


def test_the_python_api_runs_a_turn(harness, model):
    model.script("Done.")
    program = [sys.executable, "-c", "import triode; print(triode.run('Go').answer)"]
    assert subprocess.check_output(program, cwd=harness.work, env=harness.env).strip() == b"Done."
