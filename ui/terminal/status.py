"""The rows around the composer (the turn, the pending messages, the footer), and the title."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import trio

from triode.pipeline.protocol.threads import ThreadSettings, TokenCounts, TokenUsage, TurnStatus
from triode.pipeline.text import spelled_line
from triode.ui import humanize
from triode.ui.best_of import result_text, spent_text
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import (
    ACCENT,
    AGENT_MARKS,
    BOLD,
    FAINT,
    GOAL_STATES,
    PLAIN,
    WARN,
    Row,
    Span,
    goal_tokens,
)
from triode.ui.chat.state import AnyChat, RunningAttempts, RunningTurn, RunningVoice, queued_message
from triode.ui.terminal.render.cells import tree_rows
from triode.ui.terminal.render.rows import INDENT, clip, width_of, wrap
from triode.ui.text import one_line
from triode.ui.wording import model_name, permissions, retry_cause, workplace

SPINNER = "◐◓◑◒"
SPINS_PER_SECOND = 4
TURN_MARKS: dict[TurnStatus, Span] = {
    "inProgress": AGENT_MARKS["running"],
    "completed": AGENT_MARKS["completed"],
    "failed": AGENT_MARKS["errored"],
    "interrupted": AGENT_MARKS["interrupted"],
}
MICROPHONE_ON = "● Microphone on"
_NO_USAGE = TokenUsage(TokenCounts(), TokenCounts(), None, 0, None)


def working_rows(turn: RunningTurn, keys: str, width: int, animated: bool) -> list[Row]:
    """The spinner with what the turn is doing, then its sub-agents or the cause of a retry."""
    now, spinner = trio.current_time(), _spinner(animated)
    if turn.retry and not turn.stopping:
        error, due = turn.retry
        when = f" in {math.ceil(due - now)}s" if due > now else ""
        attempt = f" · attempt {error.attempt} of {error.max_attempts} · esc to stop"
        cause = wrap([(PLAIN, retry_cause(error.error))], width, INDENT)
        return [clip([spinner, (WARN, f"Retrying{when}"), (FAINT, attempt)], width), *cause[:3]]
    activity = next(iter(turn.hooks.values()), turn.waiting or "Working")
    label = (BOLD, "Stopping" if turn.stopping else activity)
    elapsed = f" · {humanize.duration(now - turn.began)} · {keys}"
    tree = tree_rows(sorted(turn.agents.values(), key=lambda each: each.path.split("/")), width)
    return [clip([spinner, label, (FAINT, elapsed)], width), *tree]


def attempts_rows(running: RunningAttempts, width: int, animated: bool) -> list[Row]:
    """The spinner, and what each attempt is doing or how it has ended."""
    best_of = running.best_of
    label = f"Best of {best_of.count}"
    if len(best_of.attempts) < best_of.count:
        label = f"Copying the project, {len(best_of.attempts) + 1} of {best_of.count}"
    elapsed = f" · {humanize.duration(trio.current_time() - running.began)} · esc to stop all"
    rows = [
        [_spinner(animated), (BOLD, "Stopping" if running.stopping else label), (FAINT, elapsed)]
    ]
    for each in best_of.attempts:
        is_running = each.status == "inProgress"
        state = running.doing.get(each.name, "") if is_running else result_text(best_of, each)
        facts = " · ".join(filter(None, [each.model, spent_text(each), state]))
        rows.append([*INDENT, TURN_MARKS[each.status], (PLAIN, each.name), (FAINT, f"  {facts}")])
    return [clip(row, width) for row in rows]


def voice_rows(voice: RunningVoice | None, width: int) -> list[Row]:
    if voice is None:
        return []
    if voice.is_dictation:
        keys = "enter finishes · esc discards" if voice.is_recording else "esc discards"
    else:
        keys = "esc interrupts it" if voice.is_speaking else "ctrl+s ends"
    microphone = (WARN, f"{MICROPHONE_ON} " * voice.is_recording)
    return [clip([*INDENT, microphone, (PLAIN, voice.status), (FAINT, f" · {keys}")], width)]


def _spinner(animated: bool) -> Span:
    phase = int(trio.current_time() * SPINS_PER_SECOND) % len(SPINNER) if animated else 0
    return ACCENT, f"{SPINNER[phase]} "


def turn_keys(chat: AnyChat) -> str:
    escape = "esc to send now" if chat.sent else "esc to stop"
    if chat.sent and chat.turn and chat.turn.is_review:
        escape = "esc to stop the review and send now"
    return f"{escape} · ctrl+b to background" if chat.waits_for_command else escape


def pending_rows(chat: AnyChat, width: int) -> list[Row]:
    waiting = [(chat.sent_label, each) for each in chat.sent.values()]
    kind = "queued" if chat.busy else "queued, enter sends it"
    waiting += [(kind, queued_message(each)) for each in chat.stored]
    waiting += [("queued", each) for each in chat.queued]
    kind = f"on the side, {'/side' if chat.busy else 'esc'} cancels it"
    waiting += [(kind, TypedMessage(each.text)) for each in chat.side_questions]
    return [
        clip([(FAINT, f"  ↳ {kind}: "), (PLAIN, message.text[: 2 * width])], width)
        for kind, message in waiting
    ]


def footer_rows(chat: AnyChat, width: int, hint: Span, user_home: PurePath) -> list[Row]:
    """On a narrow screen the facts take more rows, and only an unimportant hint is dropped."""
    if chat.settings is None:
        return wrap([hint], width, INDENT)
    facts = [*_facts(chat, chat.settings), (FAINT, _place(chat, user_home, width - 2))]
    rows = _flowed(facts, width)
    gap = width - width_of(rows[-1]) - width_of([hint]) - 1
    if hint[1] and gap >= 3:
        rows[-1] += [(PLAIN, " " * gap), hint]
    elif hint[0] != FAINT:
        rows += wrap([hint], width, INDENT)
    return rows


def window_title(chat: AnyChat, is_asking: bool) -> str:
    """What matters comes first, since a tab shows only the start."""
    state = "Needs you" if is_asking else "Working" if chat.busy else ""
    parts = (state, chat.name or "", PurePath(chat.files_cwd).name, "triode")
    return " · ".join(one_line(part, 40) for part in parts if part)


def _facts(chat: AnyChat, settings: ThreadSettings) -> Iterator[Span]:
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
    if (goal := chat.goal) and goal.status != "complete":
        yield ACCENT, f"{GOAL_STATES[goal.status][0]} {goal_tokens(goal)}"
    if chat.jobs:
        yield ACCENT, f"{humanize.count(len(chat.jobs), 'job')} (/ps)"


def _place(chat: AnyChat, user_home: PurePath, width: int) -> str:
    """The folder and its branch. A long path loses its start, which says the least."""
    branch = f" ({one_line(spelled_line(chat.branch), max(width // 3, 8))})" if chat.branch else ""
    folder = workplace(chat.settings, humanize.short_path(chat.cwd, user_home, "~"))
    parts = folder.split("/")
    cut = f"{parts[0]}…" if chat.host else "…"  # The host stays.
    tails = [folder, *("/".join([cut, *parts[at:]]) for at in range(2, len(parts)))]
    if (chat.branch or "").startswith("triode/"):  # A worktree's branch says more than its path.
        return tails[-1] + branch
    fitting = (tail for tail in tails if width_of([(FAINT, tail + branch)]) <= width * 3 // 4)
    return next(fitting, tails[-1]) + branch


def _flowed(facts: Sequence[Span], width: int) -> list[Row]:
    """Puts as many facts on each row as fit."""
    rows: list[Row] = []
    for fact in facts:
        if rows and width_of(longer := [*rows[-1], (FAINT, " · "), fact]) <= width:
            rows[-1] = clip(longer, width)
        else:
            rows.append(clip([*INDENT, fact], width))
    return rows
