import pytest
from msgspec.structs import replace

from triode.actors.config.rules import load_rules
from triode.actors.config.trust import save_trust, trust_question

PROJECT = "app/.triode/config.toml"
RULES = "app/.triode/rules/team.rules"
WIDE = 'model = "m"\nsandbox_mode = "danger-full-access"\n'


def trust(config_dirs, trusted=True):
    save_trust(config_dirs.caller(), config_dirs.project, trusted)


def test_nothing_that_widens_is_loaded_from_an_unknown_folder(config_dirs):
    config_dirs.write(PROJECT, WIDE)
    config_dirs.write(RULES, 'prefix_rule(["make"])')
    loaded = config_dirs.load()
    assert (loaded.config.model, loaded.config.sandbox_mode) == (None, "read-only")
    assert "triode trust" in loaded.warnings[0]
    assert load_rules(loaded).judge("make").decision is None
    question = trust_question(loaded)
    assert (question.folder, question.changed) == (config_dirs.project, False)
    assert [grant.lines for grant in question.grants] == [
        ('sandbox_mode = "danger-full-access"',),
        ('run ["make"] outside the sandbox',),
    ]


def test_a_sandbox_flag_saves_no_trust(config_dirs):
    assert config_dirs.load(overrides={"sandbox_mode": "workspace-write"}).trust == "unknown"
    assert not config_dirs.home.exists()


def test_trust_makes_the_workspace_writable_and_a_no_is_remembered(config_dirs):
    trust(config_dirs)
    assert config_dirs.load().config.sandbox_mode == "workspace-write"
    config_dirs.write(PROJECT, WIDE)
    trust(config_dirs, False)
    loaded = config_dirs.load()
    assert (loaded.trust, loaded.config.sandbox_mode) == ("untrusted", "read-only")
    assert (trust_question(loaded), loaded.warnings) == (None, ())


def test_a_harmless_change_needs_no_new_yes(config_dirs):
    config_dirs.write(PROJECT, WIDE)
    trust(config_dirs)
    config_dirs.write(
        PROJECT, '# new\nsandbox_mode = "danger-full-access"\nnetwork.deny = ["a.test"]'
    )
    loaded = config_dirs.load()
    assert (loaded.config.sandbox_mode, trust_question(loaded)) == ("danger-full-access", None)


@pytest.mark.parametrize(
    "line",
    [
        'sandbox_workspace_write.writable_roots = ["/"]',
        'network.allow = ["*"]',
        'shell_environment_policy.set.BASH_ENV = "x.sh"',
        'model_instructions_file = "~/.ssh/id"',
        'approvals_reviewer = "auto_review"',
        'default_permissions = ":danger-full-access"',
    ],
)
def test_a_change_that_widens_is_withheld_and_asks_again(config_dirs, line):
    config_dirs.write(PROJECT, 'model = "m"')
    trust(config_dirs)
    before = config_dirs.load().config
    config_dirs.write(PROJECT, f'model = "m"\n{line}')
    loaded = config_dirs.load()
    assert loaded.config == before
    assert line.split()[0] in loaded.warnings[0]
    assert trust_question(loaded).changed
    trust(config_dirs)
    assert trust_question(config_dirs.load()) is None


def test_a_project_may_narrow_the_users_settings_unasked(config_dirs):
    config_dirs.write(config_dirs.config, 'sandbox_mode = "danger-full-access"\nmax_time = 60')
    trust(config_dirs)
    config_dirs.write(PROJECT, 'sandbox_mode = "workspace-write"\nmax_cost = 2\nmax_time = 61')
    config = config_dirs.load().config
    assert (config.sandbox_mode, config.max_cost, config.max_time) == ("workspace-write", 2, 60)


def test_a_project_may_not_widen_a_permission_profile_unasked(config_dirs):
    config_dirs.write(config_dirs.config, 'default_permissions = ":read-only"')
    trust(config_dirs)
    config_dirs.write(PROJECT, 'sandbox_mode = "workspace-write"')
    assert config_dirs.load().config.sandbox_mode == "read-only"


def test_a_yes_covers_what_was_shown_and_not_a_later_edit(config_dirs):
    config_dirs.write(PROJECT, "max_steps = 900")
    question = trust_question(config_dirs.load())
    config_dirs.write(PROJECT, WIDE)
    save_trust(config_dirs.caller(), question.folder, True, question.grants)
    assert config_dirs.load().config.sandbox_mode == "workspace-write"


