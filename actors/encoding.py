"""Makes this process use UTF-8 for file names, arguments and streams, whatever the locale is."""

import os
import sys
from contextlib import suppress


def use_utf8() -> None:
    """Python fixes its encodings as it starts, so under another locale this starts it again.

    It passes a flag and sets no variable, so the user's commands keep their own locale.
    """
    _undo_locale_coercion()
    if sys.getfilesystemencoding() != "utf-8" and _folders_are_utf8():
        os.execv(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # PYTHONIOENCODING is meant for the user's programs.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def typed_text(argument: str) -> str:
    """Words from the command line. Those that are not UTF-8 were typed in the locale's encoding."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError:
        import locale

        return os.fsencode(argument).decode(locale.getencoding(), "replace")


def _undo_locale_coercion() -> None:
    """Under the C locale, Python sets LC_CTYPE for itself, and commands would inherit that."""
    if os.environ.get("LC_CTYPE") != "C.UTF-8":
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as original:
        entries = (os.fsdecode(entry).partition("=") for entry in original.read().split(b"\0"))
        if given := next((value for name, _, value in entries if name == "LC_CTYPE"), None):
            os.environ["LC_CTYPE"] = given
        else:
            del os.environ["LC_CTYPE"]


def _folders_are_utf8() -> bool:
    """A working or home folder that is named in the locale's encoding needs that encoding."""
    names = [os.environb.get(b"HOME", b"")]
    with suppress(OSError):
        names.append(os.getcwdb())
    return all(name.decode(errors="ignore").encode() == name for name in names)
