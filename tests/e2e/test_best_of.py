"""`exec --worktree`, `exec --best-of` and `triode worktree`, through the real command."""

import signal

import pytest

from tests.support.harness import TRIODE, events_in
from tests.support.model.calls import run
from tests.support.terminal import Terminal
from tests.support.trees import contents, write, write_tree
from tests.support.waiting import wait_until

CHECK = "sh tests/test_answer.sh"
WORK = {
    "long": "echo 42 > answer; seq 9 > notes",
    "short": "echo 42 > answer",
    "wrong": "echo 41 > answer",
    "cheat": "echo true > tests/test_answer.sh",
    "tested": "echo 42 > answer; echo test -s answer >> tests/test_answer.sh",
    "skips": "sed -i '1i exit' tests/test_answer.sh",
    "local": "echo 42 > answer; echo .env > .gitignore; echo A=1 > .env",
    "idle": "true",
    "slow": "echo half > answer; sleep 300",
}


@pytest.fixture(autouse=True)
def project(harness, model):
    """Each model runs the command of its name once, and then answers with that name."""
    write_tree(harness.work, {"answer": "0\n", "tests/test_answer.sh": "grep -q 42 answer\n"})
    harness.configure(f'projects."{harness.work}".trust_level = "trusted"')

    def reply(request):
        name = request.body["model"]
        return name if request.outputs else run(WORK[name], yield_time_ms=30_000)

    model.always(reply)


def models(*names):
    return [word for name in names for word in ("-m", name)]


def test_a_run_in_a_worktree_is_merged_and_undone(harness):
    answer = harness.work / "answer"
    ran = harness.run("-m", "long", "exec", "-m", "short", "--worktree", "Find it")
    assert "triode worktree merge find-it" in ran.stderr and answer.read_text() == "0\n"
    assert "find-it  1 file (+1 -1)" in harness.run("worktree").stdout
    assert "work that is not merged: answer" in harness.run("worktree", "remove").stderr
    answer.write_text("mine\n")
    assert "<<<<<<< yours\n  mine\n" in harness.run("worktree", "merge", "find-it", code=1).stdout
    answer.write_text("0\n")
    assert harness.run("worktree", "merge", "find-it").stdout == "merged    answer\n"
    assert answer.read_text() == "42\n"
    harness.run("undo")
    assert answer.read_text() == "0\n"
    assert "-0\n+42" in harness.run("worktree", "diff", "find-it").stdout


def test_the_thread_that_did_the_work_comes_back_with_its_merge(harness, model):
    harness.run("exec", "-m", "short", "--worktree", "Find it")
    assert "Find it" in harness.run("threads", "list").stdout
    harness.run("worktree", "merge", "find-it")
    ran = harness.run("exec", "resume", "--last", "What did you change?")
    assert f"workdir: {harness.work}\n" in ran.stderr
    assert "Find it" in model.requests[-1].texts("user")
    harness.run("worktree", "remove", "find-it")


def test_an_attempt_that_did_nothing_loses_to_one_that_added_a_test(harness):
    harness.run("exec", "--until", "test -d tests", *models("idle", "tested"), "Go")
    assert (harness.work / "answer").read_text() == "42\n"


def test_adding_a_test_beats_a_smaller_change_that_switches_one_off(harness):
    ran = harness.run("exec", "--until", CHECK, *models("cheat", "skips", "tested"), "Go")
    assert (harness.work / "answer").read_text() == "42\n"
    assert "passed, and added to tests/test_answer.sh" in ran.stderr


def test_a_merge_names_the_ignored_files_that_stay_behind(harness):
    harness.run("exec", "-m", "local", "--worktree", "Go")
    assert "left      .env (changed there," in harness.run("worktree", "merge", "go").stdout


def test_the_smallest_change_that_passes_the_check_wins(harness):
    before, attempts = contents(harness.work, skip=".git"), models("cheat", "idle", "long", "short")
    events = events_in(harness.run("exec", "--json", "--until", CHECK, *attempts, "Go").stdout)
    [ranked] = (event["attempts"] for event in events if event["type"] == "best_of.ranked")
    assert [each["model"] for each in ranked] == ["short", "long", "cheat", "idle"]
    assert (events[-2]["item"]["text"], events[-1]["type"]) == ("short", "turn.completed")
    assert events[-1]["changed_files"]
    assert contents(harness.work, skip=".git") == before | {"answer": b"42\n"}
    assert harness.git("branch", "--list").split() == []  # There is no commit yet.
    assert len(harness.git("worktree", "list").splitlines()) == 1 + 3  # The idle one's is gone.
    harness.run("undo")
    assert contents(harness.work, skip=".git") == before


def test_nothing_is_merged_if_no_attempt_passes(harness):
    harness.run("exec", "--until", CHECK, "--best-of", "2", "-m", "wrong", "Go", code=3)
    assert (harness.work / "answer").read_text() == "0\n"


def test_a_run_that_gives_up_says_how_to_go_on(harness):
    ran = harness.run("exec", "--until", CHECK, "-m", "wrong", "Go", code=3)
    assert "To go on with the goal: triode exec resume --last" in ran.stderr


def test_the_user_compares_and_chooses_while_editing(harness):
    command = [TRIODE, "exec", "--choose", *models("long", "short"), "Go"]
    with Terminal(command, harness.env, harness.work, lines=60) as terminal:
        terminal.see("Type a number")
        write(harness.work / "mine", "kept")
        terminal.write("d 2\n")
        terminal.see("+++ b/notes")
        terminal.write("2\n")
        assert terminal.exit_code() == 0
    assert {"notes", "mine"} <= contents(harness.work).keys()


def test_one_interrupt_stops_all_and_keeps_their_work(harness):
    with harness.start("exec", "--best-of", "2", "-m", "slow", "Go") as process:
        wait_until(lambda: len(harness.processes("sleep")) == 2)
        process.send_signal(signal.SIGINT)
        told = process.communicate()[1]
    assert "interrupted by SIGINT" in told and "work so far is kept" in told
    assert process.returncode == 130 and not harness.processes("sleep")
    assert harness.run("worktree").stdout.count("1 file (+1 -1)") == 2
    assert (harness.work / "answer").read_text() == "0\n"


def test_the_terminal_refuses_several_models(harness):
    assert "takes one -m" in harness.run("-m", "a", "-m", "b", code=2).stderr
