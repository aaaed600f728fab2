"""The rows around the composer: the running turn, the pending messages and the footer."""

import math
from collections.abc import Iterator, Sequence

import trio

from triode.pipeline.protocol.overrides import MODES
from triode.pipeline.protocol.threads import ThreadSettings, TokenCounts, TokenUsage, TurnError
from triode.ui.terminal.chat import Chat, RunningTurn
from triode.ui.terminal.render import humanize
from triode.ui.terminal.render.cells import tree_rows
from triode.ui.terminal.render.rows import (
    ACCENT,
    BOLD,
    FAINT,
    INDENT,
    PLAIN,
    WARN,
    Row,
    Span,
    clip,
    width_of,
    wrap,
)

SPINNER = "◐◓◑◒"
SPINS_PER_SECOND = 4
_NO_USAGE = TokenUsage(TokenCounts(), TokenCounts(), None, 0, None)


def working_rows(turn: RunningTurn, width: int, animated: bool) -> list[Row]:
    """The spinner with what the turn is doing, then its sub-agents or the cause of a retry."""
    now = trio.current_time()
    phase = int(now * SPINS_PER_SECOND) % len(SPINNER) if animated else 0
    spinner = (ACCENT, f"{SPINNER[phase]} ")
    if turn.retry and not turn.stopping:
        error, due = turn.retry
        when = f" in {math.ceil(due - now)}s" if due > now else ""
        attempt = f" · attempt {error.attempt} of {error.max_attempts} · esc to stop"
        cause = wrap([(PLAIN, _cause(error.error))], width, INDENT)
        return [clip([spinner, (WARN, f"Retrying{when}"), (FAINT, attempt)], width), *cause[:3]]
    activity = next(iter(turn.hooks.values()), turn.waiting or "Working")
    label = (BOLD, "Stopping" if turn.stopping else activity)
    elapsed = f" · {humanize.duration(now - turn.began)} · esc to stop"
    tree = tree_rows(list(turn.agents.values()), width)
    return [clip([spinner, label, (FAINT, elapsed)], width), *tree]


def pending_rows(chat: Chat, width: int) -> list[Row]:
    waiting = [("steering" if chat.turn else "sending", each) for each in chat.sent.values()]
    waiting += [("queued", each) for each in chat.queued]
    return [
        clip([(FAINT, f"  ↳ {kind}: "), (PLAIN, message.text[: 2 * width])], width)
        for kind, message in waiting
    ]


def footer_rows(chat: Chat, width: int, hint: Span) -> list[Row]:
    """On a narrow screen the facts take more rows, and only an unimportant hint is dropped."""
    if chat.settings is None:
        return wrap([hint], width, INDENT)
    rows = _flowed(list(_facts(chat, chat.settings)), width)
    gap = width - width_of(rows[-1]) - width_of([hint]) - 1
    if hint[1] and gap >= 3:
        rows[-1] += [(PLAIN, " " * gap), hint]
    elif hint[0] != FAINT:
        rows += wrap([hint], width, INDENT)
    return rows


def model_name(settings: ThreadSettings) -> str:
    return f"{settings.model} {settings.reasoning_effort or ''}".strip()


def permissions(settings: ThreadSettings) -> str:
    sandbox = settings.sandbox
    if sandbox.type == "dangerFullAccess":
        return "full access"
    return MODES[sandbox.type] + (" + network" if sandbox.network_access else "")


def _cause(error: TurnError) -> str:
    match error.codex_error_info:
        case {"responseStreamDisconnected": {"httpStatusCode": int(status)}}:
            return f"HTTP {status}: {error.message[:500]}"
    return error.message[:500]


def _facts(chat: Chat, settings: ThreadSettings) -> Iterator[Span]:
    usage = chat.usage or _NO_USAGE
    used, window, total = usage.context_tokens, settings.model_context_window, usage.total
    if settings.mode == "plan":
        yield ACCENT, "plan mode"
    yield FAINT, model_name(settings)
    yield WARN if settings.sandbox.type == "dangerFullAccess" else FAINT, permissions(settings)
    yield WARN if used > 0.8 * window else FAINT, f"{humanize.percent(used, window)} context"
    if total.total_tokens:  # Some servers report none, which does not make them free.
        yield FAINT, f"{humanize.percent(total.cached_input_tokens, total.input_tokens)} cached"
        unpriced = f"{humanize.tokens(total.total_tokens)} tokens"
        yield FAINT, unpriced if usage.cost is None else humanize.dollars(usage.cost)
    if chat.jobs:
        yield ACCENT, f"{humanize.count(len(chat.jobs), 'job')} (/ps)"


def _flowed(facts: Sequence[Span], width: int) -> list[Row]:
    """Puts as many facts on each row as fit."""
    rows: list[Row] = []
    for fact in facts:
        if rows and width_of(longer := [*rows[-1], (FAINT, " · "), fact]) <= width:
            rows[-1] = clip(longer, width)
        else:
            rows.append(clip([*INDENT, fact], width))
    return rows
