"""Reads the prompt of `triode exec` from its argument and from standard input.

Beside an argument, the input is most often what some program printed. So it is treated like a
command's output: any bytes will do, secrets are redacted, and a long log is folded and cut.
"""

import math
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import click
import trio

from triode.actors.config.load import load_settings
from triode.actors.config.secrets import Secrets
from triode.actors.tools.capture import Capture
from triode.pipeline.config.settings import Caller
from triode.pipeline.history import BYTES_PER_TOKEN
from triode.pipeline.json_text import valid_unicode

_WAITING = b"Waiting for standard input to end. Pass --no-stdin to skip it.\n"
# Up to these sizes the input is not cut, since it may be a diff to review or the task itself.
_WHOLE_BESIDE_ARGUMENT, _WHOLE_ALONE = 2**18, 2**20


async def read_prompt(
    argument: str | None,
    stdin: trio.abc.ReceiveStream | None,
    stderr: trio.abc.SendStream,
    caller: Caller,
) -> str:
    given = "" if argument in (None, "-") else valid_unicode(argument or "")
    given, piped = given if given.strip() else "", ""
    if stdin:
        whole = _WHOLE_BESIDE_ARGUMENT if given else _WHOLE_ALONE
        with closing(Capture(whole, _spill_folder)) as capture:
            await _read_to_end(stdin, capture, stderr)
            is_output = capture.size > (0 if given else whole)
            piped = await _as_output(capture, whole, caller) if is_output else capture.take(whole)
    if not (piped := piped.removeprefix("\ufeff")).strip():
        return given
    return f"{given}\n\n<stdin>\n{piped.removesuffix(chr(10))}\n</stdin>" if given else piped


async def _read_to_end(
    stdin: trio.abc.ReceiveStream, capture: Capture, stderr: trio.abc.SendStream
) -> None:
    """Waits however long it takes, since dropping input would silently change the task."""
    timeout = 1.0
    while True:
        with trio.move_on_after(timeout):
            if not (chunk := await stdin.receive_some()):
                return
            capture.add(bytes(chunk))
            continue
        await stderr.send_all(_WAITING)
        timeout = math.inf


async def _as_output(capture: Capture, whole: int, caller: Caller) -> str:
    settings, secrets = load_settings(caller), Secrets(caller.home)
    secrets.configure(settings)
    await secrets.refresh(capture.kept())
    is_long = capture.size > whole
    limit = settings.config.tool_output_token_limit * BYTES_PER_TOKEN if is_long else whole
    text, folded = capture.take_log(limit, secrets.redactor)
    # Nothing says what printed it, so a short input counts as a log only if it is mostly noise.
    return secrets.redactor.redact(folded if is_long or len(folded) < len(text) / 4 else text)


@cache
def _spill_folder() -> Path:
    """Commands can read it, and it lasts until the run ends."""
    folder = tempfile.TemporaryDirectory(prefix="triode-input-")
    return Path(click.get_current_context().with_resource(folder))
