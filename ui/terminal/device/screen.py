"""Takes over the user's terminal, paints on it, and restores it.

Theory of operation
-------------------
triode paints inline, below the shell's earlier output. The screen has two parts:

    scrollback   Final rows. Each is written once and then belongs to the terminal, whose own
                 scrolling, search and selection work on it. It can never be changed.
    live area    The rows below: running items, dialogs, the composer and the footer. The view
                 keeps it shorter than the screen, because the cursor cannot go above the top.

`Painter` remembers the live rows and where it left the cursor, and moves only relative to that
place, so it never has to ask the terminal for a position. To print final rows it erases the live
area, writes them, and writes the live area again below. Otherwise it rewrites only the rows that
differ. The pager uses a second `Painter` on the alternate screen.

A resize is the hard case. Some terminals wrap their rows again, which changes how far above the
cursor the live area starts, and others do not. Where we cannot tell, we erase too little: a stale
row is better than lost output.

urwid supplies terminal modes, key names, colours, text layout and the line editor, but we do not
use its main loop. On a resize its inline drawing scrolls the old frame into the scrollback, where
the rows stay as copies. Its trio loop also redraws after any task wakes, which slows the agent
that shares this process, and it delivers a paste one key at a time.
"""

import io
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import trio
import urwid
from urwid.display import attr_spec_to_sgr, raw

from triode.ui.chat.notes import Row
from triode.ui.terminal.device.early import STDIN, STDOUT
from triode.ui.terminal.device.keys import Key, KeyDecoder
from triode.ui.terminal.render.rows import CARET, last_written, width_of

if sys.platform == "win32":
    from triode.ui.terminal.device import on_windows

    _receive = on_windows.receive
else:
    import termios
    import tty

    _receive = os.read

ERASE_ROW = "\x1b[2K"
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
# It erases from the second column, because tmux saves a copy of a screen erased from its corner.
ERASE_DOWN = f"\r{ERASE_ROW}\x1b[C\x1b[J\r"

# The kitty protocol tells Shift+Enter from Enter. Other terminals ignore the request.
DISTINCT_KEYS, USUAL_KEYS = "\x1b[>1u", "\x1b[<u"
ENTER_ALTERNATE, LEAVE_ALTERNATE = "\x1b[?1049h\x1b[H", "\x1b[?1049l"
BEGIN_UPDATE, END_UPDATE = "\x1b[?2026h", "\x1b[?2026l"
# These variables are set by terminals that wrap their rows again on a resize.
REWRAPPING = ("TMUX", "STY", "TERM_PROGRAM", "VTE_VERSION", "KONSOLE_VERSION", "WT_SESSION")


