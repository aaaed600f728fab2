import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.config_dirs import ConfigDirs
from triode.actors.config.trust import save_trust
from triode.actors.sandbox.permissions import denied
from triode.pipeline.config.keys import ConfigError, fields_of
from triode.pipeline.config.layers import parse_override
from triode.pipeline.config.schema import Config
from triode.pipeline.errors import TriodeError

LAYERS = ["system", "user", "profile", "project", "variable", "remembered", "flag"]


@pytest.mark.parametrize("strongest", LAYERS)
def test_each_layer_beats_those_below_it(config_dirs, strongest):
    present = LAYERS[: LAYERS.index(strongest) + 1]
    files = {
        "system": config_dirs.system / "config.toml",
        "user": config_dirs.config,
        "profile": config_dirs.home / "p.config.toml",
        "project": config_dirs.project / ".triode/config.toml",
    }
    for name, file in files.items():
        config_dirs.write(file, f'model = "{name}"\n' if name in present else "")
    save_trust(config_dirs.caller(), config_dirs.project, True)
    loaded = config_dirs.load(
        {"model": "remembered"} if "remembered" in present else {},
        env={"TRIODE_MODEL": "variable"} if "variable" in present else {},
        overrides={"model": "flag"} if "flag" in present else {},
        profile="p",
    )
    assert (loaded.config.model, loaded.warnings) == (strongest, ())


def test_no_files_give_safe_defaults_and_create_nothing(config_dirs):
    loaded = config_dirs.load()
    assert (loaded.config, loaded.origins, loaded.trust) == (Config(), {}, "unknown")
    assert loaded.project_root == config_dirs.project
    assert not config_dirs.home.exists()


def test_tables_merge_lists_replace_and_denials_add_up(config_dirs):
    config_dirs.write(
        config_dirs.config, '[network]\nallow = ["a.test"]\ndeny = ["b.test"]\n[undo]\nkeep_days=3'
    )
    overrides = {"network": {"allow": ["c.test"], "deny": []}, "undo.enabled": False}
    config = config_dirs.load(overrides=overrides).config
    assert (config.network.allow, config.network.deny) == (("c.test",), ("b.test",))
    assert (config.undo.keep_days, config.undo.enabled) == (3, False)


def test_an_added_folder_joins_the_configured_ones(config_dirs):
    key = "sandbox_workspace_write.writable_roots"
    config_dirs.write(config_dirs.config, f'{key} = ["/a"]')
    config = config_dirs.load(overrides={key: ["/b", "/a"]}).config
    assert config.sandbox_workspace_write.writable_roots == ("/a", "/b")


def test_a_null_override_sets_nothing(config_dirs):
    config_dirs.write(config_dirs.config, 'model = "kept"')
    loaded = config_dirs.load(overrides={"model": None, "undo": {"keep_days": None}})
    assert loaded.config == Config(model="kept")


def test_variables_are_read_by_the_type_of_their_key(config_dirs):
    env = {
        "TRIODE_MODEL": "4.1",
        "TRIODE_TRACE": "1",
        "TRIODE_UNDO__KEEP_DAYS": "3",
        "TRIODE_NETWORK__ALLOW": '["a.test"]',
        "TRIODE_SHELL_ENVIRONMENT_POLICY__SET__CI": "true",
        "TRIODE_SANDBOX_MODE": "",
    }
    loaded = config_dirs.load(env=env)
    config = loaded.config
    assert (config.model, config.trace, config.undo.keep_days) == ("4.1", True, 3)
    assert config.network.allow == ("a.test",)
    assert config.shell_environment_policy.set == {"CI": "true"}
    assert loaded.origins["undo.keep_days"] == "TRIODE_UNDO__KEEP_DAYS"


