"""Reads git's references without starting git, however the repository stores them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path

from triode.actors.system.files import read_text
from triode.pipeline.errors import TriodeError


def read_ref(git_folder: Path, name: str) -> str:
    """A commit's id, or "ref: " and another reference. It is empty if there is none to read."""
    with suppress(TriodeError, OSError, ValueError, IndexError):
        if tables := read_text(git_folder / "reftable/tables.list"):
            return _in_tables(git_folder / "reftable", tables.split(), name)
        return (read_text(git_folder / name) or "").strip() or _packed(git_folder, name)
    return ""


def _in_tables(folder: Path, tables: list[str], name: str) -> str:
    from triode.pipeline.reftable import find_in_table

    for file in reversed(tables):
        with _mapped(folder / os.path.basename(file)) as table:
            if (value := find_in_table(table, os.fsencode(name))) is not None:
                return value.decode(errors="replace")
    return ""


def _packed(git_folder: Path, name: str) -> str:
    with _mapped(git_folder / "packed-refs") as refs:
        end = refs.find(os.fsencode(f" {name}\n"))
        return refs[refs.rfind(b"\n", 0, end) + 1 : end].decode() if end >= 0 else ""


@contextmanager
def _mapped(path: Path) -> Iterator[mmap]:
    if not path.is_file():  # Opening a FIFO would wait for ever.
        raise FileNotFoundError(path)
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        yield data
