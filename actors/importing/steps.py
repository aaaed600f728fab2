"""The entries of an import's plan: steps to take, and things that are left out."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained

# The reasons for leaving something out.
WITHHELD = "it holds a key; --with-keys brings it"
HOOK_OFF = "one of its hooks is switched off in Codex; copy the others by hand"
KEPT = "you have your own"


class ImportJob(Struct, frozen=True):
    """What to import from, for whom, and whether keys may be copied."""

    codex: Path
    caller: Caller
    with_keys: bool


class ImportStep(Struct, frozen=True):
    """One thing to import, and what the user should know of it first."""

    kind: str
    name: str
    run: Callable[[], str | None]  # It may return a note for the user.
    # What it lets run, write or connect, or otherwise changes.
    details: tuple[str, ...] = ()


class LeftOut(Struct, frozen=True):
    """Something that is not imported, with the reason."""

    name: str
    why: str


PlanEntry = ImportStep | LeftOut


def left_out_on_error(name: object, planned: Iterable[PlanEntry]) -> Iterator[PlanEntry]:
    """Turns an error in planning into a `LeftOut`, so that a broken file stops nothing else."""
    try:
        yield from planned
    except (TriodeError, OSError) as error:
        yield LeftOut(str(name), str(explained(error)))
