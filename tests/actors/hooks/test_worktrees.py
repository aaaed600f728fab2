"""A guard that was approved in a repository holds wherever work on that repository happens."""

import json
import shutil

import pytest

from tests.support.hooks import hook, write_hooks
from tests.support.model.calls import run
from tests.support.trees import write
from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules
from triode.actors.config.trust import trust_question
from triode.pipeline.config.settings import Launch


@pytest.fixture
def linked(rig):
    write(rig.work / "guard.sh", "echo GUARDED >&2; exit 2")
    write(rig.work / "sub/file", "")
    write(rig.work / ".triode/rules/a.rules", 'prefix_rule(["make"])')
    write(rig.work / ".triode/config.toml", '[mcp_servers.a]\ncommand = "a"\nenabled = false')
    write_hooks(rig.work / ".triode", PreToolUse=hook('sh "$CLAUDE_PROJECT_DIR/guard.sh"'))
    (
        rig.git("add", "."),
        rig.git("commit", "-qm", "One"),
        rig.git("worktree", "add", "-q", "../linked"),
    )
    rig.run("trust")
    return rig.folder / "linked"


def result_in(rig, folder):
    rig.model.script(run("touch made"), "Done.")
    rig.exec("Go", cwd=folder)
    return rig.model.requests[-1].outputs[0]


def test_a_linked_worktree_has_the_approvals_of_its_repository(rig, linked):
    assert "GUARDED" in result_in(rig, linked / "sub")
    settings = load_settings(Launch(cwd=linked, env=rig.env))
    assert load_rules(settings).judge("make").decision == "allow"
    assert "a" in settings.config.mcp_servers and trust_question(settings) is None


def test_a_worktree_without_the_settings_folder_uses_the_repositorys(rig, linked):
    shutil.rmtree(linked / ".triode")
    assert "GUARDED" in result_in(rig, linked)


def test_a_guard_that_differs_on_a_branch_blocks_until_it_is_approved(rig, linked):
    write(linked / "guard.sh", "exit 0")
    assert "triode trust" in result_in(rig, linked) and not (linked / "made").exists()
    rig.run("trust", cwd=linked)
    result_in(rig, linked)
    assert (linked / "made").exists() and "GUARDED" in result_in(rig, rig.work)


def test_a_folder_cannot_pass_itself_off_as_a_worktree(rig, linked):
    forged = shutil.copytree(linked, rig.folder / "forged")
    assert load_settings(Launch(cwd=forged, env=rig.env)).trust == "unknown"


def test_trusting_a_subfolder_too_keeps_the_guards_above_it(rig, linked):
    rig.run("trust", "sub")
    assert "GUARDED" in result_in(rig, rig.work / "sub")


def test_an_approved_guard_holds_in_a_batchs_copy(rig, model, linked):
    write(
        rig.folder / "tasks.jsonl", json.dumps({"id": "a", "prompt": "Go", "repo": str(rig.work)})
    )
    model.script(run("touch made"), "Done.")
    rig.run("batch", rig.folder / "tasks.jsonl", "--out", rig.folder / "out")
    assert "GUARDED" in model.requests[-1].outputs[0]
