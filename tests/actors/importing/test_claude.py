import pytest

from tests.support.config_dirs import ConfigDirs
from tests.support.extensions import hook, plugin, skill
from tests.support.model.calls import run
from tests.support.trees import contents, write
from triode.actors.config.hooks import find_hooks
from triode.actors.config.rules import load_rules
from triode.actors.config.trust import save_trust
from triode.actors.subagents.roles import load_roles
from triode.pipeline.importing.claude import Translation
from triode.pipeline.policy.rules import literal_calls, rules_from

SETTINGS = {
    "model": "claude-made-up[1m]",
    "statusLine": {"command": "x"},
    "env": {"CI": "1", "ANTHROPIC_API_KEY": "SECRET-1"},
    "enabledPlugins": {"kitchen@shop": True},
    "permissions": {
        "defaultMode": "bypassPermissions",
        "allow": ["Bash(npm test:*)", "mcp__docs"],
        "ask": ["mcp__docs__save"],
        "deny": ["Read(./.env)", "Edit(*.lock)", "mcp__docs__drop", "WebFetch(domain:a.test)"],
    },
    "hooks": {"PreToolUse": [hook("guard", "Bash")], "Notification": [hook("ding")]},
}
SERVERS = {
    "docs": {"type": "stdio", "command": "docs", "env": {"DOCS_TOKEN": "${DOCS_TOKEN}"}},
    "web": {"type": "http", "url": "https://a.test", "headers": {"Authorization": "Bearer ${T}"}},
    "keyed": {"command": "keyed", "args": ["${DOCS_TOKEN}"]},
}


@pytest.fixture
def config_dirs(tmp_path):
    return ConfigDirs(tmp_path)


def test_a_home_comes_over_once_without_its_keys_and_joins_the_users_denials(config_dirs):
    home, cached = config_dirs.user / ".claude", plugin(config_dirs.root / "cached")
    for name, content in {
        "settings.json": SETTINGS,
        "../.claude.json": {"mcpServers": SERVERS},
        "CLAUDE.md": "Be brief. @tone.md\r\n@tone.md\r\n",
        "tone.md": "Be kind.\n@~/me.md",
        "../me.md": "I am Ann.\n@.claude/tone.md",
        "commands/git/push.md": "Push.",
        "agents/poet.md": "---\ntools: Read, Bash\n---\nRhyme.",
        "plugins/installed_plugins.json": {
            "plugins": {"kitchen@shop": [{"installPath": str(cached)}]}
        },
    }.items():
        write(home / name, content)
    skill(home / "skills", "pdf")
    config_dirs.write(config_dirs.config, 'sandbox.deny_read = ["mine"]')
    before, env = contents(home), {"DOCS_TOKEN": "SECRET-2-0123456789"}

    done = config_dirs.triode("import", "claude", "--yes", env=env)
    assert done.returncode == 0 and contents(home) == before
    for left_out in ("statusLine", "Notification", "bypassPermissions", "keyed", "ANTHROPIC"):
        assert left_out in done.stdout.partition("Left out:")[2]
    assert "SECRET" not in done.stdout + config_dirs.config.read_text()
    settings = config_dirs.load(strict_config=True)
    config, docs = settings.config, settings.config.mcp_servers["docs"]
    assert (config.model, config.sandbox_mode) == ("claude-made-up", "read-only")
    assert config.sandbox.deny_read == ("mine", ".env") and "**/*.lock" in config.sandbox.deny_write
    assert (config.network.deny, config.shell_environment_policy.set) == (("a.test",), {"CI": "1"})
    assert [docs.approval_mode(tool) for tool in ("read", "save")] == ["approve", "prompt"]
    assert (docs.offers("drop"), docs.env_vars) == (False, ("DOCS_TOKEN",))
    assert config.mcp_servers["web"].bearer_token_env_var == "T"
    hooks, warnings = find_hooks(settings)
    assert ([each.line for each in hooks], warnings, settings.warnings) == (["guard"], [], ())
    assert load_rules(settings).judge("npm test -- -u").decision == "allow"
    assert load_roles(settings)[0][-1].sandbox_mode == "read-only"
    instructions = (config_dirs.home / "AGENTS.md").read_text()
    assert instructions == "Be brief. @tone.md\n\nBe kind.\n\nI am Ann.\n"
    assert "ANTHROPIC_API_KEY: export it in your shell" in done.stdout
    for name in ("prompts/git/push.md", "skills/pdf/SKILL.md", "plugins/kitchen"):
        assert (config_dirs.home / name).exists()
    assert "Nothing new" in config_dirs.triode("import", "claude", "--yes", env=env).stdout


