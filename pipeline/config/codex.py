"""Reads the forms of Codex's config.toml that triode spells otherwise or has no use for."""

from typing import Any

from triode.pipeline.config.keys import Key, heading, join_key, match_key, show

_RENAMED: dict[Key, Key] = {
    ("experimental_instructions_file",): ("model_instructions_file",),
    ("oss_provider",): ("local_provider",),
    ("features", "image_generation"): ("image_generation",),
    ("agents", "max_concurrent_threads_per_session"): ("agents", "max_threads"),
    ("features", "hooks"): ("run_hooks",),
    ("features", "codex_hooks"): ("run_hooks",),
    ("features", "shell_tool"): ("shell_tool",),
    ("features", "memories"): ("memories", "use_memories"),
    ("features", "undo"): ("undo", "enabled"),
}
_SEARCH_SWITCHES = {("web_search",), ("tools", "web_search"), ("features", "web_search_request")}
_OAUTH_FIELDS = {
    "clientId": "client_id",
    "clientSecret": "client_secret",
    "callbackPort": "callback_port",
}
_APPROVAL_KINDS = {"sandbox_approval", "rules", "request_permissions"}
_TRANSPORTS = (
    "stdio",
    "local",
    "remote",
    "http",
    "streamable-http",
    "streamable_http",
    "streamableHttp",
)

# Codex's own state and appearance, and switches for what triode always or never does.
_IGNORED_SILENTLY = """
    analytics feedback notice features windows windows_wsl_setup_acknowledged file_opener
    check_for_update_on_startup cli_auth_credentials_store mcp_oauth_* chatgpt_base_url
    forced_login_method forced_chatgpt_workspace_id preferred_auth_method disable_paste_burst
    disable_response_storage show_raw_agent_reasoning model_supports_reasoning_summaries
    model_reasoning_summary_format suppress_unstable_features_warning log_dir
    sqlite_home ghost_snapshot marketplaces.*.* include_* experimental_use_*
    experimental_realtime_* experimental_thread_* js_repl_* realtime audio desktop sqlite debug
    tool_suggest apps_mcp_product_sku allow_symlinked_codex_home mcp_optional_startup_grace_ms
    tui.theme tui.status_line* tui.show_tooltips tui.notification_*
    tui.model_availability_nux tui.keymap agent_roles.*.nickname_candidates
    model_providers.*.websocket_* shell_environment_policy.experimental_use_profile
    sandbox_workspace_write.exclude_slash_tmp sandbox_workspace_write.exclude_tmpdir_env_var
    mcp_servers.*.name mcp_servers.*.title mcp_servers.*.description mcp_servers.*.note*
    mcp_servers.*.icon* mcp_servers.*.comment* mcp_servers.*._* mcp_servers.*.$*
"""
# A user would notice that these have no effect. Those of an MCP server neither change what runs nor
# restrict it, so the server can still start.
_IGNORED_WITH_NOTICE = """
    agents.* skills.* plugins.*.* apps memories.* history otel tools
    model_catalog_json model_max_output_tokens
    background_terminal_max_timeout commit_attribution experimental_compact_prompt_file
    auto_review model_auto_compact_token_limit_scope model_post_turn_compact_threshold_percent
    responses_api_metadata rollout_trace orchestrator model_providers.*.aws
    mcp_servers.*.timeout* mcp_servers.*.startup_* mcp_servers.*.tool_timeout* mcp_servers.*.oauth
    mcp_servers.*.auth mcp_servers.*.supports_* mcp_servers.*.autoApprove mcp_servers.*.alwaysAllow
    mcp_servers.*.alwaysLoad mcp_servers.*.trust mcp_servers.*.version mcp_servers.*.gallery
    mcp_servers.*.tools.*.output_token_limit
"""


