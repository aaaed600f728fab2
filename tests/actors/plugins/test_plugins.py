import os
import shutil
import sys

import pytest

from tests.support.config_dirs import ConfigDirs
from tests.support.embedded import drive
from tests.support.extensions import hook_file, plugin, skill, use
from tests.support.mcp import Stub
from tests.support.trees import contents, write
from triode.actors.config.load import load_settings
from triode.actors.plugins import install
from triode.actors.plugins.sources import plugin_source
from triode.actors.subagents.roles import load_roles
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.items import MentionInput, TextInput


def add(config_dirs, source):
    settings = config_dirs.load(env={"PATH": os.environ["PATH"]})
    with plugin_source(str(source), settings) as (folder, name):
        return install.install(folder, name, settings.caller)


def test_servers_and_hooks_run_only_once_the_user_has_said_yes(harness, model):
    source, stub = plugin(harness.folder / "source"), Stub(harness)
    shutil.copy(stub.script, source / "server.py")
    server = {"type": "stdio", "command": sys.executable, "args": ["server.py", str(stub.log)]}
    write(source / ".mcp.json", {"mcpServers": {"stove": server}})
    write(source / "hooks/hooks.json", hook_file('cat "${CLAUDE_PLUGIN_ROOT}/hello.txt"'))
    write(source / "hello.txt", "FROM THE HOOK")
    write(harness.work / "server.py", "raise SystemExit('the workspace has a file of that name')")
    shown = harness.run("plugin", "add", source).stdout
    assert "server.py" in shown and "hello.txt" in shown and "They are off" in shown

    model.script("Done.", use("mcp__stove__env"), "Done.")
    assert "triode plugin trust kitchen" in harness.exec("$soup").stderr
    assert "BODY OF soup" in model.requests[0].text
    assert "FROM THE HOOK" not in model.requests[0].text and not stub.log.exists()

    harness.run("plugin", "trust", "kitchen", "--yes")
    harness.exec("Go")
    assert "FROM THE HOOK" in model.requests[-1].text and stub.calls() == ["env"]

    harness.run("plugin", "add", source)
    assert "kitchen  1.0      needs trust  Cooks." in harness.run("plugin", "list").stdout
    harness.run("plugin", "remove", "kitchen")
    assert list((harness.home / "plugins").iterdir()) == []


async def test_a_mention_tells_the_model_what_it_offers(harness, model):
    source = plugin(harness.folder / "source", mcpServers={"stove": {"command": "true"}})
    write(source / "agents/chef.md", "---\ndescription: Tastes\n---\nTaste it.")
    write(source / "commands/serve.md", "Serve $ARGUMENTS.")
    install.install(source, "", harness.caller())
    model.always("Done.")
    mention = (TextInput("Cook"), MentionInput("The Kitchen", "plugin://kitchen@market"))
    async with drive(harness) as driver:
        await driver.call(requests.TurnStart(driver.id, input=mention))
        await driver.end()
        for prompt in ("Ask @kitchen.", "Mail me@kitchen", "/kitchen:serve it hot"):
            await driver.turn(prompt)
    by_input, by_name, by_accident, command = (r.texts("user")[-1] for r in model.requests)
    assert by_input == by_name
    assert all(word in by_name for word in ("Cooks.", "kitchen:soup", "stove", "chef"))
    assert by_accident == "Mail me@kitchen"
    assert command.endswith("Serve it hot.")


def test_from_a_git_url_and_from_marketplaces(harness):
    config_dirs = ConfigDirs(harness.folder)
    plugin(harness.work)
    harness.git("add", "."), harness.git("commit", "-qm", "One"), harness.git("tag", "v1")
    plugin(harness.work, version="2.0")
    plugin(harness.work / "extra", name="garden")
    url = harness.work.as_uri()
    listings = {
        "garden": {"source": "local", "path": "./extra"},
        "old": {"source": "url", "url": url, "ref": "v1"},
        "out": "../..",
        "self": {"source": "url", "url": "./"},
        "broken": 7,
        "odd": {"source": "url", "url": "--upload-pack=x"},
    }
    listed = [{"name": name, "source": source} for name, source in listings.items()]
    write(harness.work / ".agents/plugins/marketplace.json", {"name": "shop", "plugins": listed})
    harness.git("add", "."), harness.git("commit", "-qm", "Two")
    assert config_dirs.triode("plugin", "marketplace", "add", url).returncode == 0

    assert [add(config_dirs, s).version for s in (url, f"{url}#v1", "old@shop", "self@shop")] == [
        "2.0",
        "1.0",
        "1.0",
        "2.0",
    ]
    assert not (config_dirs.home / "plugins/kitchen/.git").exists()
    assert (
        add(config_dirs, f"garden@{harness.work}").name
        == add(config_dirs, f"garden@{url}").name
        == "garden"
    )
    for source, problem in {
        "out@shop": "leads out of",
        "odd@shop": "neither from a folder nor from a git URL",
        "broken@shop": "neither from a folder",
        "none@shop": "It offers garden, old",
        f"{url}#none": "Cannot fetch",
        "nowhere": "There is no folder",
        harness.temp: "is not a plugin",
    }.items():
        with pytest.raises(TriodeError, match=problem):
            add(config_dirs, source)


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        ({"name": "../up"}, "cannot name a plugin"),
        ({"skills": "../elsewhere"}, "leads out of"),
        ({"hooks": 3}, "is not valid"),
        ({"mcpServers": {"a": {"args": 3, "required": True}}}, "mcp_servers.a.args"),
        ({"hooks": {"PreToolUse": [{"matcher": "(", "hooks": []}]}}, "matcher"),
        ({}, "leads out of"),
    ],
)
def test_a_bad_update_is_refused_and_the_old_version_stays(config_dirs, manifest, problem):
    add(config_dirs, plugin(config_dirs.root / "good"))
    bad = plugin(config_dirs.root / "bad", **{"version": "2.0", **manifest})
    if not manifest:
        (bad / "link").symlink_to(config_dirs.user)
    with pytest.raises(TriodeError, match=problem):
        add(config_dirs, bad)
    assert [path.name for path in (config_dirs.home / "plugins").iterdir()] == ["kitchen"]
    assert '"1.0"' in (config_dirs.home / "plugins/kitchen/.codex-plugin/plugin.json").read_text()


