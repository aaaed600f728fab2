"""`triode review` as a gate: its places, its forms and what it refuses."""

import json

import jsonschema
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from tests.support.embedded import drive
from tests.support.harness import events_in
from tests.support.model import http_error
from tests.support.requirements import node_file
from tests.support.trees import write
from triode.pipeline.protocol import extensions, items
from triode.ui.exec.findings import FORMATS

HOSTILE = "100% [a](https://example.com) @all <img src=x>\n```\n::add-mask::x\r::stop::\x1b[2J {0}`"


def verdict(*places):
    findings = [
        {"priority": priority, "title": f"At {file}", "file": file, "line": line, "body": "Bad."}
        for priority, file, line in places
    ]
    return json.dumps({"findings": findings, "summary": "Not yet."})


def commit(harness, files, folder="."):
    for name, text in files.items():
        write(harness.work / folder / name, text)
    harness.git("-C", folder, "add", "-A")
    harness.git("-C", folder, "commit", "-qm", "More")


async def review(harness, *targets, **settings):
    """For each target, its turn's error or else its last item."""
    ends = []
    async with drive(harness, **settings) as thread:
        for target in targets:
            await thread.call(extensions.ReviewStart(thread.id, target))
            turn = await thread.end()
            ends.append(turn.error or thread.items(items.ExitedReviewMode)[-1])
    return ends


def test_a_gate_fails_at_its_priority_and_writes_every_form(harness, model):
    commit(harness, {"src/a.py": "1\n", "top.py": "1\n"})
    write(harness.work / "src/a.py", "1\r\n2")
    places = [(1, "src/a.py", 2), (2, "a.py", 3), (2, "b/top.py", 1), (3, "/etc/passwd", 1)]
    model.script(verdict(*places), verdict(*places), http_error(401, "bad key"))
    saved = harness.folder / "review.json"
    common = ("review", "-C", "src", f"--format=json={saved}")

    failed = harness.run(*common, "--fail-on", "p1", "--format", "github", code=4)
    assert "1 finding at P1 or above" in failed.stderr
    assert [line.split("::")[1] for line in failed.stdout.splitlines()] == [
        "error file=src/a.py,line=2,title=[P1] At src/a.py",
        "warning file=top.py,line=1,title=[P2] At b/top.py",
        "warning file=src/a.py,title=[P2] At a.py",
        "notice title=[P3] At /etc/passwd",
    ]
    assert [(f["file"], f["found"]) for f in json.loads(saved.read_text())["findings"]] == [
        ("a.py", "line"),
        ("../top.py", "line"),
        ("a.py", "file"),
        ("/etc/passwd", "nothing"),
    ]
    assert "`a.py:3` (no such line)" in harness.run(*common, "--fail-on", "P0").stdout

    saved.unlink()
    end = events_in(harness.run(*common, "--json", code=1).stdout)[-1]
    assert end["reason"] == "unauthorized" and not saved.exists()
    assert "one format" in harness.run("review", "--json", "--format=sarif", code=2).stderr


@pytest.fixture
def hostile():
    finding = items.Finding(1, HOSTILE, "x", 2, HOSTILE, path="a b,c:#é.py")
    findings = finding, replace(finding, line=0, found="file"), replace(finding, file=HOSTILE)
    lost = replace(finding, file=HOSTILE, path="", found="nothing")
    return items.ExitedReviewMode("", "", (*findings, lost), HOSTILE, (HOSTILE,))


def test_sarif_fits_its_schema(hostile):
    schema = node_file("@microsoft/jest-sarif/lib/schemas/sarif-2.1.0-rtm.5.json").read_text()
    for reviewed in (items.ExitedReviewMode("", "", ()), hostile):
        jsonschema.validate(log := json.loads(FORMATS["sarif"](reviewed)), json.loads(schema))
    first = log["runs"][0]["results"][0]
    place = first["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "a%20b%2Cc%3A%23%C3%A9.py"
    assert r"\[a\](" in first["message"]["text"]


def test_a_findings_words_stay_text(hostile):
    lines = FORMATS["github"](hostile).splitlines()
    assert [line.split()[0] for line in lines] == ["::error"] * 4 + ["::warning"]
    assert lines[0].startswith("::error file=a b%2Cc%3A#é.py,line=2,title=[P1] 100%25 ")
    blocks = MarkdownIt().parse(FORMATS["markdown"](hostile))
    parts = [part for block in blocks for part in block.children or [block]]
    quoting = {part.type for part in parts if "@all" in part.content or "mask" in part.content}
    assert quoting == {"fence", "code_inline"}


async def test_a_commit_is_checked_as_it_was_and_hidden_changes_are_named(harness, model):
    commit(harness, {"gone": "1\n", "f": "1\n"})
    (harness.work / "gone").unlink()
    commit(harness, {"f": "1\n2\n", "quiet.py": "x\n"})
    commit(harness, {"f": "", "later": "1\n"})
    model.script(verdict((0, "f", 2), (1, "gone", 1), (2, "later", 1)))
    hiding = {"sandbox.deny_read": ["quiet.py"]}
    [ended] = await review(harness, extensions.Commit("HEAD~"), **hiding)
    assert [finding.found for finding in ended.findings] == ["line", "file", "nothing"]
    assert ended.unread == ("quiet.py",) and "Not reviewed" in ended.review


async def test_work_in_submodules_is_reviewed_without_their_filters(harness, model):
    for folder in ("lib/deep", "lib", "."):
        harness.git("init", "-q", folder)
        inner = {"lib": "deep", ".": "lib"}.get(folder, "..")
        modules = f'[submodule "m"]\npath = {inner}\nignore = all\n'
        commit(harness, {"f": "old\n", ".gitmodules": modules}, folder)
    commit(harness, {"g": "committed\n", ".gitattributes": "f filter=trap\n"}, "lib")
    harness.git("-C", "lib", "config", "filter.trap.clean", "echo filtered")
    for name in ("lib/f", "lib/deep/f", "lib/new"):
        write(harness.work / name, "dirty\n")
    model.script(verdict((1, "lib/deep/f", 1)))
    [ended] = await review(harness, extensions.UncommittedChanges())
    asked = model.requests[0].text
    for expected in ("+++ b/lib/f", "+++ b/lib/deep/f", "+committed", "\nlib/new"):
        assert expected in asked
    assert "filtered" not in asked and ended.findings[0].found == "line"


async def test_a_shallow_clone_is_refused_unless_it_holds_the_change(harness, model):
    for text in ("1\n", "2\n", "3\n"):
        commit(harness, {"f": text})
    harness.git("branch", "trunk", "HEAD~2")
    source = harness.work.rename(harness.folder / "source")
    harness.work.mkdir()
    harness.git("clone", "-q", "--depth=2", f"file://{source}", ".")
    harness.git("fetch", "-q", "--depth=1", "origin", "trunk:cut")
    harness.git("commit", "-q", "--allow-empty", "-m", "Empty")
    model.always(verdict())
    cut = extensions.Commit("HEAD~2"), extensions.BaseBranch("cut"), extensions.BaseBranch("trunk")
    for error in await review(harness, *cut):
        assert "shallow" in error.message and "fetch-depth: 0" in error.message
    assert not model.requests
    await review(harness, extensions.Commit("HEAD~"), extensions.BaseBranch("HEAD~2"))
    assert ["-2\n+3" in request.text for request in model.requests] == [True, True]
