"""A thread whose commands and edits run on another machine, or in a named image."""

import json
import re
import signal
import threading
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.browser import AppUser, chromium
from tests.support.harness import processes_with
from tests.support.images import make_root
from tests.support.model import call
from tests.support.model.calls import edit, escalated, run
from tests.support.rpc import Refused, serving
from tests.support.sshd import open_box
from tests.support.terminal_user import TerminalUser
from tests.support.trees import contents, write_tree
from tests.support.waiting import wait_until

ASKS = "item/commandExecution/requestApproval"
LONG = "echo begun > begun.txt; setsid sleep 600 & sleep 600"


@pytest.fixture
def box(harness):
    with open_box(harness) as box:
        yield box


@pytest.fixture
def rpc(harness):
    with serving(harness, "stdio") as server:
        yield server.client()


def thread_on(rpc, address, **params):
    return rpc.thread(environments=[{"environmentId": address}], **params)


def wait_for_sleeps(box, count):
    wait_until(lambda: len(box.processes("sleep")) == count)


def test_work_and_undo_happen_there_and_keys_stay_here(harness, model, box):
    write_tree(harness.work, {"a.txt": "one\n", "AGENTS.md": "Local rule."})
    write_tree(box.work, {"a.txt": "one\n", "AGENTS.md": "Remote rule."})
    harness.env["OPENAI_API_KEY"] = key = "sk-" + "k3y" * 12
    here = contents(harness.work)
    model.script(
        run("pwd; echo b > b.txt"),
        edit("a.txt", "one", "two"),
        call("write_file", file_path="c.txt", content="c"),
        call("read_file", file_path="a.txt"),
        run("touch ~/outside"),
        lambda _: str([key in str(each.environ()) for each in box.processes("triode")]),
    )
    harness.configure('environments.dev = {ssh = "box", cwd = "~/project"}')
    done = harness.exec("--env", "dev", "--until", "test -f c.txt", "Work.")
    assert f"workdir: box:{box.work}\n" in done.stderr
    assert "False" in done.stdout and "True" not in done.stdout
    prompt = "".join(model.requests[0].texts())
    assert f"cwd: {box.work}\n" in prompt and "Remote rule." in prompt and "Local" not in prompt
    folder, _, _, read, blocked = model.requests[-1].outputs
    assert (folder, read) == (f"{box.work}\n", "1\ttwo") and "Read-only" in blocked
    assert not list(box.user_home.glob(".triode/threads/*"))
    assert "-one\n+two\n" in harness.run("threads", "export", "last", "--patches").stdout

    harness.configure()  # The thread remembers what its environment is.
    harness.run("undo")
    assert sorted(each.name for each in box.work.glob("*.txt")) == ["a.txt"]
    assert (box.work / "a.txt").read_text() == "one\n"
    model.script(run("echo d > d.txt"), "Done.")
    harness.exec("resume", "--last", "Again.")
    assert (box.work / "d.txt").exists() and contents(harness.work) == here
    moved = harness.exec("--env", "local", "resume", "--last", "Here.", code=None)
    assert moved.returncode and "cannot move to local" in moved.stderr


def test_approvals_and_interrupts_hold_there(model, box, rpc):
    thread = thread_on(rpc, box.address, approvalPolicy="on-request")
    model.script(escalated("touch ~/no"), escalated("touch ~/yes"), run(LONG))
    turn = rpc.start(thread)
    for decision in ("decline", "accept"):
        question = rpc.next(ASKS)
        assert question["params"]["reason"].startswith("On box: ")
        rpc.send({"id": question["id"], "result": {"decision": decision}})
    wait_for_sleeps(box, 2)
    rpc.call("turn/interrupt", threadId=thread, turnId=turn)
    assert rpc.end()["status"] == "interrupted"
    wait_for_sleeps(box, 0)
    assert (box.user_home / "yes").exists() and not (box.user_home / "no").exists()
    rpc.call("thread/undo", threadId=thread)
    assert not (box.work / "begun.txt").exists()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["closed", "silent"])
