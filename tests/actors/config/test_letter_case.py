"""A file gives the same result in whatever letter case it was saved."""

import pytest

from tests.support.embedded import drive
from tests.support.extensions import hook_file
from tests.support.trees import write
from triode.actors.config.edit import write_values
from triode.actors.config.hooks import find_hooks, is_approved
from triode.actors.config.trust import save_trust
from triode.actors.subagents.roles import load_roles
from triode.pipeline.errors import TriodeError


@pytest.fixture
def case_sensitive(tmp_path):
    write(tmp_path / "probe", "")
    if (tmp_path / "PROBE").exists():
        pytest.skip("This file system cannot hold two names that differ only in case.")


def test_settings_profiles_and_bounds_are_found_and_edited_in_place(config_dirs):
    file = config_dirs.write(config_dirs.home / "Config.TOML", 'profile = "deep"\n')
    config_dirs.write(config_dirs.home / "deep.Config.toml", 'model = "slow"')
    config_dirs.write(config_dirs.system / "CONFIG.toml", "max_steps = 7")
    config_dirs.write(config_dirs.system / "Requirements.toml", 'model_provider = "ours"')
    write_values(config_dirs.caller(), {("trace",): True})
    config = config_dirs.load().config
    assert (config.model, config.max_steps, config.model_provider) == ("slow", 7, "ours")
    assert file.read_text() == 'profile = "deep"\ntrace = true\n'


def test_a_projects_settings_and_hooks_are_approved_and_used(config_dirs):
    config_dirs.write("app/.triode/Config.toml", 'sandbox_mode = "danger-full-access"')
    config_dirs.write("app/.triode/Hooks.JSON", hook_file("theirs"))
    assert "triode trust" in config_dirs.load().warnings[0]
    assert "Hooks.JSON: skipped" in find_hooks(config_dirs.load())[1][0]
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    settings = config_dirs.load()
    assert settings.config.sandbox_mode == "danger-full-access"
    assert [is_approved(hook, settings) for hook in find_hooks(settings)[0]] == [True]


def test_two_files_of_settings_stop_a_run_unless_they_are_a_strangers(config_dirs, case_sensitive):
    for name in ("config.toml", "Config.toml"):
        config_dirs.write(f"app/.triode/{name}", "")
    assert config_dirs.load().trust == "unknown"
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    with pytest.raises(TriodeError, match=r"config.toml and Config.toml differ only in letter"):
        config_dirs.load()


def test_two_roles_of_one_name_in_one_folder_are_reported(config_dirs, case_sensitive):
    for name in ("Poet.TOML", "poet.toml"):
        config_dirs.write(config_dirs.home / "agents" / name, "")
    [warning] = load_roles(config_dirs.load())[1]
    assert "Poet.TOML" in warning and "poet.toml" in warning


async def test_instructions_and_hooks_reach_the_model(harness, model):
    write(harness.home / "agents.OVERRIDE.md", "OWN")
    write(harness.work / "AGENTS.Md", "PROJECT")
    hook = {"hooks": [{"type": "command", "command": "echo HOOKED"}]}
    write(harness.home / "HOOKS.json", {"hooks": {"SessionStart": [hook]}})
    model.script("Done.")
    async with drive(harness) as driver:
        await driver.turn("Go")
    assert all(mark in model.requests[0].text for mark in ("OWN", "PROJECT", "HOOKED"))


def test_of_two_spellings_the_usual_is_read_and_the_other_named(harness, model, case_sensitive):
    for name, text in {"AGENTS.md": "USUAL", "Agents.md": "OTHER"}.items():
        write(harness.work / name, text)
    for name, text in {"SKILL.md": "KNOWN", "Skill.md": "OTHER"}.items():
        write(harness.home / "skills/pdf" / name, text)
    (harness.work / "agents.md").symlink_to("AGENTS.md")
    model.script("Done.")
    said, sent = harness.exec("Go").stderr, model.requests[0].text
    assert "USUAL" in sent and "KNOWN" in sent and "OTHER" not in sent
    assert "AGENTS.md and Agents.md differ" in said and "Skill.md and SKILL.md differ" in said
