"""Runs scripts in QuickJS, one after another, in a process of its own inside the sandbox.

It passes lines of JSON between its standard streams and prelude.js without reading them. A script
has no other way to reach anything. It is stopped by killing this process, since QuickJS cannot both
call Python and keep a time limit. The one argument is the folder that holds `_quickjs`.
"""

import os
import select
import sys
from collections import deque
from importlib import import_module

_MEMORY_BYTES = 256 * 2**20
_PAUSE_SECONDS = 0.02
_RUN = '["run"'


def _has_input(seconds: float | None) -> bool:
    if sys.platform == "win32":  # It cannot wait for a pipe with a time limit.
        import _winapi
        import msvcrt
        import time

        deadline = time.monotonic() + (seconds or 0)
        try:
            while seconds is not None and not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
        except BrokenPipeError:
            sys.exit()
        return True
    return bool(select.select([0], [], [], seconds)[0])


class _Input:
    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._unfinished: list[bytes] = []

    def line(self, seconds: float | None = None) -> str:
        """The next line, or nothing once the time has passed. At the input's end, it exits."""
        while not self._lines:
            if not _has_input(seconds):
                return ""
            if not (data := os.read(0, 2**16)):
                sys.exit()
            self._unfinished.append(data)
            if b"\n" in data:
                *lines, rest = b"".join(self._unfinished).split(b"\n")
                self._lines += lines
                self._unfinished = [rest]
        return self._lines.popleft().decode()


class _Script:
    """A fresh context, which is made ready before its script arrives."""

    def __init__(self, prelude: str) -> None:
        self._end = ""
        self._context = import_module("_quickjs").Context()
        self._context.set_memory_limit(_MEMORY_BYTES)
        self._context.add_callable("send", self._send)
        self._step = self._context.eval(prelude)

    def run(self, incoming: _Input) -> None:
        # A result can arrive after the script that called for it has ended.
        while not (line := incoming.line()).startswith(_RUN):
            pass
        try:
            while True:
                self._step(line)
                while not self._end and self._context.execute_pending_job():
                    pass
                milliseconds = self._step(None)
                if self._end:
                    break
                line = incoming.line(milliseconds / 1000)
        except Exception as error:
            import json

            # With no memory left, QuickJS cannot even make an error.
            said = str(error).partition("\n")[0]
            self._end = self._end or json.dumps(["end", f"The script ran out of memory ({said})."])
        _write(self._end)
        # Tidying up at once would take the processor from triode, just as it has work to do.
        _has_input(_PAUSE_SECONDS)
        del self._step, self._context  # They refer back to this object.

    def _send(self, line: str) -> None:
        """The end is held back until JavaScript has returned, so that it means an idle engine."""
        if self._end:
            return
        if line.startswith('["end"'):
            self._end = line
        else:
            _write(line)


def _write(line: str) -> None:
    sys.stdout.buffer.write(line.encode() + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    sys.path.append(sys.argv[1])
    with open(os.path.join(os.path.dirname(__file__), "prelude.js"), encoding="utf-8") as file:
        prelude = file.read()
    incoming = _Input()
    while True:
        _Script(prelude).run(incoming)


if __name__ == "__main__":
    main()
