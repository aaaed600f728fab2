"""/goal."""

import re
from dataclasses import dataclass

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.goals import changed_tests_text
from triode.pipeline.protocol.goals import ThreadGoalClear, ThreadGoalSet
from triode.pipeline.protocol.threads import GoalTerms
from triode.ui.chat.frontend import View
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import FAINT, Choice, goal_note, notice, warning
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.state import AnyChat
from triode.ui.text import one_line

GOAL_FORMS = {
    "/goal TASK --until 'CHECK'": "work until that command passes",
    "/goal TASK": "work until the model says that it is done",
    "/goal TASK --budget 200k": "also stop after that many tokens",
    "/goal": "show the goal",
    "/goal pause, /goal resume": "wait after this round, or go on",
    "/goal budget 400k": "change the budget",
    "/goal clear": "remove the goal",
}
_USAGE = "Write it as /goal OBJECTIVE [--until 'CHECK'] [--budget TOKENS]."
_ACTIONS = "/goal alone shows the goal. It also takes pause, resume, clear or budget TOKENS."
_VALUE = r"""[= ] *("[^"]*"|'[^']*'|[^\s"']+)"""
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}


@dataclass(frozen=True)
class GoalCommands:
    client: Client
    chat: AnyChat
    view: View
    outbox: UserOutbox

    async def goal(self, argument: str) -> None:
        await self.goal_of(TypedMessage(argument))

    async def goal_of(self, message: TypedMessage) -> None:
        thread_id = self.chat.thread_id
        match message.text.lower().split():
            case [] | [_] | ["budget" | "--budget", _] if message.images:
                raise TriodeError(f"An image can go only with a new goal. {_USAGE}")
            case []:
                self._show()
            case ["clear"]:
                cleared = (await self.client.call(ThreadGoalClear(thread_id))).cleared
                self.view.show(notice("The goal is cleared." if cleared else "There is no goal."))
            case ["pause"]:
                await self._change(ThreadGoalSet(thread_id, status="paused"))
            case ["resume"]:
                await self._change(ThreadGoalSet(thread_id, status="active"))
            case ["budget" | "--budget", amount]:
                await self._change(ThreadGoalSet(thread_id, token_budget=_tokens(amount)))
            case [word] if word.isascii() and word.isalpha():
                raise TriodeError(f"One word is too short for a goal. {_ACTIONS}")
            case _:
                objective, terms = parse_goal(message.text)
                if await self._may_replace():
                    self.outbox.send(message._replace(text=objective), terms)

    async def _may_replace(self) -> bool:
        if not (goal := self.chat.goal) or goal.status == "complete":
            return True
        choices = [Choice("Replace it", True), Choice("Keep it", False)]
        about = [(FAINT, one_line(goal.objective, 200))]
        return bool(await self.view.dialogs.choose("Replace the unfinished goal?", choices, about))

    def _show(self) -> None:
        if not (goal := self.chat.goal):
            self.view.show(notice(f"There is no goal. {_USAGE}"))
            return
        changed = changed_tests_text(goal.changed_tests)
        self.view.show(goal_note(goal), *([warning(changed)] if changed else []))
        if goal.status == "active" and not (self.chat.busy or self.chat.goal_goes_on):
            self.view.show(notice("The work has stopped. Send a message or /goal resume to go on."))

    async def _change(self, request: ThreadGoalSet) -> None:
        if not (before := self.chat.goal):
            raise TriodeError(f"There is no goal. {_USAGE}")
        if before.status == "complete":
            raise TriodeError("The goal is already met. /goal OBJECTIVE sets a new one.")
        goal = (await self.client.call(request)).goal
        if goal and goal.status == before.status:  # The chat shows a change of status by itself.
            self.view.show(goal_note(goal))


def split_options(text: str, names: str, usage: str) -> tuple[str, list[tuple[str, str]]]:
    """The options stand before or after the task, which may have any quotes of its own.

    A short one stands only before it, since a task may well end in `python -m pytest`. `names` is
    a regular expression. Returns the task, and each option's name and value in order.
    """
    first, last = rf"\A({names}){_VALUE}(?:\s+|\Z)", rf"\s(?=--)({names}){_VALUE}\Z"
    before: list[tuple[str, str]] = []
    after: list[tuple[str, str]] = []
    while found := re.search(first, text) or re.search(last, text):
        option = found[1], found[2][1:-1] if found[2][0] in "\"'" else found[2]
        (after if found.start() else before).append(option)
        text = (text[: found.start()] + text[found.end() :]).strip()
    if text.startswith("-") or re.search(r"\s--(until|budget)\b", text):
        raise TriodeError(f"{usage} A check of several words needs quotes.")
    return text, [*before, *reversed(after)]


def parse_goal(text: str) -> tuple[str, GoalTerms]:
    text, given = split_options(text, "--until|--budget", _USAGE)
    options = dict(given)
    if not (text or options.get("--until")):
        raise TriodeError(_USAGE)
    return goal_terms(text, options.get("--until"), options.get("--budget"))


def goal_terms(
    objective: str | None, check: str | None, budget: str | None
) -> tuple[str, GoalTerms]:
    if not (objective or check):
        raise TriodeError("Say what is to be done, or give a command that checks it.")
    tokens = None if budget is None else _tokens(budget)
    return objective or f"Make this check pass: {check}", GoalTerms(check, tokens)


def _tokens(amount: str) -> int:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([km]?)", re.sub("[,_]", "", amount.lower()))
    if not found:
        raise TriodeError(f"A budget is a number of tokens, such as 200k, and not {amount}.")
    return round(float(found[1]) * _MULTIPLES[found[2]])
