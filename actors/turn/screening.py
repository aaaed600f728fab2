"""Shows prompt hooks the user's words that reach a model without being a turn's input."""

from typing import Any

from msgspec.structs import replace

from triode.actors.turn.resources import SessionResources
from triode.actors.turn.setup import TurnSetup
from triode.actors.turn.turn import Turn
from triode.actors.undo.recorder import TurnRecorder
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol.base import Request
from triode.pipeline.protocol.extensions import Custom, ReviewStart
from triode.pipeline.protocol.goals import ThreadGoalSet
from triode.pipeline.protocol.requests import ThreadCompactStart, ThreadSideAsk


def prompt_beside_input(request: Request[Any]) -> str | None:
    match request:
        case (
            ThreadSideAsk(question=text)
            | ThreadGoalSet(objective=text)
            | ThreadCompactStart(focus=text)
            | ReviewStart(target=Custom(instructions=text))
        ):
            return text and valid_unicode(text)
    return None


async def screen_prompt(prompt: str, session: SessionResources, setup: TurnSetup) -> None:
    """Raises `Declined` if it is blocked. The hooks run apart from any turn that is running."""
    recorder = TurnRecorder("", setup.config.settings, session.journal, session.secrets)
    apart = replace(Turn(session, setup, None).for_extensions(), recorder=recorder)
    for extension in session.extensions.active:
        await extension.screen(apart, prompt)
