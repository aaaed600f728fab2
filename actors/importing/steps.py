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

    source: Path
    caller: Caller
    with_keys: bool
    project: Path | None = None  # The project to import into, in place of the user's home.

    @property
    def target(self) -> Path:
        return self.project / ".triode" if self.project else self.caller.home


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
    # The user must see to it, or run with other settings or fewer restrictions than they had.
    is_failure: bool = False


PlanEntry = ImportStep | LeftOut


def left_out_on_error(
    name: object, planned: Iterable[PlanEntry], is_failure: bool = False
) -> Iterator[PlanEntry]:
    """Turns an error in planning into a `LeftOut`, so that a broken file stops nothing else."""
    try:
        yield from planned
    except (TriodeError, OSError) as error:
        yield LeftOut(str(name), str(explained(error)), is_failure)