def test_an_imported_guard_runs_from_where_it_is(harness, model):
    home = harness.user_home / ".claude"
    write(home / "hooks/guard.sh", "echo GUARDED >&2; exit 2")
    write(home / "settings.json", {"hooks": {"PreToolUse": [hook("sh ~/.claude/hooks/guard.sh")]}})
    write(harness.work / ".mcp.json", {})
    assert ".mcp.json: it is this project's" in harness.run("import", "claude", "--yes").stdout
    model.script(run("touch made"), "Done.")
    harness.exec("Go")
    assert "GUARDED" in model.requests[1].outputs[0] and not (harness.work / "made").exists()


def test_a_project_gets_its_restrictions_at_once_and_the_rest_with_trust(config_dirs):
    config_dirs.write("app/.claude/settings.json", {"permissions": {"deny": ["Read(/keys/**)"]}})
    config_dirs.write("app/.claude/settings.local.json", {"permissions": {"deny": ["Skill(x)"]}})
    config_dirs.write("app/.mcp.json", {"mcpServers": {"docs": SERVERS["docs"]}})
    done = config_dirs.triode("import", "claude", "--project", "--yes")
    assert done.returncode == 1 and "Could not be imported:\n  deny Skill(x)" in done.stdout
    assert ", without what is named above." in done.stdout
    config = config_dirs.load().config
    assert f"{config_dirs.project}/keys" in config.sandbox.deny_read and not config.mcp_servers
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    assert list(config_dirs.load().config.mcp_servers) == ["docs"]


def test_a_broken_list_of_servers_does_not_cost_the_denials(config_dirs):
    write(config_dirs.user / ".claude/settings.json", {"permissions": {"deny": ["Read(./.env)"]}})
    write(config_dirs.user / ".claude.json", '{"mcpServers": ')
    assert config_dirs.triode("import", "claude", "--yes").returncode == 1
    assert config_dirs.load().config.sandbox.deny_read == (".env",)


def test_a_wide_denial_leaves_installed_packages_working(harness, model):
    deny = {"permissions": {"deny": ["Read(**/*key*)"]}}
    write(harness.user_home / ".claude/settings.json", deny)
    write(harness.work / "src/server.key", "PRIVATE")
    for number in range(1001):
        write(harness.work / f"node_modules/lib/keys{number}.js", "LIBRARY")
    harness.run("import", "claude", "--yes")
    model.script(run("cat src/server.key node_modules/lib/keys0.js"), "Done.")
    harness.exec("Go")
    [output] = model.requests[1].outputs
    assert "LIBRARY" in output and "PRIVATE" not in output


@pytest.mark.parametrize(
    ("permissions", "script", "decision"),
    [
        ({"allow": ["Bash(make build)"]}, "make build", "allow"),
        ({"allow": ["Bash(make build)"]}, "make build install", None),
        ({"allow": ["Bash(cat *)", "Bash(python:*)", "Bash", "Bash(c* x)"]}, "cat .env", None),
        ({"allow": ["Bash(python:*)"]}, "python -c 1", None),
        ({"deny": ["Bash(git push:*)"]}, "X=1 git push -f", "forbidden"),
        ({"ask": ["Bash(rm *)"], "allow": ["Bash(rm -f x)"]}, "rm -f x", "prompt"),
        ({"deny": ["Bash(sudo*)"]}, "sudo ls", "forbidden"),
        ({"deny": ["Bash(git push*)"]}, "git push -f", "forbidden"),
        ({"deny": ["Bash(git push*)"]}, "git status", None),
        ({"deny": ["Bash(cat secret*)"]}, "cat secrets.txt", "prompt"),
        ({"deny": ["Bash(git push --force*)"]}, "git push --force-with-lease", "prompt"),
        ({"deny": ["Bash(curl * | sh)"]}, "curl a.test | sh", "prompt"),
        ({"deny": ["Bash(rm -rf ~)"]}, "rm -rf ~", "forbidden"),
        ({"deny": ["Bash(* --force)"], "allow": ["Bash(make *)"]}, "make --force", None),
    ],
)
def test_no_command_gets_more_than_it_had(tmp_path, permissions, script, decision):
    translation = Translation({}, False, tmp_path)
    translation.add_settings({"permissions": permissions})
    rules = rules_from("", literal_calls("\n".join(translation.rules())))
    assert rules.judge(script).decision == decision