def test_a_lost_connection_ends_the_commands_and_keeps_undo(harness, model, box, rpc, fault):
    patience = {"connectTimeoutMs": 6000} if fault == signal.SIGSTOP else {}
    rpc.call("environment/add", environmentId="dev", execServerUrl=box.address, **patience)
    assert rpc.call("environment/status", environmentId="dev")["status"] == "pending"
    thread = thread_on(rpc, "dev")
    model.script(run(LONG, yield_time_ms=300_000))
    rpc.start(thread)
    wait_for_sleeps(box, 2)
    assert rpc.call("environment/status", environmentId="dev")["status"] == "ready"
    (ssh,) = processes_with("HOME", harness.user_home, "ssh")
    ssh.send_signal(fault)
    ended = rpc.end()
    assert ended["status"] == "failed" and "connection to box was lost" in ended["error"]["message"]
    wait_until(lambda: not box.processes())
    with suppress(psutil.NoSuchProcess):
        ssh.kill()  # Or triode would give it time to exit.
    assert rpc.call("environment/status", environmentId="dev")["status"] == "disconnected"
    rpc.call("thread/undo", threadId=thread)
    assert not (box.work / "begun.txt").exists()
    model.script(run("echo back"), "Done.")
    assert rpc.turn(thread)["status"] == "completed" and model.requests[-1].outputs[-1] == "back\n"


def test_a_connection_lost_while_the_model_thinks_is_told_at_once_and_fails_the_turn(
    harness, model, box, rpc
):
    was_told = threading.Event()
    model.script(run(LONG, yield_time_ms=1), lambda _: was_told.wait(60) and "It is running.")
    rpc.start(thread_on(rpc, box.address))
    wait_for_sleeps(box, 2)
    wait_until(lambda: len(model.requests) == 2)
    processes_with("HOME", harness.user_home, "ssh")[0].kill()
    assert "connection to box was lost" in rpc.next("warning")["params"]["message"]
    was_told.set()
    ended = rpc.end()
    assert ended["status"] == "failed" and "connection to box was lost" in ended["error"]["message"]


def test_exec_does_not_claim_that_a_cut_turn_changed_nothing(harness, model, box):
    model.script(run(LONG, yield_time_ms=300_000))
    arguments = ("exec", "--json", "-s", "workspace-write", "--env", box.address, "Work.")
    with harness.start(*arguments) as process:
        wait_for_sleeps(box, 2)
        processes_with("HOME", harness.user_home, "ssh")[0].kill()
        last = json.loads(process.communicate()[0].splitlines()[-1])
    assert (last["reason"], last["changed_files"]) == ("connection", None)


def test_connecting_again_first_ends_what_a_lost_connection_left(harness, model, box, rpc):
    thread = thread_on(rpc, box.address)
    model.script(run(LONG, yield_time_ms=300_000))
    rpc.start(thread)
    wait_for_sleeps(box, 2)
    sshd = next(each for each in box.processes("sleep")[0].parents() if "sshd" in each.name())
    sshd.suspend()  # So only this side learns that the connection has broken.
    try:
        processes_with("HOME", harness.user_home, "ssh")[0].kill()
        assert rpc.end()["status"] == "failed" and len(box.processes("sleep")) == 2
        rpc.call("thread/undo", threadId=thread)
        assert not box.processes("sleep") and not (box.work / "begun.txt").exists()
    finally:
        sshd.resume()


def test_nothing_runs_on_there_when_triode_is_killed(harness, model, box):
    model.script(run(LONG, yield_time_ms=300_000))
    with harness.start("exec", "-s", "workspace-write", "--env", box.address, "Work.") as process:
        wait_for_sleeps(box, 2)
        process.kill()
    wait_until(lambda: not box.processes())


