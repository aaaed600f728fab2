"""The time in a caller's zone, which may not be the daemon's, and ids that sort by time."""

import os
import time
import uuid
from contextlib import suppress
from datetime import datetime


def now_in(zone: str | None) -> datetime:
    """`zone` is the value of TZ. If it is unset or unknown, this process's zone is used."""
    if zone:
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return datetime.now(ZoneInfo(zone.removeprefix(":")))
    return datetime.now().astimezone()


def new_id() -> str:
    """An id for a thread, a turn or an item. It is a version 7 UUID, so ids sort by time."""
    bits = int.from_bytes((time.time_ns() // 10**6).to_bytes(6) + os.urandom(10))
    return str(uuid.UUID(int=bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62))
