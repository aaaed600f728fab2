"""Lists a workspace's files, for a front end to complete their names."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import trio

from triode.actors.git import users_git
from triode.actors.trees import walk
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError

MOST_FILES = 200_000


async def list_files(settings: Settings) -> tuple[str, ...]:
    """Those that git does not ignore; outside a repository, those that are not hidden."""
    folder = settings.launch.cwd
    with suppress(TriodeError):
        git = users_git(settings, folder)
        if paths := await git.paths("ls-files", "--cached", "--others", "--exclude-standard"):
            return tuple(path.decode(errors="replace") for path in paths[:MOST_FILES])
    found = islice(_walk(folder), MOST_FILES)
    return await trio.to_thread.run_sync(lambda: tuple(found), abandon_on_cancel=True)


def _walk(root: Path) -> Iterator[str]:
    for folder, children, names in walk(root):
        children[:] = [name for name in children if not name.startswith((".", "node_modules"))]
        for name in names:
            path = os.path.relpath(os.path.join(folder, name), root)
            yield os.fsencode(path).decode(errors="replace")
