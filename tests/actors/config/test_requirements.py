import pytest

from triode.actors.config.rules import load_rules, with_rule_hosts
from triode.actors.config.trust import save_trust
from triode.pipeline.config.keys import ConfigError

FULL = "danger-full-access"


@pytest.fixture
def require(config_dirs):
    return lambda text: config_dirs.write(config_dirs.system / "requirements.toml", text)


def test_without_requirements_all_may_be_approved(config_dirs):
    bounds = config_dirs.load().requirements
    assert bounds.may_leave_sandbox and bounds.may_grant_writes and bounds.may_grant_hosts


def test_a_flag_past_a_bound_fails(config_dirs, require):
    file = require('allowed_sandbox_modes = ["read-only", "workspace-write"]')
    with pytest.raises(ConfigError, match=f'{file} does not allow sandbox_mode = "{FULL}"'):
        config_dirs.load(overrides={"sandbox_mode": FULL})


@pytest.mark.parametrize("layer", ["file", "permissions", "variable", "thread"])
def test_other_layers_are_lowered_with_a_warning(config_dirs, require, layer):
    require('allowed_sandbox_modes = ["read-only", "workspace-write"]')
    texts = {"file": f'sandbox_mode = "{FULL}"', "permissions": f'default_permissions = ":{FULL}"'}
    config_dirs.write(config_dirs.config, texts.get(layer, ""))
    loaded = config_dirs.load(
        {"sandbox_mode": FULL} if layer == "thread" else {},
        env={"TRIODE_SANDBOX_MODE": FULL} if layer == "variable" else {},
    )
    assert loaded.config.sandbox_mode == "workspace-write"
    assert 'Using "workspace-write"' in loaded.warnings[0]
    assert not loaded.requirements.may_leave_sandbox


def test_defaults_and_trust_are_bounded_too(config_dirs, require):
    require('allowed_sandbox_modes = ["read-only"]\nallowed_approval_policies = ["untrusted"]')
    save_trust(config_dirs.caller(), config_dirs.project, True)
    loaded = config_dirs.load()
    assert (loaded.config.sandbox_mode, loaded.config.approval_policy) == ("read-only", "untrusted")
    assert not loaded.requirements.may_grant_writes


def test_a_required_denial_rules_out_full_access(config_dirs, require):
    require('permissions.filesystem.deny_read = ["/vault"]')
    config_dirs.write(config_dirs.config, f'sandbox_mode = "{FULL}"')
    config = config_dirs.load(overrides={"sandbox.deny_read": []}).config
    assert (config.sandbox_mode, config.sandbox.deny_read) == ("workspace-write", ("/vault",))


def test_required_hosts_bound_lists_and_rules(config_dirs, require):
    require('[network_proxy]\nallowed_domains = ["*.a.test"]\ndenied_domains = ["no.a.test"]')
    assert config_dirs.load().config.network.allow == ("*.a.test",)
    config_dirs.write(
        config_dirs.config,
        'network.allow = ["x.a.test", "*"]\nsandbox_workspace_write.network_access = true',
    )
    config_dirs.write(
        config_dirs.home / "rules/a.rules", 'network_rule("b.test", "https", "allow")'
    )
    loaded = config_dirs.load()
    config = with_rule_hosts(loaded, load_rules(loaded)).config
    assert (config.network.allow, config.network.deny) == (("x.a.test",), ("no.a.test",))
    assert not config.sandbox_workspace_write.network_access


def test_a_required_provider_cannot_be_left(config_dirs, require):
    require('model_provider = "corp"\nmodel_providers.corp.base_url = "https://corp.test"')
    config_dirs.write(config_dirs.config, 'model_providers.corp.base_url = "https://other.test"')
    config = config_dirs.load().config
    assert config.model_provider == "corp"
    assert config.model_providers["corp"].base_url == "https://corp.test"
    for overrides in ({"oss": True}, {"model_provider": "openai"}):
        with pytest.raises(ConfigError, match="does not allow"):
            config_dirs.load(overrides=overrides)


def test_required_rules_outlast_ignore_rules(config_dirs, require):
    require(
        '[[rules.prefix_rules]]\ndecision = "forbidden"\n'
        'pattern = [{token = "git"}, {any_of = ["push", "pull"]}]'
    )
    rules = load_rules(config_dirs.load(ignore_rules=True, ignore_user_config=True))
    assert rules.allowing(["git", "pull"]).judge("git pull").decision == "forbidden"


@pytest.mark.parametrize(
    "text",
    [
        'allowed_sandbox_mode = ["read-only"]',
        "allowed_sandbox_modes = []",
        "features.x = false",
        'rules.prefix_rules = [{pattern = [{token = "a"}], decision = "allow"}]',
        'rules.prefix_rules = [{pattern = [{}], decision = "prompt"}]',
    ],
)
def test_a_bound_that_is_not_understood_stops_triode(config_dirs, require, text):
    file = require(text)
    with pytest.raises(ConfigError, match=str(file)):
        config_dirs.load()
