"""What a script can rely on: input, output, exit codes and signals."""

import json
import os
import pty
import signal
import subprocess

import pytest
from PIL import Image

from tests.support.harness import events_in, items_in
from tests.support.model import call, http_error, say, stall, unfinished
from tests.support.model.calls import run
from tests.support.waiting import wait_until

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        ([], "from stdin", "from stdin"),
        (["-"], "\ufeffwith a mark", "with a mark"),
        (["explain"], "a log\n", "explain\n\n<stdin>\na log\n</stdin>"),
        (["alone"], "", "alone"),
        (["--no-stdin", "alone"], "unread", "alone"),
        (["--", "-dashed"], "", "-dashed"),
        (["--", "resume"], "", "resume"),
        ([os.fsdecode(b"caf\xe9")], "", "caf\ufffd"),
    ],
)
def test_the_prompt_comes_from_the_argument_and_stdin(harness, model, arguments, piped, prompt):
    model.script("ok")
    harness.exec(*arguments, input=piped)
    assert model.requests[0].texts("user")[-1] == prompt


def test_slow_stdin_is_awaited_aloud_and_never_dropped(harness, model):
    model.script("ok")
    with harness.start("exec", "explain", stdin=subprocess.PIPE) as process:
        assert "--no-stdin" in process.stderr.readline()
        assert process.communicate("late")[0] == "ok\n"
    assert "late" in model.requests[0].text


def test_flags_work_before_and_after_the_command_and_the_prompt(harness, model):
    model.script("ok")
    harness.run(
        "-c", "developer_instructions=Be kind", "-m", "early", "e", "hi", "-m", "late", "--json"
    )
    assert model.requests[0].body["model"] == "late"
    assert "Be kind" in model.requests[0].text


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["--full-auto", "hi"], 2, "--full-auto"),
        (["-s", "sometimes", "hi"], 2, "workspace-write"),
        (["resume"], 2, "--last"),
        (["-C", "nowhere", "hi"], 2, "nowhere"),
        (["-c", "bare", "hi"], 2, "key=value"),
        ([], 1, "No prompt"),
        (["-c", "sandbox_mode=sometimes", "hi"], 1, "workspace-write"),
        (["resume", "nonesuch", "hi"], 1, "no thread named"),
        (["resume", "--last", "hi"], 1, "no stored thread"),
        (["--output-schema", "missing.json", "hi"], 1, "missing.json"),
        (["-i", "missing.png", "hi"], 1, "missing.png"),
        (["-o", "missing/out.txt", "hi"], 1, "missing/out.txt"),
        (["--max-cost", "1", "hi"], 1, "price"),
    ],
)
def test_a_bad_start_names_its_cause_and_stores_nothing(harness, model, arguments, code, cause):
    done = harness.run("exec", "--json", *arguments, code=code)
    assert cause in done.stderr
    assert code == 2 or events_in(done.stdout)[-1]["type"] == "turn.failed"
    assert not model.requests and not harness.transcripts()


def test_outside_a_repository_it_asks_for_a_flag(harness, model):
    model.script("ok")
    assert "--skip-git-repo-check" in harness.run("exec", "hi", cwd=harness.temp, code=1).stderr
    assert harness.run("exec", "--skip-git-repo-check", "hi", cwd=harness.temp).stdout == "ok\n"


def test_with_no_model_it_says_how_to_get_going(harness):
    (harness.home / "config.toml").unlink()
    _, *ways = harness.run("exec", "hi", code=1).stderr.strip().split("\n")
    for way, line in zip(("login chatgpt", "OPENAI_API_KEY", "--oss"), ways, strict=True):
        assert way in line


def test_a_retry_is_a_typed_event_and_a_bad_key_is_final(harness, model):
    model.script(http_error(500, "oops"), "ok", http_error(401, "bad key"))
    retry, *_, end = events_in(harness.exec("--json", "hi").stdout)[2:]
    assert (retry["type"], retry["will_retry"], end["type"]) == ("error", True, "turn.completed")
    answer = harness.work / "answer.txt"
    answer.write_text("earlier")
    end = events_in(harness.exec("--json", "-o", answer, "hi", code=1).stdout)[-1]
    assert end["type"] == "turn.failed" and "bad key" in end["error"]["message"]
    assert (len(model.requests), answer.read_text()) == (3, "earlier")


def test_an_answer_that_breaks_the_schema_gets_one_repair(harness, model):
    (harness.work / "s.json").write_text("\ufeff" + json.dumps(SCHEMA))
    model.script('{"n": "one"}', '```json\n{"n": 1}\n```', "no", "still no")
    done = harness.exec("--output-schema", "s.json", "-o", "out.json", "count")
    assert done.stdout == '{"n": 1}\n' and (harness.work / "out.json").read_text() == '{"n": 1}'
    assert model.requests[0].body["text"]["format"]["schema"] == SCHEMA
    assert "$.n" in model.requests[1].texts("user")[-1]
    done = harness.exec("--output-schema", "s.json", "count", code=1)
    assert done.stdout == "" and "does not match" in done.stderr


