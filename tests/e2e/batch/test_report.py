import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.batch import obey
from tests.support.waiting import PATIENCE

MARKUP = "</pre><script>document.title=1</script><img src=x>"
QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"


def test_variants_are_compared_on_a_page_where_all_text_stays_text(batch, harness, model):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    (harness.home / "lazy.config.toml").write_text('model = "lazy"')
    model.always(lambda request: MARKUP if request.body["model"] == "lazy" else obey(request))
    batch.write({"id": "<i>", "prompt": f"echo '{MARKUP}' > made", "check": "cat made"})
    run = batch.run("--variant", "default", "--variant", "lazy", "--repeat", "2")
    assert "default: passed 2 of 2" in run.stdout
    assert "lazy: passed 0 of 2" in run.stdout
    assert len({line["folder"] for line in batch.lines()}) == 4

    written = harness.run(
        "report", batch.out, "--predictions", harness.folder / "p.jsonl"
    ).stdout.split()
    assert len(written) == 5
    prediction = json.loads((harness.folder / "p.default-2.jsonl").read_text())
    assert prediction.pop("model_patch") == (batch.out / "<i>/default-2/diff.patch").read_text()
    assert prediction == {"instance_id": "<i>", "model_name_or_path": "scripted"}

    flags = [*QUIET.split(), "--disable-component-update", "--disable-sync"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]  # It calls home.
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    argv = [
        chromium,
        *flags,
        f"--user-data-dir={harness.temp}",
        "--dump-dom",
        f"file://{written[0]}",
    ]
    dom = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE).stdout
    assert not [tag for tag in ("<script", "<img", "<i>") if tag in dom]
    assert dom.count("&lt;script&gt;") >= 8
    assert "<title>Batch report</title>" in dom
    assert "-100.0 points" in dom
    assert (dom.count("<details"), dom.count("<svg")) == (4, 4)


def test_several_folders_are_told_apart_and_none_leads_outside(harness):
    (harness.folder / "diff.patch").write_text("+private\n")
    line = {"format": 1, "id": "t", "status": "completed", "folder": "../..", "task_digest": ""}
    folders = [harness.folder / name / "out" for name in ("before", "after")]
    for passed, folder in enumerate(folders):
        folder.mkdir(parents=True)
        (folder / "results.jsonl").write_text(json.dumps(line | {"passed": bool(passed)}) + "\n")
    harness.run("report", *folders)
    page = (folders[0] / "report.html").read_text()
    assert "Compared with before/out" in page
    assert "+100.0 points" in page
    assert "private" not in page
    (folders[0] / "results.jsonl").write_text('{"format": 2}\n')
    assert "upgrade triode" in harness.run("report", folders[0], code=1).stderr


def test_tasks_go_by_the_numbers_in_their_ids(harness):
    ids = ["2", "10", "bug-9", "bug-10"]
    line = {"format": 1, "status": "completed", "passed": None, "folder": "x", "task_digest": ""}
    lines = (json.dumps(line | {"id": id}) + "\n" for id in sorted(ids))
    (harness.folder / "results.jsonl").write_text("".join(lines))
    harness.run("report", harness.folder)
    assert re.findall("<b>(.*?)</b>", (harness.folder / "report.html").read_text()) == ids


def test_a_report_spells_out_what_a_diff_would_hide(batch, harness, model):
    model.always(obey)
    batch.write({"id": "a", "prompt": r"printf 'one\033]0;two\007\r-three\r\n' > made"})
    batch.run()
    with open(harness.run("report", batch.out).stdout.split()[0], encoding="utf-8") as page:
        assert r"<ins>+one\x1b]0;two\x07\r-three" + "\n" in page.read()