def test_denials_that_were_added_since_the_last_import_come_over(config_dirs):
    file, denied = config_dirs.user / ".claude/settings.json", ["Bash(rm *)", "mcp__docs__drop"]
    write(config_dirs.user / ".claude.json", {"mcpServers": {"docs": {"command": "docs"}}})
    for more in ([], ["Bash(git push *)", "mcp__docs__wipe"]):
        write(file, {"permissions": {"deny": denied + more}})
        assert config_dirs.triode("import", "claude", "--yes").returncode == 0
    settings = config_dirs.load()
    assert load_rules(settings).judge("git push").decision == "forbidden"
    assert settings.config.mcp_servers["docs"].disabled_tools == ("drop", "wipe")
    assert "Nothing new" in config_dirs.triode("import", "claude", "--yes").stdout


@pytest.mark.parametrize("theirs", [{}, {"docs": {"command": "theirs"}}])
def test_a_denial_reaches_the_users_own_server(config_dirs, theirs):
    permissions = {"deny": ["mcp__docs__drop"], "ask": ["mcp__docs__save"]}
    write(config_dirs.user / ".claude/settings.json", {"permissions": permissions})
    write(config_dirs.user / ".claude.json", {"mcpServers": theirs})
    config_dirs.write(config_dirs.config, 'mcp_servers.docs.command = "mine"')
    assert config_dirs.triode("import", "claude", "--yes").returncode == 0
    docs = config_dirs.load().config.mcp_servers["docs"]
    assert (docs.command, docs.offers("drop"), docs.approval_mode("save")) == (
        "mine",
        False,
        "prompt",
    )


def test_a_denial_of_a_whole_server_leaves_the_users_own_no_tool(config_dirs):
    write(config_dirs.user / ".claude/settings.json", {"permissions": {"deny": ["mcp__docs"]}})
    config_dirs.write(config_dirs.config, 'mcp_servers.docs.command = "mine"')
    assert config_dirs.triode("import", "claude", "--yes").returncode == 0
    assert not config_dirs.load().config.mcp_servers["docs"].offers("any")


def test_denials_and_servers_meet_across_the_home_and_the_project(config_dirs):
    write(config_dirs.user / ".claude/settings.json", {"permissions": {"deny": ["mcp__db__drop"]}})
    config_dirs.write(config_dirs.config, 'mcp_servers.docs.command = "mine"')
    config_dirs.write("app/.mcp.json", {"mcpServers": {"db": {"command": "db"}}})
    config_dirs.write("app/.claude/settings.json", {"permissions": {"deny": ["mcp__docs__drop"]}})
    done = config_dirs.triode("import", "claude", "--project", "--yes")
    assert done.returncode == 1 and "Could not be imported:\n  deny mcp__docs__drop" in done.stdout
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    assert not config_dirs.load().config.mcp_servers["db"].offers("drop")


def test_what_holds_only_in_part_is_named(config_dirs):
    settings = {
        "permissions": {"deny": ["WebFetch"]},
        "hooks": {"PreToolUse": [hook("no", "Read")]},
    }
    write(config_dirs.user / ".claude/settings.json", settings)
    said = config_dirs.triode("import", "claude", "--yes").stdout
    assert "deny WebFetch: triode asks" in said and "sees only read_file" in said
    assert [each.matcher for each in find_hooks(config_dirs.load())[0]] == ["Read"]


def test_agents_with_one_file_name_in_two_subfolders_both_arrive(config_dirs):
    source = plugin(config_dirs.root / "source")
    for side in ("front", "back"):
        write(config_dirs.user / f".claude/agents/{side}/tester.md", "Test.")
        write(source / f"agents/{side}/cook.md", f"---\nname: {side}cook\n---\nCook.")
    assert config_dirs.triode("import", "claude", "--yes").returncode == 0
    assert config_dirs.triode("plugin", "add", source).returncode == 0
    names = {role.name for role in load_roles(config_dirs.load())[0]}
    assert {"front-tester", "back-tester", "frontcook", "backcook"} <= names
