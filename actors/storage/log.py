"""Diagnostics go to a size-capped file, never to the terminal."""

import logging
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from triode.actors.system.files import private_folder
from triode.pipeline.output import clip
from triode.pipeline.text import spelled_out

MAX_LOG_BYTES = 2**20
_MAX_RECORD_BYTES = 2**14


class _LogFile(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        path = Path(self.baseFilename)
        private_folder(path.parent)
        path.touch(0o600)
        return super()._open()

    def format(self, record: logging.LogRecord) -> str:
        from triode.actors.config.secrets import redact_for_log

        return clip(spelled_out(redact_for_log(super().format(record))), _MAX_RECORD_BYTES)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not turn the log into tracebacks on the screen."""


def log_to(home: Path) -> None:
    path = home / "log" / "triode.log"
    # The handler measures a record in characters, so space is left for the bytes of the last.
    full = MAX_LOG_BYTES - _MAX_RECORD_BYTES
    handler = _LogFile(path, maxBytes=full, backupCount=1, encoding="utf-8", delay=True)
    logging.basicConfig(format="%(asctime)s %(process)d %(name)s: %(message)s", handlers=[handler])
    logging.getLogger("triode").setLevel(logging.INFO)
    logging.captureWarnings(True)
