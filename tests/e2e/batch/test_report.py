import json
from xml.etree import ElementTree

from bs4 import BeautifulSoup
from PIL import Image

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.batch import obey
from tests.support.browser import chromium
from tests.support.model import call
from tests.support.model.calls import run
from tests.support.requirements import need

MARKUP = "</pre><script>document.title=1</script><img src=x>"
ODD_ID = "<i>" + "long" * 30


def page_in(folder):
    return BeautifulSoup((folder / "report.html").read_text(), "html.parser")


def test_variants_are_compared_on_a_page_where_all_text_stays_text(batch, harness, model):
    need("chromium")
    (harness.home / "lazy.config.toml").write_text('model = "lazy"')
    model.always(lambda request: MARKUP if request.body["model"] == "lazy" else obey(request))
    batch.write({"id": ODD_ID, "prompt": f"echo '{MARKUP}' > made", "check": "cat made"})
    ran = batch.run("--variant", "default", "--variant", "lazy", "--repeat", "2")
    assert "default: passed 2 of 2" in ran.stdout
    assert "lazy: passed 0 of 2" in ran.stdout
    assert len({line["folder"] for line in batch.lines()}) == 4

    written = harness.run(
        "report", batch.out, "--predictions", harness.folder / "p.jsonl"
    ).stdout.split()
    assert len(written) == 5
    prediction = json.loads((harness.folder / "p.default-2.jsonl").read_text())
    assert (
        prediction.pop("model_patch") == (batch.out / ODD_ID / "default-2/diff.patch").read_text()
    )
    assert prediction == {"instance_id": ODD_ID, "model_name_or_path": "scripted"}

    with chromium() as browser:
        tab = browser.new_page(viewport={"width": 360, "height": 700})
        refusals = []
        tab.on("console", refusals.append)
        tab.goto(f"file://{written[0]}")
        dom = tab.content()
        tab.get_by_label("Result").select_option("passed")
        assert tab.locator("#runs output").text_content() == "2 of 4"
        tab.get_by_label("Search").fill("#2")
        assert tab.locator(".run:visible").count() == 1
        tab.locator("#failures a").first.click()  # It leads to a run that the filters hide.
        assert tab.locator(".run[open] .output:visible").count() == 1
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        assert not refusals
    page = BeautifulSoup(dom, "html.parser")
    assert (len(page("script")), page.select("img, i")) == (1, [])
    assert dom.count("&lt;script&gt;") >= 6
    assert page.title.text == "Batch report"
    assert "-100.0 points" in dom
    assert [card.p.text for card in page.select(".card")] == ["scripted", "lazy"]
    assert len(page.select("details.run")) == 4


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
    assert [name.text for name in page_in(harness.folder).select(".run .name b")] == ids


def test_a_report_spells_out_what_a_diff_would_hide(batch, harness, model):
    model.always(obey)
    batch.write({"id": "a", "prompt": r"printf 'one\033]0;two\007\r-three\r\n' > made"})
    batch.run()
    harness.run("report", batch.out)
    assert page_in(batch.out).ins.text == r"one\x1b]0;two\x07\r-three"


def test_a_failed_run_shows_its_check_first_and_then_every_call(batch, harness, model):
    agents = AgentScripts(model)
    Image.new("RGB", (8, 8)).save(picture := harness.folder / "picture.png")
    calls = call("no_such_tool"), call("view_image", path=str(picture))
    agents.script("root", *calls, spawn("scout"), done("scout"), "I gave up.")
    agents.script("scout", run("echo counted $((6 * 7))"), "There are 42.")
    batch.write(
        {"id": "a", "prompt": "Try.", "setup": "true", "check": "echo no $((1 + 1)); false"}
    )
    batch.run()
    junit = harness.folder / "junit.xml"
    reported = harness.run("report", batch.out, "--json", "-", "--junit", junit)
    (failure,) = json.loads(reported.stdout)["failures"]
    assert failure["cause"] == "Nothing was changed, and the check failed"
    assert [run["detail"] for run in failure["runs"]] == ["no 2"]
    assert "no 2" in ElementTree.parse(junit).find(".//failure").text
    page = page_in(batch.out)
    assert page.select_one("#failures .verdict").text == "no 2"
    first = page.select_one(".run .part")
    assert (first.h3.text, first.has_attr("open"), "no 2" in first.text) == ("Check", True, True)
    assert "no_such_tool" in page.select_one(".thread > .call.failed[open] .output").text
    assert page.select_one(".call img")["src"].startswith("data:image/")
    assert "counted 42" in page.select_one(".nested .output").text
    assert "There are 42." in page.select(".thread > .call")[-1].text
    refused = harness.run("report", batch.out, "--json", batch.out / "batch.json", code=2)
    assert "would overwrite" in refused.stderr


def test_a_report_has_no_secret_from_a_prompt(batch, harness):
    batch.write({"prompt": "true # ghp_" + "aB3dE6gH9" * 4})
    batch.run()
    harness.run("report", batch.out)
    page = (batch.out / "report.html").read_text()
    assert "[redacted:" in page and "aB3dE6gH9" not in page
