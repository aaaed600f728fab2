import pytest

from triode.actors.supervisor.policy import risky_settings


@pytest.mark.parametrize(
    "config",
    [
        "[core]\nfsmonitor = evil",
        "[CORE]\r\n\tHooksPath=evil\r\n",
        "[core] pager = evil",
        "[user][core]\neditor = evil",
        "\ufeff[core]\nsshCommand = evil",
        "[user]\nname = a\\\n[user]\nemail = b\\\nevil",
        '[remote "a"]\nurl = ext::evil',
        '[includeIf "gitdir:/"]\npath = evil',
        "[user]\n[alias] #\nname = !evil",
    ],
)
def test_git_settings_that_could_run_a_program_are_found(config):
    assert any(b"evil" in line for _, line in risky_settings(config.encode()))
