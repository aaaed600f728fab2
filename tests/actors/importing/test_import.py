import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.config_dirs import ConfigDirs
from tests.support.embedded import drive
from tests.support.extensions import hook, hook_file, plugin, skill, use
from tests.support.requirements import codex_program
from tests.support.trees import contents, write
from triode.actors.config.hooks import find_hooks
from triode.actors.config.rules import load_rules
from triode.actors.importing.plan import plan_import
from triode.actors.importing.steps import ImportJob, ImportStep, LeftOut
from triode.actors.providers.keys import stored_keys
from triode.pipeline.protocol import items, requests

CONFIG = """\
model = "theirs"
model_provider = "gate"
sandbox_mode = "danger-full-access"
model_instructions_file = "base.md"
[model_providers.gate]
base_url = "https://gate.test/v1"
experimental_bearer_token = "SECRET-1"
[mcp_servers.plain]
command = "serve"
args = ["--port", "80", "https://a.test/?page=1"]
env = { LEVEL = "debug" }
[mcp_servers.by_env]
command = "serve"
env = { GITHUB_TOKEN = "SECRET-2" }
[mcp_servers.by_flag]
command = "serve"
args = ["--api-key", "SECRET-3"]
[mcp_servers.by_url]
url = "https://a.test/mcp?apiKey=SECRET-4"
[[skills.config]]
path = "skills/pdf/SKILL.md"
enabled = false
[plugins."kitchen@shop"]
enabled = true
[profiles.fast]
model = "quick"
[notice]
hide_full_access_warning = true
"""
ID = "01900000-0000-7000-8000-00000000000"


@pytest.fixture
def config_dirs(tmp_path):
    config_dirs = ConfigDirs(tmp_path)
    config_dirs.codex = codex = config_dirs.user / ".codex"
    for name, content in {
        "config.toml": CONFIG,
        "deep.config.toml": 'model = "slow"',
        "auth.json": {"OPENAI_API_KEY": "SECRET-5"},
        "AGENTS.md": "Be brief.",
        "prompts/fix.md": "Fix it.",
        "agents/poet.toml": 'developer_instructions = "Rhyme."',
        "rules/default.rules": 'prefix_rule(["make"])',
        "rules/broken.rules": "prefix_rule()",
        "rules/keyed.rules": 'prefix_rule(["curl", "-u", "sk-SECRET-6-0123456789"])',
        "skills/mail/.env": "PASSWORD=SECRET-7",
        "hooks.json": hook_file("say hello"),
    }.items():
        write(codex / name, content)
    skill(codex / "skills", "pdf")
    skill(codex / "skills/.system", "bundled")
    plugin(codex / "plugins/cache/shop/kitchen/1.0", mcpServers={"stove": {"command": "stove"}})
    return config_dirs


def import_from(codex, caller):
    """Returns what was left out, and why."""
    plan = plan_import(ImportJob(codex, caller, with_keys=False))
    for step in (each for each in plan if isinstance(each, ImportStep)):
        step.run()
    return {each.name: each.why for each in plan if isinstance(each, LeftOut)}


def stored(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and "log" not in p.parts}


def test_a_set_up_is_previewed_then_imported_without_its_keys(config_dirs):
    before = contents(config_dirs.codex)
    preview = config_dirs.triode("import", "codex")
    assert (preview.returncode, stored(config_dirs.home)) == (1, {})
    for right in ("danger-full-access", "make", '"say hello"', "stove", "broken.rules"):
        assert right in preview.stdout
    assert "SECRET" not in preview.stdout

    done = config_dirs.triode("import", "codex", "--yes")
    assert done.returncode == 1 and "broken.rules" in done.stdout.partition("Could not be")[2]
    settings, first = config_dirs.load(strict_config=True), stored(config_dirs.home)
    assert settings.warnings == ()
    assert b"SECRET" not in b"".join(first.values())
    assert sorted(settings.config.mcp_servers) == ["plain", "stove"]
    assert settings.config.model_instructions_file == str(config_dirs.codex / "base.md")
    assert settings.config.skills.config[0].path == str(config_dirs.home / "skills/pdf/SKILL.md")
    assert [config_dirs.load(profile=name).config.model for name in ("fast", "deep")] == [
        "quick",
        "slow",
    ]
    assert load_rules(settings).judge("make").decision == "allow"
    assert [hook.handler.command for hook in find_hooks(settings)[0]] == ["say hello"]
    assert {"AGENTS.md", "fix.md", "poet.toml"} <= {path.name for path in first}
    assert os.listdir(config_dirs.home / "skills") == ["pdf"]

    assert "Nothing new" in config_dirs.triode("import", "codex", "--yes").stdout
    assert stored(config_dirs.home) == first
    assert "SECRET" not in config_dirs.triode("import", "codex", "--yes", "--with-keys").stdout
    config = config_dirs.load().config
    assert config.model_providers["gate"].experimental_bearer_token == "SECRET-1"
    assert config.mcp_servers["by_env"].env == {"GITHUB_TOKEN": "SECRET-2"}
    assert stored_keys(config_dirs.home)["openai"].key == "SECRET-5"
    assert contents(config_dirs.codex) == before


