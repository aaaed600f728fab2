"""Decides what a compaction summarises, and builds the history that follows it.

When a request nears the model's context window, the older part of the history is replaced by a
summary. `actors/compactor.py` decides when, and calls the model. The steps themselves are here:

1. `choose_split` divides the history into an older and a recent part. It cuts only between steps,
   since providers refuse a call without its result, or reasoning without what it led to.
2. `tokens_freed` estimates the gain, so that a useless compaction is skipped.
3. The model is sent the older part and `summary_request`. If even that overflows, `halved` shrinks
   it. If the answer fails `is_useful`, `fallback_summary` writes one without a model.
4. `compacted` builds the new history.
5. If the recent part alone still overflows, `clipped` shortens its tool results.

The new history holds, in this order:

    the latest message of each prompt layer   unchanged, so project rules are never paraphrased
    the provider's own compaction item        only where the provider compacts on its side
    the summary                               with the plan and the files read and changed
    the user's unfinished requests            unchanged, so the task is never paraphrased
    the recent part                           unchanged

A request is unfinished if it lies at or after `Conversation.live_from`, which moves forward when a
turn completes with an answer. Finished requests survive only in the summary, so that the model does
not do them again. The plan and the lists of files are computed, not left to the model, and so do
not decay over repeated compactions. All sizes are estimates, from `history.item_tokens`.
"""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.schema import Config
from triode.pipeline.history import (
    BYTES_PER_TOKEN,
    Hosted,
    Item,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    from_model,
    item_tokens,
    text_of,
    text_tokens,
    tokens_in,
)
from triode.pipeline.output import clip
from triode.pipeline.prompt import context, notes
from triode.pipeline.transcript.records import Conversation, latest_files

_REQUEST = """\
Stop the task for a moment, and call no tools. The conversation above is about to be replaced by \
your summary of it, so write all that you need in order to carry on: what is finished; what is \
in progress and comes next; decisions and their reasons; the user's wishes and constraints; what \
failed; exact paths, names, commands and error text. Be brief: at most {words} words."""
_PREAMBLE = (
    "Older history was replaced by this summary. It is a record of the past, not a request: "
    "what the user now wants is in the messages after it."
)
_CHANGED = re.compile(r"\*\*\* (?:Add File|Update File|Delete File|Move to): ([^\n\"\\]+)")
_FILE_PATH = re.compile(r"""\bfile_path"?: ?["']([^\n"'\\]+)""")
_READER = re.compile(r"\b(?:cat|head|tail|sed|nl|bat)\s([^|;&<>]*)")
_FILE_NAME = re.compile(r"(?<!\S)['\"]?([\w./-]*\w\.[A-Za-z]\w*)['\"]?(?![^\s\"}])")


