"""A provider's request to wait, shared between processes."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from triode.actors.files import locked, open_private
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.wire.retry import LONGEST_WAIT


class SharedCoolDown:
    """The pause ends at a file's modification time, so a request pays one `stat` for it.

    Machines share only the wall clock, so that is read once for each pause, when it is first seen.
    """

    def __init__(self, home: Path, endpoint: Endpoint) -> None:
        account = repr((endpoint.provider.base_url, endpoint.key)).encode()
        self._file = home / "pauses" / hashlib.sha256(account).hexdigest()[:16]
        self._seen = self._ends = 0.0

    def extend(self, seconds: float) -> None:
        # If the home cannot be written, the pause still holds for this process.
        with suppress(OSError), locked(self._file):
            if seconds > self.remaining:
                open_private(self._file, "ab").close()
                os.utime(self._file, (0, time.time() + seconds))
        self._ends = max(self._ends, time.monotonic() + seconds)

    @property
    def remaining(self) -> float:
        with suppress(OSError):
            if (mtime := self._file.stat().st_mtime) != self._seen:
                self._seen, seconds = mtime, mtime - time.time()
                if seconds <= LONGEST_WAIT:  # Beyond that, the clock was set.
                    self._ends = max(self._ends, time.monotonic() + seconds)
        return max(self._ends - time.monotonic(), 0)