class Screen:
    """The terminal device. `App` owns it, and only the view paints on it.

    Leaving the `with` block erases the live area and restores the terminal's modes, even after an
    error or a cancellation. A write to a terminal that has hung up is ignored.
    """

    def __init__(self, env: Mapping[str, str], typed_ahead: bytes) -> None:
        self.focused: bool | None = None  # None until the terminal reports a change of focus.
        self.released = False
        self._rewraps = any(name in env for name in REWRAPPING)
        self._output = open(STDOUT, "w", 2**16, "utf-8", "replace", "", closefd=False)  # noqa: SIM115
        self._urwid = raw.Screen(
            output=self._output,
            bracketed_paste_mode=True,
            focus_reporting=True,
            in_band_resize=False,
            alternate_buffer=False,
            install_signal_handlers=False,
        )
        # With both set, urwid sends the terminal fewer queries.
        colors = min(self._urwid.terminal_properties.colors, 16)
        self._urwid.set_terminal_properties(16 if colors > 1 else 1, underline_styles=False)
        self._style_code = cache(self._code_of)
        self._decoder = KeyDecoder(self._name_keys)
        self._inline = Painter(self._style_code)
        self._alternate: Painter | None = None
        self._restore = ExitStack()
        self._input = STDIN
        self._typed_ahead = typed_ahead
        self._painted_size: tuple[int, int] | None = None
        self._title: str | None = None

    def __enter__(self) -> "Screen":
        with ExitStack() as restore:
            if sys.platform == "win32":
                self._input = restore.enter_context(on_windows.console(self._urwid))
            else:
                # In the background this stops the process, until the shell hands over the terminal.
                termios.tcdrain(STDIN)
                restore.enter_context(suppress(OSError, termios.error))  # It may have hung up.
                mode = termios.tcgetattr(STDIN)
                restore.callback(termios.tcsetattr, STDIN, termios.TCSANOW, mode)
                self._keep_typed_ahead()
                restore.enter_context(self._urwid.start())
                _pass_every_key()
            self._write(DISTINCT_KEYS)
            restore.callback(self._clear_up)
            self._restore = restore.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    @contextmanager
    def release(self) -> Iterator[None]:
        """Restores the terminal for the length of the block, so that another program can use it."""
        self.__exit__()
        self.released = True
        try:
            yield
        finally:
            self.released = False
            self.__enter__()

    def suspend(self, whole_job: bool) -> None:
        """Stops this process, or its whole process group, until the shell continues it."""
        if sys.platform == "win32":  # It has no job control.
            return
        with ExitStack() as stack:
            if not self.released:
                stack.enter_context(self.release())
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGTSTP, handler)
            os.kill(0 if whole_job else os.getpid(), signal.SIGTSTP)

    def size(self) -> tuple[int, int]:
        with suppress(OSError):
            columns, lines = os.get_terminal_size(STDOUT)
            return columns or 80, lines or 24
        return 80, 24

    async def keys(self) -> list[Key]:
        """Waits for the next keys. Raises `EOFError` once the terminal has hung up."""
        data, self._typed_ahead = self._typed_ahead or await _read(self._input), b""
        while data:
            self._decoder.feed(data)
            data = b""
            with trio.move_on_after(self._decoder.timeout):
                data = await _read(self._input)
            # A busy loop may pass the deadline with more to read.
            data = data or _read_waiting(self._input)
        return self._decoder.take()

    def paint(self, final: list[Row], live: list[Row], size: tuple[int, int]) -> None:
        """Appends `final` to the scrollback, and replaces the live area with `live`."""
        self._update(self._switch(False, size) + self._inline.paint(final, live))

    def paint_whole(self, rows: list[Row], size: tuple[int, int]) -> None:
        """Paints on the alternate screen, which leaves the scrollback alone."""
        switch = self._switch(True, size)
        assert self._alternate
        self._update(switch + self._alternate.paint([], rows))

    def repaint(self) -> None:
        """Makes the next frame rewrite every live row."""
        self._painted_size = None

    def alert(self, message: str) -> None:
        if not self.released:
            with suppress(OSError):
                self._urwid.notify("triode", message)
                self._urwid.bell()

    def set_title(self, title: str | None) -> None:
        """None gives the terminal its own title back, as leaving does."""
        if title != self._title:
            self._title = title
            with suppress(OSError):
                if title is None:  # Some terminals cannot restore theirs, and would keep ours.
                    self._urwid.set_title("")
                self._urwid.set_title(title)

    def copy(self, text: str) -> None:
        self._urwid.copy_to_clipboard(text)

    def _switch(self, alternate: bool, size: tuple[int, int]) -> str:
        """The codes that enter or leave the alternate screen, and that clean up after a resize."""
        codes = ""
        if size != self._painted_size:
            self._painted_size = size
            rewrapped = self._rewraps or bool(self._urwid.modes.synchronized_output)
            codes = self._leave_alternate() + self._inline.erase_resized(size[0], rewrapped)
        if not alternate:
            return codes + self._leave_alternate()
        if not self._alternate:
            self._alternate = Painter(self._style_code)
            codes += self._inline.erase() + ENTER_ALTERNATE + DISTINCT_KEYS
        return codes

    def _leave_alternate(self) -> str:
        painter, self._alternate = self._alternate, None
        return painter.erase() + USUAL_KEYS + LEAVE_ALTERNATE if painter else ""

    def _clear_up(self) -> None:
        self.set_title(None)
        self._write(self._switch(False, self.size()) + USUAL_KEYS + self._inline.erase())

    def _keep_typed_ahead(self) -> None:
        """Reads what the user has already typed, which starting urwid would discard."""
        tty.setcbreak(STDIN, termios.TCSANOW)
        self._typed_ahead += _read_waiting(STDIN)

    def _name_keys(self, sequence: str) -> list[str]:
        keys, _ = self._urwid.parse_input(None, None, list(sequence.encode()), wait_for_more=False)
        if keys in (["focus in"], ["focus out"]):
            self.focused = keys == ["focus in"]
            return []
        return [key for key in keys if isinstance(key, str)]

    def _code_of(self, style: str) -> str:
        properties = self._urwid.terminal_properties
        return attr_spec_to_sgr(urwid.AttrSpec(style, "default"), properties=properties)

    def _update(self, codes: str) -> None:
        if codes:
            synchronized = self._urwid.modes.synchronized_output
            self._write(BEGIN_UPDATE + codes + END_UPDATE if synchronized else codes)

    def _write(self, codes: str) -> None:
        with suppress(OSError):  # The reader of keys notices a hang-up.
            self._output.write(codes)
            self._output.flush()


