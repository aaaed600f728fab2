"""The `triode` command."""

import gc
import os
import sys
from contextlib import AbstractContextManager, nullcontext

from triode.actors.system.handover import hand_over
from triode.actors.system.interpreter import own_import_path, use_utf8
from triode.actors.system.tuning import collect_seldom


def main() -> None:
    # A standard stream that the parent closed would lend its number to the next file opened.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)
    if sys.platform == "win32":
        from triode.actors.windows.console import prepare_streams

        prepare_streams()
    use_utf8()
    sys.path[:] = own_import_path()
    collect_seldom()
    # httpx would import its own command line, and pygments and rich for that.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        if (code := hand_over(sys.argv[1:])) is not None:
            sys.exit(code)
        with _early_composer() as early:
            from triode.ui.cli.root import triode

            triode(prog_name="triode", obj=early)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Nor is there any point in collecting on the way out.


def _early_composer() -> AbstractContextManager[object]:
    """With no arguments to parse, the user can type before the command line has loaded."""
    if len(sys.argv) > 1:
        return nullcontext()
    from triode.ui.terminal.device.early import EarlyComposer, has_terminal

    return EarlyComposer() if has_terminal() else nullcontext()


if __name__ == "__main__":
    main()