def test_variables_that_are_not_settings_pass_quietly(config_dirs):
    names = ["THREAD_ID", "SANDBOX", "SANDBOX_NETWORK_DISABLED", "TEST_ANYTHING"]
    env = {f"TRIODE_{name}": "1" for name in names} | {"TRIODE_HOME": str(config_dirs.home)}
    assert config_dirs.load(env=env, strict_config=True).config == Config()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model=o3", ("model", "o3")),
        ('model = "o3"', ("model", "o3")),
        ("model=4.10", ("model", "4.10")),
        ("max_steps=4", ("max_steps", 4)),
        ("instructions=a=b\nc", ("instructions", "a=b\nc")),
        ('instructions="a"\nb=1', ("instructions", '"a"\nb=1')),
        ("undo={enabled=false}", ("undo", {"enabled": False})),
        ('models."gpt-4.1".images=true', ('models."gpt-4.1".images', True)),
    ],
)
def test_an_override_is_toml_or_else_text(text, expected):
    assert parse_override(text) == expected


@pytest.mark.parametrize("text", ["model", "=x", "a..b=1", 'a."b=1'])
def test_a_malformed_override_is_refused(text):
    with pytest.raises(ConfigError):
        parse_override(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_steps = 0", "max_steps must be a whole number above 0, not 0"),
        ("max_cost = -1", "max_cost must be a number above 0, not -1"),
        ('undo.enabled = "no"', 'undo.enabled must be true or false, not "no"'),
        ('sandbox.deny_read = "x"', "sandbox.deny_read must be a list, each item text"),
        ('sandbox = "read-only"', "sandbox must be a table"),
        ('oss = "yes"', "oss must be true or false"),
        ("mcp_servers.s = {command = 1, required = true}", "command must be text"),
        ('network.allow = ["http://a.test/x"]', "network: 'http://a.test/x' is not a host"),
        ("models.m.price.input = 1", "missing required field `output`"),
        ('oss = true\nmodel_provider = "openai"', "cannot go with oss"),
        ('model = "a"\nmodel = ', "is not valid TOML.* at|is not valid TOML.*\\(at"),
        ("a = " + "[" * 5000, "nests too deeply|not valid TOML"),
        ("#" * (2**20 + 1), "larger than the limit"),
        ("model = 'é'".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_the_key_and_the_choices(config_dirs, text, message):
    config_dirs.write(config_dirs.config, text)
    with pytest.raises(TriodeError, match=message) as raised:
        config_dirs.load()
    assert str(config_dirs.config) in str(raised.value)


@pytest.mark.parametrize(
    ("text", "instead", "said"),
    [
        ('model_verbosity = "loud"', "", 'must be one of "low", "medium", "high", not "loud"'),
        ("model = {name = 1}", "", "model must be text, not a table. It is left out."),
        ('model_providers.x.wire_api = "grpc"', "", "wire_api must be one of"),
        ('sandbox_workspace_write.writable_roots = "/a"', "", "must be a list"),
        ('sandbox_mode = "readonly"', 'sandbox_mode = "read-only"', 'Using sandbox_mode = "read'),
        ('approval_policy = "ask"', 'approval_policy = "untrusted"', "Using approval_policy"),
        ('mcp_servers.s.disabled_tools = "drop"', "mcp_servers.s.enabled = false", "Using"),
        ('plugins.p.enabled = "no"', "plugins.p.enabled = false", "Using"),
    ],
)
def test_a_bad_value_costs_only_itself_and_widens_nothing(config_dirs, text, instead, said):
    config_dirs.write(config_dirs.system / "config.toml", 'sandbox_mode = "danger-full-access"')
    config_dirs.write(config_dirs.config, f"{instead}\nmax_steps = 7")
    expected = config_dirs.load().config
    config_dirs.write(config_dirs.config, f"{text}\nmax_steps = 7")
    loaded = config_dirs.load()
    assert (loaded.config, [said in warning for warning in loaded.warnings]) == (expected, [True])
    with pytest.raises(ConfigError):
        config_dirs.load(strict_config=True)


def test_a_bad_variable_or_flag_is_named(config_dirs):
    with pytest.raises(ConfigError, match="TRIODE_MAX_STEPS: max_steps must be"):
        config_dirs.load(env={"TRIODE_MAX_STEPS": "many"})
    with pytest.raises(ConfigError, match="TRIODE_MODEL: model must be text"):
        config_dirs.load(env={"TRIODE_MODEL": os.fsdecode(b"\xff")})
    with pytest.raises(ConfigError, match=r"^approval_policy must be one of"):
        config_dirs.load(overrides={"approval_policy": "always"})


def test_an_error_does_not_repeat_a_secret(config_dirs):
    config_dirs.write(config_dirs.config, 'model_providers.x.http_headers = "Authorization: sk-1"')
    with pytest.raises(ConfigError) as raised:
        config_dirs.load()
    assert "sk-1" not in str(raised.value)


def test_a_pipe_in_place_of_the_file_is_refused_without_waiting(config_dirs):
    config_dirs.home.mkdir()
    os.mkfifo(config_dirs.config)
    with pytest.raises(TriodeError, match="not a regular file"):
        config_dirs.load()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("sandbx_mode = 1", "unknown key sandbx_mode. Did you mean sandbox_mode?"),
        ("Sandbox-Mode = 1", "unknown key Sandbox-Mode. Did you mean sandbox_mode?"),
        ("[undo]\nkeep_day = 1", "unknown key undo.keep_day. Did you mean undo.keep_days?"),
        (
            "[undo]\nmodel = 1",
            "unknown key undo.model. Move model to the top of the file, above the first [table].",
        ),
        ("[zebra]\na = 1\nb = 2", "unknown key zebra."),
        ('"\\u001b[2J\\u009b" = 1', 'unknown key "\\u001b[2J\\u009b".'),
    ],
)
def test_an_unknown_key_warns_and_suggests(config_dirs, text, warning):
    config_dirs.write(config_dirs.config, text)
    assert config_dirs.load().warnings == (f"{config_dirs.config}: {warning}",)
    with pytest.raises(ConfigError, match="unknown key"):
        config_dirs.load(strict_config=True)