def test_requests_about_the_folder_go_there_or_are_refused(harness, model, box, rpc):
    write_tree(harness.work, {"local.txt": "here\n"})
    write_tree(box.work, {"remote.txt": "there\n"})
    (box.user_home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.invalid\n")
    thread, cwd = thread_on(rpc, box.address), str(harness.work)
    found = rpc.call("fuzzyFileSearch", query="txt", roots=[cwd])["files"]
    assert [each["path"] for each in found] == ["remote.txt"]
    (file,) = rpc.call("git/diff/read", cwd=cwd)["files"]
    shown = [{"path": file["path"], "version": file["version"]}]
    rpc.call("git/commit/create", cwd=cwd, message="Add it", files=shown)
    assert "remote.txt" in harness.git("-C", box.work, "ls-tree", "HEAD")

    model.script(run("sleep 600", yield_time_ms=1), "Done.")
    rpc.turn(thread)
    (job,) = rpc.call("thread/backgroundTerminals/list", threadId=thread)["data"]
    rpc.call("thread/backgroundTerminals/terminate", threadId=thread, processId=job["processId"])
    wait_for_sleeps(box, 0)

    for method, params in {
        "worktree/create": {"cwd": cwd},
        "bestOf/start": {"threadId": thread, "count": 2, "input": [{"type": "text", "text": "Go"}]},
        "review/start": {"threadId": thread, "target": {"type": "uncommittedChanges"}},
    }.items():
        with pytest.raises(Refused, match="files are on another machine"):
            rpc.call(method, **params)

    local = rpc.thread()
    with pytest.raises(Refused, match="threads on different machines"):
        rpc.call("git/diff/read", cwd=cwd)
    (file,) = rpc.call("git/diff/read", cwd=cwd, threadId=local)["files"]
    assert file["path"] == "local.txt"
    info = rpc.call("environment/info", environmentId=box.address)
    assert (info["shell"]["name"], info["cwd"]) == ("bash", box.work.as_uri())


def test_the_terminal_shows_and_uses_the_other_machine(harness, model, box):
    write_tree(box.work, {"remote.txt": "one\n"})
    with TerminalUser(harness) as user:
        session = user.open("--env", box.address)
        session.see("box:")
        model.script(edit("remote.txt", "one", "two"), "Done.")
        session.turn("Edit it.")
        session.enter("/worktree new")
        session.see("A worktree cannot be used")
        session.enter("/review")
        session.see("A review cannot be used")
        session.enter("!echo in-$(basename $PWD)")
        session.see("in-project")
        session.quit()
        session = user.open("resume", "--last")
        session.enter("/new")
        session.see("New thread")
        model.script(edit("remote.txt", "two", "three"), "Done.")
        session.turn("Edit it again.")
        session.quit()
    assert (box.work / "remote.txt").read_text() == "three\n"


def test_the_app_shows_the_other_machine_beside_a_local_thread(harness, model, box):
    write_tree(harness.work, {"local.txt": "here\n"})
    model.script(call("write_file", file_path="remote.txt", content="there\n"), "Done.")
    harness.exec("--env", box.address, "Work there.")
    with chromium() as browser, closing(AppUser(harness, browser)) as user:
        user.open()
        model.script("Done.")
        user.turn("Work here.")
        user.click("Work there.", "link", exact=False)
        user.see(f"box:{box.work}")
        user.see("Patch remote.txt")
        user.send("/diff")
        user.see("remote.txt", "#review")
        assert not user.page.locator("#new-best-of").count()
        assert "Revert" not in user.page.locator("#review").inner_text()
        user.click("Work here.", "link", exact=False)
        user.see("Work here.")
        user.send("/diff")
        user.see("local.txt", "#review")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--env", "dev"], "There is no environment .*found: local, lacking"),
        (["--env", "ssh://-oProxyCommand=x/a"], "one destination"),
        (["--env", "ssh://box"], "needs a folder"),
        (["--env", "ssh://box/missing"], "has no folder /missing"),
        (["--env", "ssh://stranger/a"], "(?s)could not connect.*accept the host's key first"),
        (["--env", "lacking"], "box has no program no-triode"),
    ],
)
def test_an_environment_that_cannot_work_says_why(harness, model, box, arguments, said):
    harness.configure('environments.lacking = {ssh = "box", cwd = "/", command = "no-triode"}')
    failed = harness.exec(*arguments, "Work.", code=None)
    assert failed.returncode and re.search(said, failed.stderr) and not model.requests


def test_a_project_cannot_choose_the_environment(harness, model, box):
    write_tree(harness.work, {".triode/config.toml": 'environment = "ssh://box/a"'})
    model.script("Done.")
    assert f"workdir: {harness.work}\n" in harness.exec("--trust", "Work.").stderr


