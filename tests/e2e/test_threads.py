"""Stored threads, and going back through them."""

import json
import os

import trio
from PIL import Image

from tests.support.embedded import drive
from tests.support.harness import events_in
from tests.support.model import call, say, usage
from tests.support.model.calls import edit, run
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.items import LocalImageInput, TextInput


def ids(done):
    return [json.loads(line)["id"] for line in done.stdout.splitlines()]


def test_threads_are_listed_searched_named_archived_and_deleted(harness, model):
    model.script("修复了登录错误", "Parser Fixed", "resumed")
    first, second = (
        events_in(harness.exec("--json", p).stdout)[0]["thread_id"] for p in ("one", "two")
    )
    assert ids(harness.run("threads", "list", "--json")) == [second, first]
    assert ids(harness.run("threads", "search", "--json", "登录")) == [first]
    assert ids(harness.run("threads", "search", "--json", "fixed", "TWO")) == [second]
    assert ids(harness.run("threads", "search", "--json", "%' OR \"")) == []
    assert "choose another" in harness.run("threads", "name", first, "last", code=1).stderr
    harness.run("threads", "name", first, "Login")
    harness.run("threads", "archive", "login")
    assert ids(harness.run("threads", "list", "--json")) == [second]
    assert "archived" in harness.run("exec", "resume", first, "x", code=1).stderr
    harness.run("threads", "unarchive", "login")
    harness.run("exec", "resume", "login", "again")
    harness.run("threads", "delete", second)
    assert not [
        p
        for p in harness.home.rglob("*")
        if p.is_file() and b"parser fixed" in p.read_bytes().lower()
    ]


def test_the_threads_of_a_renamed_project_are_found(harness, model):
    model.script(run("touch made"), "Made.", "Only read.", "Again.")
    first, second = (
        events_in(harness.exec("--json", p).stdout)[0]["thread_id"] for p in ("one", "two")
    )
    old, harness.work = harness.work, harness.work.rename(harness.work.with_name("renamed"))
    assert ids(harness.run("threads", "list", "--json")) == [second, first]
    assert "is gone" in harness.run("exec", "resume", "--last", "three").stderr
    assert model.requests[-1].texts("assistant") == ["Only read."]
    assert ids(harness.run("threads", "list", "--json")) == [second, first]
    old.mkdir()  # Its threads now belong to whatever has taken the name.
    assert ids(harness.run("threads", "list", "--json")) == [second]


def test_a_folder_without_threads_says_where_they_are(harness, model):
    model.script("Only read.")
    assert harness.run("threads").stderr == "No threads here.\n"
    thread = events_in(harness.exec("--json", "one").stdout)[0]["thread_id"]
    old, harness.work = harness.work, harness.work.rename(harness.work.with_name("renamed"))
    assert f"{thread}  {old}\n" in harness.run("threads").stderr
    assert f"{thread}  {old}\n" in harness.run("exec", "resume", "--last", "x", code=1).stderr


def test_an_image_is_stored_once_and_a_fork_outlives_its_parent(harness, model):
    Image.frombytes("RGB", (500, 500), os.urandom(750_000)).save(harness.work / "noise.png")
    model.script(call("view_image", path="noise.png"), "ok", "ok")
    parent = events_in(harness.exec("--json", "-i", "noise.png", "look").stdout)[0]["thread_id"]
    (started,) = events_in(harness.run("exec", "fork", parent, "--json").stdout)
    assert len(list((harness.home / "blobs").iterdir())) == 1
    assert all(path.stat().st_size < 20_000 for path in harness.transcripts())
    harness.run("threads", "delete", parent)
    harness.run("exec", "resume", started["thread_id"], "again")
    assert model.requests[-1].images == model.requests[1].images
    harness.run("threads", "delete", "last")
    assert not list((harness.home / "blobs").iterdir())


