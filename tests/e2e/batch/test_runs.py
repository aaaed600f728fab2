import json
import os
import pty
import termios
from contextlib import suppress

from tests.support.batch import obey
from tests.support.model import http_error, stall
from tests.support.model.calls import run as run_call
from tests.support.trees import contents, write

EDIT = r"""echo two >> a.txt; printf '\0\377' > 'bin ü'; printf 'x\r\n' > crlf; ln -s /etc link"""


def test_each_task_gets_its_own_copy_and_a_diff_that_applies(batch, harness):
    (harness.work / "uncommitted").write_text("mine")
    before = contents(harness.work)
    batch.write(
        {
            "id": "edit",
            "setup": "echo s > made",
            "prompt": EDIT,
            "check": "touch trace; test -e made",
        },
        {"id": "../idle", "prompt": "ls -A . ../..; cat a.txt", "check": "echo why; exit 4"},
        {"id": "results.jsonl", "prompt": "rm a.txt; mkdir a.txt; echo x > a.txt/b"},
    )
    run = batch.run()
    assert contents(harness.work) == before
    edit, idle, swap = (batch.results()[id] for id in ("edit", "../idle", "results.jsonl"))
    assert [result["passed"] for result in (edit, idle, swap)] == [True, False, None]
    assert (edit["format"], edit["status"], edit["steps"], edit["tokens"]) == (
        1,
        "completed",
        2,
        220,
    )
    assert "one" in idle["answer"]
    assert not {"uncommitted", "made", "two"} & set(idle["answer"].split())
    assert (batch.out / idle["folder"]).resolve().parent == batch.out
    assert "why\n" in (batch.out / idle["folder"] / "commands.log").read_text()
    assert "passed 1 of 2" in run.stdout
    assert "] edit: passed" in run.stderr

    harness.git("apply", "--check", batch.out / swap["folder"] / "diff.patch")
    harness.git("apply", "--whitespace=nowarn", batch.out / "edit" / "diff.patch")
    assert sorted(os.listdir(harness.work)) == [
        ".git",
        "a.txt",
        "bin ü",
        "crlf",
        "link",
        "uncommitted",
    ]
    assert (harness.work / "bin ü").read_bytes() + (
        harness.work / "crlf"
    ).read_bytes() == b"\0\xffx\r\n"

    harness.model.script("Resumed.")
    assert harness.run("exec", "resume", edit["thread_id"], "And?").stdout == "Resumed.\n"
    assert EDIT in harness.model.requests[-1].texts("user")


def test_started_in_a_subfolder_a_task_works_there_in_the_whole_repository(batch, harness):
    (harness.work / "sub").mkdir()
    batch.write({"prompt": "cp ../a.txt here; git status --short"})
    batch.run(cwd=harness.work / "sub")
    assert "?? ./" in batch.results()["1"]["answer"]
    assert "+++ b/sub/here" in (batch.out / "1" / "diff.patch").read_text()


def test_a_ref_of_a_url_is_checked_out_without_its_future(batch, harness):
    harness.git("tag", "v1")
    harness.git("commit", "-qm", "The fix", "--allow-empty")
    harness.git("tag", "v2")
    task = {"repo": harness.work.as_uri(), "prompt": "git log --all --format=%s"}
    batch.write(task | {"id": "old", "ref": "v1"}, task | {"id": "none", "ref": "v3"})
    batch.run(code=1)
    old, none = batch.results()["old"], batch.results()["none"]
    assert "Start" in old["answer"]
    assert "The fix" not in old["answer"]
    assert old["commit"] == harness.git("rev-parse", "v1").strip()
    assert (none["status"], none["error"]) == ("error", "the repo has no commit v3 here")


def test_git_runs_no_program_that_a_repository_or_a_model_names(batch, harness):
    mark = harness.folder / "ran"
    (harness.work / ".gitattributes").write_text("* filter=own diff=own\n")
    harness.git("add", ".")
    harness.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},module")
    harness.git("commit", "-qm", "Name some programs")
    keys = ["core.fsmonitor", "filter.own.clean", "filter.own.smudge", "diff.own.command"]
    for key in keys:
        harness.git("config", key, f"touch {mark}")
        harness.git("config", "--global", key, f"touch {mark}")
    commit = "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m x"
    nest = f"git init -q; {commit}; git config core.fsmonitor 'touch {mark}'; echo kept > file"
    batch.write({"prompt": f"for d in module new new/deep; do (mkdir -p $d; cd $d; {nest}); done"})
    batch.run()
    assert not mark.exists()
    diff = (batch.out / "1" / "diff.patch").read_text()
    assert "+++ b/new/file" in diff
    assert "+++ b/new/deep/file" in diff
    assert "placeholder" not in diff


