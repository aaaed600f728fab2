"""Plan mode and personality: what the model is told of them, and the settings that they change."""

from msgspec.structs import replace

from triode.pipeline.config.schema import Config, Personality
from triode.pipeline.config.settings import Settings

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
    """The settings made read-only in a way that no approval or rule can lift."""
    config = replace(settings.config, sandbox_mode="read-only")
    return replace(settings, config=config, read_only_reason=reason)


def within_mode(settings: Settings) -> Settings:
    """The settings as plan mode changes them, if it is on."""
    config = settings.config
    if config.collaboration_mode != "plan":
        return settings
    effort = config.plan_mode_reasoning_effort or config.model_reasoning_effort
    planning = replace(settings, config=replace(config, model_reasoning_effort=effort))
    return held_read_only(planning, "Plan mode is read-only. Put the change in the plan.")
