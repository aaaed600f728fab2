"""The words in which the server's questions are put to the user, and their answers are noted."""

import shlex
from collections.abc import Iterator

from triode.pipeline.protocol.questions import (
    AcceptAlways,
    Answers,
    Approval,
    ApprovalRequest,
    CommandApproval,
    Decision,
    FileChangeApproval,
    UserInputRequest,
    decisions_for,
)
from triode.pipeline.text import spelled_out
from triode.ui.chat.notes import ACCENT, FAINT, GOOD, PLAIN, WARN, Choice, Note


def approval_title(request: ApprovalRequest) -> str:
    if isinstance(request, FileChangeApproval):
        return "Apply this patch?"
    if network := request.network_approval_context:
        others = " and the other hosts below" if len(request.grant.hosts) > 1 else ""
        return f"Let this command connect to {spelled_out(network.host)}{others}?"
    if request.grant.repositories:
        return "Let this command change the repository?"
    if request.stdin:
        return "Type into this command?"
    return "Call this tool?" if request.grant.tool else "Run this command?"


def asked_script(request: CommandApproval) -> str:
    script = "\n".join(each.command for each in request.command_actions) or request.command
    return spelled_out(script)


def approval_reason(request: ApprovalRequest) -> str:
    """Without the grant, which is shown by itself."""
    return request.reason.removesuffix(f"Approving lets it {request.grant}.").strip()


def approval_choices(request: ApprovalRequest) -> Iterator[Choice[Decision]]:
    for decision in decisions_for(request):
        if decision == "accept":
            yield Choice("Yes, once", decision, key="y")
        elif decision == "acceptForSession":
            yield Choice("Yes, for the rest of this session", decision)
        elif decision == "acceptForProject":
            yield Choice("Yes, always in this project", decision, "/permissions takes it back.")
        elif isinstance(decision, AcceptAlways):
            prefix = spelled_out(shlex.join(decision.prefix.words))
            label = f"Yes, always, for commands that start with `{prefix}`"
            yield Choice(label, decision, "Saves a rule that lets them leave the sandbox.")
    yield Choice("No, go on without it", "decline", key="n")


def decision_note(request: ApprovalRequest, approval: Approval) -> Note:
    match approval.decision:
        case "decline" | "cancel":
            note = f": {approval.note}" if approval.note else ""
            what = spelled_out(f" to let it {request.grant}") if request.grant else ""
            return Note([(FAINT, f"You refused{what}{note}")], (WARN, "✗ "))
        case AcceptAlways(prefix):
            scope = f"always, for commands that start with {shlex.join(prefix.words)}"
        case "acceptForProject":
            scope = "always in this project"
        case decision:
            scope = "once" if decision == "accept" else "for this session"
    return Note([(FAINT, spelled_out(f"You allowed it {scope}: {request.grant}"))], (GOOD, "✓ "))


def answer_notes(request: UserInputRequest, answers: Answers) -> Iterator[Note]:
    for question in request.questions:
        given = answers.answers[question.id].answers
        text = "(hidden)" if question.is_secret else "; ".join(given)
        yield Note([(FAINT, f"{question.question} "), (PLAIN, text)], (ACCENT, "? "))
