"""Finds the Harbor tasks in a folder, and gives each as a row of a task file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triode.actors.system.files import read_prose, resolved
from triode.actors.system.trees import walk
from triode.pipeline.batch.harbor import refuse, task_cells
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
    cells = task_cells(toml or "", (instruction or "").replace("\r\n", "\n"))
    environment = task / "environment"
    has_dockerfile = (environment / "Dockerfile").is_file()
    refuse(
        {
            "Docker Compose": any(environment.glob("docker-compose.y*ml")),
            "files beside its prebuilt image": not has_dockerfile
            and cells["image"]
            and any(environment.glob("*")),
            "an earlier trajectory": (task / "trajectory.json").exists(),
        }
    )
    needed = ["instruction.md", "tests/test.sh", *["environment/Dockerfile"] * (not cells["image"])]
    if missing := [name for name in needed if not (task / name).is_file()]:
        raise TriodeError(f"it has no {missing[0]}")
    if not (task / "solution/solve.sh").is_file():
        del cells["solution"]
    image = cells["image"] or str(environment / "Dockerfile")
    return cells | {"id": task.name, "image": image, "hidden": str(task)}