def test_what_the_user_has_is_neither_replaced_nor_mixed(config_dirs):
    own = '# Mine\nmodel_provider = "anthropic"\nsandbox_mode = "read-only"\n'
    config_dirs.write(config_dirs.config, own + '[mcp_servers.plain]\nurl = "https://mine.test"\n')
    files = ("AGENTS.override.md", "skills/pdf/SKILL.md", "rules/default.rules", "deep.config.toml")
    for name in files:
        config_dirs.write(config_dirs.home / name, "# Mine")
    left_out = import_from(config_dirs.codex, config_dirs.caller())
    config = config_dirs.load(profile="deep").config
    assert config_dirs.config.read_text().startswith(own)
    assert (config.model, config.sandbox_mode) == (None, "read-only")
    assert config.mcp_servers["plain"].command is None
    assert all((config_dirs.home / name).read_text() == "# Mine" for name in files)
    assert {"model", "mcp_servers.plain", "AGENTS.md", "skills/pdf"} <= left_out.keys()
    assert load_rules(config_dirs.load()).judge("make").decision == "allow"


def conversation(entries):
    """What was said and done, without either agent's own notes."""
    for entry in entries:
        content = entry.get("content")
        text = content if isinstance(content, str) else "".join(p["text"] for p in content or ())
        if "call_id" in entry:
            yield entry["call_id"], entry.get("output", "")
        elif "We made tea with milk." in text:
            yield "summary", ""
        elif text and entry["role"] != "developer" and not text.startswith("<"):
            yield entry["role"], text


async def test_threads_that_the_real_codex_recorded_go_on_as_they_would_have_there(harness, model):
    recorded = record(codex_program(), harness)
    harness.run("import", "codex", "--yes", "--from", harness.user_home / ".codex-before")
    for thread in recorded.values():
        model.script("Done.")
        async with drive(harness, resume=thread["id"]) as driver:
            assert (await driver.turn("Go on")).status == "completed"
        ours = list(conversation(model.requests[-1].body["input"]))
        assert ours == list(conversation(thread["input"]))
        assert ("user", "Add milk") in ours
        assert "Codex" not in model.requests[-1].text

    model.script(use("search_threads", query="kettle-42"), "Done.")
    async with drive(harness, resume=recorded["fork"]["id"]) as driver:
        await driver.turn("What did the kettle say?")
        thread = (await driver.call(requests.ThreadRead(driver.id, include_turns=True))).thread
    assert "kettle-42" in model.requests[-1].outputs[-1]
    assert (thread.name, thread.forked_from_id) == ("tea", recorded["tea"]["id"])
    assert [turn.status for turn in thread.turns[:3]] == ["completed", "interrupted", "completed"]
    asked, _, command, patch, answer = thread.turns[0].items
    assert (asked.text, answer.text) == ("Make tea", "Tea is made.")
    assert (command.aggregated_output, patch.changes[0].diff) == ("kettle-42\n", "oolong\n")


def record(program, harness):
    argv = [
        sys.executable,
        "-m",
        "tests.support.record_codex",
        program,
        harness.user_home,
        harness.work,
    ]
    return json.loads(subprocess.check_output(argv, cwd=Path(__file__).parents[3], timeout=120))


def said(role, text):
    return "response_item", {"type": "message", "role": role, "content": [{"text": text}]}


def rollout(harness, number, *lines, folder="sessions/2025", **meta):
    meta |= {"id": f"{ID}{number}", "cwd": str(harness.work), "timestamp": "2025-01-01T00:00:00Z"}
    text = "".join(
        json.dumps({"timestamp": meta["timestamp"], "type": kind, "payload": payload}) + "\r\n"
        for kind, payload in [("session_meta", meta), *lines]
    )
    name = f"rollout-2025-01-01T00-00-00-{meta['id']}.jsonl"
    return write(harness.user_home / ".codex" / folder / name, f'\ufeff{text}{{"torn')