class Painter:
    """Computes the escape codes that turn one frame into the next. It writes nothing itself."""

    def __init__(self, style_code: Callable[[str], str]) -> None:
        self._style_code = style_code
        self._rows: list[Row] = []
        self._x = self._y = 0

    def paint(self, final: list[Row], live: list[Row]) -> str:
        """`final` joins the scrollback, and `live` replaces the live area."""
        if not final and live == self._rows:
            return ""
        parts = [HIDE_CURSOR]
        if final or not self._rows:
            parts += [self.erase(), *(f"{self._encoded(row)}\r\n" for row in final)]
        if len(live) < len(self._rows):
            parts += [self._move(0, len(live)), ERASE_DOWN]
        for y, row in enumerate(live):
            if self._rows[y : y + 1] != [row]:
                parts += [self._move(0, y), ERASE_ROW, self._encoded(row)]
        self._rows = live
        return "".join(parts) + self._place_cursor()

    def erase(self) -> str:
        self._rows = []
        return self._move(0, 0) + ERASE_DOWN

    def erase_resized(self, width: int, rewrapped: bool) -> str:
        """Erases the live area, allowing for the extra rows of a terminal that has rewrapped it."""
        if rewrapped:
            above = sum(max(1, -(-width_of(row) // width)) for row in self._rows[: self._y])
            self._y = above + self._x // width
        return self.erase()

    def _place_cursor(self) -> str:
        for y, row in enumerate(self._rows):
            if CARET in row:
                return self._move(width_of(row[: row.index(CARET)]), y) + SHOW_CURSOR
        return self._move(0, 0)

    def _move(self, x: int, y: int) -> str:
        # Line feeds, unlike a move down, scroll at the bottom of the screen.
        vertical = f"\x1b[{self._y - y}A" if y < self._y else "\n" * (y - self._y)
        self._x, self._y = x, y
        return "\r" + vertical + (f"\x1b[{x}C" if x else "")

    def _encoded(self, row: Row) -> str:
        return "".join(
            f"{self._style_code(style)}{text}\x1b[0m" if style else text
            for style, text in row
            if text
        )


class CaughtStderr(io.TextIOBase):
    """Stands in for stderr, because a library that wrote there would corrupt the live area.

    Whole lines go to `on_line`. The unfinished line, such as a progress bar, is `status`.
    """

    encoding = "utf-8"

    def __init__(self, on_line: Callable[[str], None], on_change: Callable[[], None]) -> None:
        self.status = ""
        self._on_line = on_line
        self._on_change = on_change
        self._trio = trio.lowlevel.current_trio_token()

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        with suppress(trio.RunFinishedError):
            self._trio.run_sync_soon(self._take, text)  # Any thread may write.
        return len(text)

    def _take(self, text: str) -> None:
        *lines, self.status = map(last_written, (self.status + text).split("\n"))
        if whole := "\n".join(lines).strip():
            self._on_line(whole)
        self._on_change()


def _pass_every_key() -> None:
    """Ctrl+C, Ctrl+Z and Ctrl+S arrive as keys, and Enter differs from Ctrl+J."""
    mode = termios.tcgetattr(STDIN)
    mode[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
    mode[tty.LFLAG] &= ~termios.ISIG
    termios.tcsetattr(STDIN, termios.TCSANOW, mode)


async def _read(source: int) -> bytes:
    while True:
        await trio.lowlevel.wait_readable(source)
        if data := _read_waiting(source):
            return data


def _read_waiting(source: int) -> bytes:
    if not select.select([source], [], [], 0)[0]:
        return b""
    with suppress(OSError):
        if data := _receive(source, 2**16):
            return data
    raise EOFError
