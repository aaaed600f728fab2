"""Prepares a turn, in two steps.

`resolve_config` reads the settings and the disk and changes nothing, so it is safe to call
while a turn runs. `apply_config` configures the sandbox and the extensions, so it is called only
between turns.
"""

from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.agents_md import project_documents
from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules, with_rule_hosts
from triode.actors.extensions.base import PromptContribution
from triode.actors.providers.listing import name_to_split, split_name
from triode.actors.providers.model import Model
from triode.actors.system.clock import now_in
from triode.actors.system.files import read_prose
from triode.actors.tools.toolbox import Toolbox, ToolSource
from triode.actors.turn.resources import SessionResources
from triode.pipeline.config.environments import LOCAL
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import BYTES_PER_TOKEN
from triode.pipeline.modes import within_mode
from triode.pipeline.prompt import context
from triode.pipeline.prompt.context import Layers
from triode.pipeline.protocol.overrides import with_overrides
from triode.pipeline.sampling import ModelRequest
from triode.pipeline.transcript.records import InstructionsRecord
from triode.pipeline.transcript.settings import environment_of, remembered
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.turn_config import TurnConfig


class TurnSetup(Struct, frozen=True, kw_only=True):
    """A configuration that has been applied, with the prompt and the tools that follow from it."""

    config: TurnConfig
    model: Model
    toolbox: Toolbox
    may_escalate: bool  # The user, a reviewer, a hook or a rule could give a command more rights.
    instructions: InstructionsRecord
    system_prompt: str  # The instructions as they are sent.
    layers: Layers  # Standing context by topic. Each is sent again only if it changes.
    overhead: int  # Tokens of instructions and tools.
    warnings: tuple[str, ...]

    def empty_request(self, turn_id: str) -> ModelRequest:
        return ModelRequest(
            instructions=self.system_prompt, tools=self.toolbox.specs, items=(), turn_id=turn_id
        )


async def changed_caller(
    session: SessionResources,
    caller: Caller,
    overrides: dict[str, Any],
    cwd: str | None,
    is_switch: bool = False,
) -> Caller:
    """The caller with a client's changes. A model may be named as `provider/model`."""
    state, changed = session.journal.state, with_overrides(caller, overrides, cwd)
    name = name_to_split(overrides if "model" in overrides else caller.overrides)
    if name is None or session.parent:
        return changed
    # Some clients repeat the model with every request, and that must not move the thread.
    held = remembered(state.settings, caller.cwd)
    if name == (caller.overrides if "model_provider" in caller.overrides else held).get("model"):
        return changed
    settings = thread_settings(caller if is_switch else changed, state)
    chosen = await split_name(session.models.providers, name, settings, is_switch)
    return with_overrides(changed, chosen, None)


async def resolve_config(session: SessionResources, caller: Caller) -> tuple[TurnConfig, Model]:
    if parent := session.parent:
        settings, rules = parent.settings, parent.root.config.rules
        permissions = parent.restrict(session.sandbox.permissions(settings))
    else:
        settings = thread_settings(caller, session.journal.state)
        rules = await trio.to_thread.run_sync(load_rules, settings, abandon_on_cancel=True)
        settings = with_rule_hosts(settings, rules)
        permissions = session.sandbox.permissions(settings)
    model = await session.models.choose(settings)
    if machine := session.machine.for_settings(settings):
        return await machine.describe(settings, permissions, rules, model), model
    documents, warnings = project_documents(settings, permissions)
    if model.facts.small:
        documents, cuts = context.fit_documents_to_small_model(documents, model.name)
        warnings += cuts
    config = TurnConfig(
        settings=settings,
        permissions=permissions,
        rules=rules,
        provider_id=model.provider_id,
        target=model.target,
        shell=await session.sandbox.shell(settings),
        documents=tuple(documents),
        warnings=(*settings.warnings, *rules.warnings, *warnings),
        role=parent.role if parent else None,
        inherited=parent.root.config if parent else None,
    )
    return config, model


