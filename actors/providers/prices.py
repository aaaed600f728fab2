"""List prices, looked up offline and kept for a day under the home."""

import logging
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from triode.actors.faults import start_contained
from triode.actors.files import private_folder, replace_file
from triode.actors.python import python_command
from triode.pipeline.models.pricing import Tiers
from triode.pipeline.wire.names import plain

_log = logging.getLogger(__name__)

_KEEP_SECONDS = 24 * 3600
_LOOKUP_SECONDS = 60
# The providers whose list prices apply, under their names in the price tables.
VENDORS = {name: name for name in ("openai", "anthropic", "azure", "openrouter", "deepseek")} | {
    "gemini": "google"
}


class ListPrice:
    """Empty until `ready` is set, and afterwards too for a model that the tables lack."""

    def __init__(self, nursery: trio.Nursery, home: Path, model: str, vendor: str) -> None:
        self.tiers: Tiers = ()
        self.ready = trio.Event()
        self._path = home / "cache" / "prices-v1" / f"{plain(f'{vendor}-{model}', 100)}.json"
        with suppress(OSError, ValueError):
            self.tiers = msgspec.json.decode(self._path.read_bytes(), type=Tiers)
            if time.time() - self._path.stat().st_mtime < _KEEP_SECONDS:
                self.ready.set()
        if not self.ready.is_set():
            start_contained(nursery, "Looking up a price", partial(self._look_up, model, vendor))

    async def _look_up(self, model: str, vendor: str) -> None:
        command = python_command("triode.actors.providers.price_lookup", model, vendor)
        try:
            with trio.fail_after(_LOOKUP_SECONDS):
                done = await trio.run_process(
                    command, capture_stdout=True, capture_stderr=True, cwd="/"
                )
            self.tiers = msgspec.json.decode(done.stdout, type=Tiers)
            private_folder(self._path.parent)
            replace_file(self._path, done.stdout)
        except (OSError, ValueError, subprocess.CalledProcessError, trio.TooSlowError) as error:
            _log.warning("Cannot look up the price of %s: %s", model, error)
        finally:
            self.ready.set()
