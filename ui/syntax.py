"""Splits code into tokens for its colours, with a limit on the time that a lexer may take."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import PurePath
from threading import current_thread, main_thread
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Text

_LONGEST_LINE = 2000
# Ordinary code needs well under this time.
_SPARE_SECONDS, _SECONDS_PER_CHARACTER = 0.3, 20e-6
_CHECK_SECONDS = 0.05
_too_slow: set[str] = set()

if sys.platform == "win32":
    _TIMER_SIGNAL = signal.SIGFPE  # Nothing else uses it.
else:
    _TIMER_SIGNAL = signal.SIGVTALRM


def language_of(path: str) -> str:
    """Several lexers can claim a suffix. The one that is named for it is the usual one."""
    file, claimed = PurePath(path), _languages_by_pattern()
    if file.name in claimed:
        return claimed[file.name]
    suffix = file.suffix.lower()
    return suffix[1:] if suffix[1:] in _languages() else claimed.get(f"*{suffix}", "")


def tokens_of(code: str, language: str) -> list[tuple[Any, str]]:
    """Code stays uncoloured if it is minified, or if its lexer is too slow or would change it.

    It also does outside the main thread, where no signal could stop a lexer.
    """
    code = code.removesuffix("\n") + "\n"
    can_lex = language.lower() in _languages() and current_thread() is main_thread()
    lexer = _lexer(language.lower()) if can_lex else None
    if lexer and lexer.name not in _too_slow and max(map(len, code.split("\n"))) <= _LONGEST_LINE:
        try:
            with _cpu_limit(_SPARE_SECONDS + _SECONDS_PER_CHARACTER * len(code)):
                tokens = list(lexer.get_tokens(code))
            if "".join(text for _, text in tokens) == code:
                return tokens
        except TimeoutError:
            _too_slow.add(lexer.name)
    return [(Text, code)]


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """A lexer can backtrack without end in one regular expression, which only a signal stops."""
    deadline = time.thread_time() + seconds

    def check(*_: object) -> None:
        # The timer also counts the work of other threads, and on Windows all time.
        if time.thread_time() > deadline:
            timer.close()
            raise TimeoutError

    with ExitStack() as timer:
        _start_timer(timer, seconds, check)
        yield


def _start_timer(stop: ExitStack, seconds: float, handler: Callable[..., None]) -> None:
    """Interrupts the main thread after that time, and again and again from then on."""
    signal.signal(_TIMER_SIGNAL, handler)
    stop.callback(signal.signal, _TIMER_SIGNAL, signal.SIG_IGN)
    if sys.platform == "win32":
        from ctypes import WinDLL, byref, c_void_p, pythonapi

        # No signal has a timer there, and a Python thread would wait for the lexer's hold on the
        # interpreter. So a thread of the system calls the C function that simulates a signal.
        kernel, handle = WinDLL("kernel32"), c_void_p()
        call = pythonapi.PyErr_SetInterruptEx, c_void_p(_TIMER_SIGNAL)
        times = int(seconds * 1000), int(_CHECK_SECONDS * 1000)
        kernel.CreateTimerQueueTimer(byref(handle), None, *call, *times, 0)
        stop.callback(kernel.DeleteTimerQueueTimer, None, handle, c_void_p(-1))
    else:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _CHECK_SECONDS)
        stop.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)


@cache
def _languages() -> set[str]:
    """The built-in names. For any other name, Pygments would search every installed package."""
    return {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}


@cache
def _languages_by_pattern() -> dict[str, str]:
    lexers = reversed(list(get_all_lexers(plugins=False)))
    return {each: aliases[0] for _, aliases, patterns, _ in lexers if aliases for each in patterns}


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False)
