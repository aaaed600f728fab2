"""A guard that was approved in a repository holds wherever work on that repository happens."""

import json
import shutil

import pytest

from tests.support.extensions import hook, write_hooks
from tests.support.model.calls import run
from tests.support.trees import write
from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules
from triode.actors.config.trust import trust_question
from triode.pipeline.config.settings import Caller


@pytest.fixture
def linked(harness):
    write(harness.work / "guard.sh", "echo GUARDED >&2; exit 2")
    write(harness.work / "sub/file", "")
    write(harness.work / ".triode/rules/a.rules", 'prefix_rule(["make"])')
    write(harness.work / ".triode/config.toml", '[mcp_servers.a]\ncommand = "a"\nenabled = false')
    write_hooks(harness.work / ".triode", PreToolUse=hook('sh "$CLAUDE_PROJECT_DIR/guard.sh"'))
    (
        harness.git("add", "."),
        harness.git("commit", "-qm", "One"),
        harness.git("worktree", "add", "-q", "../linked"),
    )
    harness.run("trust")
    return harness.folder / "linked"


def result_in(harness, folder):
    harness.model.script(run("touch made"), "Done.")
    harness.exec("Go", cwd=folder)
    return harness.model.requests[-1].outputs[0]


def test_a_linked_worktree_has_the_approvals_of_its_repository(harness, linked):
    assert "GUARDED" in result_in(harness, linked / "sub")
    settings = load_settings(Caller(cwd=linked, env=harness.env))
    assert load_rules(settings).judge("make").decision == "allow"
    assert "a" in settings.config.mcp_servers and trust_question(settings) is None


def test_a_worktree_without_the_settings_folder_uses_the_repositorys(harness, linked):
    shutil.rmtree(linked / ".triode")
    assert "GUARDED" in result_in(harness, linked)


def test_a_guard_that_differs_on_a_branch_blocks_until_it_is_approved(harness, linked):
    write(linked / "guard.sh", "exit 0")
    assert "triode trust" in result_in(harness, linked) and not (linked / "made").exists()
    harness.run("trust", cwd=linked)
    result_in(harness, linked)
    assert (linked / "made").exists() and "GUARDED" in result_in(harness, harness.work)


def test_a_folder_cannot_pass_itself_off_as_a_worktree(harness, linked):
    forged = shutil.copytree(linked, harness.folder / "forged")
    assert load_settings(Caller(cwd=forged, env=harness.env)).trust == "unknown"


def test_trusting_a_subfolder_too_keeps_the_guards_above_it(harness, linked):
    harness.run("trust", "sub")
    assert "GUARDED" in result_in(harness, harness.work / "sub")


def test_an_approved_guard_holds_in_a_batchs_copy(harness, model, linked):
    write(
        harness.folder / "tasks.jsonl",
        json.dumps({"id": "a", "prompt": "Go", "repo": str(harness.work)}),
    )
    model.script(run("touch made"), "Done.")
    harness.run("batch", harness.folder / "tasks.jsonl", "--out", harness.folder / "out")
    assert "GUARDED" in model.requests[-1].outputs[0]


def test_a_batch_says_once_what_it_skips_of_a_trusted_project(harness, model):
    write_hooks(harness.work / ".triode", PreToolUse=hook("true"), Stop=hook("true"))
    write(harness.work / ".triode/config.toml", 'personality = "friendly"')
    harness.git("add", "."), harness.git("commit", "-qm", "One"), harness.run("trust")
    tasks = (json.dumps({"id": name, "prompt": "Go", "repo": str(harness.work)}) for name in "ab")
    write(harness.folder / "tasks.jsonl", "\n".join(tasks))
    model.always("Done.")
    ran = harness.run("batch", harness.folder / "tasks.jsonl", "--out", harness.folder / "out")
    assert ran.stderr.count("skipped its") == ran.stderr.count("only its restrictions") == 1
    assert f"{harness.work}/.triode/hooks.json" in ran.stderr and "triode trust" not in ran.stderr