def test_commands_for_this_machine_refuse_a_default_on_another(harness, box):
    harness.configure(f'environment = "{box.address}"')
    write_tree(harness.work, {"tasks.jsonl": '{"id": "a", "prompt": "Work."}\n'})
    harness.git("commit", "-q", "--allow-empty", "-m", "Begin")
    for command in (["sandbox", "true"], ["batch", "--dry-run", "tasks.jsonl"]):
        assert "add `-c environment=local`" in harness.run(*command, code=None).stderr
        harness.run(command[0], "-c", "environment=local", *command[1:])


@pytest.mark.parametrize("over_ssh", [False, True], ids=["here", "there"])
def test_an_environment_may_be_an_image(harness, model, box, over_ssh):
    root = make_root(harness.folder / "root", {"etc/motd": "image\n"})
    place = f'ssh = "box", cwd = "{box.work}"' if over_ssh else 'cwd = "/app"'
    harness.configure(f'environments.dev = {{image = "{root}", {place}}}')
    model.script(run("cat /etc/motd; pwd; touch made"), "Done.")
    harness.exec("--env", "dev", "Work.")
    assert model.requests[-1].outputs == [f"image\n{box.work if over_ssh else '/app'}\n"]
    assert ((box.work / "made").exists(), (harness.work / "made").exists()) == (
        over_ssh,
        not over_ssh,
    )
    model.script(run("true"), "Done.")
    harness.exec("resume", "--last", "Again.")
    assert [each.text.count("started afresh") for each in model.requests] == [0, 0, 1, 1]


def test_an_approval_in_an_image_says_that_the_command_stays_there(harness, model, rpc):
    root = make_root(harness.folder / "root", {"etc/motd": "image\n"})
    harness.configure(f'environments.dev = {{image = "{root}"}}')
    model.script(escalated("cat /etc/motd"), "Done.")
    rpc.start(thread_on(rpc, "dev", approvalPolicy="on-request"))
    question = rpc.next(ASKS)
    assert question["params"]["reason"].endswith("the workspace, .git too, from the image.")
    rpc.send({"id": question["id"], "result": {"decision": "accept"}})
    rpc.end()
    assert model.requests[-1].outputs == ["image\n"]


def test_a_local_thread_imports_nothing_for_ssh(harness, model):
    model.script(run("true"), "Done.")
    done = harness.exec("Work.", env=harness.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "triode.actors.session" in done.stderr and "triode.actors.ssh" not in done.stderr


@pytest.mark.parametrize("place", ["local", "ssh://box/~/project"])
def test_the_secrets_of_the_machine_that_has_the_files_are_redacted(harness, model, box, place):
    secret = "marmalade-on-7-toasts"
    files = {"AGENTS.md": f"Top {secret}.", "sub/AGENTS.md": f"Below {secret}.", "sub/a.txt": ""}
    files[".env"] = f"DB_PASSWORD={secret}\n"
    write_tree(harness.work if place == "local" else box.work, files)
    model.script(run("cut -d= -f2 .env"), call("read_file", file_path="sub/a.txt"), "Done.")
    harness.exec("--env", place, "Work.")
    sent = model.requests[-1].raw.decode()
    assert "Top [redacted:" in sent and "Below [redacted:" in sent
    assert secret not in sent and secret not in harness.transcripts()[0].read_text()


def test_a_rewrite_there_does_not_delete_the_users_edit_unseen(model, box, rpc):
    (file := box.work / "a.txt").write_text("first line\n")
    rewrite = call("write_file", file_path="a.txt", content="new\n")

    def after_an_edit(_):
        file.write_text("first line\nmy own edit\n")
        return rewrite

    model.script(run("cat a.txt"), after_an_edit, run("cat a.txt"), rewrite, "Done.")
    rpc.start(thread_on(rpc, box.address))
    rpc.end()
    _, refusal, kept, _ = model.requests[-1].outputs
    assert refusal.endswith("):\n2:my own edit") and kept == "first line\nmy own edit\n"
    assert file.read_text() == "new\n"
