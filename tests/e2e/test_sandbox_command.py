import json
import signal

import pytest

from tests.support.requirements import need
from tests.support.waiting import wait_until
from tests.support.web import web_server


@pytest.mark.parametrize("mode", ["read-only", "danger-full-access"])
def test_the_program_gets_its_arguments_and_streams_and_gives_its_status(harness, mode):
    script = 'cat; echo "$1" >&2; exit 7'
    run = harness.run(
        "sandbox", "-s", mode, "--", "sh", "-c", script, "sh", "a 'b' $c", input="in", code=7
    )
    assert (run.stdout, run.stderr) == ("in", "a 'b' $c\n")
    assert list(harness.temp.iterdir()) == []


def test_the_folder_is_read_only_until_a_mode_is_given(harness):
    harness.run("sandbox", "--", "touch", "new", code=1)
    run = harness.run("sandbox", "-s", "workspace-write", "--", "mkdir", "new", ".codex", code=1)
    assert (harness.work / "new").exists()
    assert "Read-only file system" in run.stderr and not (harness.work / ".codex").exists()


def test_a_missing_program_is_named(harness):
    assert "nonesuch" in harness.run("sandbox", "--", "nonesuch", code=127).stderr


def test_with_no_back_end_the_fix_is_named(harness):
    arguments = ("sandbox", "-c", "sandbox.backend=bubblewrap", "--", "/bin/true")
    run = harness.run(*arguments, env=harness.env | {"PATH": str(harness.work)}, code=1)
    assert "Install bubblewrap" in run.stderr


def test_only_listed_hosts_are_reached(harness):
    need("curl")
    with web_server() as server:
        curl = ("--", "curl", "-fsS", "--noproxy", "", f"127.0.0.1:{server.port}")
        assert (
            "blocked network access to localhost:" in harness.run("sandbox", *curl, code=22).stderr
        )
        assert harness.run("sandbox", "-c", 'network.allow=["127.0.0.1"]', *curl).stdout == "served"


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_ends_the_program(harness, number, status):
    with harness.start("sandbox", "--", "sleep", "300") as process:
        wait_until(lambda: harness.processes("sleep"))
        process.send_signal(number)
        assert process.wait(60) == status


def test_a_journal_lists_the_changes_and_has_the_old_content(harness):
    (harness.work / ".env").write_text("old")
    journalled = ("sandbox", "-s", "workspace-write", "--journal", "j", "--", "sh", "-c")
    run = harness.run(*journalled, "rm .env; touch new; rm -r j", code=1)
    assert "Read-only" in run.stderr
    removed, created = map(json.loads, (harness.work / "j/changes.jsonl").read_text().splitlines())
    assert (removed["action"], removed["path"]) == ("remove", str(harness.work / ".env"))
    assert (harness.work / "j" / removed["saved"]).read_text() == "old"
    assert (created["action"], created["saved"]) == ("create", None)
    assert "new folder" in harness.run(*journalled, "rm new", code=1).stderr
    unconfined = ("sandbox", "-s", "danger-full-access", "--journal", "k", "--", "rm", "new")
    assert "needs a sandbox" in harness.run(*unconfined, code=1).stderr
    assert (harness.work / "new").exists()
