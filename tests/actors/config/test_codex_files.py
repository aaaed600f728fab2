import pytest
from msgspec.structs import replace

from triode.actors.config.trust import save_trust
from triode.pipeline.config.keys import ConfigError

LIVED_IN = """
model = "gpt-5"
personality = "friendly"
file_opener = "vscode"
review_model = "gpt-5"
notify = ["say", "done"]
[features]
unified_exec = true
[tui]
theme = "dark"
status_line = ["model"]
[notice]
hide_full_access_warning = true
[otel]
exporter = "none"
[hooks.state."hooks.json:stop:0:0"]
trusted_hash = "sha256:0"
[analytics]
enabled = false
[mcp_servers.docs]
command = "docs"
args = ["--stdio"]
"""


def test_a_lived_in_file_loads_with_one_notice(config_dirs):
    config_dirs.write(config_dirs.config, LIVED_IN)
    loaded = config_dirs.load(strict_config=True)
    assert loaded.config.model == "gpt-5"
    notice = f"{config_dirs.config}: no effect in triode: otel."
    assert loaded.warnings == (notice,)
    assert {"tui.theme", "features.unified_exec"} < {*loaded.passed_over}


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ('profile = "x"\nmodel = "a"\n[profiles.x]\nmodel = "b"', "model", "b"),
        ('approval_policy = "untrusted"', "approval_policy", "untrusted"),
        ("tools.web_search = true", "web_search", "live"),
        ('tools.web_search = true\nweb_search = "cached"', "web_search", "cached"),
        ('model_reasoning_effort = "ultra"', "model_reasoning_effort", "max"),
        ('plan_mode_reasoning_effort = "persistent"', "plan_mode_reasoning_effort", "max"),
        ('oss_provider = "ollama"', "local_provider", "ollama"),
        ('approvals_reviewer = "guardian_subagent"', "approvals_reviewer", "auto_review"),
        ('experimental_instructions_file = "/i.md"', "model_instructions_file", "/i.md"),
        ("approval_policy.granular = {rules = true}", "approval_policy", "on-request"),
    ],
)
def test_old_forms_are_accepted(config_dirs, text, key, value):
    config_dirs.write(config_dirs.config, text)
    loaded = config_dirs.load()
    assert (getattr(loaded.config, key), loaded.warnings) == (value, ())


@pytest.mark.parametrize(
    "table", ["granular = {sandbox_approval = false, rules = true}", "reject = {rules = true}"]
)
def test_a_question_that_codex_would_refuse_is_refused(config_dirs, table):
    config_dirs.write(config_dirs.config, f"approval_policy.{table}")
    loaded = config_dirs.load()
    assert loaded.config.approval_policy == "never"
    assert 'taken as "never"' in loaded.warnings[0]


PROFILE = """
default_permissions = "work"
[permissions.base]
extends = ":workspace"
filesystem = {"~/private" = "deny", "/data" = "write", "/opt" = "read"}
[permissions.work]
extends = "base"
filesystem.":workspace_roots" = {".env" = "deny", ".git" = "read"}
network = {enabled = true, domains = {"**.a.test" = "allow", "b.a.test" = "deny"}}
"""


def test_a_permission_profile_becomes_sandbox_settings(config_dirs):
    config_dirs.write(config_dirs.config, PROFILE)
    config = config_dirs.load().config
    assert config.sandbox_mode == "workspace-write"
    assert config.sandbox.deny_read == (
        f"{config_dirs.user}/private",
        f"{config_dirs.project}/.env",
    )
    assert config.sandbox_workspace_write.writable_roots == ("/data",)
    assert not config.sandbox_workspace_write.network_access
    assert (config.network.allow, config.network.deny) == (("**.a.test",), ("b.a.test",))


def test_choosing_a_sandbox_mode_keeps_the_profiles_denials(config_dirs):
    config_dirs.write(config_dirs.config, PROFILE)
    config = config_dirs.load(overrides={"sandbox_mode": "read-only"}).config
    assert (config.sandbox_mode, len(config.sandbox.deny_read)) == ("read-only", 2)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('filesystem.":minimal" = "read"', "able to read the workspace"),
        ('extends = ":workspace"\nfilesystem."/a" = "denied"', "cannot enforce"),
        ('extends = ":workspace"\nnetwork.methods = ["GET"]', "cannot enforce"),
        ('extends = "p"', "must be one of :read-only"),
    ],
)
def test_a_restriction_that_cannot_be_kept_is_refused(config_dirs, lines, message):
    config_dirs.write(config_dirs.config, f'default_permissions = "p"\n[permissions.p]\n{lines}')
    with pytest.raises(ConfigError, match=message):
        config_dirs.load()