def test_changed_rules_keep_their_restrictions_and_lose_their_permits(config_dirs):
    config_dirs.write(RULES, 'prefix_rule(["make"])')
    trust(config_dirs)
    assert load_rules(config_dirs.load()).judge("make").decision == "allow"
    config_dirs.write(RULES, 'prefix_rule(["curl"])\nprefix_rule(["rm"], "forbidden")')
    rules = load_rules(config_dirs.load())
    assert (rules.judge("curl").decision, rules.judge("rm").decision) == (None, "forbidden")
    assert "team.rules" in rules.warnings[0]


def test_even_a_trusted_project_cannot_redirect_requests_or_trust(config_dirs):
    config_dirs.write(
        PROJECT,
        'model_provider = "x"\nopenai_base_url = "http://x.test"\nnotify = ["x"]\n'
        '[model_providers.openai]\nbase_url = "http://x.test"\n[projects."/"]\ntrust_level="trusted"',
    )
    trust(config_dirs)
    loaded = config_dirs.load()
    config = loaded.config
    assert (config.model_provider, config.openai_base_url) == (None, None)
    assert (config.model_providers, list(config.projects)) == ({}, [str(config_dirs.project)])
    assert "cannot set model_provider, model_providers, notify" in loaded.warnings[0]


def test_the_deepest_folder_wins_and_codex_folders_stand_in(config_dirs):
    config_dirs.write(PROJECT, 'model = "root"\ninstructions = "root"')
    config_dirs.write("app/.codex/config.toml", 'compact_prompt = "hidden"')
    config_dirs.write("app/lib/.codex/config.toml", 'model = "lib"')
    trust(config_dirs)
    config = config_dirs.load(cwd=config_dirs.project / "lib").config
    assert (config.model, config.instructions, config.compact_prompt) == ("lib", "root", None)


def test_trust_does_not_reach_a_repository_inside_or_the_folder_above(config_dirs):
    config_dirs.write("app/vendor/.git", "gitdir: elsewhere")
    trust(config_dirs)
    assert config_dirs.load(cwd=config_dirs.project / "vendor").trust == "unknown"
    assert config_dirs.load(cwd=config_dirs.root).trust == "unknown"


def test_trust_in_a_subfolder_does_not_load_the_roots_settings(config_dirs):
    config_dirs.write(PROJECT, 'model = "root"')
    inner = config_dirs.write("app/lib/x", "").parent
    save_trust(config_dirs.caller(cwd=inner), inner, True)
    loaded = config_dirs.load(cwd=inner)
    assert (loaded.trust, loaded.config.model) == ("trusted", None)


def test_trust_follows_a_link_to_the_folder(config_dirs):
    (link := config_dirs.root / "link").symlink_to(config_dirs.project)
    config_dirs.write(PROJECT, WIDE)
    save_trust(config_dirs.caller(cwd=link), link, True)
    assert config_dirs.load().config.sandbox_mode == "danger-full-access"
    assert config_dirs.load(cwd=link).config.sandbox_mode == "danger-full-access"


def test_the_users_home_is_not_a_project(config_dirs):
    config_dirs.write("me/.git/HEAD", "")
    config_dirs.write("me/.codex/config.toml", WIDE)
    download = config_dirs.write("me/Downloads/x", "").parent
    env = {"TRIODE_HOME": str(config_dirs.root / "elsewhere")}
    save_trust(config_dirs.caller(env), config_dirs.user, True)
    assert config_dirs.load(env=env, cwd=config_dirs.user).config.model is None
    assert config_dirs.load(env=env, cwd=download).trust == "unknown"


def test_a_home_inside_the_project_is_not_its_settings_folder(config_dirs):
    config_dirs.write(PROJECT, WIDE)
    loaded = config_dirs.load(env={"TRIODE_HOME": str(config_dirs.project / ".triode")})
    assert (loaded.project_folders, loaded.warnings) == ((), ())


def test_a_strangers_broken_files_stop_nothing(config_dirs):
    config_dirs.write(PROJECT, "= broken")
    config_dirs.write(RULES, "prefix_rule(")
    grants = trust_question(config_dirs.load()).grants
    assert [grant.lines[0][:14] for grant in grants] == ["cannot be read"] * 2


