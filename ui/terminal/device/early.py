"""A plain composer that takes keys while the program loads, which is most of the start."""

import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from triode.ui.text import typable

if sys.platform != "win32":
    import termios
    import tty

STDIN, STDOUT = 0, 1
ROWS_ABOVE = 4  # Where the real first frame has the banner and a rule.


def has_terminal() -> bool:
    return os.isatty(STDIN) and os.isatty(STDOUT) and os.getenv("TERM") != "dumb"


class EarlyComposer(ExitStack):
    """Echoes and collects keys, in a thread, from its creation until its `with` block ends.

    It imports neither trio nor urwid. The first real frame paints over it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.typed = self.enter_context(_composing())  # `Screen` decodes these bytes as keys.


@contextmanager
def _composing() -> Iterator[bytearray]:
    typed = bytearray()
    if sys.platform == "win32":  # The console keeps the keys, and shows none.
        yield typed
        return
    termios.tcdrain(STDIN)  # In the background this stops the process, until it is resumed.
    with ExitStack() as undo:
        deferred = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, deferred)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        undo.callback(termios.tcsetattr, STDIN, termios.TCSANOW, termios.tcgetattr(STDIN))
        mode = termios.tcgetattr(STDIN)
        mode[tty.IFLAG] &= ~termios.ICRNL
        termios.tcsetattr(STDIN, termios.TCSANOW, mode)
        tty.setcbreak(STDIN, termios.TCSANOW)

        width = os.get_terminal_size(STDOUT).columns
        rule = f"\x1b[2m{'─' * width}\x1b[0m"
        _write("\r\x1b[2K" + "\n" * (ROWS_ABOVE - 1) + f"{rule}\r\n\n{rule}\r\x1b[A› ")
        undo.push(_return_to_top)

        stopped, stop = os.pipe()
        undo.callback(os.close, stopped)
        echo = threading.Thread(target=_echo, args=(typed, stopped, width))
        echo.start()
        undo.callback(echo.join)
        undo.callback(os.close, stop)
        yield typed


def _return_to_top(failure: object, *_: object) -> None:
    """Moves the cursor up to where the first frame starts, and erases the rows after a failure."""
    _write(f"\r\x1b[{ROWS_ABOVE}A" + ("\x1b[J" if failure else ""))


def _echo(typed: bytearray, stopped: int, width: int) -> None:
    with suppress(OSError):
        while stopped not in select.select([STDIN, stopped], [], [])[0]:
            if not (data := os.read(STDIN, 2**16)):
                return
            typed += data
            shown = ""
            for character in typed[-1000:].decode(errors="ignore"):
                shown = shown[:-1] if character == "\x7f" else shown + character
            # It must stay on its row, even if every character is wide.
            line = typable(shown).replace("\n", " ").replace("\t", " ")
            _write(f"\r\x1b[2K› {line[-max(width // 2 - 2, 1) :]}")


def _write(codes: str) -> None:
    os.write(STDOUT, codes.encode())
