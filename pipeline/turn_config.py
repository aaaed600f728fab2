"""A turn's configuration: one frozen value that decides what the model is told and may do."""

from pathlib import Path

from msgspec import Struct

from triode.pipeline.config.environments import LOCAL
from triode.pipeline.config.settings import Settings
from triode.pipeline.models.facts import Target
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.rules import Rules
from triode.pipeline.prompt.context import Document
from triode.pipeline.protocol.overrides import sandbox_policy
from triode.pipeline.protocol.threads import ThreadEnvironment, ThreadSettings


class Remote(Struct, frozen=True):
    """How another machine has described the place where it runs the thread's commands."""

    host: str
    cwd: str
    shown_cwd: str
    project: str
    user_home: str
    sandbox: str


class TurnConfig(Struct, frozen=True, kw_only=True):
    """The settings, and all that was worked out from them and from the disk as the turn began.

    Nothing in it changes while the turn runs, whatever is edited or asked for meanwhile.
    """

    settings: Settings
    permissions: Permissions
    rules: Rules
    provider_id: str
    target: Target  # The model, what is known about it, and the options of its requests.
    shell: str
    documents: tuple[Document, ...]  # The AGENTS.md files that apply.
    warnings: tuple[str, ...] = ()
    # If it is set, `cwd` and `permissions` are only for what stays here, such as hooks.
    remote: Remote | None = None
    # Both are set for a sub-agent: its role, and the configuration of the user's own turn.
    role: str | None = None
    inherited: "TurnConfig | None" = None

    @property
    def root(self) -> "TurnConfig":
        """The configuration of the user's own turn: this one, unless it is a sub-agent's."""
        return self.inherited or self

    @property
    def cwd(self) -> Path:
        return self.settings.caller.cwd

    @property
    def project(self) -> Path:
        """The project's root, on the machine that has its files."""
        return Path(self.remote.project) if self.remote else self.settings.project

    @property
    def shown_cwd(self) -> Path:
        """The folder in which the model's commands start."""
        return Path(self.remote.shown_cwd) if self.remote else self.permissions.shown_path(self.cwd)

    @property
    def shown_home(self) -> Path:
        return Path(self.remote.user_home) if self.remote else self.permissions.shown_home

    def summary(self) -> ThreadSettings:
        """The part that clients are shown."""
        config, remote = self.settings.config, self.remote
        host, cwd = (remote.host, remote.cwd) if remote else (None, str(self.shown_cwd))
        name = config.environment
        return ThreadSettings(
            model=self.target.model,
            model_provider=self.provider_id,
            cwd=str(self.cwd),
            approval_policy=config.approval_policy,
            approvals_reviewer=config.approvals_reviewer,
            sandbox=sandbox_policy(config),
            reasoning_effort=self.target.effort,
            instruction_sources=tuple(str(document.path) for document in self.documents),
            model_context_window=self.target.facts.context_window,
            mode=config.collaboration_mode,
            environment=None if name == LOCAL else ThreadEnvironment(name, host, cwd),
        )
