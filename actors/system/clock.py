"""The time as a caller sees it, who may be in another zone than the daemon."""

import os
import time
import uuid
from contextlib import suppress
from datetime import datetime


# MERGED actors/clock: The time as a caller sees it, who may be in another zone than the daemon.
def now_in(zone: str | None) -> datetime:
    """`zone` is the value of TZ. Without one that the zone database knows, this process's."""
    if zone:
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return datetime.now(ZoneInfo(zone.removeprefix(":")))
    return datetime.now().astimezone()


# MERGED actors/ids: The ids of threads, turns and items.
def new_id() -> str:
    """A version 7 UUID, so ids sort by time."""
    bits = int.from_bytes((time.time_ns() // 10**6).to_bytes(6) + os.urandom(10))
    return str(uuid.UUID(int=bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62))