async def test_older_and_damaged_sessions(harness, model):
    unanswered = {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": "c"}
    encrypted = {"replacement_history": [{"type": "compaction", "encrypted_content": "x"}]}
    rollout(
        harness,
        1,
        said("user", "<environment_context>OLD</environment_context>"),
        said("user", "Before the summary"),
        ("compacted", encrypted),
        said("user", "<b>Typed</b>"),
        ("response_item", unanswered),
        ("unknown", {}),
        said("user", "Regretted"),
        ("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
    )
    rollout(harness, 2, said("user", "Put away"), folder="archived_sessions")
    rollout(harness, 3, source={"subagent": "review"})
    rollout(harness, 4, history_base={"thread_id": f"{ID}9", "end_byte_offset": 1})
    rollout(harness, 5).write_text("junk")
    damaged = rollout(harness, 6, said("user", "Lost"), folder="archived_sessions")
    damaged.write_bytes(damaged.read_bytes().replace(b"Lost", b"\xff"))
    *_, step = plan_import(
        ImportJob(harness.user_home / ".codex", harness.caller(), with_keys=False)
    )
    assert step.run() == "damaged lines passed over: 1"
    left_out = import_from(harness.user_home / ".codex", harness.caller())
    assert list(left_out) == [f"session {ID}4", f"session {ID}5"]
    assert [path.stem for path in harness.transcripts()] == [f"{ID}1"]
    assert (harness.home / f"archived/{ID}2.jsonl").stat().st_mtime == 1735689600

    model.script("Done.")
    async with drive(harness, resume=f"{ID}1") as driver:
        await driver.turn("Go on")
        thread = (await driver.call(requests.ThreadRead(driver.id, include_turns=True))).thread
    [request] = model.requests
    assert "user said: Before the summary" in request.text
    assert "OLD" not in request.text and "Regretted" not in request.text
    assert len(request.outputs) == 1
    prompts = [turn.items[0] for turn in thread.turns]
    assert all(isinstance(prompt, items.UserMessage) for prompt in prompts)
    assert [prompt.text for prompt in prompts] == ["Before the summary", "<b>Typed</b>", "Go on"]


def test_files_in_another_letter_case_come_over_too(config_dirs):
    for name in ("config.toml", "AGENTS.md", "hooks.json", "agents/poet.toml"):
        (file := config_dirs.codex / name).rename(file.with_name(file.name.swapcase()))
    (config_dirs.codex / "rules/default.rules").rename(config_dirs.codex / "rules/default.RULES")
    import_from(config_dirs.codex, config_dirs.caller())
    settings = config_dirs.load()
    assert settings.config.model == "theirs"
    assert load_rules(settings).judge("make").decision == "allow"
    assert {"agents.MD", "HOOKS.JSON", "POET.TOML"} <= {
        path.name for path in stored(config_dirs.home)
    }


@pytest.mark.parametrize(
    ("file", "running"), [("hooks.json", "from toml"), ("config.toml", "say hello")]
)
def test_a_hook_that_was_switched_off_does_not_start_running(config_dirs, file, running):
    inline = '[[hooks.Stop]]\nhooks = [{ type = "command", command = "from toml" }]\n'
    switch = f'[hooks.state."{config_dirs.codex / file}:stop:0:0"]\nenabled = false\n'
    write(config_dirs.codex / "config.toml", inline + switch)
    left_out = import_from(config_dirs.codex, config_dirs.caller())
    assert [hook.handler.command for hook in find_hooks(config_dirs.load())[0]] == [running]
    assert any("switched off" in why for why in left_out.values())


@pytest.mark.parametrize(
    ("line", "code", "model"),
    [('model_verbosity = "loud"', 0, "theirs"), ("sandbox.deny_read = 1", 1, None)],
)
def test_a_bad_value_costs_only_itself_unless_it_restricts(config_dirs, line, code, model):
    write(config_dirs.codex / "config.toml", f"{line}\n{CONFIG}")
    shutil.rmtree(config_dirs.codex / "rules")  # Their loss would set the exit code too.
    done = config_dirs.triode("import", "codex", "--yes")
    assert (done.returncode, config_dirs.load().config.model) == (code, model)
    assert line.split()[0] in done.stdout and (config_dirs.home / "plugins/kitchen").exists()


def test_rules_and_hooks_that_are_new_join_those_of_an_earlier_import(config_dirs):
    codex, caller = config_dirs.codex, config_dirs.caller()
    import_from(codex, caller)
    write(codex / "rules/default.rules", 'prefix_rule(["dd"], decision="forbidden")')
    hooks = hook_file("say hello")["hooks"] | {"PreToolUse": [hook("guard")]}
    write(codex / "hooks.json", {"hooks": hooks})
    import_from(codex, caller)
    settings = config_dirs.load()
    assert load_rules(settings).judge("dd").decision == "forbidden"
    assert [each.handler.command for each in find_hooks(settings)[0]] == ["say hello", "guard"]
    plan = plan_import(ImportJob(codex, caller, with_keys=False))
    assert not any(isinstance(each, ImportStep) for each in plan)
