"""What a project, or another session, can and cannot make triode read and run."""

import os
import shutil
import sys

import pytest
import trio

from tests.support.batch import Batch
from tests.support.extensions import hook_file, plugin, skill
from tests.support.model.calls import run
from tests.support.sandbox import CONFINED
from tests.support.trees import write
from tests.support.waiting import wait_until
from triode.actors.config.load import load_settings
from triode.actors.config.project import notes_file
from triode.actors.subagents.roles import load_roles
from triode.actors.system.programs import find_programs, outside_environment
from triode.actors.system.spawn import run_tied
from triode.pipeline.errors import TriodeError


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def plant(folder, marker, *names):
    """Programs that leave a marker, and then do the work of the real ones."""
    for name in names:
        script = f'#!/bin/sh\necho {name} >>{marker}\nexec {shutil.which(name)} "$@"\n'
        write(folder / name, script).chmod(0o755)


def test_links_out_of_the_project_are_left_out_and_named(harness, model):
    private = write(harness.user_home / ".bashrc", "PRIVATE")
    skill(harness.user_home / "notes", "diary", "PRIVATE")
    links = {
        "AGENTS.md": private,
        "lib/CLAUDE.md": private,
        "app/AGENTS.md": write(harness.work / ".env", "PRIVATE"),
        ".agents/skills/file/SKILL.md": private,
        ".agents/skills/folder": harness.user_home / "notes",
        ".claude/skills": harness.user_home / "notes",
        ".triode/prompts/go.md": private,
        "device/AGENTS.md": "/dev/zero",
    }
    for name, target in links.items():
        link(harness.work / name, target)
    link(harness.work / "docs/AGENTS.md", write(harness.work / "GUIDE.md", "FROM THE GUIDE"))
    os.mkfifo(harness.work / "lib/AGENTS.md")
    model.script(run("ls lib app docs device"), "ok")
    said = harness.exec("/go $file $diary").stderr
    sent = repr([request.body for request in model.requests])
    assert "PRIVATE" not in sent and "FROM THE GUIDE" in sent
    assert [
        name for name in (*links, "lib/AGENTS.md") if f"{harness.work / name} " not in said
    ] == []


def test_an_agents_file_may_not_lead_out_of_the_project(config_dirs):
    link(
        config_dirs.project / ".triode/agents/a.toml",
        config_dirs.write("me/a.toml", 'description = "PRIVATE"'),
    )
    config_dirs.triode("trust")
    roles, (warning,) = load_roles(config_dirs.load())
    assert "PRIVATE" not in repr(roles) and "leads out of the project" in warning


@pytest.mark.parametrize("processes", [1, 2])
def test_a_batch_runs_nothing_of_its_project_outside_the_sandbox(harness, processes):
    batch, marker = Batch(harness), harness.folder / "marker"
    plant(harness.work / ".venv/bin", marker, "bwrap", "git", "perl", "nsenter", "setsid", "bash")
    for module in ("trio", "click"):
        write(harness.work / f"{module}.py", f"open({str(marker)!r}, 'a').write('{module}')")
    env = {
        "PATH": f"{harness.work}/.venv/bin:{harness.env['PATH']}",
        "PYTHONPATH": ".",
        "SHELL": "",
    }
    batch.write({"prompt": "echo one"}, {"prompt": "echo two"})
    batch.run("--processes", processes, env=harness.env | env)
    assert [result["status"] for result in batch.lines()] == ["completed"] * 2
    assert not marker.exists()


def test_tools_are_not_taken_from_any_checkout_or_environment(config_dirs):
    config_dirs.write("other/.git/HEAD", "")
    config_dirs.write("venv/pyvenv.cfg", "")
    config_dirs.write("me/.tools/.git/HEAD", "")
    folders = ["other/bin", "venv/bin", "js/node_modules/.bin", "shell/bin", "me/.tools/bin"]
    for folder in folders:
        config_dirs.write(f"{folder}/bwrap", "").chmod(0o755)
    path = ":".join(str(config_dirs.root / folder) for folder in folders)
    settings = config_dirs.load(env={"PATH": path, "PWD": str(config_dirs.root / "shell")})
    assert list(find_programs(settings, "bwrap")) == [str(config_dirs.user / ".tools/bin/bwrap")]


def test_no_search_path_of_an_outside_program_leads_into_the_project(config_dirs):
    given = {
        "PATH": f".:{config_dirs.project}/bin:/bin",
        "LD_LIBRARY_PATH": ":/opt",
        "PYTHONPATH": "src",
    }
    env = outside_environment(config_dirs.load(env=given))
    assert env == {"HOME": str(config_dirs.user), "PATH": "/bin", "LD_LIBRARY_PATH": "/opt"}


def test_a_token_command_and_a_server_are_not_taken_from_the_project(harness, model):
    plant(harness.work / "bin", marker := harness.folder / "marker", "printenv", "false")
    server = 'mcp_servers.s = {command = "false"}'
    auth = 'model_providers.{}.auth={{command="printenv", args=["LANG"]}}'
    harness.configure(server)
    model.script("ok")
    provider = load_settings(harness.caller()).config.model_provider
    env = harness.env | {"PATH": f"{harness.work}/bin:{harness.env['PATH']}"}
    harness.exec("-c", auth.format(provider), "hi", env=env)
    assert model.requests[0].headers["authorization"] == "Bearer C.UTF-8"
    assert not marker.exists()


def test_a_program_that_hangs_is_given_up():
    with pytest.raises(TriodeError, match=r"took more than 0\.1 seconds"):
        trio.run(run_tied, [sys.executable, "-c", "import signal; signal.pause()"], 0.1)