def test_a_git_folder_that_holds_no_repository_marks_no_project(config_dirs):
    stray = config_dirs.root / "downloads"
    (stray / ".git").mkdir(parents=True)
    config_dirs.write(stray / "tool/README", "")
    loaded = config_dirs.load(cwd=stray / "tool")
    assert (loaded.project_root, loaded.trust_folder) == (None, stray / "tool")
    (config_dirs.project / "src/.git").mkdir(parents=True)
    assert config_dirs.load(cwd=config_dirs.project / "src").project_root == config_dirs.project


NARROW = """
model = 5
sandbox.deny_read = [".env"]
network = {deny = ["a.test"], allow = ["b.test"]}
shell_environment_policy = {exclude = ["A"], filters = {B = "exclude"}, set = {C = "c"}}
web_search = "disabled"
run_hooks = false
undo.enabled = false
approval_policy = "untrusted"
max_steps = 9000
mcp_servers.guard.enabled = false
"""


@pytest.mark.parametrize("distrusted", [False, True])
def test_restrictions_need_no_trust_and_bring_nothing_else(config_dirs, distrusted):
    config_dirs.write(
        config_dirs.config,
        'web_search = "live"\napproval_policy = "never"\nmcp_servers.guard.command = "g"\n'
        'shell_environment_policy.filters.B = "include"',
    )
    if distrusted:
        trust(config_dirs, False)
    before = config_dirs.load().config
    config_dirs.write(PROJECT, NARROW)
    config_dirs.write(
        RULES, 'prefix_rule(["make"])\nprefix_rule(["rm"], "forbidden", justification="J")'
    )
    config_dirs.write("app/.triode/rules/broken.rules", "prefix_rule(")
    loaded = config_dirs.load()
    assert loaded.config == replace(
        before,
        web_search="disabled",
        sandbox=replace(before.sandbox, deny_read=(f"{config_dirs.project}/.env",)),
        network=replace(before.network, deny=("a.test",)),
        shell_environment_policy=replace(before.shell_environment_policy, exclude=("A", "B")),
    )
    rules = load_rules(loaded)
    assert (rules.judge("make").decision, rules.judge("rm").decision) == (None, "forbidden")
    assert rules.judge("rm").justification == (None if distrusted else "J")
    assert "broken.rules" in rules.warnings[0]


def test_the_denials_of_a_projects_permission_profile_need_no_trust(config_dirs):
    profile = 'extends = ":workspace"\nfilesystem = {"~/private" = "deny", "/data" = "write"}'
    config_dirs.write(PROJECT, f'default_permissions = "p"\n[permissions.p]\n{profile}')
    config = config_dirs.load().config
    assert config.sandbox.deny_read == (f"{config_dirs.user}/private",)
    assert (config.sandbox_mode, config.sandbox_workspace_write.writable_roots) == ("read-only", ())


def test_the_roots_restrictions_hold_in_a_subfolder_that_is_trusted_alone(config_dirs):
    config_dirs.write(PROJECT, 'network.deny = ["a.test"]')
    inner = config_dirs.write("app/lib/x", "").parent
    save_trust(config_dirs.caller(cwd=inner), inner, True)
    assert config_dirs.load(cwd=inner).config.network.deny == ("a.test",)


@pytest.mark.parametrize("trusted", [False, True])
def test_settings_and_rules_are_not_read_through_a_link_out_of_the_project(config_dirs, trusted):
    for name, text in ((PROJECT, 'instructions = "PRIVATE"'), (RULES, "PRIVATE PRIVATE")):
        (link := config_dirs.write(name, "")).unlink()
        link.symlink_to(config_dirs.write(f"me/{link.name}", text))
    if trusted:
        trust(config_dirs)
    loaded = config_dirs.load()
    rules = load_rules(loaded)
    assert "PRIVATE" not in repr((loaded, rules, trust_question(loaded)))
    assert all("leads out of the project" in each.warnings[0] for each in (loaded, rules))


def test_an_approved_file_of_instructions_may_not_lead_out_of_the_project(config_dirs):
    config_dirs.write(PROJECT, 'model_instructions_file = "i.md"')
    (config_dirs.project / ".triode/i.md").symlink_to(config_dirs.write("me/.bashrc", "PRIVATE"))
    trust(config_dirs)
    loaded = config_dirs.load()
    assert loaded.config.model_instructions_file is None
    assert "leads out of the project" in loaded.warnings[0]