async def test_compactions_do_not_store_an_image_again_and_an_idle_thread_writes_nothing(
    harness, model
):
    def stored():
        return {p: (p.stat().st_size, p.stat().st_mtime_ns) for p in harness.home.rglob("*")}

    Image.frombytes("RGB", (600, 600), os.urandom(1_080_000)).save(harness.work / "noise.png")
    model.always(lambda request: "SUMMARY" if request.asks_for_summary else "x" * 500)
    async with drive(harness) as thread:
        picture = LocalImageInput(str(harness.work / "noise.png"))
        await thread.call(requests.TurnStart(thread.id, input=(picture,)))
        await thread.end()
        for _ in range(50):
            await thread.turn("More")
            await thread.call(requests.ThreadCompactStart(thread.id))
            await thread.end()
        before = stored()
        await trio.sleep(0.3)
        assert stored() == before
    assert len(harness.records("checkpoint")) == 50
    assert sum(size for size, _ in before.values()) < 2 * 2**20


def test_eight_runs_that_share_a_fresh_home_all_finish_and_are_listed(harness, model):
    model.always(lambda request: "Done." if request.outputs else run("mktemp -p ."))
    runs = [harness.start("exec", "-s", "workspace-write", f"Task {n}") for n in range(8)]
    for stdout, stderr in [each.communicate() for each in runs]:
        assert stdout == "Done.\n" and "warning" not in stderr.lower(), stderr
    assert len(ids(harness.run("threads", "list", "--json"))) == 8


def test_an_ephemeral_run_stores_nothing_of_the_thread(harness, model):
    model.script(run("touch f"), "ok")
    harness.exec("--ephemeral", "go")
    stored = {path.name for path in harness.home.iterdir()}
    assert stored == {"config.toml", "sandbox-test.json", "caches"}


def test_undo_and_redo_keep_the_users_work(harness, model):
    for name in "abc":
        (harness.work / name).write_text("old\n")
    with open(harness.work / "huge", "wb") as sparse:
        sparse.truncate(2**31)
    harness.git("add", "a", "c")
    index = (harness.work / ".git/index").read_bytes()
    model.script([edit("a", "old", "new"), run("rm b; echo x >> huge")], "done", "ok")
    harness.exec("go")
    (harness.work / "c").write_text("mine\n")
    assert "left      huge (its earlier" in harness.run("undo", "--skip", code=1).stdout
    assert [(harness.work / name).read_text() for name in "abc"] == ["old\n", "old\n", "mine\n"]
    refusal = harness.run("undo", code=1).stderr
    assert "nothing to undo" in refusal and "`triode undo THREAD`" in refusal
    assert harness.transcripts()[0].stem in refusal
    harness.run("redo")
    assert (harness.work / "a").read_text() == "new\n" and not (harness.work / "b").exists()
    (harness.work / "a").write_text("mine too\n")
    assert "left      a (it has been edited since" in harness.run("undo", code=1).stdout
    assert (harness.work / "a").read_text() == "mine too\n"
    assert (harness.work / ".git/index").read_bytes() == index
    harness.run("exec", "resume", "--last", "again")
    assert "The user undid your changes to: a, b" in model.requests[-1].text


def test_a_rewind_takes_back_the_conversation_the_files_or_both(harness, model):
    for number, command in enumerate(
        (["exec", "-s", "workspace-write"], *[["exec", "resume", "--last"]] * 3), 1
    ):
        model.script(run(f"echo {number} >> log"), "ok")
        harness.run(*command, f"turn {number}")
    harness.run("threads", "rewind", "last", "4", "--only", "files")
    assert (harness.work / "log").read_text() == "1\n2\n3\n" and "turn 4" in harness.run(
        "threads", "turns", "last"
    ).stdout
    harness.run("threads", "rewind", "last", "3")
    harness.run("threads", "rewind", "last", "2", "--only", "conversation")
    assert (harness.work / "log").read_text() == "1\n2\n"
    model.script("ok")
    harness.run("exec", "resume", "--last", "afresh")
    assert [t for t in model.requests[-1].texts("user") if not t.startswith("<")] == [
        "turn 1",
        "afresh",
    ]
    assert [
        line.split()[-1] for line in harness.run("threads", "turns", "last").stdout.splitlines()
    ] == ["prompt", "1", "afresh"]


