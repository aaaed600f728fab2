"""Every setting, under the one name that it has in files, variables and flags."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from triode.pipeline.config.choices import ApprovalPolicy, LocalProvider, SandboxMode
from triode.pipeline.hosts import check_pattern, is_socket_path

# Skills, plugins and memory


class SkillSwitch(Struct, frozen=True, kw_only=True):
    """For the skill with this name, or with this file or folder."""

    name: str | None = None
    path: str | None = None
    enabled: bool = True


class SkillSwitches(Struct, frozen=True, kw_only=True):
    config: tuple[SkillSwitch, ...] = ()
    extra_roots: tuple[str, ...] = ()


class PluginSwitch(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    trusted: bool = False  # Its hooks and MCP servers may run.
    options: dict[str, str | bool | int | float | tuple[str, ...]] = {}


class Marketplace(Struct, frozen=True, kw_only=True):
    source: str = ""


class Memories(Struct, frozen=True, kw_only=True):
    use_memories: bool = True
    search_by_meaning: bool = True
    embedding_model: str = "Xenova/all-MiniLM-L6-v2"


# The sandbox

BackendName = Literal["bubblewrap", "landlock", "seatbelt", "windows"]


class WorkspaceWrite(Struct, frozen=True, kw_only=True):
    writable_roots: tuple[str, ...] = ()
    network_access: bool = False


class SandboxConfig(Struct, frozen=True, kw_only=True):
    backend: Literal["auto", BackendName] = "auto"
    deny_read: tuple[str, ...] = ()
    allow_read: tuple[str, ...] = ()
    deny_write: tuple[str, ...] = ()
    glob_skips: tuple[str, ...] = ()
    max_cache_mb: Annotated[int, Meta(ge=0)] = 10240
    image: str | None = None
    workdir: Annotated[str, Meta(pattern=r"^(/(?!\.\.?(/|$))[^/]+)+/?$")] | None = None
    max_images_mb: Annotated[int, Meta(ge=0)] = 51200


class Environment(Struct, frozen=True, kw_only=True):
    """Where a thread's commands and edits run: in an image, over ssh, or in an image there."""

    ssh: str | None = None
    image: str | None = None
    cwd: str | None = None
    command: str = "triode"
    timeout_sec: Annotated[float, Meta(ge=1, le=10**6)] = 60

    def __post_init__(self) -> None:
        host = self.ssh
        if host is not None and (host.split() != [host] or host[0] == "-" or "\0" in host):
            raise ValueError("ssh must be one destination, such as a Host of your ssh config")


class Network(Struct, frozen=True, kw_only=True):
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    forward_ports: bool = True

    def __post_init__(self) -> None:
        for pattern in (*(each for each in self.allow if not is_socket_path(each)), *self.deny):
            check_pattern(pattern)


class SearchService(Struct, frozen=True, kw_only=True):
    kind: Literal["searxng", "brave", "tavily"]
    url: str = ""
    env_key: str | None = None

    def __post_init__(self) -> None:
        if self.kind == "searxng" and not self.url:
            raise ValueError("searxng needs a url, such as https://search.example.com/search")

    @property
    def key_variable(self) -> str | None:
        return self.env_key or (None if self.kind == "searxng" else f"{self.kind.upper()}_API_KEY")


class ShellEnvironment(Struct, frozen=True, kw_only=True):
    inherit: Literal["all", "core", "none"] = "all"
    ignore_default_excludes: bool = False
    pass_through: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    set: dict[str, str] = {}
    include_only: tuple[str, ...] = ()
    filters: dict[str, Literal["include", "exclude"]] = {}


class Redaction(Struct, frozen=True, kw_only=True):
    not_secret: tuple[str, ...] = ()


# Hooks, as they are written in config.toml and hooks.json


class Handler(Struct, frozen=True, kw_only=True, rename="camel"):
    """One hook as it is written."""

    type: str = "command"
    command: str = ""
    # With these, `command` is a program, and no shell interprets either.
    args: tuple[str, ...] | None = None
    condition: str | None = field(default=None, name="if")
    shell: str = "bash"
    env: dict[str, str] = {}
    sandbox: bool = True
    timeout: Annotated[float, Meta(ge=0, le=10**9)] = 600
    on_failure: Literal["block", "continue", "allow"] | None = None
    status_message: str | None = None
    in_background: bool = field(default=False, name="async")


