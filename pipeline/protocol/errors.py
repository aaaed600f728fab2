"""Failures as clients read them."""

from typing import Any

from triode.pipeline.errors import TriodeError
from triode.pipeline.limits import LimitReached
from triode.pipeline.protocol.notifications import TurnErrored
from triode.pipeline.protocol.threads import LIMIT_REACHED, TurnError
from triode.pipeline.sampling import Failed, Retrying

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


def turn_error(error: TriodeError) -> TurnError:
    match error:
        case LimitReached():
            return TurnError(str(error), LIMIT_REACHED)
        case ModelFailed(failure=Failed(kind="connection") as failure):
            return TurnError(str(error), _disconnected(failure.status))
        case ModelFailed():
            return TurnError(str(error), _ERROR_INFO.get(error.failure.kind, "other"))
    return TurnError(str(error))


def retrying(thread_id: str, turn_id: str, wait: Retrying) -> TurnErrored:
    error = TurnError(wait.cause, _disconnected(wait.status))
    delay_ms = round(wait.delay * 1000)
    return TurnErrored(thread_id, turn_id, error, True, wait.attempt, wait.max_attempts, delay_ms)


def _disconnected(status: int | None) -> dict[str, Any]:
    return {"responseStreamDisconnected": {"httpStatusCode": status}}
