"""Sets up Python itself, in this process and in its children: the import path and UTF-8.

`PYTHONPATH=.` or `PYTHONPATH=src` is meant for the project's own programs. If triode heeded it, a
file that the model wrote could stand in for a module, and would run outside the sandbox.
"""

import os
import sys
from contextlib import suppress

_RUN = (
    "import runpy, sys; sys.path[:] = {path!a}; del sys.argv[0]; "
    "runpy.run_{kind}(sys.argv[0], run_name='__main__'{options})"
)


def own_import_path() -> list[str]:
    """`sys.path` without the script's folder, and without what PYTHONPATH adds of a project."""
    script = sys.path[: not sys.flags.safe_path]
    named = os.environ.get("PYTHONPATH")
    try:
        entries = [os.path.abspath(entry) for entry in sys.path]
        added = map(os.path.abspath, named.split(os.pathsep) if named else ())
        foreign = {*map(os.path.abspath, script), *filter(_is_in_project, added)}
    except FileNotFoundError:  # The current folder was deleted, so nothing can come from it.
        return [entry for entry in sys.path if os.path.isabs(entry)]
    return [entry for entry in entries if entry not in foreign or _is_installation(entry)]


def python_command(program: str, *arguments: str) -> list[str]:
    """Runs a module or a file. The variables stay as they are, for the commands that it starts."""
    kind, options = ("path", "") if program.endswith(".py") else ("module", ", alter_sys=True")
    code = _RUN.format(path=own_import_path(), kind=kind, options=options)
    flags = ["-EP", *["-Xutf8"] * sys.flags.utf8_mode]
    return [sys.executable, *flags, "-c", code, program, *arguments]


def use_utf8() -> None:
    """Uses UTF-8 for file names, arguments and streams, whatever the locale is.

    Python fixes its encodings as it starts, so under another locale this starts it again. It passes
    a flag and sets no variable, so the user's commands keep their own locale.
    """
    _undo_locale_coercion()
    if sys.getfilesystemencoding() != "utf-8" and _folders_are_utf8():
        os.execv(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # PYTHONIOENCODING is meant for the user's programs.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def typed_text(argument: str) -> str:
    """Decodes an argument. One that is not UTF-8 was typed in the locale's encoding."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError:
        import locale

        return os.fsencode(argument).decode(locale.getencoding(), "replace")


def _is_in_project(entry: str) -> bool:
    from pathlib import Path

    from triode.actors.system.files import is_in_checkout, resolved

    folder, cwd, home = resolved(entry), Path.cwd(), resolved(os.path.expanduser("~"))
    in_cwd = folder == cwd if home.is_relative_to(cwd) else folder.is_relative_to(cwd)
    return in_cwd or is_in_checkout(folder, home)


def _is_installation(folder: str) -> bool:
    """Whether it holds triode itself or this Python's libraries, which are in use either way."""
    below = "Lib" if sys.platform == "win32" else f"{sys.platlibdir}/python"
    libraries = (os.path.join(prefix, below) for prefix in (sys.prefix, sys.base_prefix))
    return __file__.startswith(os.path.join(folder, "triode", "")) or folder.startswith(
        tuple(libraries)
    )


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
    if sys.platform == "win32":
        return True
    names = [os.environb.get(b"HOME", b"")]
    with suppress(OSError):
        names.append(os.getcwdb())
    return all(name.decode(errors="ignore").encode() == name for name in names)
