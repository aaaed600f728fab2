"""Finds the Harbor tasks in a folder, and gives each as a row of a task file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triode.actors.system.files import read_prose, resolved
from triode.actors.system.trees import walk
from triode.pipeline.batch.harbor import task_cells
from triode.pipeline.batch.tasks import Row
from triode.pipeline.errors import TriodeError

HIDDEN = ("tests", "solution")


def harbor_rows(folder: Path) -> Iterator[Row]:
    """`folder` is one task, or holds tasks at any depth."""
    found = []
    for parent, folders, files in walk(resolved(folder), follow_links=True):
        if "task.toml" in files:
            found.append(Path(parent))
            folders.clear()
    if not found:
        raise TriodeError("it is a folder, but holds no Harbor task with a task.toml")
    for number, task in enumerate(sorted(found), 1):
        try:
            yield number, _cells(task)
        except TriodeError as error:
            raise TriodeError(f"{task.name}: {error}") from None


def _cells(task: Path) -> dict[str, Any]:
    toml, instruction = (read_prose(task / name) for name in ("task.toml", "instruction.md"))
    files = {str(path.relative_to(task)) for pattern in ("*", "*/*") for path in task.glob(pattern)}
    return task_cells(task, files, toml or "", (instruction or "").replace("\r\n", "\n"))
