"""Cuts lists into pages. A cursor is the number of rows before its page."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from triode.pipeline.protocol.base import ProtocolError, WireStruct
from triode.pipeline.protocol.requests import Page, Row

_MAX_PAGE = 1000


class Paging(WireStruct):
    """What a client may add to any request for a list that the handler gives whole."""

    cursor: str | None = None
    limit: int | None = None

    def cut(self, whole: Any) -> Any:
        if self == Paging():
            return whole
        offset, limit = offset_and_limit(self.cursor, self.limit or _MAX_PAGE)
        page = page_of(whole.data[offset:], offset, limit)
        return replace(whole, data=page.data, next_cursor=page.next_cursor)


def offset_and_limit(cursor: str | None, limit: int) -> tuple[int, int]:
    if cursor is not None and not (cursor.isdecimal() and len(cursor) < 16):
        raise ProtocolError(f"invalid cursor: {cursor}")
    return int(cursor or 0), min(max(limit, 1), _MAX_PAGE)


def page_of(rest: Iterable[Row], offset: int, limit: int) -> Page[Row]:
    """`rest` begins at `offset`."""
    rows = tuple(islice(rest, limit + 1))
    return Page(rows[:limit], str(offset + limit) if len(rows) > limit else None)