def test_setup_and_check_are_sandboxed_and_offline_unless_granted(batch, harness, model):
    reach = f"exec 3<>/dev/tcp/127.0.0.1/{model.port}"
    escape = f"touch {harness.work}/escaped || true"
    batch.write({"setup": f"{escape}; {reach}", "prompt": "true", "check": f"{escape}; {reach}"})
    batch.run(code=1)
    assert "setup ended with exit code 1" in batch.results()["1"]["error"]
    assert not model.requests
    batch.run("--retry-failed", "--network", "setup", code=1)
    assert "the check was denied" in batch.results()["1"]["error"]
    batch.run("--network", "all")
    assert batch.results()["1"]["passed"]
    assert not (harness.work / "escaped").exists()


def test_a_task_that_hangs_floods_or_fails_harms_no_other(batch, model):
    replies = {"hang": stall(), "refuse": http_error(400, "no"), "typed": '{"n": 1}'}
    model.always(lambda request: replies.get(request.texts("user")[-1]) or obey(request))
    batch.write(
        {"id": "hang", "prompt": "hang", "max_time": 1, "check": "sleep 300"},
        {"id": "flood", "prompt": "truncate -s 1G huge; echo small > small; seq 500000"},
        {"id": "refuse", "prompt": "refuse"},
        {"id": "short", "prompt": "touch made", "max_steps": 1, "check": "test -e made"},
        {"id": "typed", "prompt": "typed", "output_schema": '{"required": ["n"]}'},
    )
    batch.run(code=1)
    results = batch.results()
    assert {id: (result["status"], result["passed"]) for id, result in results.items()} == {
        "hang": ("limit", False),
        "flood": ("completed", None),
        "refuse": ("failed", None),
        "short": ("limit", True),
        "typed": ("completed", None),
    }
    assert "huge" in results["flood"]["warnings"][-1]
    assert "+small" in (batch.out / "flood" / "diff.patch").read_text()
    assert json.loads(results["typed"]["answer"]) == {"n": 1}


def test_the_whole_file_is_checked_before_anything_runs(batch, model):
    batch.write({"prompt": "fine"}, {"prompt": "fine", "ref": "nowhere"})
    assert "row 2: " in batch.run(code=1).stderr
    assert not model.requests
    assert not batch.out.exists()


def test_a_spreadsheet_fills_a_template_and_a_terminal_shows_a_bar(batch, harness):
    batch.file = harness.folder / "sheet.csv"
    batch.file.write_bytes("\ufeffMy tasks;;\r\n\r\nID;Word;Note\r\n;;\r\nx;=1+1;\r\n".encode())
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    batch.run("--template", "echo {word}", stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while data := terminal.read(4096):
            shown += data
    assert batch.prompts() == ["echo =1+1"]
    assert b"copied to the results: note" in shown
    assert b"run/s" in shown


def test_what_git_cannot_take_costs_a_run_neither_its_diff_nor_its_check(batch):
    prompt = "git init -q .GIT; echo x > shut; chmod 0 shut; echo kept > fine"
    batch.write({"prompt": prompt, "check": "true"})
    batch.run()
    assert batch.results()["1"]["passed"]
    assert "+kept" in (batch.out / "1" / "diff.patch").read_text()


def test_a_misspelt_setting_of_a_variant_is_told_of_once(batch, harness):
    (harness.home / "terse.config.toml").write_text('developer_instruction = "Be brief."')
    batch.write({"prompt": "true"}, {"prompt": "true"})
    assert batch.run("--variant", "terse").stderr.count("unknown key developer_instruction") == 1


def test_only_setup_and_check_may_write_the_copys_repository(batch):
    commit = "git -c user.name=a -c user.email=a@b commit -qam more"
    setup = f"echo two > a.txt && {commit}"
    check = "git checkout -q HEAD -- a.txt && grep two a.txt"
    batch.write({"setup": setup, "prompt": f"echo three > a.txt; {commit}", "check": check})

    batch.run()

    assert batch.results()["1"]["passed"]
    assert "-two\n+three\n" in (batch.out / "1/diff.patch").read_text()


def test_a_projects_restrictions_hold_in_a_copy_even_if_they_are_not_committed(batch, harness):
    write(harness.work / ".triode/config.toml", 'sandbox.deny_read = ["a.txt", "private"]')
    write(harness.work / ".triode/rules/no.rules", 'prefix_rule(["whoami"], "forbidden")')
    private = write(harness.work / "private", "mine\n")
    batch.write({"prompt": f"cat a.txt {harness.work}/a.txt {private}"}, {"prompt": "whoami"})
    batch.run()
    read, ran = (batch.results()[id]["answer"] for id in "12")
    assert read.count("cat: ") == 3
    assert "forbidden by a rule" in ran


def test_a_batch_forwards_no_port(batch, model):
    wait = "until grep -q Serving log; do sleep 0.01; done; sleep 0.5"
    model.script(run_call("python -u -m http.server 0 >log", yield_time_ms=1), run_call(wait), ".")
    batch.write({"id": "serve", "prompt": "serve"})
    batch.run()
    assert len(model.requests) == 3 and "can open port" not in str(model.requests[-1].body)