class HookGroup(Struct, frozen=True, kw_only=True):
    matcher: str | None = None
    hooks: tuple[Handler, ...]
    # The file that it came from. The loader sets this, since the hooks of all layers add up.
    source: str = ""


# The groups of each event. They stay as written until `hooks_in` reads them, because converting
# them to `HookGroup` drops the fields that it does not have.
HookTable = dict[str, tuple[dict[str, Any], ...]]


# MCP servers

ApprovalMode = Literal["auto", "prompt", "writes", "approve"]
_Duration = Annotated[float, Meta(gt=0)]


class McpTool(Struct, frozen=True, kw_only=True):
    approval_mode: ApprovalMode | None = None


class OAuth(Struct, frozen=True, kw_only=True):
    client_id: str | None = None
    client_secret: str | None = None
    client_metadata_url: str | None = None
    callback_url: str | None = None
    callback_port: Annotated[int, Meta(ge=0, le=65535)] | None = None


class McpServer(Struct, frozen=True, kw_only=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    cwd: str | None = None
    env: dict[str, str] = {}
    env_vars: tuple[str, ...] = ()

    url: str | None = None
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    scopes: tuple[str, ...] | None = None
    oauth: OAuth = OAuth()
    oauth_resource: str | None = None

    enabled: bool = True
    required: bool = False
    startup_timeout_sec: _Duration = 30
    tool_timeout_sec: _Duration = 300
    supports_parallel_tool_calls: bool = False
    enabled_tools: tuple[str, ...] | None = None
    disabled_tools: tuple[str, ...] = ()
    default_tools_approval_mode: ApprovalMode = "auto"
    tools: dict[str, McpTool] = {}

    def offers(self, tool: str) -> bool:
        enabled = self.enabled_tools is None or tool in self.enabled_tools
        return enabled and tool not in self.disabled_tools

    def approval_mode(self, tool: str) -> ApprovalMode:
        return self.tools.get(tool, McpTool()).approval_mode or self.default_tools_approval_mode


class Identity(Struct, frozen=True, kw_only=True):
    command: str | None = None
    url: str | None = None


class AllowedServer(Struct, frozen=True):
    """An MCP server that the administrator's requirements allow."""

    identity: Identity = Identity()

    def admits(self, server: McpServer) -> bool:
        return self.identity == Identity(command=server.command, url=server.url)


# Providers and models

Wire = Literal["responses", "chat", "anthropic"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Thinking = Literal["adaptive", "budget", "none"]
ChatDialect = Literal["standard", "openai", "deepseek", "gemini", "mistral"]

Count = Annotated[int, Meta(gt=0)]
_Retries = Annotated[int, Meta(ge=0, le=100)]
_NotNegative = Annotated[float, Meta(ge=0)]


class AuthCommand(Struct, frozen=True, kw_only=True):
    """A program that prints a token."""

    command: str
    args: tuple[str, ...] = ()
    cwd: str | None = None
    timeout_ms: Count = 30_000
    # 0 keeps the token until the server refuses it.
    refresh_interval_ms: Annotated[int, Meta(ge=0)] = 300_000


class AwsOptions(Struct, frozen=True, kw_only=True):
    """Requests are signed with the user's AWS credentials, unless there is a key."""

    region: str | None = None
    profile: str | None = None


class GoogleOptions(Struct, frozen=True, kw_only=True):
    """Requests carry a token from Google's default credentials, unless there is a key."""

    project: str | None = None
    location: str | None = None


class Provider(Struct, frozen=True, kw_only=True):
    """Under a built-in id, what is left unset keeps the built-in value."""

    name: str = ""
    base_url: str = ""
    wire_api: Wire | None = None
    query_params: dict[str, str] = {}
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    ca_file: str | None = None

    env_key: str | None = None
    env_key_instructions: str | None = None
    experimental_bearer_token: str | None = None
    auth: AuthCommand | None = None
    aws: AwsOptions | None = None
    google: GoogleOptions | None = None
    requires_openai_auth: bool = False
    # The authorization server of the ChatGPT sign-in, whose tokens take the place of a key.
    issuer: str | None = None
    # The header that carries the bare key, in place of `Authorization: Bearer`.
    key_header: str | None = None

    # Two names for the one retry budget. Where both are set, the larger counts.
    request_max_retries: _Retries | None = None
    stream_max_retries: _Retries | None = None
    first_byte_timeout_ms: Count | None = None
    stream_idle_timeout_ms: Count = 300_000
    stream_progress_timeout_ms: Count | None = None

    supports_websockets: bool = False
    ask_model_facts: bool | None = None

    @property
    def secret_variables(self) -> list[str]:
        """The environment variables that no command or hook may inherit."""
        return [*filter(None, [self.env_key]), *self.env_http_headers.values()]


class Price(Struct, frozen=True, kw_only=True):
    """US dollars for a million tokens. Cache reads and writes cost as input unless given."""

    input: _NotNegative
    output: _NotNegative
    cached: _NotNegative | None = None
    cache_written: _NotNegative | None = None


class ModelOverrides(Struct, frozen=True, kw_only=True):
    """Some of a model's facts. `ModelFacts` says what each one means."""

    context_window: Count | None = None
    max_output_tokens: Count | None = None
    images: bool | None = None
    efforts: tuple[Effort, ...] | None = None
    default_effort: Effort | None = None
    temperature: _NotNegative | None = None
    small: bool | None = None
    freeform_tools: bool | None = None
    structured_output: bool | None = None
    verbosity: bool | None = None
    remote_compaction: bool | None = None
    lite: bool | None = None
    thinking: Thinking | None = None
    chat_dialect: ChatDialect | None = None
    price: Price | None = None


# The remaining tables, and the top level

Amount = Annotated[float, Meta(gt=0)]
Reviewer = Literal["user", "auto_review"]
Summary = Literal["auto", "concise", "detailed", "none"]
Mode = Literal["default", "plan"]
Personality = Literal["none", "friendly", "pragmatic"]
WebSearch = Literal["disabled", "cached", "indexed", "live"]
EditTool = Literal["patch", "replace"]


class LanguageServerConfig(Struct, frozen=True, kw_only=True):
    """Under a name that triode knows, what is left unset keeps the built-in value."""

    enabled: bool = True
    command: str | None = None
    args: tuple[str, ...] = ()
    extensions: tuple[str, ...] = ()
    timeout_sec: _Duration = 20


class Undo(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    max_file_bytes: Count = 10 * 2**20
    max_store_bytes: Count = 2**30
    keep_days: Count = 14


class Terminal(Struct, frozen=True, kw_only=True):
    notifications: bool | tuple[str, ...] = True
    alternate_screen: Literal["auto", "always", "never"] = "never"
    animations: bool = True
    terminal_title: bool | tuple[str, ...] = True  # Codex lists the title's parts.
    vim_mode_default: bool = False
    headphones: bool = False


class VoiceOptions(Struct, frozen=True, kw_only=True):
    dictation_model: str = "openai/whisper-base"
    language: str | None = None
    provider: str = "openai"
    realtime_model: str = "gpt-realtime-1.5"
    speaker: str = "marin"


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
    """The value of every setting, after all layers are combined. `Settings` adds its context."""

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
    search_service: SearchService | None = None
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
    # Unset, these two follow the model.
    code_mode: bool | None = None
    edit_tool: EditTool | None = None
    language_servers: dict[str, LanguageServerConfig] = {}

    sandbox_mode: SandboxMode = "read-only"
    sandbox_workspace_write: WorkspaceWrite = WorkspaceWrite()
    sandbox: SandboxConfig = SandboxConfig()
    environment: str = "local"
    environments: dict[str, Environment] = {}
    network: Network = Network()
    shell_environment_policy: ShellEnvironment = ShellEnvironment()
    redaction: Redaction = Redaction()
    shell_tool: bool = True
    project_facts: bool = True
    headless: bool = False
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
    # By id. The text only tells the reader which hook it is.
    unsandboxed_hooks: dict[str, str | bool] = {}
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
    max_checks: Count = 25
    max_check_time: Amount = 900

    undo: Undo = Undo()
    trace: bool = False
    telemetry: bool = False
    hide_agent_reasoning: bool = False
    tui: Terminal = Terminal()
    voice: VoiceOptions = VoiceOptions()