class Window(Struct, frozen=True):
    """A context window, in tokens: how much may be used, and at which size to compact."""

    usable: int
    threshold: int

    @classmethod
    def of(cls, size: int, config: Config) -> "Window":
        usable = size * 95 // 100
        return cls(usable, min(usable * 8 // 10, config.model_auto_compact_token_limit or usable))

    @property
    def recent(self) -> int:
        """How much of the latest history a compaction keeps unchanged."""
        return min(self.threshold // 4, 20_000)

    @property
    def summary(self) -> int:
        """How long a summary should be."""
        return min(self.threshold // 5, 8_000)


def choose_split(history: Sequence[Item], keep: int) -> int:
    """Where the recent part begins: it is the last whole steps that fit in `keep` tokens.

    The last step is kept however large its results are, since results can be clipped. It is not
    kept if its calls alone are too large.
    """
    split, kept, has_results = len(history), 0, False
    for start in reversed(list(_step_starts(history))):
        step = history[start:split]
        results = tokens_in(item for item in step if isinstance(item, ToolResult))
        size = tokens_in(step)
        kept += size
        if kept > keep and (has_results or not results or size - results > 2 * keep):
            break
        split, has_results = start, has_results or bool(results)
    return split


def tokens_freed(conversation: Conversation, split: int, window: Window) -> int:
    """The tokens that a compaction would free, before its summary is counted."""
    older = conversation.history[:split]
    kept = [*_prompt_layers(older), *_unfinished_requests(conversation, split, window)]
    return tokens_in(older) - tokens_in(kept)


def summary_request(window: Window, config: Config, focus: str | None) -> Message:
    text = config.compact_prompt or _REQUEST.format(words=window.summary // 3)
    return Message("user", (Text(f"{text}\nFocus on: {focus}" if focus else text),))


def halved(older: Sequence[Item]) -> list[Item]:
    """For a summary request that overflows: the same items, with the older half abridged."""
    split = choose_split(older, tokens_in(older) // 2)
    return [notes.note("summary", fallback_summary(older[:split], 1000)), *older[split:]]


def is_useful(summary: str, older: Sequence[Item], window: Window) -> bool:
    """Whether a summary says something, and is clearly shorter than what it replaces."""
    most = max(200, min(window.summary * 3 // 2, tokens_in(older) * 3 // 4))
    return bool(summary.strip()) and text_tokens(summary) <= most


def fallback_summary(older: Sequence[Item], tokens: int) -> str:
    """A summary made without a model: the start and the end of a log of what happened."""

    def lines() -> Iterator[str]:
        for item in older:
            match item:
                case Message(topic="summary"):
                    body = text_of(item.content).partition(_PREAMBLE)[2]
                    yield clip(body.partition("\n\n## Carried over")[0].strip(), tokens * 2)
                case Message(topic=None):
                    yield f"{item.role} said: {text_of(item.content)[:300]}"
                case ToolCall():
                    yield f"called {item.name}: {item.arguments[:120]}"
                case ToolResult(failed=True):
                    yield f"failed: {text_of(item.content)[-120:]}"

    return clip("\n".join(lines()), tokens * BYTES_PER_TOKEN)


def compacted(
    conversation: Conversation,
    split: int,
    summary: str,
    window: Window,
    hosted: Hosted | None,
    written: Sequence[str] = (),
    cwd: str = "",
) -> Conversation:
    """Project rules, the summary, the live requests and the recent steps, in that order.

    `written` are the files that the running turn has changed, by whatever means.
    """
    older, recent = conversation.history[:split], conversation.history[split:]
    newly_read, newly_changed = _files_in(older)
    read = latest_files(conversation.files_read, newly_read)
    paths = (*conversation.files_changed, *written, *newly_changed)
    changed = latest_files([path.removeprefix(cwd and cwd + os.sep) for path in paths])
    plan = "".join(f"\n- [{step.status}] {step.step}" for step in conversation.plan)
    facts = {"Plan": plan, "Files read": ", ".join(read), "Files changed": ", ".join(changed)}
    carried = "".join(f"\n{name}: {value}" for name, value in facts.items() if value)
    text = f"{_PREAMBLE}\n\n{summary.strip()}" + (carried and f"\n\n## Carried over{carried}")
    head: list[Item] = [*_prompt_layers(older), *([hosted] if hosted else [])]
    head.append(notes.note("summary", text))
    live = _unfinished_requests(conversation, split, window)
    finished = _without_warnings(recent[: max(0, conversation.live_from - split)])
    history = (*head, *live, *_without_warnings(recent))
    live_from = len(head) + len(finished)
    return replace(
        conversation, history=history, live_from=live_from, files_read=read, files_changed=changed
    )


def without_reasoning(conversation: Conversation) -> Conversation:
    """For a model whose reasoning is valid only after the history that has just been replaced."""
    history, live_from = conversation.history, conversation.live_from
    live_from -= sum(isinstance(item, Reasoning) for item in history[:live_from])
    kept = tuple(item for item in history if not isinstance(item, Reasoning))
    return replace(conversation, history=kept, live_from=live_from)


def clipped(conversation: Conversation, tokens: int) -> Conversation:
    """The last resort, when even the recent steps overflow: their results share `tokens`."""
    results = sum(isinstance(item, ToolResult) for item in conversation.history)
    share = max(100, tokens // max(1, results))

    def shrink(item: Item) -> Item:
        if not isinstance(item, ToolResult) or item_tokens(item) <= share:
            return item
        text = clip(text_of(item.content), share * BYTES_PER_TOKEN) or "[image removed]"
        return replace(item, content=(Text(text),))

    return replace(conversation, history=tuple(map(shrink, conversation.history)))


def _step_starts(history: Sequence[Item]) -> Iterator[int]:
    """The positions at which a cut parts no call from its result, nor reasoning from its call."""
    for position in range(1, len(history)):
        item, previous = history[position], history[position - 1]
        if not isinstance(item, ToolResult) and not (from_model(previous) and from_model(item)):
            yield position


def _without_warnings(items: Sequence[Item]) -> list[Item]:
    return [item for item in items if item != notes.WINDOW_NEARLY_FULL]


def _prompt_layers(older: Sequence[Item]) -> list[Message]:
    latest = {item.topic: item for item in older if isinstance(item, Message)}
    return [latest[topic] for topic in context.TOPICS if topic in latest]


def _unfinished_requests(conversation: Conversation, split: int, window: Window) -> list[Message]:
    """The user's unfinished requests before `split`.

    The oldest are dropped only if together they fill half the window. Notes of interruptions are
    kept too, or a request that the user stopped would look pending.
    """
    requests = [
        (position, item)
        for position, item in enumerate(conversation.history)
        if position >= conversation.live_from
        and isinstance(item, Message)
        and item.role == "user"
        and item.topic in (None, notes.INTERRUPTED.topic)
    ]
    size = tokens_in(item for _, item in requests)
    while len(requests) > 1 and size > window.usable // 2:
        size -= item_tokens(requests.pop(0)[1])
    return [item for position, item in requests if position < split]


def _files_in(items: Sequence[Item]) -> tuple[list[str], list[str]]:
    failed = {item.call_id for item in items if isinstance(item, ToolResult) and item.failed}
    read: list[str] = []
    changed: list[str] = []
    for call in items:
        if not isinstance(call, ToolCall) or call.call_id in failed:
            continue
        if patched := _CHANGED.findall(call.arguments):
            changed += patched
        elif named := _FILE_PATH.findall(call.arguments):
            is_edit = re.search("(edit|write)_file", call.name + call.arguments[:100])
            (changed if is_edit else read).extend(named)
        else:
            for operands in _READER.findall(call.arguments):
                read += _FILE_NAME.findall(operands)
    return read, changed
