"""Freezes a turn's settings, so that one value decides what is shown and what runs.

`resolve_config` only reads, so any client may cause it at any time. `apply_config` changes the
sandbox and the extensions, so it is called only between turns.
"""

from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import asdict, replace

from triode.actors.config.agents_md import project_documents
from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules, with_rule_hosts
from triode.actors.extensions.base import PromptContribution
from triode.actors.providers.model import Model
from triode.actors.sandbox import default_shell
from triode.actors.system.clock import now_in
from triode.actors.system.files import read_text
from triode.actors.tools.toolbox import Toolbox
from triode.actors.turn.resources import SessionResources
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import BYTES_PER_TOKEN
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.rules import Rules
from triode.pipeline.prompt import context
from triode.pipeline.prompt.context import within_mode
from triode.pipeline.protocol.overrides import remembered, sandbox_policy
from triode.pipeline.protocol.threads import ThreadSettings
from triode.pipeline.transcript.records import InstructionsRecord
from triode.pipeline.transcript.state import ThreadState

_TOO_SMALL = (
    "AGENTS.md is not given to a model this small, which would take it for the task. "
    'Set small = false under [models."{}"] to send it.'
)


class TurnConfig(Struct, frozen=True):
    settings: Settings
    model: Model
    permissions: Permissions
    rules: Rules
    shell: str
    documents: tuple[context.Document, ...]
    warnings: tuple[str, ...]

    def summary(self) -> ThreadSettings:
        config = self.settings.config
        return ThreadSettings(
            model=self.model.name,
            model_provider=self.model.provider_id,
            cwd=str(self.settings.caller.cwd),
            approval_policy=config.approval_policy,
            approvals_reviewer=config.approvals_reviewer,
            sandbox=sandbox_policy(config),
            reasoning_effort=self.model.effort,
            instruction_sources=tuple(str(document.path) for document in self.documents),
            model_context_window=self.model.facts.context_window,
            mode=config.collaboration_mode,
        )


class Setup(TurnConfig, frozen=True):
    """A configuration that has been applied, with what the extensions then offered."""

    toolbox: Toolbox
    instructed: InstructionsRecord
    layers: dict[str, str]
    overhead: int  # Tokens of instructions and tools.


def thread_settings(caller: Caller, state: ThreadState) -> Settings:
    if not caller.cwd.is_dir():
        raise TriodeError(f"the working folder {caller.cwd} does not exist")
    return within_mode(load_settings(caller, remembered(state.configured, caller.cwd)))


async def _policy(around: SessionResources, caller: Caller) -> tuple[Settings, Rules, Permissions]:
    if parent := around.parent:
        permissions = parent.bounding(around.sandbox.permissions(parent.settings))
        return parent.settings, parent.root.setup.rules, permissions
    settings = thread_settings(caller, around.journal.state)
    rules = await trio.to_thread.run_sync(load_rules, settings, abandon_on_cancel=True)
    settings = with_rule_hosts(settings, rules)
    return settings, rules, around.sandbox.permissions(settings)


async def resolve_config(around: SessionResources, caller: Caller) -> TurnConfig:
    settings, rules, permissions = await _policy(around, caller)
    model = await around.link.choose(settings)
    documents, warnings = project_documents(settings, permissions)
    if model.facts.small and documents:
        documents, warnings = [], [_TOO_SMALL.format(model.name)]
    return TurnConfig(
        settings=settings,
        model=model,
        permissions=permissions,
        rules=rules,
        shell=default_shell(settings),
        documents=tuple(documents),
        warnings=(*settings.warnings, *rules.warnings, *warnings),
    )


async def apply_config(around: SessionResources, resolved: TurnConfig) -> Setup:
    state = around.journal.state
    settings, model, permissions = resolved.settings, resolved.model, resolved.permissions
    config, caller = settings.config, settings.caller
    around.sandbox.configure(settings)
    around.secrets.configure(settings)
    offer = await around.extensions.offer(around, settings, permissions)
    instructed = _instructions(settings, state.instructed or _first(around, model, offer))
    toolbox = Toolbox(
        model.facts, config, state.header.dynamic_tools, around.extensions, instructed.tools
    )
    layers = {
        "model": _model_switch(state, instructed, model),
        "developer": config.developer_instructions or "",
        "project_instructions": context.project_instructions(resolved.documents),
    }
    if not model.facts.small:  # It cannot ask for a grant, and every extra word distracts it.
        now = now_in(caller.env.get("TZ"))
        layers |= offer.layers
        shell = Path(resolved.shell).name
        layers["environment_context"] = context.environment(caller.cwd, shell, now)
        asking = "never" if settings.read_only_reason else config.approval_policy
        layers["permissions"] = context.permissions(permissions.describe(), asking)
    return Setup(
        **asdict(replace(resolved, warnings=(*resolved.warnings, *offer.warnings))),
        toolbox=toolbox,
        instructed=instructed,
        layers={topic: around.secrets.redactor.redact(text) for topic, text in layers.items()},
        overhead=len(msgspec.json.encode((instructed.text, toolbox.specs))) // BYTES_PER_TOKEN,
    )


def _first(around: SessionResources, model: Model, offer: PromptContribution) -> InstructionsRecord:
    listed = around.extensions.listed(offer)
    return InstructionsRecord(context.model_instructions(model.facts.small), model.name, listed)


def _instructions(settings: Settings, otherwise: InstructionsRecord) -> InstructionsRecord:
    text, file = settings.config.instructions, settings.config.model_instructions_file
    if text is None and file and (text := read_text(Path(file))) is None:
        raise TriodeError(f"model_instructions_file: {file} does not exist")
    return replace(otherwise, text=text) if text else otherwise


def _model_switch(state: ThreadState, instructed: InstructionsRecord, model: Model) -> str:
    if model.name == instructed.model and "model" not in state.latest_by_topic:
        return ""
    outgrown = instructed.text == context.model_instructions(True) and not model.facts.small
    return context.model_switch(model.name, context.model_instructions(False) if outgrown else None)
