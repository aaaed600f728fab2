"""Every setting, under the one name that it has in files, variables and flags."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from triode.pipeline.config.addons import Marketplace, Memories, PluginSwitch, SkillSwitches
from triode.pipeline.config.cage import Network, Sandbox, ShellEnvironment, WorkspaceWrite
from triode.pipeline.config.choices import ApprovalPolicy, LocalProvider, SandboxMode
from triode.pipeline.config.hooks import HookTable
from triode.pipeline.config.mcp import McpServer
from triode.pipeline.config.providers import Count, Effort, ModelOverrides, Provider

Amount = Annotated[float, Meta(gt=0)]
Reviewer = Literal["user", "auto_review"]
Summary = Literal["auto", "concise", "detailed", "none"]
Mode = Literal["default", "plan"]
Personality = Literal["none", "friendly", "pragmatic"]
WebSearch = Literal["disabled", "cached", "indexed", "live"]


class Undo(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    max_file_bytes: Count = 10 * 2**20
    max_store_bytes: Count = 2**30
    keep_days: Count = 14


class Terminal(Struct, frozen=True, kw_only=True):
    notifications: bool | tuple[str, ...] = True
    alternate_screen: Literal["auto", "always", "never"] = "never"
    animations: bool = True


class AgentLimits(Struct, frozen=True, kw_only=True):
    max_threads: Count = 6
    max_depth: Annotated[int, Meta(ge=0)] = 3


class AgentRole(Struct, frozen=True, kw_only=True):
    description: str | None = None
    config_file: str | None = None


class Project(Struct, frozen=True, kw_only=True):
    trust_level: Literal["trusted", "untrusted"] | None = None
    # By file, the digest of what the user let it widen or run.
    approved: dict[str, str] = {}
    # The project whose approved guard hooks hold here too. A batch sets it for its copies.
    copy_of: str | None = None


class Config(Struct, frozen=True, kw_only=True):
    profile: str | None = None
    model: str | None = None
    model_provider: str | None = None
    model_providers: dict[str, Provider] = {}
    models: dict[str, ModelOverrides] = {}
    openai_base_url: str | None = None
    oss: bool = False
    local_provider: LocalProvider | None = None
    model_reasoning_effort: Effort | None = None
    model_reasoning_summary: Summary | None = None
    model_verbosity: Literal["low", "medium", "high"] | None = None
    service_tier: str | None = None
    web_search: WebSearch = "disabled"
    image_generation: bool = False

    instructions: str | None = None
    model_instructions_file: str | None = None
    developer_instructions: str | None = None
    project_doc_max_bytes: Annotated[int, Meta(ge=0)] = 32768
    project_doc_fallback_filenames: tuple[str, ...] = ("CLAUDE.md",)
    project_root_markers: tuple[str, ...] = (".git",)
    model_context_window: Count | None = None
    model_auto_compact_token_limit: Count | None = None
    compact_prompt: str | None = None
    tool_output_token_limit: Count = 10_000

    sandbox_mode: SandboxMode = "read-only"
    sandbox_workspace_write: WorkspaceWrite = WorkspaceWrite()
    sandbox: Sandbox = Sandbox()
    network: Network = Network()
    shell_environment_policy: ShellEnvironment = ShellEnvironment()
    shell_tool: bool = True
    allow_login_shell: bool = True
    approval_policy: ApprovalPolicy = "on-request"
    approvals_reviewer: Reviewer = "user"
    default_permissions: str | None = None
    permissions: dict[str, dict[str, Any]] = {}
    projects: dict[str, Project] = {}

    collaboration_mode: Mode = "default"
    plan_mode_reasoning_effort: Effort | None = None
    personality: Personality = "none"
    review_model: str | None = None
    agents: AgentLimits = AgentLimits()
    agent_roles: dict[str, AgentRole] = {}

    mcp_servers: dict[str, McpServer] = {}
    hooks: HookTable = {}
    run_hooks: bool = True
    bypass_hook_trust: bool = False
    unsandboxed_hooks: dict[str, bool] = {}
    notify: tuple[str, ...] = ()

    skills: SkillSwitches = SkillSwitches()
    plugins: dict[str, PluginSwitch] = {}
    marketplaces: dict[str, Marketplace] = {}
    memories: Memories = Memories()

    max_parallel_tools: Count = 16
    max_steps: Count = 500
    max_tokens: Count | None = None
    max_cost: Amount | None = None
    max_time: Amount | None = None

    undo: Undo = Undo()
    trace: bool = False
    telemetry: bool = False
    hide_agent_reasoning: bool = False
    tui: Terminal = Terminal()
