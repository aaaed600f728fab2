"""Where hooks come from, and which of them need approval."""

import pytest

from tests.support.extensions import hook, write_hooks
from triode.actors.config.hooks import find_hooks, is_approved, scripts_of
from triode.actors.config.trust import save_trust, trust_question
from triode.pipeline.errors import TriodeError


def in_toml(command):
    return f'[[hooks.Stop]]\nhooks = [{{ type = "command", command = "{command}" }}]\n'


def running(settings):
    return [h.handler.command for h in find_hooks(settings)[0] if is_approved(h, settings)]


def test_all_layers_add_up_within_the_administrators_bounds(config_dirs):
    config_dirs.write(config_dirs.system / "requirements.toml", in_toml("managed"))
    config_dirs.write(config_dirs.config, in_toml("toml"))
    config_dirs.write(config_dirs.project / ".codex/config.toml", in_toml("project toml"))
    write_hooks(config_dirs.home, Stop=hook("json"))
    write_hooks(config_dirs.project / ".codex", Stop=hook("project json"))
    assert running(config_dirs.load()) == ["json", "toml", "managed"]
    assert "triode trust" in find_hooks(config_dirs.load())[1][0]

    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    assert running(config_dirs.load())[3:] == ["project json", "project toml"]
    assert running(config_dirs.load(overrides={"features.hooks": False})) == ["managed"]
    config_dirs.write(
        config_dirs.system / "requirements.toml", "allow_managed_hooks_only = true\n" + in_toml("m")
    )
    assert running(config_dirs.load()) == ["m"] and len(find_hooks(config_dirs.load())[1]) == 4


@pytest.mark.parametrize("changed", ["check.py", ".triode/hooks.json"])
def test_approval_lapses_when_a_guard_or_its_script_changes(config_dirs, changed):
    write_hooks(config_dirs.project / ".triode", PreToolUse=hook("python3 check.py"))
    config_dirs.write(config_dirs.project / "check.py", "print('check')")
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    assert running(config_dirs.load()) and trust_question(config_dirs.load()) is None

    file = config_dirs.project / changed
    file.write_text(file.read_text().replace("check", "x; check"))
    assert not running(config_dirs.load())
    assert [grant.file for grant in trust_question(config_dirs.load()).grants] == [file]


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("./bin/run", "bin/run"),
        ("bash -e plain", "plain"),
        ("uv run --quiet 'my tools/a.py' notes.txt", "my tools/a.py"),
        ('"$CLAUDE_PROJECT_DIR"/bin/run', "bin/run"),
        ("${ROOT:-.}/bin/run; true", "bin/run"),
        ('python3 "$(git rev-parse --show-toplevel)/my tools/a.py"', "my tools/a.py"),
        ("sh -c 'true&&./bin/run'", "bin/run"),
        ("cat notes.txt >> plain", None),
        ("python3 ../me/own.py 'unclosed", None),
    ],
)
def test_scripts_are_told_from_data(config_dirs, line, script):
    for name in ("bin/run", "plain", "my tools/a.py", "notes.txt", "../me/own.py"):
        config_dirs.write(config_dirs.project / name, "")
    (config_dirs.project / "bin/run").chmod(0o755)
    found = [grant.file for grant in scripts_of(line, config_dirs.project, config_dirs.load())]
    assert found == ([config_dirs.project / script] if script else [])


def test_what_cannot_run_is_reported_and_the_rest_is_kept(config_dirs):
    write_hooks(config_dirs.home, Notification=hook("a"), Stop=[hook("", type="prompt"), hook("b")])
    file = config_dirs.home / "hooks.json"
    file.write_text("\ufeff" + file.read_text() + "\r\n")
    assert running(config_dirs.load()) == ["b"]
    assert (
        "no event" in find_hooks(config_dirs.load())[1][0]
        and len(find_hooks(config_dirs.load())[1]) == 2
    )


@pytest.mark.parametrize(
    "text", ["{", '{"Stop": []}', '{"hooks": {"PreToolUse": [{"matcher": "(", "hooks": []}]}}']
)
def test_a_broken_file_stops_triode_rather_than_dropping_its_guards(config_dirs, text):
    config_dirs.write(config_dirs.home / "hooks.json", text)
    with pytest.raises(TriodeError, match=r"hooks\.json"):
        find_hooks(config_dirs.load())


@pytest.mark.parametrize("where", ["codex", "another machine", "triode"])
def test_a_hook_that_a_copied_config_switches_off_does_not_run(config_dirs, where):
    codex = config_dirs.caller().codex_home
    codex.mkdir(exist_ok=True)
    home = {"codex": codex, "triode": config_dirs.home}.get(
        where, config_dirs.project / "gone/.codex"
    )
    project = config_dirs.project / ".codex"
    write_hooks(config_dirs.home, PreToolUse=[hook("json on"), hook("json off")])
    config_dirs.write(project / "config.toml", in_toml("project off") + in_toml("project on"))
    config_dirs.write(config_dirs.system / "config.toml", in_toml("managed"))
    off = [f"{folder}/config.toml:stop:0:0" for folder in (home, project, config_dirs.system)]
    off.append(f"{home}/hooks.json:pre_tool_use:1:0")
    switches = "".join(f'[hooks.state."{each}"]\nenabled = false\n' for each in off)
    config_dirs.write(config_dirs.config, in_toml("toml off") + in_toml("toml on") + switches)
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    assert running(config_dirs.load()) == ["json on", "managed", "toml on", "project on"]


def test_a_project_switches_no_hook_of_the_users_off(config_dirs):
    write_hooks(config_dirs.home, Stop=hook("mine"))
    switch = f'[hooks.state."{config_dirs.home}/hooks.json:stop:0:0"]\nenabled = false\n'
    config_dirs.write(config_dirs.project / ".codex/config.toml", switch)
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    assert running(config_dirs.load()) == ["mine"]


def test_a_malformed_hook_that_guards_nothing_costs_only_itself(config_dirs):
    handlers = [{"command": "a", "timeout": "30s"}, {"command": "b"}]
    groups = [{"hooks": handlers}, {"matcher": "(", "hooks": handlers}, {"command": "c"}]
    config_dirs.write(config_dirs.home / "hooks.json", {"hooks": {"Stop": groups}})
    hooks, warnings = find_hooks(config_dirs.load())
    assert ([hook.line for hook in hooks], len(warnings)) == (["b"], 3)
