"""What one turn may spend, and when it is only repeating itself."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from triode.pipeline.config.schema import Config
from triode.pipeline.errors import Reason, TriodeError
from triode.pipeline.history import Message, Text, ToolCall, ToolResult, text_of
from triode.pipeline.prompt import notes
from triode.pipeline.sampling import Usage

WARN_AT, STOP_AT = 3, 10
_NEARLY = 0.8
_TIMES = r'"wall_time_seconds": ?[\d.]+'
_UNITS: dict[Reason, str] = {
    "max_steps": "steps",
    "max_tokens": "tokens",
    "max_cost": "dollars",
    "max_time": "seconds",
}


class LimitReached(TriodeError):
    def __init__(
        self, reason: Reason, cause: str, remedy: str = "send another message to go on"
    ) -> None:
        super().__init__(f"Stopped: {cause}. Nothing is lost; {remedy}.")
        self.reason = reason

    @classmethod
    def of(cls, key: Reason, limit: float) -> "LimitReached":
        return cls(key, f"the turn reached its limit of {_amount(key, limit)} ({key})")


def _amount(key: Reason, limit: float) -> str:
    return f"{limit:.12g} {_UNITS[key]}"


class Budget:
    """Counts a turn's steps, tokens, cost and time against its limits. Each turn has its own."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._used = dict.fromkeys(_UNITS, 0.0)
        self._warned: set[str] = set()
        self.steps = 0

    def shared(self) -> "Budget":
        """A sub-agent's budget, which shares these totals but gives its own warnings."""
        other = Budget(self._config)
        other._used = self._used
        return other

    def spend(self, usage: Usage, cost: float | None) -> None:
        self._used["max_tokens"] += usage.total
        self._used["max_cost"] += cost or 0

    def next_step(self, seconds: float) -> list[Message]:
        """Raises if no further step may be taken. Warns once of each limit that is near."""
        self._used["max_time"] = seconds
        warnings = []
        for key, used in self._used.items():
            if (limit := getattr(self._config, key)) is None:
                continue
            if used >= limit:
                raise LimitReached.of(key, limit)
            last_step = key == "max_steps" and 0 < used == limit - 1
            if (used >= limit * _NEARLY or last_step) and key not in self._warned:
                self._warned.add(key)
                warnings.append(notes.limit_near(_amount(key, limit)))
        self._used["max_steps"] += 1
        self.steps += 1
        return warnings


class Repeats:
    """Detects a loop, by counting the steps in which a call got the same result again.

    Running the tests after each of ten different edits is no loop. So any new call or result resets
    the counts of calls that succeeded, and a new edit also resets those of calls that failed.
    Waiting on a background job or a cell is never counted.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._succeeded: Counter[int] = Counter()
        self._failed: Counter[int] = Counter()
        self._cut_in_a_row = 0

    def count_cut(self, cut: bool) -> None:
        """For each response: whether it ran into the output limit before it made any call."""
        self._cut_in_a_row = self._cut_in_a_row + 1 if cut else 0
        if self._cut_in_a_row >= STOP_AT:
            raise LimitReached(
                "repeating", f"the model ran into its output limit {STOP_AT} times in a row"
            )

    def check(self, step: Sequence[tuple[ToolCall, ToolResult]]) -> Iterator[Message]:
        calls = {_fingerprint(c, r): (c, r) for c, r in step if not _is_waiting(c, r)}
        for key, (call, result) in calls.items():
            if key not in self._seen:
                self._seen.add(key)
                self._succeeded.clear()
                if not result.failed and _is_edit(call):
                    self._failed.clear()
        for key, (call, result) in calls.items():
            counts = self._failed if result.failed else self._succeeded
            counts[key] += 1
            if counts[key] >= STOP_AT:
                raise LimitReached(
                    "repeating",
                    f"the model repeated the same {call.name} call {STOP_AT} times "
                    "with the same result",
                )
            if counts[key] == WARN_AT:
                yield notes.repeated(call.name, WARN_AT)


def _fingerprint(call: ToolCall, result: ToolResult) -> int:
    if call.name != "exec":
        return hash((call.name, call.arguments, result.content))
    # A script may print how long a command took.
    parts = (re.sub(_TIMES, "", p.text) if isinstance(p, Text) else p for p in result.content)
    return hash((call.name, call.arguments, *parts))


def _is_waiting(call: ToolCall, result: ToolResult) -> bool:
    is_for_cell = call.name == "wait" and not result.failed
    return is_for_cell or notes.STILL_RUNNING in text_of(result.content)


def _is_edit(call: ToolCall) -> bool:
    """The arguments are searched too, since they may be a script or those of `call_tool`."""
    marks = ("*** Begin Patch", "edit_file", "write_file")
    return any(mark in call.name or mark in call.arguments for mark in marks)