def test_a_rewound_turn_can_be_found_and_redone_after_later_changes(harness, model):
    model.script(run("touch first"), "ok", run("touch second"), "ok")
    harness.run("exec", "-s", "workspace-write", "Make one")
    harness.run("threads", "rewind", "last", "1")
    harness.run("exec", "resume", "--last", "Make another")
    [hint] = [line for line in harness.run("redo", code=1).stderr.splitlines() if "#" in line]
    command, prompt = hint.split("#")
    assert prompt.strip() == "Make one"
    assert "Redid the rewound turn “Make one”" in harness.run(*command.split()[1:]).stdout
    assert (harness.work / "first").exists() and (harness.work / "second").exists()


def test_exported_patches_replay_the_edits(harness, model):
    harness.git("commit", "-q", "--allow-empty", "-m", "start")
    model.script(
        run(r"printf 'a\r\n' > dos; printf '\0\1' > bin; echo '```' | tee text"),
        "ok",
        edit("text", "```", "é"),
        "ok",
    )
    harness.exec("create files")
    harness.run("exec", "resume", "--last", "change é")
    assert "````console" in harness.run("threads", "export", "last").stdout
    harness.run("threads", "export", "last", "--patches", "-o", harness.temp / "series")
    made = {name: (harness.work / name).read_bytes() for name in ("dos", "bin", "text")}
    harness.git("clean", "-fq")
    harness.git("am", "-q", "--keep-cr", str(harness.temp / "series"))
    assert {name: (harness.work / name).read_bytes() for name in made} == made
    assert harness.git("log", "--format=%s").splitlines() == ["change é", "create files", "start"]


def test_a_name_stays_with_the_original_of_a_fork(harness, model):
    model.always("ok")
    original = events_in(harness.exec("--json", "go").stdout)[0]["thread_id"]
    harness.run("threads", "name", "last", "base")
    harness.run("threads", "fork", "base")
    assert original in harness.run("usage", "base").stdout
    assert original not in harness.run("usage", "last").stdout


def test_undo_works_from_a_folder_below_the_threads(harness, model):
    model.script(run("touch made"), "ok")
    harness.exec("go")
    (harness.work / "sub").mkdir()
    assert harness.run("undo", cwd=harness.work / "sub").stdout.split()[-2:] == ["deleted", "made"]


def test_undo_takes_no_thread_of_a_shared_folder_above(harness, model):
    model.script(run("touch made"), "ok")
    harness.exec("go")
    harness.work.chmod(0o1777)  # As /tmp is, where anyone may leave a .git.
    (harness.work / "sub").mkdir()
    assert "no stored thread" in harness.run("undo", cwd=harness.work / "sub", code=1).stderr
    assert (harness.work / "made").exists()


async def test_requests_that_came_without_counts_are_not_taken_as_free(harness, model):
    harness.configure("models.scripted.price = { input = 1, output = 1 }")
    model.script([say("uncounted"), usage(0, 0)], "counted")
    async with drive(harness) as thread:
        rows = []
        for _ in range(2):
            await thread.turn("go")
            rows += (await thread.call(requests.UsageRead(thread.id))).rows
    assert [(row.requests, row.unreported) for row in rows] == [(1, 1), (2, 1)]
    assert rows[0].cost is None and rows[1].cost > 0


async def test_input_that_is_not_valid_unicode_does_not_stop_the_transcript(harness, model):
    Image.new("RGB", (2, 2)).save(picture := harness.work / os.fsdecode(b"caf\xe9.png"))
    model.script("ok")
    async with drive(harness) as thread:
        parts = (TextInput("half \ud83d"), LocalImageInput(str(picture)))
        await thread.call(requests.TurnStart(thread.id, input=parts))
        assert (await thread.end()).status == "completed" and not thread.warnings()
    assert "half ?" in model.requests[0].text and harness.records("turn_ended")
