"""Stops a call that would replace a file with lines in it that the model has not seen."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import trio

from triode.actors.patching.files import File, read_entry
from triode.actors.system.files import resolved
from triode.actors.tools.tool import Call
from triode.actors.transcript_writer import Journal
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.output import HeadAndTail
from triode.pipeline.patch.parser import PatchError
from triode.pipeline.patch.unseen import Rewrite, added_by, refusal_of


async def refuse_unseen(call: Call, files: Iterable[tuple[Path, bytes, bytes]]) -> None:
    """Each file comes with its present content and its new one."""

    def text(data: bytes) -> str:
        return call.journal.redactor.redact(data.decode(errors="replace")).removeprefix("\ufeff")

    every = (Rewrite.of(valid_unicode(path.name), text(old), text(new)) for path, old, new in files)
    if not (rewrites := [each for each in every if each.dropped]):
        return
    if call.check_elsewhere:
        refusal = await call.check_elsewhere(rewrites)
    else:
        refusal = await check_here(rewrites, call.journal, call.read_by_script)
    if refusal:
        raise PatchError(refusal)


async def check_here(
    rewrites: list[Rewrite], journal: Journal, by_script: HeadAndTail | None
) -> str:
    """A script that changes a file which it has just read works from no old memory of it."""
    read = by_script.kept().decode(errors="replace") if by_script else ""
    return await trio.to_thread.run_sync(refusal_of, rewrites, [*journal.state.history], read)


def replaced_by(script: str, cwd: Path, call: Call) -> Iterator[tuple[Path, bytes, bytes]]:
    """For the `apply_patch` program, which runs where the conversation cannot be read."""
    permissions = call.permissions
    for names, new in dict(added_by(script)).items():
        with suppress(TriodeError, OSError, ValueError):  # The program gives the reason.
            path = resolved(call.locate(str(permissions.shown_path(cwd).joinpath(*names))))
            is_open = permissions.can_read(path) and not permissions.is_in_image(path)
            if is_open and isinstance(old := read_entry(path), File):
                yield path, old.data, new.encode()
