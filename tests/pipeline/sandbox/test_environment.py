import msgspec
import pytest

from triode.pipeline.config.schema import Config
from triode.pipeline.sandbox.environment import command_environment, with_login

SECRET = ["OPENAI_API_KEY", "gh_token", "PGPASSWORD", "MYSQL_PWD", "GITHUB_PAT", "NPM_AUTH"]
PLAIN = [
    "PATH",
    "PWD",
    "GIT_AUTHOR_NAME",
    "GIT_CONFIG_KEY_0",
    "TOKENIZERS_PARALLELISM",
    "SSH_AUTH_SOCK",
]


def kept(env, **policy):
    config = msgspec.convert({"shell_environment_policy": policy}, Config)
    found = command_environment(env, config, unattended=False)
    del found["LANG"]
    return found


def test_secrets_are_dropped_by_name_and_by_value():
    env = dict.fromkeys(SECRET + PLAIN, "x") | {"DATABASE_URL": "postgres://me:pw@db/x"}
    assert list(kept(env)) == PLAIN
    assert kept(env, ignore_default_excludes=True) == env


@pytest.mark.parametrize(
    ("policy", "names"),
    [
        ({"inherit": "core"}, ["HOME"]),
        ({"inherit": "none", "set": {"MY_TOKEN": "x"}}, ["MY_TOKEN"]),
        ({"exclude": ["aws_*"]}, ["HOME", "CI"]),
        ({"filters": {"CI": "exclude"}}, ["HOME", "AWS_REGION"]),
        ({"include_only": ["H*"], "set": {"A": "b"}}, ["HOME"]),
    ],
)
def test_the_policy_applies_in_codexs_order(policy, names):
    assert list(kept({"HOME": "h", "AWS_REGION": "r", "CI": "1"}, **policy)) == names


def test_a_set_variable_beats_the_pager_override():
    config = msgspec.convert({"shell_environment_policy": {"set": {"PAGER": "mine"}}}, Config)
    env = command_environment({"GIT_PAGER": "less"}, config, unattended=True)
    assert (env["PAGER"], env["GIT_PAGER"]) == ("mine", "cat")
    assert env["npm_config_update_notifier"] == "false"


@pytest.mark.parametrize(
    ("own", "login", "merged"),
    [
        ("/venv:/shims:/bin", "/bin:/shims", "/venv:/shims:/bin"),
        ("/bin", "/shims:/bin", "/shims:/bin"),
        ("/venv:/bin", "/shims:/bin", "/venv:/shims:/bin"),
    ],
)
def test_a_profile_adds_to_the_path_without_burying_a_virtual_environment(own, login, merged):
    assert with_login({"PATH": own}, {"PATH": login})["PATH"] == merged