def test_images_are_attached_viewed_and_scaled(harness, model):
    Image.new("RGB", (4000, 1000), "red").save(harness.work / "wide.png")
    Image.new("RGB", (8, 8), "blue").save(harness.work / "small.jpg")
    (harness.work / "fake.png").write_text("not an image")
    model.script([call("view_image", path="small.jpg"), call("view_image", path="fake.png")], "ok")
    harness.exec("-i", "wide.png", "look")
    assert [url.split(";")[0] for url in model.requests[1].images] == [
        "data:image/png",
        "data:image/jpeg",
    ]
    assert "not a readable image" in model.requests[1].outputs[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_stream_and_keeps_the_partial_work(harness, model, number):
    model.script([run("echo begun; sleep 300"), unfinished(say("Half")), stall()], "ok")
    with harness.start("exec", "--json", "go") as process:
        wait_until(lambda: harness.processes("sleep"))
        process.send_signal(number)
        stdout, _ = process.communicate()
    assert process.returncode == 128 + number and not harness.processes("sleep")
    assert [e["type"] for e in events_in(stdout)].count("turn.failed") == 1
    assert events_in(stdout)[-1]["type"] == "turn.failed"
    assert items_in(stdout, "command_execution")[0]["aggregated_output"] == "begun\n"
    harness.run("exec", "resume", "--last", "again")
    assert model.requests[-1].outputs[0].startswith("begun\n[interrupted")
    assert "Half\n[cut off" in model.requests[-1].text


def test_a_reader_that_leaves_stops_the_run(harness, model):
    model.always(lambda request: run(f"echo {len(request.outputs)}"))
    with harness.start("exec", "--json", "go") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 1
        assert "Traceback" not in process.stderr.read()


def test_a_signal_works_while_the_reader_is_stuck(harness, model):
    model.script([say("x" * 3_000_000), run("sleep 300")])
    with harness.start("exec", "--json", "go") as process:
        wait_until(lambda: harness.processes("sleep"))
        process.terminate()
        assert process.wait() == 143


def test_escape_sequences_never_reach_a_terminal(harness, model):
    nasty = "\x1b]0;title\x07\x1b[2Jtext\r"
    model.script([say(nasty), run(r"printf '\033[2J\007out'")], nasty)
    ours, theirs = pty.openpty()
    harness.exec("--color", "never", "go", stdout=theirs, stderr=theirs)
    shown = os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert b"text" in shown and b"\x1b" not in shown and b"\x07" not in shown


@pytest.mark.parametrize("module", ["click", "trio"])
def test_ctrl_c_while_loading_exits_quietly(harness, module):
    (harness.temp / f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = harness.run("exec", "hi", env=harness.env | {"PYTHONPATH": str(harness.temp)}, code=130)
    assert not done.stderr


def test_a_stray_git_in_a_shared_folder_makes_no_project(harness, model):
    harness.work.chmod(0o1777)
    (mine := harness.work / "mine").mkdir()
    assert "--skip-git-repo-check" in harness.exec("hi", cwd=mine, code=1).stderr
    model.script(run("touch own ../theirs"), "ok")
    harness.run("exec", "-s", "danger-full-access", "--skip-git-repo-check", "hi", cwd=mine)
    assert harness.run("undo", "--all", cwd=mine).stdout.split()[-2:] == ["deleted", "own"]


def test_a_turn_with_no_answer_says_so(harness, model):
    model.script(say(""))
    assert "without an answer" in harness.exec("hi").stderr


def test_a_closed_standard_error_holds_up_nothing(harness, model):
    model.script("ok")
    assert harness.exec("hi", preexec_fn=lambda: os.close(2)).stdout == "ok\n"


def test_an_answer_that_cannot_be_written_is_a_failure(harness, model):
    model.script("ok")
    with open("/dev/full", "w") as full:
        assert "No space left" in harness.exec("hi", stdout=full, code=1).stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--yolo -s read-only", "--yolo"),
        ("--yolo -a on-request", "--yolo"),
        ("--add-dir . -c sandbox_workspace_write.writable_roots=/data", "must be"),
        ("--add-dir . -c sandbox_workspace_write.writable_roots=3", "must be"),
    ],
)
def test_flags_that_do_not_fit_together_widen_nothing(harness, model, flags, said):
    refused = harness.run("exec", *flags.split(), "Go", code=None)
    assert refused.returncode and said in refused.stderr
    assert not model.requests


@pytest.mark.parametrize("reply", ["An answer.", http_error(400)])
def test_the_answer_file_does_not_follow_a_link_that_the_turn_made(harness, model, reply):
    outside = harness.user_home / "notes"
    model.script(run(f"ln -s {outside} answer"), reply)
    assert "became a link" in harness.exec("-o", "answer", "Go", code=1).stderr
    assert not outside.exists()
