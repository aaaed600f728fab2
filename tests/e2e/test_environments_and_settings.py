"""What a thread on another machine takes from this one: settings, trust, hooks and servers."""

import pytest

from tests.support.extensions import Recorder, hook, skill, use, write_hooks
from tests.support.images import make_root
from tests.support.mcp import Stub
from tests.support.model import call
from tests.support.model.calls import edit, patch, run
from tests.support.rpc import serving
from tests.support.sshd import open_box
from tests.support.terminal_user import TerminalUser
from tests.support.trees import write, write_tree


@pytest.fixture
def box(harness):
    with open_box(harness) as box:
        yield box


@pytest.fixture
def rpc(harness):
    with serving(harness, "stdio") as server:
        yield server.client()


def thread_on(rpc, box, **params):
    return rpc.thread(environments=[{"environmentId": box.address}], **params)


def test_the_files_that_are_listed_are_those_there(harness, box, rpc):
    write_tree(harness.work, {"local.txt": ""})
    write_tree(box.work, {"remote.txt": ""})
    thread_on(rpc, box)
    assert rpc.call("files/list", cwd=str(harness.work))["data"] == ["remote.txt"]


def test_exceptions_to_redaction_and_denials_go_along(harness, model, box):
    value = "marmalade-on-7-toasts"
    files = {".env": f"DB_PASSWORD={value}\n", "a.key": "hidden", "node_modules/b.key": "shown"}
    write_tree(box.work, files)
    harness.configure(
        f'redaction.not_secret = ["{value}"]\n'
        'sandbox.deny_read = ["**/*.key"]\nsandbox.glob_skips = ["node_modules"]'
    )
    model.script(run("cut -d= -f2 .env"), run("cat a.key node_modules/b.key 2>&-; true"), "Done.")
    harness.exec("--env", box.address, "Work.")
    assert model.requests[-1].outputs == [f"{value}\n", "shown"]


def test_a_denied_path_is_hidden_there_wherever_triode_was_started(harness, model, box):
    write_tree(box.user_home, {"notes/diary.txt": "Dear diary"})
    harness.configure(f'sandbox.deny_read = ["{box.user_home}/notes"]')
    model.script(run("cat ~/notes/diary.txt"), "Done.")
    # Here, that path happens to be in the local project.
    (box.user_home / ".git").mkdir()
    harness.exec("--env", box.address, "Work.", cwd=box.user_home)
    assert "Dear diary" not in model.requests[-1].outputs[0]


def test_the_trust_question_names_the_folder_there(harness, box):
    with TerminalUser(harness) as user:
        user.configure(trusted=False)
        session = user.start("--env", box.address)
        session.see("Trust this folder?")
        session.see("box:~/project")


def test_distrust_keeps_out_the_instructions_there(harness, model, box):
    write_tree(box.work, {"AGENTS.md": "Top rule.", "sub/AGENTS.md": "Low rule.", "sub/a": ""})
    harness.run("trust", "--revoke")
    model.script(call("read_file", file_path="sub/a"), "Done.")
    harness.exec("--env", box.address, "Work.")
    assert " rule." not in model.requests[-1].text


@pytest.mark.parametrize("rule", ["Edit(src/**)", "Edit(/src/**)", "Edit(~/project/src/**)"])
def test_a_guard_covers_a_file_there_however_it_is_named(harness, model, box, rule):
    write_tree(box.work, {"src/a.txt": "one\n", "b.txt": "one\n"})
    write_hooks(harness.home, PreToolUse=hook("exit 2", "Edit", **{"if": rule}))
    names = ("src/a.txt", box.work / "src/a.txt", "~/project/src/a.txt", "b.txt")
    model.script(*(edit(str(name), "one", "two") for name in names), "Done.")
    harness.exec("--env", box.address, "Work.")
    assert [(box.work / name).read_text() for name in ("src/a.txt", "b.txt")] == ["one\n", "two\n"]


@pytest.mark.parametrize("name", ["~/shop/src/a.txt", "/app/src/a.txt"], ids=["home", "image"])
def test_a_guard_covers_a_file_here_however_it_is_named(harness, model, name):
    harness.work = harness.work.rename(harness.user_home / "shop")
    write_tree(harness.work, {"src/a.txt": "one\n"})
    root = make_root(harness.folder / "root", {})
    harness.configure(f'environments.dev = {{image = "{root}", cwd = "/app"}}')
    write_hooks(harness.home, PreToolUse=hook("exit 2", "Edit", **{"if": "Edit(src/**)"}))
    model.script(edit(name, "one", "two"), "Done.")
    harness.exec("--env", "local" if name[0] == "~" else "dev", "Work.")
    assert (harness.work / "src/a.txt").read_text() == "one\n"
    assert "hook `exit 2` said no" in model.requests[-1].outputs[0]


