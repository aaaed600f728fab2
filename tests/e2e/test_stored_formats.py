"""What a release stored opens whole. The samples are never edited; a new format adds its own."""

import hashlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.batch import Batch

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.fixture
def stored_home(harness):
    """A thread that changed two files, with its checkpoints and index, moved into the harness."""
    subprocess.run(["tar", "xzf", SAMPLES / "home-1.tar.gz", "-C", harness.home], check=True)
    (transcript,) = harness.transcripts()
    transcript.write_text(transcript.read_text().replace("/home/user/work", str(harness.work)))
    (directory,) = (harness.home / "undo" / "v1").iterdir()
    directory = directory.rename(
        directory.with_name(hashlib.sha256(bytes(harness.work)).hexdigest()[:16])
    )
    os.utime(directory / "00000001" / "progress", (time.time() + 3600,) * 2)  # When it expires.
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


def test_batch_results_of_format_1_are_reported_and_not_run_again(harness, model):
    batch = Batch(harness)
    shutil.copytree(SAMPLES / "batch-1", batch.out)
    shutil.copy(batch.out / "tasks.jsonl", batch.file)
    harness.run("report", batch.out, "-o", harness.temp / "report.html")
    assert "+two" in (harness.temp / "report.html").read_text()
    batch.run(code=None)
    assert not model.requests
    assert {name: line["passed"] for name, line in batch.results().items()} == {
        "good": True,
        "bad": False,
    }