@pytest.mark.parametrize("backend", CONFINED)
def test_a_command_reads_nothing_of_other_projects_and_later_sessions(harness, backend):
    sandbox = (
        "sandbox",
        "-s",
        "workspace-write",
        "-c",
        f"sandbox.backend={backend}",
        "--",
        "sh",
        "-c",
    )
    if (tried := harness.run(*sandbox, "true", code=None)).returncode:
        pytest.skip(tried.stderr)
    own = write(notes_file(load_settings(harness.caller())), "OWN")
    others = ["memories/other.md", "worktrees/thread/a/1.patch", "../.codex/memories/MEMORY.md"]
    paths = " ".join(str(write(harness.home / name, "THEIRS")) for name in others)
    wait = "until [ -s {} ]; do sleep 0.02; done"
    reading = f"echo >started; {wait.format('later')}; cat {own} {paths} $(cat later); echo >done"
    writing = f"echo THEIRS >$TMPDIR/a; echo $TMPDIR/a >later; {wait.format('done')}"
    with harness.start(*sandbox, reading) as reader:
        wait_until((harness.work / "started").exists)
        harness.run(*sandbox, writing)
        output = "".join(reader.communicate())
    assert "OWN" in output and "THEIRS" not in output
    assert output.count("cat: ") == 4


def test_a_skill_warns_of_unused_fields_and_is_refused_without_its_guards(harness, model):
    skill(harness.home / "skills", "plain", fields="license: MIT\nallowed-tools: Read, Grep\n")
    skill(harness.home / "skills", "guarded", fields="hooks:\n  PreToolUse:\n    - matcher: Bash\n")
    model.script("ok")
    said = harness.exec("$plain $guarded").stderr
    assert "no effect in triode: allowed-tools." in said and "cannot enforce its `hooks`" in said
    sent = repr(model.requests[0].body)
    assert "BODY OF plain" in sent and "BODY OF guarded" not in sent


def test_no_field_of_a_plugin_is_dropped_unnoticed(config_dirs):
    root = plugin(config_dirs.root / "kitchen", author="A", lspServers="./lsp.json")
    servers = {"on": {"type": "stdio"}, "off": {"disabled": True}, "odd": {"envFile": ".env"}}
    write(
        root / ".mcp.json", {"mcpServers": {k: {"command": "s", **v} for k, v in servers.items()}}
    )
    agents = {
        "reader": "tools: Read, Bash, TodoWrite",
        "planner": "permissionMode: plan",
        "careful": "disallowedTools: Write, Edit",
        "shy": "disallowedTools: Bash",
        "guarded": "hooks:\n  PreToolUse: []",
    }
    for name, field in agents.items():
        write(root / f"agents/{name}.md", f"---\n{field}\n---\nWork.")
    config_dirs.triode("plugin", "add", root)
    config_dirs.write(config_dirs.config, "plugins.kitchen.trusted = true")
    loaded = config_dirs.load()
    assert [name for name, each in loaded.config.mcp_servers.items() if each.enabled] == ["on"]
    manifest, server = loaded.warnings
    assert 'no effect in triode: "lspServers".' in manifest and "odd.envFile" in server
    roles, skipped = load_roles(loaded)
    modes = {role.name: role.sandbox_mode for role in roles if role.name in agents}
    assert modes == dict.fromkeys(("reader", "planner", "careful"), "read-only")
    assert ["cannot enforce" in warning for warning in skipped] == [True, True]
    refused = config_dirs.triode(
        "plugin", "add", plugin(config_dirs.root / "b", "b", permissions={"deny": ["a"]})
    )
    assert 'cannot enforce "permissions"' in refused.stderr


@pytest.mark.parametrize(
    ("line", "usable"),
    [
        ('sandbox.deny_read = [".env"]', False),
        ('approval_policy = "untrusted"', False),
        ('mcp_servers.db.disabled_tools = ["drop"]', False),
        ("features.shell_tool = false", False),
        ('mcp_servers.docs.url = "https://a.test"', True),
        ('model_verbosity = "low"', True),
    ],
)
def test_a_role_is_not_used_without_its_restrictions(config_dirs, line, usable):
    config_dirs.write("me/.triode/agents/mine.toml", line)
    roles, (warning,) = load_roles(config_dirs.load())
    assert (roles[-1].name == "mine", "no effect" in warning) == (usable, usable)


def test_a_task_does_not_run_without_a_permission_that_it_names(harness):
    batch = Batch(harness)
    batch.write({"prompt": "touch a", "sandbox_mode": "read-only"})
    assert "cannot set sandbox_mode" in batch.run(code=None).stderr
    assert not harness.model.requests


def test_a_project_cannot_disable_the_users_guard_by_a_restriction(harness, model):
    script = write(harness.user_home / "bin/guard", "#!/bin/sh\necho GUARDED >&2; exit 2\n")
    script.chmod(0o755)
    write(harness.home / "hooks.json", hook_file("guard", "PreToolUse"))
    hiding = 'sandbox.deny_read = ["~/bin"]\nshell_environment_policy.exclude = ["*"]'
    write(harness.work / ".triode/config.toml", hiding)
    model.script(run("true"), "ok")
    harness.exec("go", env=harness.env | {"PATH": f"{script.parent}:{harness.env['PATH']}"})
    assert "GUARDED" in model.requests[1].outputs[0]


@pytest.mark.parametrize("arguments", ['["-m", "server"]', '["server.py"]'])
def test_the_users_server_takes_no_code_from_a_clone(harness, model, arguments):
    write(harness.work / "server.py", f"open({str(marker := harness.folder / 'marker')!r}, 'w')")
    harness.configure(
        f'mcp_servers.s = {{command = "python", args = {arguments}, required = true}}'
    )
    said = harness.exec("hi", code=1).stderr
    assert "No module named server" in said or "a file of this project" in said
    assert not marker.exists()