def translate(source: str, values: dict[Key, Any]) -> tuple[dict[Key, Any], list[str]]:
    """The same settings in triode's spelling, and notices. If both are set, triode's wins."""
    kept: dict[Key, Any] = {}
    derived: dict[Key, Any] = {}
    notices = []
    for key, value in values.items():
        match key, value:
            case _ if key in _RENAMED:
                derived[_RENAMED[key]] = value
            case _, bool() if key in _SEARCH_SWITCHES:
                derived["web_search",] = "live" if value else "disabled"
            case ("model_reasoning_effort" | "plan_mode_reasoning_effort",), _:
                kept[key] = effort_named(value)
            case ("agents", "enabled"), False:
                derived["agents", "max_depth"] = 0
            case ("agents", role, name), _:
                derived["agent_roles", role, name] = value
            case ("features", "multi_agent"), False:
                derived["agents", "max_depth"] = 0
            case ("approvals_reviewer",), "guardian_subagent":
                derived[key] = "auto_review"
            case ("approval_policy", "granular" | "reject" as form, kind), bool():
                derived.setdefault(key[:1], "on-request")
                if kind in _APPROVAL_KINDS and value == (form == "reject"):
                    derived[key[:1]] = "never"
                    notices.append(f'{heading(source)}{join_key(key[:2])} is taken as "never".')
                elif value == (form == "reject"):
                    notices.append(f"{heading(source)}no effect in triode: {join_key(key)}.")
            case ("features", "plugins" | "view_image_tool" | "view_image"), False:
                notices.append(f"{heading(source)}no effect in triode: {join_key(key)}.")
            case ("skills", "config"), list():
                kept[key] = [_skill_switch(source, switch, notices) for switch in value]
            case ("mcp_servers", name, "type" | "transport"), "sse":
                notices.append(
                    f"{heading(source)}{name} is tried over Streamable HTTP, in place of SSE."
                )
            case ("mcp_servers", _, "type" | "transport"), _ if value in _TRANSPORTS:
                pass  # It follows from `command` or `url`.
            case ("mcp_servers", _, "environment_id" | "experimental_environment"), "local":
                pass
            case ("mcp_servers", name, "disabled"), bool():
                derived["mcp_servers", name, "enabled"] = not value
            case ("mcp_servers", name, "headers", header), _:
                derived["mcp_servers", name, "http_headers", header] = value
            case ("mcp_servers", _, "env_vars"), list():
                kept[key] = list(map(_variable_name, value))
            case ("mcp_servers", _, "env", _), int() | float():
                kept[key] = show(value)
            case ("mcp_servers", name, "oauth", field), _ if field in _OAUTH_FIELDS:
                derived["mcp_servers", name, "oauth", _OAUTH_FIELDS[field]] = value
            case ("mcp_servers", name, "startup_timeout_ms"), int():
                derived["mcp_servers", name, "startup_timeout_sec"] = value / 1000
            case ("hooks", "state", hook, "enabled"), False if not hook.startswith("/"):
                notices.append(
                    f"{heading(source)}triode cannot switch {show(hook)} off. Delete the hook."
                )
            case ("hooks", "state", *_), _:  # Codex's trust, and what `switched_off` reads.
                pass
            case _:
                kept[key] = value
    return derived | kept, notices


def effort_named(value: Any) -> Any:
    """Codex's efforts above `max` mean the most that a model offers."""
    return "max" if value in ("ultra", "persistent") else value


def _skill_switch(source: str, switch: Any, notices: list[str]) -> Any:
    """An entry with a mistake is off, since that may be a misspelt `enabled = false`."""
    kinds = {"name": str, "path": str, "enabled": bool}
    written = switch if isinstance(switch, dict) else {"name": switch}
    valid = {name: each for name, each in written.items() if type(each) is kinds.get(name)}
    if valid == switch:
        return switch
    notices.append(f"{heading(source)}{show(switch)} in skills.config is not understood.")
    return {"enabled": False} | valid


def _variable_name(entry: Any) -> Any:
    """An entry of `env_vars` may be a table that also says which machine has the variable."""
    is_local = isinstance(entry, dict) and entry.get("source", "local") == "local"
    return entry.get("name") if is_local else entry


def is_ignored_silently(key: Key) -> bool:
    """Whether this is a key of Codex's whose lack of effect no user would notice."""
    return match_key(_IGNORED_SILENTLY, key) is not None


def ignored_with_notice(key: Key) -> str | None:
    """The name of the Codex setting that `key` is part of, if a user should hear it is unused."""
    return join_key(found) if (found := match_key(_IGNORED_WITH_NOTICE, key)) else None
