"""Commands, patches and rules on Windows, in an embedded server."""

import importlib
import os
import pkgutil
import re
import sys

import pytest

import triode
from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.embedded import drive
from tests.support.extensions import hook, write_hooks
from tests.support.mcp import Stub
from tests.support.model import call, freeform
from tests.support.model.calls import edit, patch, run
from tests.support.trees import contents, write, write_tree
from triode.actors.system.programs import find_programs
from triode.actors.windows.processes import Child
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items
from triode.pipeline.protocol.commands import CommandExec
from triode.pipeline.protocol.notifications import DiffUpdated
from triode.pipeline.protocol.questions import Approval
from triode.pipeline.protocol.requests import ThreadUndo

UNCONFINED = {"sandbox_mode": "danger-full-access", "approval_policy": "never"}
WAIT = {"yield_time_ms": 300_000}


async def outputs(harness, *replies, **overrides):
    harness.model.script(*replies, "Done.")
    async with drive(harness, **overrides) as thread:
        assert (await thread.turn("Go")).status == "completed"
    return [text.replace("\r\n", "\n").strip() for text in harness.model.requests[-1].outputs]


async def test_without_a_sandbox_each_command_is_asked_about(harness, model):
    model.script(run("ni no.txt", **WAIT), run("ni yes.txt", **WAIT), run("git status"), "Done.")
    async with drive(harness) as thread:
        await thread.start("Go")
        for decision in ("decline", "accept", "decline"):
            question = await thread.question()
            assert "No sandbox is in use" in question.request.reason
            question.reply.send(Approval(decision))
        await thread.end()
    assert contents(harness.work, skip=".git") == {"yes.txt": b""}


async def test_powershell_keeps_text_and_exit_codes(harness):
    write(harness.work / "é.txt", "日本語")
    added = "@'\n*** Begin Patch\n*** Add File: new.txt\n+ü\n*** End Patch\n'@ | apply_patch"
    found = await outputs(
        harness,
        run(f"""cat é.txt; 'a "b" \\'; {added}; python -c 'exit(7)'""", **WAIT),
        run("x" * 40_000),
        **UNCONFINED,
    )
    assert found[0] == '日本語\na "b" \\\nA new.txt\n[exit code 7]'
    assert "Windows allows 32,766 characters" in found[1]
    assert (harness.work / "new.txt").read_bytes() == "ü\n".encode()


async def test_a_command_with_a_terminal_can_be_typed_into(harness):
    # Under Wine, a program in a pseudo console has to open that by name.
    write(harness.work / "ask.py", "open('typed', 'w').write(open('CONIN$').readline())")
    await outputs(
        harness,
        run("python ask.py", tty=True, yield_time_ms=250),
        call("write_stdin", session_id=1, chars="hello\n", **WAIT),
        **UNCONFINED,
    )
    assert (harness.work / "typed").read_text() == "hello\n"


async def test_a_patch_cannot_use_a_reserved_or_protected_name(harness):
    reserved = ["NUL", "con.txt", "a.txt:stream", "a.", ".git./config"]
    names = [*reserved, ".GIT/hooks/pre-commit", "..\\out", "sub\\good.txt"]
    patches = (patch(f"*** Add File: {name}\n+x") for name in names)
    *refused, _ = await outputs(harness, *patches, approval_policy="never")
    assert all("Windows does not allow" in text for text in refused[:-2]), refused
    assert all(text.startswith("Refused") for text in refused[-2:]), refused
    assert contents(harness.work, skip=".git") == {"sub\\good.txt": b"x\n"}
    assert not (harness.work / ".git/hooks/pre-commit").exists()


async def test_a_file_that_another_program_holds_is_named_and_kept(harness):
    write_tree(harness.work, {"held.txt": b"a\r\n", "free.txt": b"a\r\n"})
    both = patch("*** Update File: free.txt\n-a\n+b\n*** Update File: held.txt\n-a\n+b")
    with open(harness.work / "held.txt"):
        failed, _ = await outputs(harness, both, edit("FREE.TXT", "a", "c"))
    assert "held.txt" in failed and "another program has it open" in failed
    assert contents(harness.work, skip=".git") == {"held.txt": b"a\r\n", "free.txt": b"c\r\n"}


async def test_a_hook_reads_its_input_and_blocks_a_call(harness):
    guard = "import json, sys; print(json.load(sys.stdin)['tool_name'], file=sys.stderr); exit(2)"
    script = write(harness.user_home / "guard.py", guard)
    write_hooks(harness.home, PreToolUse=hook("./guard.sh", commandWindows=f"python '{script}'"))
    [blocked] = await outputs(harness, run("ni made.txt"), **UNCONFINED)
    assert (
        "Bash" in blocked and "guard.sh" not in blocked and not (harness.work / "made.txt").exists()
    )


async def test_an_mcp_server_is_started_by_a_batch_file(harness):
    stub = Stub(harness)
    starter = write(harness.user_home / "a b" / "serve.cmd", f'@"{sys.executable}" %*\r\n')
    stub.argv = [str(starter.with_suffix("")), *stub.argv[1:], "a&b"]
    harness.configure(stub.settings(startup_timeout_sec=120, required=True))
    assert await outputs(harness, call("mcp__stub__add_note", n=1)) == ["did add-note"]


