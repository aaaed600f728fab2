"""The layers of the prompt. History only grows, so a layer that changes is said again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.choices import ApprovalPolicy
from triode.pipeline.config.schema import Config, Personality
from triode.pipeline.config.settings import Settings
from triode.pipeline.history import Message, Text, text_of
from triode.pipeline.prompt.notes import note
from triode.pipeline.sampling import ToolSpec

# MERGED pipeline/prompt/context: The layers of the prompt. History only grows, so a layer that changes is said again.
# In the order in which they are said. These outlast a compaction.
_FROM_DEVELOPER = ("model", "developer", "mode")
TOPICS = (
    *_FROM_DEVELOPER,
    *("tools", "skills", "memory", "project_instructions", "environment_context", "permissions"),
)
_SUPERSEDES = "This replaces the earlier project instructions.\n\n"

_APPROVALS: dict[ApprovalPolicy, str] = {
    "on-request": "You may ask the user for more.",
    "on-failure": "When the sandbox blocks a command, the user is asked about running it again.",
    "untrusted": "The user approves each patch, and each command that does more than read.",
    "never": "Nobody can approve more, so do not ask.",
}


class Document(Struct, frozen=True):
    path: Path
    text: str


@cache
def model_instructions(small: bool) -> str:
    return Path(__file__).with_name("small.md" if small else "base.md").read_text().strip()


def fit_documents(documents: Sequence[Document], budget: int) -> tuple[list[Document], list[str]]:
    """Spends the budget from the nearest file outwards. Also returns a warning for each cut."""
    fitted, warnings = [], []
    for document in reversed(documents):
        data = document.text.encode()
        text = data[:budget].decode(errors="ignore")
        if len(data) > budget:
            text += f"\n[truncated after {budget} bytes; read the file for the rest]"
            warnings.append(
                f"{document.path} was truncated to {budget} bytes; "
                "raise project_doc_max_bytes to give the model all of it"
            )
        budget = max(0, budget - len(data))
        fitted.append(Document(document.path, text))
    return fitted[::-1], warnings


def project_instructions(documents: Sequence[Document]) -> str:
    return "\n\n".join(f"# {document.path}\n{document.text.strip()}" for document in documents)


def environment(cwd: Path, shell: str, now: datetime) -> str:
    return f"cwd: {cwd}\nshell: {shell}\ndate: {now:%Y-%m-%d}\ntime zone: {now:%Z (UTC%z)}"


def permissions(sandbox: str, policy: ApprovalPolicy) -> str:
    return f"{sandbox}\n{_APPROVALS[policy]}"


def model_switch(name: str, instructions: str | None) -> str:
    switch = f"The conversation now goes on with the model {name}."
    return f"{switch} Its instructions:\n\n{instructions}" if instructions else switch


def changes(layers: Mapping[str, str], told: Mapping[str, Message]) -> Iterator[Message]:
    """A message for each layer whose text is not what the model was last told."""
    for topic in TOPICS:
        text, earlier = layers.get(topic), told.get(topic)
        if not text and not earlier:
            continue
        text = text or "None apply any longer."
        if earlier and text_of(earlier.content).replace(_SUPERSEDES, "") == _wrap(topic, text):
            continue
        if earlier and topic == "project_instructions":
            text = _SUPERSEDES + text
        if topic in _FROM_DEVELOPER:
            yield Message("developer", (Text(_wrap(topic, text)),), topic=topic)
        else:
            yield note(topic, text)


def _wrap(topic: str, text: str) -> str:
    return text_of(note(topic, text).content)


# MERGED pipeline/prompt/spare: The room in a first request that notes, the skills' catalogue and MCP tools share.
# What the instructions, the built-in tools and the environment leave of 8,000 bytes.
SPARE_BYTES = 1250
# What the wordiest wire format puts around one message, and around one tool.
_MESSAGE_FRAME, _TOOL_FRAME = 100, 35


def room_beside(layers: Mapping[str, str]) -> int:
    """The mode does not count, or each change of it would have the catalogue said again."""
    return SPARE_BYTES - sum(layer_bytes(text) for topic, text in layers.items() if topic != "mode")


def layer_bytes(text: str) -> int:
    return len(msgspec.json.encode(text)) + _MESSAGE_FRAME if text else 0


def tools_bytes(specs: Iterable[ToolSpec]) -> int:
    return sum(len(msgspec.json.encode(spec.as_function())) + _TOOL_FRAME for spec in specs)


# MERGED pipeline/modes: Plan mode and personality: what the model is told of them, and what holds it to plan mode.
_PLAN_MODE = """\
Plan mode is on: the sandbox is read-only, and patches and escalation are refused. Read the code \
until you know what the task takes. Settle what only the user can decide with request_user_input. \
Then answer with a plan that someone could carry out without this conversation: the goal, the \
changes by file, how to check them, and the risks. The user is then offered to have it \
implemented, so do not ask whether to go on."""
_PERSONALITIES: dict[Personality, str] = {
    "none": "",
    "friendly": "Be warm and encouraging, and give your reasons as a patient teammate would.",
    "pragmatic": "Be direct and brief. State facts, trade-offs and next steps; skip pleasantries.",
}


def mode_layer(config: Config) -> str:
    planning = _PLAN_MODE if config.collaboration_mode == "plan" else ""
    return "\n".join(filter(None, [planning, _PERSONALITIES[config.personality]]))


def held_read_only(settings: Settings, reason: str) -> Settings:
    """Unlike `sandbox_mode` alone, this is not lifted by any approval or rule."""
    config = replace(settings.config, sandbox_mode="read-only")
    return replace(settings, config=config, read_only_reason=reason)


def within_mode(settings: Settings) -> Settings:
    config = settings.config
    if config.collaboration_mode != "plan":
        return settings
    effort = config.plan_mode_reasoning_effort or config.model_reasoning_effort
    planning = replace(settings, config=replace(config, model_reasoning_effort=effort))
    return held_read_only(planning, "Plan mode is read-only. Put the change in the plan.")