@pytest.mark.parametrize("place", ["local", "ssh://box/~/project"])
def test_a_hook_checks_the_output_of_a_command_that_became_a_job(harness, model, box, place):
    write(harness.work / "data" if place == "local" else box.work / "data", "PRIVATE\n")
    check = hook("if grep -q PRIVATE; then echo Withheld >&2; exit 2; fi", "Bash")
    write_hooks(harness.home, PostToolUse=check)
    job = run("until test -e go; do sleep 0.02; done; cat data", yield_time_ms=1)

    def go_on(request):
        if "Read its output with write_stdin" not in request.text:
            return run("touch go")
        return "Done." if "Withheld" in request.outputs else call("write_stdin", session_id=1)

    model.always(lambda request: go_on(request) if request.outputs else job)
    harness.exec("--env", place, "Work.")
    assert b"PRIVATE" not in model.requests[-1].raw


def test_hooks_and_skills_are_given_the_paths_there(harness, model, box):
    write_tree(box.work, {"a.txt": "one\n"})
    recorder = Recorder(harness)
    write_hooks(harness.home, PostToolUse=recorder.hook | {"matcher": "Edit"})
    file = skill(harness.home / "skills", "ship")
    write(file, file.read_text() + "Root: ${CLAUDE_PROJECT_DIR}.")
    model.script(edit("a.txt", "one", "two"), "Done.")
    harness.exec("--env", box.address, "Use $ship")
    [told] = recorder.inputs()
    assert told["tool_input"]["file_path"] == str(box.work / "a.txt")
    assert (told["cwd"], told["host"]) == (str(box.work), "box")
    assert f"Root: {box.work}." in model.requests[0].text
    assert str(file.parent) not in model.requests[0].text


def test_what_runs_here_does_not_disturb_undo_there(harness, model, box):
    write_tree(harness.work, {"local.txt": "one\n"})
    write_tree(box.work, {"a.txt": "one\n"})
    harness.configure(Stub(harness).settings())
    write_hooks(harness.home, PostToolUse=hook("true", sandbox=False))

    def meanwhile(_):
        write(harness.work / "local.txt", "mine\n")
        return "Done."

    model.script(edit("a.txt", "one", "two"), call("mcp__stub__add_note", n=1), meanwhile)
    done = harness.exec("--env", box.address, "--json", "Work.")
    assert "local.txt" not in done.stdout
    harness.run("undo")
    assert (box.work / "a.txt").read_text() == "one\n"
    assert (harness.work / "local.txt").read_text() == "mine\n"


def test_an_approved_mcp_tool_can_be_listed_and_revoked(harness, model, box, rpc):
    harness.configure(Stub(harness).settings())
    thread = thread_on(rpc, box, approvalPolicy="on-request")
    model.script(call("mcp__stub__erase"), "Done.")
    rpc.start(thread)
    question = rpc.next("item/commandExecution/requestApproval")
    rpc.send({"id": question["id"], "result": {"decision": "acceptForSession"}})
    rpc.end()
    [kept] = rpc.call("thread/grants/list", threadId=thread)["data"]
    assert rpc.call("thread/grants/revoke", threadId=thread, right=kept["right"])["data"] == []


def test_long_output_names_no_file_that_commands_cannot_reach(harness, model, box):
    harness.configure("code_mode = true\ntool_output_token_limit = 100")
    model.script(call("exec", input="text('word '.repeat(2000))"), "Done.")
    harness.exec("--env", box.address, "Work.")
    [output] = model.requests[-1].outputs
    assert output.startswith("Script completed") and "output is in" not in output


@pytest.mark.parametrize("place", ["local", "ssh://box/~/project"])
def test_a_patch_takes_a_tilde_for_the_home_as_a_read_does(harness, model, box, place):
    harness.work = harness.work.rename(harness.user_home / "project")
    work = harness.work if place == "local" else box.work
    write_tree(work, {"a.txt": "one\n"})
    model.script(
        edit("~/project/a.txt", "one", "two"), patch("*** Add File: ~/.toolrc\n+x"), "Done."
    )
    harness.exec("--env", place, "Work.")
    assert not (work / "~").exists() and not (work.parent / ".toolrc").exists()
    assert (work / "a.txt").read_text() == "two\n"


def test_each_project_there_has_notes_of_its_own(harness, model, box, rpc):
    (box.user_home / "other").mkdir()
    model.script(use("save_memory", note="Deploy with make ship."), *["Done."] * 4)
    for place in (box.address, "ssh://box/~/other", "local", box.address):
        harness.exec("--env", place, "Work.")
    assert ["make ship" in each.text for each in model.requests[2:]] == [False, False, True]
    threads = thread_on(rpc, box), rpc.thread()
    notes = [rpc.call("memory/read", threadId=thread)["text"] for thread in threads]
    assert "make ship" in notes[0] and not notes[1]


def test_the_user_is_told_that_the_hooks_there_do_not_run(harness, model, box):
    write_hooks(box.work / ".triode", PreToolUse=hook("exit 2"))
    model.script("Done.")
    assert "hooks.json: its hooks do not run" in harness.exec("--env", box.address, "Work.").stderr