def test_a_batch_file_is_given_no_argument_that_would_run_as_a_command(tmp_path):
    with open(os.devnull) as nothing, pytest.raises(OSError, match="cannot be given"):
        Child([str(tmp_path / "a.cmd"), '"&calc'], {}, tmp_path, [nothing.fileno()] * 3)


async def test_code_mode_runs_a_script(harness):
    source = "await new Promise((done) => setTimeout(done, 10)); text(6 * 7)"
    [found] = await outputs(harness, freeform("exec", source), code_mode=True, **UNCONFINED)
    assert found.endswith("\n42")


async def test_a_program_has_separate_outputs(harness):
    code = "import sys; print('out', end=''); print(sys.argv[1], end='', file=sys.stderr); exit(3)"
    async with drive(harness, **UNCONFINED) as thread:
        ran = await thread.call(CommandExec(("python", "-c", code, 'a "b"'), disable_timeout=True))
    assert (ran.exit_code, ran.stdout, ran.stderr) == (3, "out", 'a "b"')


async def test_a_programs_variables_can_be_set_and_unset_in_any_case(harness):
    harness.env["GONE"] = harness.env["CHANGED"] = "old"
    program = "python", "-c", "import os; print(os.getenv('GONE'), os.getenv('CHANGED'), end='')"
    request = CommandExec(program, env={"gone": None, "Changed": "new"}, disable_timeout=True)
    async with drive(harness, **UNCONFINED) as thread:
        assert (await thread.call(request)).stdout == "None new"


async def test_a_rule_covers_every_spelling_and_allows_only_plain_scripts(harness, model):
    forbidden = 'prefix_rule(pattern=["git", "push"], decision="forbidden")'
    write(harness.home / "rules/a.rules", f'{forbidden}\nprefix_rule(pattern=["git", "status"])')
    doubtful = ["git status $(ni x)", "iex 'git push'", "cmd /c git push", "git pu`sh"]
    scripts = ["git status -s", "GIT.exe push", *doubtful]
    model.script(*(run(script, **WAIT) for script in scripts), "Done.")
    async with drive(harness) as thread:
        await thread.start("Go")
        for _ in doubtful:
            question = await thread.question()
            assert "A rule asks" in question.request.reason
            question.reply.send(Approval("decline"))
        await thread.end()
    assert thread.items(items.CommandExecution)[0].exit_code == 0
    assert "forbidden by a rule" in model.requests[-1].outputs[1]


def test_the_workspace_supplies_none_of_triodes_programs(harness, monkeypatch):
    write(harness.work / "bin/git.exe", b"")
    write(harness.work / "git.exe", b"")
    monkeypatch.chdir(harness.work)
    harness.env["PATH"] = f".;{str(harness.work).upper()}\\bin;{harness.env['PATH']}"
    [git] = find_programs(Settings(caller=harness.caller(), config=Config()), "git")
    assert os.path.getsize(git)


async def test_undo_takes_back_moves_new_folders_and_read_only_files(harness, model):
    write_tree(harness.work, {"src/old.txt": b"a\r\n", "src/locked.txt": b"b\x1a\r\n"})
    (harness.work / "src/locked.txt").chmod(0o444)
    before = contents(harness.work, skip=".git")
    moved = "*** Update File: SRC\\OLD.txt\n*** Move to: new/deep/é.txt\n-a\n+c"
    model.script(patch(f"{moved}\n*** Delete File: src/locked.txt"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
        assert contents(harness.work, skip=".git") == {"new\\deep\\é.txt": b"c\r\n"}
        assert "+++ b/new/deep/" in thread.seen(DiffUpdated)[-1].diff.replace('"', "")
        await thread.call(ThreadUndo(thread.id))
    assert contents(harness.work, skip=".git") == before
    assert not (harness.work / "new").exists()


def test_every_module_imports():
    """Except for the supervisor's, and those that need an extra."""
    for module in pkgutil.walk_packages(triode.__path__, "triode."):
        try:
            if not module.name.startswith("triode.actors.supervisor."):
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name not in sys.stdlib_module_names, module.name
        except TriodeError as error:
            assert "Install triode again" in str(error)


async def test_a_sub_agents_work_comes_back_as_a_patch(harness, model):
    write(harness.work / "src/f.txt", "old\n")
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")

    def apply_the_patch(request):
        return run(re.findall("`(git apply .*?)`", "\n".join(request.texts("user")))[-1], **WAIT)

    scripts = AgentScripts(model)
    scripts.script("root", spawn("a", worktree=True), done("a"), apply_the_patch, "Done.")
    scripts.script("a", edit("src/f.txt", "old", "new"), "Edited.")
    async with drive(harness, **UNCONFINED) as thread:
        assert (await thread.turn("Go")).status == "completed"
    assert (harness.work / "src/f.txt").read_bytes() == b"new\n"


async def test_long_output_is_saved_whole(harness):
    [found] = await outputs(harness, run("1..30000 -join ' '", **WAIT), **UNCONFINED)
    assert re.search(r"the full output is in .*\.log", found)
