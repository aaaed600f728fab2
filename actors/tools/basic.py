"""The small built-in tools: `update_plan` and `request_user_input`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.protocol.notifications import PlanUpdated
from triode.pipeline.protocol.questions import Answers, Option, UserInputRequest, UserQuestion
from triode.pipeline.protocol.threads import PlanStep
from triode.pipeline.transcript.records import PlanRecord


class ProposedStep(Struct, frozen=True):
    step: str
    status: Literal["pending", "in_progress", "completed"]


class UpdatePlan(Struct, frozen=True):
    plan: tuple[ProposedStep, ...]
    explanation: str | None = None


async def _update_plan(call: Call, arguments: UpdatePlan) -> ToolOutput:
    plan = tuple(
        PlanStep(step.step, "inProgress" if step.status == "in_progress" else step.status)
        for step in arguments.plan
    )
    updated = PlanUpdated(*call.journal.ids, plan, arguments.explanation)
    await call.journal.record(PlanRecord(plan), updated)
    return ToolOutput("Plan updated")


UPDATE_PLAN = Tool(
    "update_plan",
    "Replace the plan that the user sees. Keep one step in progress.",
    UpdatePlan,
    _update_plan,
    concurrency="independent",
)


class Asked(Struct, frozen=True):
    id: str
    question: str
    header: str = ""
    options: tuple[Option, ...] = ()


class RequestUserInput(Struct, frozen=True):
    questions: Annotated[tuple[Asked, ...], Meta(min_length=1, max_length=5)]


async def _request_user_input(call: Call, arguments: RequestUserInput) -> ToolOutput:
    questions = tuple(
        UserQuestion(asked.id, asked.header, asked.question, asked.options or None)
        for asked in arguments.questions
    )
    answers: Answers = await call.journal.ask(
        UserInputRequest(*call.journal.ids, call.id, questions)
    )
    if not any(answer.answers for answer in answers.answers.values()):
        return ToolOutput(
            "Nobody can answer. Choose sensibly, and say what you chose.", failed=True
        )
    return ToolOutput(msgspec.json.encode(answers).decode())


REQUEST_USER_INPUT = Tool(
    "request_user_input",
    "Ask the user to settle a choice that you cannot.",
    RequestUserInput,
    _request_user_input,
    concurrency="independent",
)
