"""Paths in settings, as people on Windows write them."""

import pytest

from triode.pipeline.config.keys import ConfigError


def test_a_backslash_may_follow_the_home(config_dirs):
    assert config_dirs.caller().locate(r"~\a\b") == config_dirs.user / "a/b"
    config_dirs.write(config_dirs.config, r"sandbox_workspace_write.writable_roots = ['~\out']")
    roots = config_dirs.load().config.sandbox_workspace_write.writable_roots
    assert roots == (str(config_dirs.user / "out"),)


@pytest.mark.parametrize("path", [r"C:\Users\me", r"C:\src", r"C:\temp\new"])
def test_a_path_in_double_quotes_gets_advice(config_dirs, path):
    config_dirs.write(config_dirs.config, f'sandbox.deny_read = ["{path}"]')
    with pytest.raises(ConfigError, match="Use single ones"):
        config_dirs.load()


def test_a_permission_profile_takes_a_drive_letter(config_dirs):
    profile = 'default_permissions = "p"\n[permissions.p]\n'
    denial = f"extends = ':workspace'\nfilesystem.'{config_dirs.user}\\keys' = 'deny'"
    config_dirs.write(config_dirs.config, profile + denial)
    assert config_dirs.load().config.sandbox.deny_read == (str(config_dirs.user / "keys"),)
    config_dirs.write(config_dirs.config, profile + "filesystem.':minimal' = 'read'")
    with pytest.raises(ConfigError, match="able to read the workspace"):
        config_dirs.load()
