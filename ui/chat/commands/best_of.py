"""What /best-of is given, and the request that it makes. Each front end shows the attempts."""

import re

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.best_of import BestOfStart
from triode.ui.chat.commands.goal import goal_terms, split_options
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.state import AnyChat

SUMMARY = "try a task N times at once, and choose; --until 'CHECK', -m MODEL"
USAGE = "Write it as /best-of N [-m MODEL]... TASK [--until 'CHECK']"


def parse_best_of(text: str) -> tuple[int, str, str | None, tuple[str, ...]]:
    """The count for each model, the task, its check and the models. Several need no count."""
    count = re.match(r"(\d{1,9})(?:\s+|\Z)", text)
    task, options = split_options(text[count.end() if count else 0 :], "--until|--model|-m", USAGE)
    check = dict(options).get("--until")
    models = tuple(value for name, value in options if name != "--until")
    if not (task or check) or not (count or len(models) > 1):
        raise TriodeError(USAGE)
    return int(count[1]) if count else 1, task, check, models


def start_request(
    chat: AnyChat,
    count: int,
    task: str,
    check: str | None,
    models: tuple[str, ...],
    message: TypedMessage | None = None,
) -> BestOfStart:
    """`message` has the images and the editor's context that go with the task."""
    task, terms = goal_terms(task, check, None)
    message = message._replace(text=task) if message else TypedMessage(task)
    return BestOfStart(
        input=message.inputs,
        additional_context=message.context,
        count=count,
        models=models,
        goal=None if check is None else terms,
        cwd=chat.cwd,
        thread_id=chat.thread_id,
    )
