"""`notify`: a program that is told of each finished turn, in its last argument."""

from typing import TYPE_CHECKING

import msgspec

from triode.actors.config.unsandboxed import notify_hook
from triode.actors.extensions.hooks.runner import HookCall, Runner
from triode.pipeline.errors import TriodeError
from triode.pipeline.output import clip

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn

# An argument may hold 128 KB, and JSON spells some characters with six bytes.
_ANSWER_BYTES, _INPUT_BYTES = 12_000, 6_000


async def notify(runner: Runner, turn: "Turn", typed: list[str]) -> None:
    if not (hook := notify_hook(turn.setup.settings)):
        return
    try:
        if (ended := await runner.run(HookCall(turn, hook, None, (_news(turn, typed),)))).status:
            raise TriodeError(f"exit code {ended.status}. {clip(ended.stderr, 500)}".strip())
    except TriodeError as error:
        await turn.around.warn_once(f"notify failed: {error}")


def _news(turn: "Turn", typed: list[str]) -> str:
    latest = typed[-20:]
    news = {
        "type": "agent-turn-complete",
        "thread-id": turn.journal.thread_id,
        "turn-id": turn.id,
        "cwd": str(turn.setup.settings.launch.cwd),
        "input-messages": [clip(text, _INPUT_BYTES // len(latest)) for text in latest],
        "last-assistant-message": turn.answer and clip(turn.answer.text, _ANSWER_BYTES),
    }
    return msgspec.json.encode(news).decode()
