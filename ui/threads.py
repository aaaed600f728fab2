"""Finding the thread that a user means."""

import re
from pathlib import Path

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import ALL_SOURCES, ThreadList
from triode.pipeline.text import spelled_line

_ID = re.compile(r"[0-9a-f-]{36}", re.IGNORECASE)
_FOLDERS_NAMED = 3


async def find_thread(
    client: Client,
    id_or_name: str | None,
    cwd: Path | None,
    archived: bool = False,
    or_above: bool = False,
    or_in_worktrees: bool = False,
) -> str:
    """Returns the id of the thread with this id or name.

    With neither, or with `last`, it is the latest thread of `cwd`, or of any folder if that is
    None. `or_above` also counts the threads of the folders above it in the same project, and
    `or_in_worktrees` those that work in a copy of it.
    """
    id_or_name = None if id_or_name == "last" and cwd else id_or_name
    if id_or_name and _ID.fullmatch(id_or_name):
        return id_or_name.lower()
    query = ThreadList(
        cwd=() if id_or_name or cwd is None else str(cwd),
        or_above=or_above,
        or_in_worktrees=or_in_worktrees,
        or_renamed=True,
        search_term=id_or_name or "",
        archived=archived,
        source_kinds=ALL_SOURCES,
        sort_key="updated_at",
        limit=1000 if id_or_name else 1,
    )
    threads = (await client.call(query)).data
    if not id_or_name:
        if not threads:
            others = f" for {cwd}.{await other_folders(client, archived)}"
            raise TriodeError(f"there is no stored thread{others if cwd else ''}")
        return threads[0].id
    named = [t.id for t in threads if (t.name or "").casefold() == id_or_name.casefold()]
    if len(named) > 1:
        raise TriodeError(f"several threads are named {id_or_name!r}: {', '.join(named)}")
    if not named:
        raise TriodeError(f"there is no thread named {id_or_name!r}; see `triode threads`")
    return named[0]


async def other_folders(client: Client, archived: bool) -> str:
    """Lines that say where the threads are, for a folder that has none."""
    query = ThreadList(archived=archived, source_kinds=ALL_SOURCES, sort_key="updated_at")
    latest: dict[str, str] = {}
    for thread in (await client.call(query)).data:
        latest.setdefault(thread.cwd, thread.id)
    rows = [f"\n  {id}  {spelled_line(cwd)}" for cwd, id in list(latest.items())[:_FOLDERS_NAMED]]
    advice = "\n`triode resume ID` goes on with one, and `triode threads list --all` lists all."
    return f" The latest in other folders are:{''.join(rows)}{advice}" if rows else ""