def test_a_file_saved_on_windows_reads_the_same(config_dirs):
    config_dirs.write(config_dirs.config, '\ufeff# mine\r\n\r\ninstructions = """a\r\nb"""\r\n')
    assert config_dirs.load().config == Config(instructions="a\nb")


def test_paths_start_at_the_file_that_names_them(config_dirs):
    config_dirs.write(
        config_dirs.config, 'sandbox.deny_read = ["~/a", "b"]\nmodel_providers.x.ca_file = "c"'
    )
    config = config_dirs.load(overrides={"model": "./m.gguf", "sandbox.deny_read": ["d"]}).config
    placed = denied(
        config.sandbox.deny_read, config_dirs.project, config_dirs.project, config_dirs.user
    )
    assert placed == [config_dirs.user / "a", config_dirs.project / "b", config_dirs.project / "d"]
    assert config.model_providers["x"].ca_file == str(config_dirs.home / "c")
    assert config.model == str(config_dirs.project / "m.gguf")


def test_a_missing_profile_lists_those_that_exist(config_dirs):
    config_dirs.write(config_dirs.config, '[profiles.old]\nmodel = "m"')
    config_dirs.write(config_dirs.home / "fast.config.toml", "")
    with pytest.raises(ConfigError, match=r'no profile "\.\./x" \(found: fast, old\)'):
        config_dirs.load(profile="../x")


def test_the_users_file_can_be_ignored(config_dirs):
    config_dirs.write(config_dirs.config, "not toml")
    assert config_dirs.load(ignore_user_config=True).config == Config()


@pytest.mark.parametrize(
    ("provider", "overrides", "expected"),
    [
        ("a", {}, ("a", "m")),
        ("a", {"model_provider": "a"}, ("a", "m")),
        ("a", {"model_provider": "b"}, ("b", None)),
        ("a", {"oss": True}, (None, None)),
        ("a", {"oss": False}, ("a", "m")),
        ("embedded", {"oss": True}, ("embedded", "m")),
        ("embedded", {"oss": True, "local_provider": "embedded"}, ("embedded", "m")),
        ("embedded", {"oss": True, "local_provider": "ollama"}, (None, None)),
    ],
)
def test_a_resumed_model_goes_with_its_provider(config_dirs, provider, overrides, expected):
    config = config_dirs.load(
        {"model_provider": provider, "model": "m"}, overrides=overrides
    ).config
    assert (config.model_provider, config.model) == expected


