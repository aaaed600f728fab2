"""The embedded engine's process: gets a model, serves it, and ends when its stdin closes.

Arguments: model, context window, log file. Progress goes to stderr; once that has closed, one
JSON object on stdout says how the start went. All else goes to the log.
"""

import importlib
import logging
import os
import secrets
import select
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec

from triode.pipeline.errors import TriodeError

UNLOAD_AFTER_IDLE_SECONDS = 900
PROMPT_CACHE_MIB = 2048
WARNINGS_AND_ERRORS = 2
INSTALL_ADVICE = "Install triode again with the extra: '.[local]' in place of '.'"

_log = logging.getLogger(__name__)


def main(model: str, window: str, log_file: str) -> None:
    _exit_when_stdin_closes()
    with open(os.dup(1), "wb") as report, open(log_file, "a") as log:
        os.dup2(log.fileno(), 1)
        logging.basicConfig(stream=log)
        logging.captureWarnings(True)
        try:
            try:
                path = _locate(model)
            finally:
                os.dup2(log.fileno(), 2)
            key = secrets.token_urlsafe()
            server = _serve(path, int(window), key)
            outcome = {"address": server.listening_address, "key": key}
        except Exception as error:
            _log.exception("The engine did not start")
            outcome = {"error": _explain(error, log_file)}
        report.write(msgspec.json.encode(outcome))
    sys.stdin.read()
    # The server's destructor would wait for a running request.
    os._exit(0)


def _exit_when_stdin_closes() -> None:
    """Nothing is ever written to stdin, so SIGIO means that triode has let go or died."""
    if sys.platform == "win32":  # There it notices only once the model is loaded.
        return
    import fcntl

    signal.signal(signal.SIGIO, lambda *_: sys.exit())
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    already_closed, _, _ = select.select([0], [], [], 0)
    if already_closed:
        sys.exit()


def _locate(model: str) -> Path:
    # A download would be in vain without it.
    importlib.import_module("xllamacpp")
    if Path(model).is_absolute():
        return Path(model)
    from triode.actors.providers.local.hub import fetch

    # The client prints its warnings itself. They belong in the log.
    logging.getLogger("huggingface_hub").handlers.clear()
    logging.getLogger("huggingface_hub").propagate = True
    return fetch(model)


def _serve(path: Path, window: int, key: str) -> Any:
    import xllamacpp

    options = xllamacpp.CommonParams()
    options.model.path = str(path)
    options.n_ctx = window
    options.api_keys = [key]
    options.ui = False
    options.warmup = False
    options.verbosity = WARNINGS_AND_ERRORS
    options.cache_ram_mib = PROMPT_CACHE_MIB
    options.sleep_idle_seconds = UNLOAD_AFTER_IDLE_SECONDS
    # Loading holds the interpreter's lock, so a handler would wait. The default action does not.
    if sys.platform != "win32":
        signal.signal(signal.SIGIO, signal.SIG_DFL)
    return xllamacpp.Server(options)


def _explain(error: Exception, log_file: str) -> str:
    if isinstance(error, TriodeError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"The embedded engine is not installed. {INSTALL_ADVICE}"
    return f"{type(error).__name__}: {error}. Details are in {log_file}."


if __name__ == "__main__":
    main(*sys.argv[1:])
