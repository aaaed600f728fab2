"""The failure that triode expects and can explain."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

# Why work ended early, in a word that a program can act on.
Reason = Literal[
    "max_steps",
    "max_tokens",
    "max_cost",
    "max_time",
    "repeating",
    "check_failed",
    "schema_mismatch",
    "unauthorized",
    "quota",
    "rate_limit",
    "context_window",
    "connection",
    "provider_error",
    "bad_request",
    "refusal",
    "internal_error",
    "error",
]
_INTERNAL = "Internal error in triode"
_MAX_CAUSE = 300


class TriodeError(Exception):
    """Its message names the cause and is shown as it is, to the user or the model."""

    reason: Reason = "error"


def first_cause(error: BaseException) -> BaseException:
    """The error itself, out of the groups that nurseries wrapped it in."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@contextmanager
def ungrouped() -> Iterator[None]:
    """A lone error leaves the block as it was raised, whatever nurseries it came through."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__


class NotSignedIn(TriodeError):
    """The provider has no key or sign-in, which `triode login` would give it."""

    reason = "unauthorized"


class InternalError(TriodeError):
    """A fault in triode itself."""

    reason = "internal_error"


class SchemaMismatch(TriodeError):
    """The model's answer does not have the form that was asked for."""

    reason = "schema_mismatch"


def explained(raised: Exception) -> TriodeError:
    """Any failure as one that can be shown. An unexpected one's traceback is logged."""
    error = first_cause(raised)
    if isinstance(error, TriodeError):
        return error
    if isinstance(error, OSError):
        return TriodeError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    # Python raises this for any path, argument or variable that it would hand to the system.
    if type(error) is ValueError and "embedded null" in str(error):
        return TriodeError("A path, an argument or a variable cannot hold a NUL character.")
    # Imported late, since the terminal loads this module before its first paint.
    import logging

    logging.getLogger(__name__).error("internal error", exc_info=raised)
    files = (h.baseFilename for h in logging.root.handlers if isinstance(h, logging.FileHandler))
    log = next(files, "Python's log")  # A program that uses the Python API sets up its own.
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_CAUSE]
    return InternalError(f"{_INTERNAL} ({cause}). The details are in {log}.")


def mentions_internal_error(message: str) -> bool:
    """Whether a message reports an `InternalError`.

    The text is all there is to go by, since warnings and failed turns carry no exception through
    sub-agents or over the protocol.
    """
    return _INTERNAL in message