def test_settings_take_a_plugins_servers_and_roles_without_mixing_them(config_dirs):
    web = {"type": "http", "url": "${SITE:-http://a.test}", "headers": {"Key": "${KEY}"}}
    source = plugin(config_dirs.root / "source", mcpServers={"web": web, "mine": web})
    write(source / "agents/chef.md", "---\nname: chef\ntools: Read, Grep\n---\nTaste it.")
    config_dirs.write(config_dirs.config, 'mcp_servers.mine.command = "own"\n')
    install.trust(add(config_dirs, source).name, config_dirs.caller())
    write(config_dirs.home / "plugins/broken/.mcp.json", "{")

    settings = config_dirs.load(env={"KEY": "k"})
    servers = settings.config.mcp_servers
    assert (servers["web"].url, servers["web"].http_headers) == ("http://a.test", {"Key": "k"})
    assert (servers["mine"].command, servers["mine"].url) == ("own", None)
    assert [warning.split()[1] for warning in settings.warnings] == ["broken", "kitchen:"]
    chef = next(role for role in load_roles(settings)[0] if role.name == "chef")
    assert (chef.sandbox_mode, chef.developer_instructions) == ("read-only", "Taste it.")
    assert list(
        config_dirs.load(overrides={"plugins.kitchen.enabled": False}).config.mcp_servers
    ) == ["mine"]


def test_fetching_from_within_a_git_hook_leaves_that_repository_alone(harness):
    plugin(harness.work)
    harness.git("add", "."), harness.git("commit", "-qm", "One")
    (objects := harness.folder / "objects").mkdir()
    env = {"PATH": os.environ["PATH"], "GIT_OBJECT_DIRECTORY": str(objects)}
    with plugin_source(harness.work.as_uri(), ConfigDirs(harness.folder).load(env=env)):
        assert not list(objects.iterdir())


def test_a_marketplace_may_divide_its_own_skills_among_plugins(tmp_path):
    config_dirs, shop = ConfigDirs(tmp_path), tmp_path / "shop"
    skill(shop / "skills", "pdf"), skill(shop / "skills", "art")
    entry = {"name": "office", "source": "./", "strict": False, "skills": ["./skills/pdf"]}
    write(shop / ".claude-plugin/marketplace.json", {"name": "shop", "plugins": [entry]})
    before = contents(shop)
    assert [path.name for path in add(config_dirs, f"office@{shop}").skills] == ["pdf"]
    assert contents(shop) == before


def test_it_says_which_parts_it_cannot_use(tmp_path):
    config_dirs = ConfigDirs(tmp_path)
    source = plugin(tmp_path / "source", version=2, commands="./gone", channels=[{}])
    write(source / ".lsp.json", {}), write(source / "output-styles/terse.md", "Short.")
    done = config_dirs.triode("plugin", "add", source)
    for named in ('"version" is not valid', "./gone", "channels", "language servers", "styles"):
        assert named in done.stderr
    assert done.returncode == 0


async def test_its_variables_reach_servers_hooks_skills_prompts_and_roles(harness, model):
    stub, text = Stub(harness), "${CLAUDE_PLUGIN_ROOT}|${user_config.city}|${user_config.pin}|$HOME"
    env = {"PIN": "${user_config.pin}", "STORE": "${CLAUDE_PLUGIN_DATA}", "NONE": "${UNSET}"}
    handler = {"command": "echo", "args": ["hook in ${user_config.city}"]}
    source = plugin(
        harness.folder / "source",
        userConfig={"city": {"default": "Oslo"}, "pin": {"sensitive": True}},
        mcpServers={"stove": {"command": stub.argv[0], "args": stub.argv[1:], "env": env}},
        hooks={"UserPromptSubmit": [{"hooks": [handler]}]},
    )
    write(source / "skills/soup/SKILL.md", f"skill {text} ${{CLAUDE_SKILL_DIR}}")
    write(source / "commands/hot/serve.md", f"prompt {text} $ARGUMENTS[1]")
    write(source / "agents/staff/chef.md", f"role {text}")
    harness.configure("plugins.kitchen.options.pin = 4711")
    root = install.install(source, "", harness.caller()).root
    install.trust("kitchen", harness.caller())
    model.script("Done.")
    async with drive(harness) as driver:
        await driver.turn("/kitchen:hot:serve $soup now")
    filled, sent = f"{root}|Oslo|${{user_config.pin}}|$HOME", model.requests[0].text
    assert f"skill {filled} {root}/skills/soup" in sent and f"prompt {filled} now" in sent
    assert "hook in Oslo" in sent and "use UNSET, which is not set" in str(driver.warnings())
    settings = load_settings(harness.caller())
    assert load_roles(settings)[0][-1].developer_instructions == f"role {filled}"
    given = settings.config.mcp_servers["stove"].env
    assert given["PIN"] == given["CLAUDE_PLUGIN_OPTION_PIN"] == "4711"
    assert given["STORE"] == given["CLAUDE_PLUGIN_DATA"] and os.path.isdir(given["STORE"])
    assert given["CLAUDE_PROJECT_DIR"] == str(harness.work)