async def apply_config(
    session: SessionResources, config: TurnConfig, model: Model, subagents: ToolSource
) -> TurnSetup:
    state, extensions = session.journal.state, session.extensions
    session.sandbox.configure(config.settings)
    session.secrets.configure(config.settings)
    contribution = await extensions.configure(config)
    instructions = state.instructions or InstructionsRecord(
        context.model_instructions(model.facts.small),
        model.name,
        extensions.listed_tools(contribution.layers),
    )
    instructions = _with_users_instructions(instructions, config.settings)
    machine = session.machine.in_use = session.machine.for_settings(config.settings)
    (machine or session.jobs).tell_output(not contribution.checks_output)
    may_escalate = _has_approver(config, contribution) or config.rules.allows_any
    toolbox = Toolbox(
        config,
        replace(session.tools, placed=machine.forwarded) if machine else session.tools,
        state.header.dynamic_tools,
        extensions.active if machine else [subagents, *extensions.active],
        instructions.tools,
        may_escalate,
    )
    layers = _layers(config, contribution)
    layers["model"] = _model_switch(state, instructions, model)
    redact, prompt = session.secrets.redactor.redact, instructions.text
    if model.facts.small and config.documents:
        prompt = redact(context.with_agents_md(prompt, config.documents))
    return TurnSetup(
        config=config,
        model=model,
        toolbox=toolbox,
        may_escalate=may_escalate,
        instructions=instructions,
        system_prompt=prompt,
        layers={topic: redact(text) for topic, text in layers.items()},
        overhead=len(msgspec.json.encode((prompt, toolbox.specs))) // BYTES_PER_TOKEN,
        warnings=(*config.warnings, *contribution.warnings),
    )


def thread_settings(caller: Caller, state: ThreadState) -> Settings:
    """The caller's settings, with those that the thread remembers. Raises if one is bad."""
    if not caller.cwd.is_dir():
        raise TriodeError(f"the working folder {caller.cwd} does not exist")
    # A default that has changed since must not move the thread away from its files.
    own, held = environment_of(state.settings), remembered(state.settings, caller.cwd)
    settings = load_settings(caller, held | {"environment": own} if own else held)
    if own not in (None, settings.config.environment):
        where = "on this machine" if own == LOCAL else f"in {own}"
        raise TriodeError(
            f"This thread runs {where}, and cannot move to {settings.config.environment}. "
            "Start a new thread there."
        )
    return within_mode(settings)


def _layers(config: TurnConfig, contribution: PromptContribution) -> Layers:
    settings = config.settings
    layers: Layers = {"developer": settings.config.developer_instructions or ""}
    if config.target.facts.small:  # It cannot ask for a grant, and every extra word distracts it.
        return layers
    now, shell = now_in(settings.caller.env.get("TZ")), Path(config.shell).name
    sandbox = config.remote.sandbox if config.remote else config.permissions.describe()
    may_ask = _has_approver(config, contribution) and not settings.read_only_reason
    asking = settings.config.approval_policy if may_ask else "never"
    layers["project_instructions"] = context.project_instructions(config.documents)
    layers |= contribution.layers
    layers["environment_context"] = context.environment(config.shown_cwd, shell, now)
    layers["permissions"] = context.permissions(sandbox, asking)
    return layers


def _has_approver(config: TurnConfig, contribution: PromptContribution) -> bool:
    own = config.settings.config
    return not own.headless or own.approvals_reviewer == "auto_review" or contribution.may_approve


def _with_users_instructions(record: InstructionsRecord, settings: Settings) -> InstructionsRecord:
    text, file = settings.config.instructions, settings.config.model_instructions_file
    if text is None and file and (text := read_prose(Path(file))) is None:
        raise TriodeError(f"model_instructions_file: {file} does not exist")
    return replace(record, text=text) if text else record


def _model_switch(state: ThreadState, instructions: InstructionsRecord, model: Model) -> str:
    """The message about a change of model. After a small model, it has the full instructions."""
    if model.name == instructions.model and "model" not in state.latest_by_topic:
        return ""
    outgrown = instructions.text == context.model_instructions(True) and not model.facts.small
    return context.model_switch(model.name, context.model_instructions(False) if outgrown else None)