def test_naming_a_hosted_provider_turns_a_files_local_model_off(config_dirs):
    config_dirs.write(config_dirs.config, 'oss = true\nmodel = "small"')
    config = config_dirs.load(overrides={"model_provider": "openai"}).config
    assert (config.oss, config.model) == (False, None)


def test_a_denial_that_full_access_defeats_is_pointed_out(config_dirs):
    config_dirs.write(config_dirs.config, 'sandbox.deny_read = ["/x"]')
    (warning,) = config_dirs.load(overrides={"sandbox_mode": "danger-full-access"}).warnings
    assert "sandbox.deny_read is not enforced" in warning


def test_loading_imports_nothing_heavy(config_dirs):
    config_dirs.write(config_dirs.config, 'model = "m"')
    code = """if True:
        import os, pathlib, sys
        from triode.actors.config.load import load_settings
        from triode.actors.config.rules import load_rules
        from triode.pipeline.config.settings import Caller
        caller = Caller(cwd=pathlib.Path.cwd(), env=dict(os.environ))
        load_rules(load_settings(caller)).judge("ls")
        print(*{"starlark", "tree_sitter", "tomlkit", "difflib", "trio"} & set(sys.modules))
    """
    env = config_dirs.caller().env
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=config_dirs.project, env=env)
        == b"\n"
    )


NAMES = st.sampled_from(
    [*fields_of(Config), "x", "extends", "filesystem", "granular", "rules", "trust_level", "allow"]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | NAMES
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2)
)


def test_whatever_a_client_sends_loads_or_is_explained(tmp_path):
    config_dirs = ConfigDirs(tmp_path)

    @settings(max_examples=300)
    @given(st.dictionaries(NAMES | st.text(max_size=4), VALUES, max_size=2))
    def check(overrides):
        try:
            assert isinstance(config_dirs.load(overrides=overrides).config, Config)
        except ConfigError as error:
            assert str(error).isprintable()

    check()


def test_a_projects_relative_denial_starts_at_the_project(config_dirs):
    config_dirs.write(
        config_dirs.config, f'projects."{config_dirs.project}".trust_level = "trusted"'
    )
    config_dirs.write(config_dirs.project / ".triode/config.toml", 'sandbox.deny_read = [".env"]')
    (below := config_dirs.project / "below").mkdir()
    assert config_dirs.load(cwd=below).config.sandbox.deny_read == (f"{config_dirs.project}/.env",)


@pytest.mark.parametrize(
    "text",
    [
        '[projects."/a"]\ntrust_level = "trusted"\nmodel_provider = "ollama"',
        '[projects."/a".approved]\nmodel_provider = "ollama"',
        '[mcp_servers.a]\ncommand = "a"\n[mcp_servers.a.env]\nmodel_provider = "ollama"',
        "[features]\noss = true",
        '[tui]\nopenai_base_url = "http://gateway"',
        'provider = "ollama"',
        'model_provder = "ollama"',
        'base_url = "http://gateway"',
        '[model_providers.openai]\napi_base = "http://gateway"',
        '[model_providers.openai]\nbaseURL = "http://gateway"',
        '[model_providers.anthropic]\nurl = "http://gateway"',
    ],
)
def test_a_choice_of_provider_is_never_ignored(config_dirs, text):
    config_dirs.write(config_dirs.config, text)
    with pytest.raises(ConfigError, match="could go to the wrong provider"):
        config_dirs.load()


def test_a_misspelt_choice_of_provider_in_a_flag_or_variable_stops_triode(config_dirs):
    for caller in ({"overrides": {"provider": "ollama"}}, {"env": {"TRIODE_PROVIDER": "ollama"}}):
        with pytest.raises(ConfigError, match="Choose a provider with model_provider"):
            config_dirs.load(**caller)


@pytest.mark.parametrize("path", ["$HOME/notes", "${HOME}/notes", "%USERPROFILE%/notes"])
def test_a_denial_that_starts_with_a_variable_is_refused(config_dirs, path):
    config_dirs.write(config_dirs.config, f'sandbox.deny_read = ["{path}"]')
    with pytest.raises(ConfigError, match="starts with a variable"):
        config_dirs.load()
