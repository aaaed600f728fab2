"""Short messages that tell the model what happened around it."""

from collections.abc import Iterable

from triode.pipeline.history import Message, Text, ToolResult

RESULT_LOST = "Interrupted: triode stopped during this call, which may have partly run."
NOT_STARTED = "Interrupted before it started; nothing was run."
NOT_FINISHED = "Interrupted before it finished."
NO_RESULT_YET = "This call is still running."
STILL_RUNNING = "[still running with session ID"
CUT = "\n[cut off here by an interruption]"


def note(topic: str, text: str) -> Message:
    """A message from triode to the model, wrapped in a tag that names its topic."""
    return Message("user", (Text(f"<{topic}>\n{text}\n</{topic}>"),), topic=topic)


INTERRUPTED = note(
    "turn_aborted",
    "The user interrupted the turn on purpose. Its running commands were stopped and may have "
    "left work half done.",
)
CRASHED = note(
    "turn_aborted",
    "triode stopped in the middle of the turn, which interrupted it. All commands and "
    "background jobs were stopped and may have left work half done.",
)
SENT_BEFORE_STOP = note(
    "turn_aborted",
    "The message above was sent before the last turn was stopped. Act on it only as far as the "
    "user's next message still wants it.",
)
SIDE_QUESTION = note(
    "side_question",
    "The user has a question on the side, which follows. Answer it from what you know, without "
    "tools. Your work goes on separately, and neither question nor answer will be part of it.",
)
OUTPUT_LIMIT = note(
    "output_limit", "Your response was cut at the output limit. Go on, in smaller pieces."
)
WINDOW_NEARLY_FULL = note(
    "context_window",
    "Your context window is nearly full, so older history will soon be replaced by a summary. "
    "Carry on, and keep command output small.",
)


def repeated(name: str, times: int) -> Message:
    return note(
        "repeated_call",
        f"You have made the same {name} call {times} times with the same result. Try something "
        "else, or stop and explain what is in the way.",
    )


def limit_near(limit: str) -> Message:
    return note(
        "limit", f"This turn has nearly used its limit of {limit}. Wrap up and report what remains."
    )


def schema_mismatch(problem: str) -> Message:
    return note(
        "invalid_answer",
        f"Your answer does not match the required JSON schema: {problem}\n"
        "Reply with the corrected JSON and nothing else.",
    )


def files_reverted(paths: tuple[str, ...], undone: bool, worktree: str | None) -> Message:
    where = f" in the worktree {worktree}" if worktree else ""
    action = "undid" if undone else "brought back"
    return note("files", f"The user {action} your changes{where} to: {', '.join(paths[:50])}")


_REVERTED = "back to the last commit. Do not redo that change."


def change_reverted(what: str) -> Message:
    return note("files", f"The user took {what} {_REVERTED}")


def is_change_reverted(item: object) -> bool:
    if not (isinstance(item, Message) and item.topic == "files"):
        return False
    return any(isinstance(part, Text) and _REVERTED in part.text for part in item.content)


def revert_reversed(paths: tuple[str, ...], undone: bool) -> Message:
    names = ", ".join(paths[:50])
    if undone:
        return note("files", f"The user undid their revert, so the change is back in: {names}")
    return note("files", f"The user redid their revert, so the change is gone again from: {names}")


def worktree_merged(name: str, conflicts: list[str]) -> Message:
    unsettled = f" These conflicted: {', '.join(conflicts[:50])}" * bool(conflicts)
    return note("files", f"The user merged the worktree {name} into these files.{unsettled}")


def job_ended(number: int, script: str, ending: str, tail: str) -> Message:
    return note("background_job", f"Session {number} (`{script[:200]}`) {ending}.\n{tail}".strip())


def fresh_image(history: Iterable[object]) -> list[Message]:
    """For a thread that goes on in a new container. One that has run nothing has lost nothing."""
    if not any(isinstance(item, ToolResult) for item in history):
        return []
    text = (
        "The container has started afresh from its image. The workspace is as it was, but what "
        "you installed or changed in the rest of the container is gone."
    )
    return [note("container", text)]


def server_opened(port: int, url: str, remark: str | None) -> str:
    moved = f" {remark} Commands still use port {port}." if remark else ""
    return f"[The user can open port {port} at {url}.{moved}]"


def job_blocked(host: str, may_escalate: bool) -> str:
    advice = f' If it is needed, restart the job with grant: ["{host}"].' if may_escalate else ""
    return f"[The sandbox blocked {host}.{advice}]"


def job_news(number: int, lines: list[str]) -> Message:
    return note("background_job", "\n".join([f"Session {number}:", *lines]))


def user_command(script: str, result: str) -> Message:
    return note("user_shell_command", f"The user ran: {script}\n{result}")


def withheld(names: list[str]) -> Message:
    return note(
        "withheld_variables",
        f"Commands do not get these secret variables: {', '.join(names)}. If one is needed, "
        "ask the user to list it in the setting shell_environment_policy.pass_through.",
    )
