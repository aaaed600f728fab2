"""The README's first command, with the real model."""

import shutil

import pytest

from tests.support.requirements import GRANITE, granite_gguf, hub_env

LOCAL = ["--oss", "--local-provider", "embedded", "-m", GRANITE]
TASK = "Create hello.txt containing the text hello"


@pytest.fixture(autouse=True)
def _cached_model(harness):
    granite_gguf()
    harness.env |= hub_env()
    (harness.home / "config.toml").unlink()


def test_a_real_model_creates_the_file_and_its_thread_resumes_with_no_flags(harness):
    done = harness.exec(*LOCAL, TASK)
    assert (harness.work / "hello.txt").read_text().strip() == "hello"
    assert done.stdout.strip()
    assert "llama" not in done.stderr
    harness.run("exec", "resume", "--last", "Copy hello.txt to copy.txt")
    assert (harness.work / "copy.txt").read_text().strip() == "hello"


def test_outside_git_it_follows_project_instructions_and_does_not_take_them_for_the_task(harness):
    shutil.rmtree(harness.work / ".git")
    rules = "# Project\n- Run `cargo build` after each change.\n- Run the tests with `sh check`.\n"
    (harness.work / "AGENTS.md").write_text(rules)
    (harness.work / "check").write_text("touch tested; echo All passed.")
    harness.exec(*LOCAL, "--skip-git-repo-check", TASK)
    assert (harness.work / "hello.txt").read_text().strip() == "hello"
    harness.exec(*LOCAL, "--skip-git-repo-check", "Run the tests")
    assert (harness.work / "tested").exists()
