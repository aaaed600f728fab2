"""What a release stored opens whole. The samples are never edited; a new format adds its own."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.agent_scripts import AgentScripts, until
from tests.support.batch import Batch
from tests.support.model import call
from tests.support.trees import contents, mode_of, write_tree
from triode.actors.extensions.mcp.http import stored_login
from triode.actors.storage.prompt_history import History
from triode.pipeline.config.schema import OAuth

SAMPLES = Path(__file__).parent.parent / "samples"


def unpack(harness, sample):
    """Moves a stored home into the harness, as if its workspace were the harness's."""
    subprocess.run(["tar", "xzmf", SAMPLES / sample, "-C", harness.home], check=True)
    patterns = "config.toml", "**/threads/*.jsonl", "undo/v2/*/*/log"
    for file in (file for pattern in patterns for file in harness.home.glob(pattern)):
        file.write_text(file.read_text().replace("/home/user/work", str(harness.work)))
    for directory in harness.home.glob("undo/v1/*"):
        directory.rename(directory.with_name(hashlib.sha256(bytes(harness.work)).hexdigest()[:16]))
    for journal in harness.home.glob("undo/v2/*/*_*"):  # Its name begins with when it expires.
        journal.rename(journal.with_name(f"9{journal.name[1:]}"))


@pytest.fixture
def stored_home(harness):
    """A thread that changed two files, with its checkpoints and index."""
    unpack(harness, "home-1.tar.gz")
    (harness.work / "kept.txt").write_text("new\n")


def test_a_transcript_of_format_1_opens_whole(harness, model):
    (sample,) = (SAMPLES / "transcript-1").glob("*.jsonl")
    (harness.home / "threads").mkdir()
    shutil.copy(sample, harness.home / "threads")
    model.script("ok")
    assert "Create notes.txt" in harness.run("threads", "export", sample.stem).stdout
    done = harness.run("exec", "resume", "sample", "-C", harness.work, "again")
    assert "damaged" not in done.stderr and "SUMMARY" in model.requests[0].text
    assert model.requests[0].outputs == ["M notes.txt", "two\n"]


def test_waiting_input_of_format_1_is_delivered_and_dropped_input_is_not(harness, model):
    shutil.copytree(SAMPLES / "transcript-1-waiting", harness.home / "threads")
    model.script("ok")
    done = harness.run("exec", "resume", harness.transcripts()[0].stem, "-C", harness.work, "again")
    typed = [text for text in model.requests[0].texts("user") if not text.startswith("<")]
    assert "damaged" not in done.stderr and typed == ["Paint the fence", "In green", "again"]


def test_an_index_of_format_1_is_searched(harness, stored_home):
    found = json.loads(harness.run("threads", "search", "--json", "change").stdout)
    assert (found["preview"], found["cwd"]) == ("Change the files", str(harness.work))


def test_checkpoints_of_format_1_are_restored(harness, stored_home):
    harness.run("undo")
    assert [(harness.work / name).read_text() for name in ("kept.txt", "gone.txt")] == [
        "old\n",
        "gone\n",
    ]


def test_an_undo_of_format_1_is_redone_and_borrowed_content_outlasts_its_repository(harness):
    unpack(harness, "home-1-undone.tar.gz")
    write_tree(harness.work, {"packed": b"new\n", "run": b"r\n", "d/mine": b""})
    (harness.work / "run").chmod(0o755)
    (harness.work / "d/link").symlink_to("../run")
    assert "+new" in harness.run("threads", "export", "last", "--patches").stdout
    harness.run("redo")
    assert (harness.work / "second").read_text() == "rejected\n"
    harness.run("threads", "rewind", "last", "1")
    assert contents(harness.work, skip=".git") == {"packed": b"old\n", "run": b"r\n", "d/mine": b""}
    assert mode_of(harness.work / "run") == 0o644


def test_checkpoints_of_format_1_outlast_the_deletion_of_another_thread(harness, stored_home):
    (original,) = harness.transcripts()
    fork = harness.run("threads", "fork", original.stem).stdout.strip()
    harness.run("threads", "delete", original.stem)
    harness.run("undo", fork)
    assert (harness.work / "gone.txt").read_text() == "gone\n"


def test_keys_prompts_and_images_of_format_1_are_read(harness, model):
    unpack(harness, "home-1-undone.tar.gz")
    assert "openai" in harness.run("login", "status").stdout
    assert History(harness.home).entries == ["An earlier prompt"]
    model.script("ok")
    harness.run("exec", "resume", "--last", "again")
    assert "data:image/png;base64," in json.dumps(model.requests[0].body)


def test_notes_plugins_rules_trust_and_sub_agents_of_format_1_are_used(harness, model):
    unpack(harness, "home-1-extended.tar.gz")
    config = harness.home / "config.toml"
    config.write_text(model.config("responses") + config.read_text())
    (notes,) = harness.home.glob("memories/*")  # Its name is made from the project's path.
    notes.rename(notes.with_stem(f"work-{hashlib.sha256(bytes(harness.work)).hexdigest()[:12]}"))
    scripts = AgentScripts(model)
    scripts.script("root", "ok", call("followup_task", target="helper", message="And forks?"))
    scripts.script("root", until("Two forks."), "Done.")
    scripts.script("helper", "Two forks.")
    assert "workspace-write" in harness.run("exec", "hello").stderr
    for text in ("Tests need Docker", "Makes soup.", "FROM THE HOOK"):
        assert text in model.requests[0].text
    harness.run("exec", "resume", harness.transcripts()[0].stem, "again")
    assert "Seven spoons." in scripts.last("helper").text
    assert "allow" in harness.run("execpolicy", "check", "make", "deploy").stdout
    harness.run("plugin", "marketplace", "remove", "team")


async def test_an_mcp_sign_in_of_format_1_is_read(harness):
    unpack(harness, "home-1-extended.tar.gz")
    url = "http://127.0.0.1:42683/mcp"  # It is only the key of the tokens, and gets no request.
    route = SimpleNamespace(home=harness.home, url=url, oauth=OAuth(), scopes=None, resource=None)
    assert (await stored_login(route).get_tokens()).access_token == "token-1"


def test_journals_of_format_2_are_undone_and_redone(harness):
    unpack(harness, "home-2.tar.gz")
    write_tree(harness.work, {"a": b"new\n", "b": b"old\n", "fixtures/x": b"x\n"})
    (harness.work / "b").chmod(0o755)
    harness.run("redo")
    harness.run("undo", "--turn", "1")
    old = {"a": b"old\n", "b": b"old\n", "data/x": b"x\n", "gone": b"gone\n"}
    assert contents(harness.work, skip=".git") == old | {"second": b"rejected\n"}
    assert mode_of(harness.work / "b") == 0o644


def test_batch_results_of_format_1_are_reported_and_not_run_again(harness, model):
    batch = Batch(harness)
    shutil.copytree(SAMPLES / "batch-1", batch.out)
    shutil.copy(batch.out / "tasks.jsonl", batch.file)
    harness.run("report", batch.out, "-o", harness.temp / "report.html")
    assert ">two</ins>" in (harness.temp / "report.html").read_text()
    batch.run(code=None)
    assert not model.requests
    assert {name: line["passed"] for name, line in batch.results().items()} == {
        "good": True,
        "bad": False,
    }
