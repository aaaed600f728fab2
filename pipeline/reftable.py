"""Finds a reference in one table of git's reftable format, which `git init --ref-format` offers."""

from collections.abc import Iterator
from mmap import mmap

_SYMBOLIC = 3  # The other kinds of record hold 0, 1 or 2 object ids.


def find_in_table(table: bytes | mmap, name: bytes) -> bytes | None:
    """What a file of that name would hold. It is empty if the table deletes the reference.

    A damaged table may raise IndexError.
    """
    for key, value in _references(table):
        if key >= name:
            return value if key == name else None
    return None


def _references(table: bytes | mmap) -> Iterator[tuple[bytes, bytes]]:
    """In order of name."""
    header, block_size = 24 if table[4] == 1 else 28, _integer(table[5:8])
    id_size = 32 if table[24:header] == b"s256" else 20
    start, at = 0, header  # The first block's length includes the file's header.
    while table[at : at + 1] == b"r":
        end = start + _integer(table[at + 1 : at + 4])
        last, at, key = end - 2 - 3 * _integer(table[end - 2 : end]), at + 4, b""
        while at < last:
            shared, at = _varint(table, at)
            size_and_kind, at = _varint(table, at)
            size, kind = divmod(size_and_kind, 8)
            key = key[:shared] + table[at : at + size]
            _, at = _varint(table, at + size)
            if kind == _SYMBOLIC:
                size, at = _varint(table, at)
                yield key, b"ref: " + table[at : at + size]
            else:
                size = kind * id_size  # A tag's id is followed by that of its commit.
                yield key, table[at : at + min(size, id_size)].hex().encode()
            at += size
        is_padded = table[end] == 0
        start = at = max(at, start + block_size if is_padded else end)


def _varint(table: bytes | mmap, at: int) -> tuple[int, int]:
    value = table[at] & 0x7F
    while table[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | table[at] & 0x7F
    return value, at + 1


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "big")
