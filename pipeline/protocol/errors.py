"""Failures as clients read them."""

from typing import Any

from triode.pipeline.errors import Reason, TriodeError
from triode.pipeline.limits import LimitReached
from triode.pipeline.protocol.notifications import TurnErrored
from triode.pipeline.protocol.threads import LIMIT_REACHED, TurnError
from triode.pipeline.sampling import Failed, FailureKind, Retrying

_REASONS: dict[FailureKind, Reason] = {
    "overflow": "context_window",
    "auth": "unauthorized",
    "quota": "quota",
    "rate": "rate_limit",
    "server": "provider_error",
    "connection": "connection",
    "request": "bad_request",
    "refusal": "refusal",
}
_ERROR_INFO = {
    "overflow": "contextWindowExceeded",
    "auth": "unauthorized",
    "quota": "usageLimitExceeded",
    "rate": "rateLimitExceeded",
    "server": "internalServerError",
    "request": "badRequest",
}


class ModelFailed(TriodeError):
    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.reason = _REASONS[failure.kind]


def turn_error(error: TriodeError) -> TurnError:
    info: str | dict[str, Any] = "other"
    match error:
        case LimitReached():
            info = LIMIT_REACHED
        case ModelFailed(failure=Failed(kind="connection") as failure):
            info = _disconnected(failure.status)
        case ModelFailed():
            info = _ERROR_INFO.get(error.failure.kind, "other")
    return TurnError(str(error), info, reason=error.reason)


def retrying(thread_id: str, turn_id: str, wait: Retrying) -> TurnErrored:
    error = TurnError(wait.cause, _disconnected(wait.status))
    delay_ms = round(wait.delay * 1000)
    return TurnErrored(thread_id, turn_id, error, True, wait.attempt, wait.max_attempts, delay_ms)


def _disconnected(status: int | None) -> dict[str, Any]:
    return {"responseStreamDisconnected": {"httpStatusCode": status}}