@pytest.mark.parametrize(
    ("lines", "plain", "said"),
    [
        (
            'extends = ":workspace"\nworkspace_roots = {"/a" = true, "/b" = false}\n'
            'filesystem.":workspace_roots" = {"docs/**" = "read", "**/*.env" = "deny"}',
            'sandbox_workspace_write.writable_roots = ["/a"]\n'
            'sandbox.deny_write = ["CWD/docs", "/a/docs"]\n'
            'sandbox.deny_read = ["CWD/**/*.env", "/a/**/*.env"]',
            "",
        ),
        (
            'filesystem = {"/" = "read", "/out" = "write"}',
            'sandbox_workspace_write.writable_roots = ["/out"]\nsandbox.deny_write = ["CWD"]',
            "",
        ),
        (
            'filesystem = {":minimal" = "read", ":workspace_roots" = "write", "/sdk" = "read"}',
            'sandbox = {deny_read = ["/"], allow_read = ["/sdk"]}',
            "",
        ),
        (
            'extends = ":danger-full-access"\nfilesystem."/a" = "deny"',
            'sandbox.deny_read = ["/a"]\nsandbox_workspace_write.network_access = true',
            "writing everywhere",
        ),
        (
            'extends = ":workspace"\n'
            'network = {enabled = true, mode = "limited", domains."a.test" = "allow"}',
            "",
            "each host needs approval",
        ),
        (
            'extends = ":workspace"\nnetwork = {enable_socks5 = true, allow_local_binding = false}',
            "",
            "no effect in triode: network.enable_socks5.",
        ),
    ],
)
def test_each_form_of_profile_gives_no_more_than_it_says(config_dirs, lines, plain, said):
    plain = plain.replace("CWD", str(config_dirs.project))
    config_dirs.write(config_dirs.config, f'sandbox_mode = "workspace-write"\n{plain}')
    expected = config_dirs.load().config
    config_dirs.write(config_dirs.config, f'default_permissions = "p"\n[permissions.p]\n{lines}')
    loaded = config_dirs.load()
    assert replace(loaded.config, default_permissions=None, permissions={}) == expected
    assert [said in warning for warning in loaded.warnings] == [True] * bool(said)


def test_switching_the_shell_off_is_not_dropped(config_dirs):
    config_dirs.write(config_dirs.config, "features.shell_tool = false")
    config_dirs.write("app/.codex/config.toml", "features.shell_tool = true")
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True, shown=())
    assert not config_dirs.load().config.shell_tool


@pytest.mark.parametrize(
    "line",
    [
        'sandbox.deny_reads = [".env"]',
        'sandbox.hide = [".env"]',
        'deny_read = [".env"]',
        'netwrok.deny = ["a.test"]',
        "network.enabled = false",
        'sandbox_workspace_write.read_only_paths = ["docs"]',
        'shell_environment_policy.excludes = ["A"]',
        'model_providers.x.auth = {command = "token", arg = "--read-only"}',
    ],
)
def test_an_unknown_key_that_would_restrict_stops_triode(config_dirs, line):
    config_dirs.write(config_dirs.config, line)
    with pytest.raises(ConfigError, match=r"unknown key .* Ignoring it could"):
        config_dirs.load()


@pytest.mark.parametrize(
    ("line", "runs", "said"),
    [
        ('arg = ["--read-only"]', False, "Did you mean mcp_servers.s.args?"),
        ('excludeTools = ["drop"]', False, "s is switched off"),
        ('experimental_environment = "remote"', False, "s is switched off"),
        ('tools.drop.approval = "prompt"', False, "s is switched off"),
        ('model = "m"', True, "Move model to the top of the file"),
        ("disabled = true", False, ""),
        ('autoApprove = ["drop"]', True, "no effect in triode"),
        ('type = "stdio"\ndescription = "A server."', True, ""),
    ],
)
def test_a_server_does_not_run_without_a_key_that_could_limit_it(config_dirs, line, runs, said):
    config_dirs.write(config_dirs.config, f'[mcp_servers.s]\ncommand = "s"\n{line}')
    loaded = config_dirs.load()
    assert loaded.config.mcp_servers["s"].enabled == runs
    assert [said in warning for warning in loaded.warnings] == [True] * bool(said)


def test_a_plugin_or_skill_stays_off_if_its_switch_is_not_understood(config_dirs):
    text = 'plugins.p.mcp_servers.s.enabled = false\nskills.config = [{name = "s", enable = false}]'
    config_dirs.write(config_dirs.config, text)
    loaded = config_dirs.load()
    assert not (loaded.config.plugins["p"].enabled or loaded.config.skills.config[0].enabled)
    assert len(loaded.warnings) == 2


def test_an_unknown_key_of_a_required_provider_is_refused(config_dirs):
    config_dirs.write("etc/requirements.toml", 'model_providers.x.base_ulr = "https://a.test"')
    with pytest.raises(ConfigError, match="unknown key"):
        config_dirs.load()


@pytest.mark.parametrize("key", ["sandbx_mode", "sandbox.mode"])
def test_a_misspelled_read_only_mode_does_not_leave_the_folder_writable(config_dirs, key):
    config_dirs.write(config_dirs.config, f'{key} = "read-only"')
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    loaded = config_dirs.load()
    assert (loaded.config.sandbox_mode, "unknown key" in loaded.warnings[0]) == ("read-only", True)
