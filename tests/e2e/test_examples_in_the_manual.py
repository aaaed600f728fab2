"""The files and messages that the manual shows work as they stand."""

import json
import re
from pathlib import Path

import pytest

from tests.support.config_dirs import ConfigDirs
from tests.support.embedded import drive
from tests.support.extensions import use
from tests.support.rpc import serving
from tests.support.trees import write
from triode.actors.config.hooks import hooks_in_file

DOCS = Path(__file__).parents[2] / "docs"
# One shows a role, and the other's files have a test of their own.
SETTINGS = sorted({page.stem for page in DOCS.glob("*.md")} - {"agents", "configuration"})


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("text", [text for page in SETTINGS for text in blocks(page, "toml")])
def test_settings_load_without_a_warning(tmp_path, text):
    config_dirs = ConfigDirs(tmp_path)
    config_dirs.write(config_dirs.config, text)
    assert config_dirs.load().warnings == ()


def test_the_file_of_hooks_holds_a_guard(tmp_path):
    [guard], [] = hooks_in_file(write(tmp_path / "hooks.json", blocks("hooks", "json")[0]))
    assert guard.matches(["Bash"]) and guard.blocks_on_failure


async def test_the_skill_the_prompt_and_the_role_reach_the_model(harness, model):
    skill, prompt = blocks("extensions", "markdown")
    write(harness.home / "skills/release/SKILL.md", skill)
    write(harness.home / "prompts/fix.md", prompt)
    write(harness.home / "agents/docs.toml", *blocks("agents", "toml"))
    model.script(use("spawn_agent", task_name="a", message="Check.", role="docs"))
    model.always("Done.")
    async with drive(harness) as thread:
        await thread.turn("/fix 12 AREA=cart $release")
    assert not thread.warnings()
    for expected in ("Reproduce bug 12", "Look in cart", "Update CHANGELOG.md"):
        assert expected in model.requests[0].text
    assert "a-cheaper-model" in [request.body["model"] for request in model.requests]


def test_the_protocols_three_messages_run_a_turn(harness, model):
    text = blocks("app-server", "json")[0]
    hello, start, turn = text.replace("/srv/project", str(harness.work)).splitlines()
    model.script("Hello.")
    with serving(harness, "stdio") as server:
        rpc = server.connect()
        rpc.send(json.loads(hello), json.loads(start))
        rpc.send(json.loads(turn.replace("…", rpc.answer_to(2)["thread"]["id"])))
        assert rpc.end()["status"] == "completed"
