"""How a script reaches its shell: through a pipe, which has no size limit and can wait."""

import os
from pathlib import Path

from triode.pipeline.errors import TriodeError

# The last byte of a message. A script that was cut short on its way never runs.
_END = b"\4"


def can_wait(shell: str) -> bool:
    """Whether the shell can be started before its script and folder are known."""
    return os.path.basename(shell) in ("bash", "zsh")


def shell_arguments(shell: str, script_fd: int) -> list[str]:
    pipe = f"/dev/fd/{script_fd}"
    if not can_wait(shell):
        return [shell, pipe]
    close = f"exec {script_fd}<&-; " if Path(shell).name == "bash" else ""
    # All on one line, so that errors carry the script's own line numbers.
    waiter = (
        f"IFS= read -rd '' _dir <{pipe} && _run=$(<{pipe}) && [[ $_run == *$'\\4' ]] || exit; "
        f'{close}cd -- "$_dir" || exit; eval "${{_run%?}}"'
    )
    return [shell, "-c", waiter, Path(shell).name]


def script_message(shell: str, script: str, cwd: Path) -> bytes:
    if "\0" in script:
        raise TriodeError("A shell script cannot hold a NUL character. Write it as printf '\\0'.")
    try:
        text = _encoded(script)
    except UnicodeEncodeError as error:
        raise TriodeError(f"The script is not valid text: {error.reason}.") from None
    return b"%s\0%s%s" % (os.fsencode(cwd), text, _END) if can_wait(shell) else text


def _encoded(script: str) -> bytes:
    try:
        return os.fsencode(script)
    except UnicodeEncodeError:  # A program that embeds triode may not be running in UTF-8.
        return script.encode()
