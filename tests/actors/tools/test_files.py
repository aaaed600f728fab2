"""`read_file`, `edit_file` and `write_file`, and the errors that come with an edit's result."""

import json
import os
import shutil
import sys

import pytest

from tests.support.embedded import Driver, drive
from tests.support.model import call
from tests.support.model.calls import edit, patch, run
from tests.support.requirements import need
from tests.support.secrets import pieces_shown, private_key
from triode.actors.server.client import open_client
from triode.pipeline.prompt.context import SPARE_BYTES
from triode.pipeline.protocol import items, requests

KEY = "ghp_" + "k9Xw2mQ7vLp4Rt8ZaB3cD5eF6gH1jK0nM2pQ"


def read(path, **arguments):
    return call("read_file", file_path=path, **arguments)


def substitute(path, old, new, **arguments):
    return call("edit_file", file_path=path, old_string=old, new_string=new, **arguments)


def write(path, content):
    return call("write_file", file_path=path, content=content)


async def outputs(harness, *replies, **overrides):
    harness.model.script(*replies, "done")
    async with drive(harness, **overrides) as thread:
        assert (await thread.turn("go")).status == "completed"
        thread.check_items_are_paired()
    harness.thread = thread
    return harness.model.requests[-1].outputs


@pytest.mark.parametrize(
    ("name", "wire", "listed", "unlisted"),
    [
        ("claude-opus-5", "anthropic", {"edit_file", "write_file", "read_file"}, "apply_patch"),
        ("gemini-3-pro", "chat", {"edit_file", "write_file", "read_file"}, "apply_patch"),
        ("gpt-5.5", "responses", {"apply_patch", "read_file"}, "edit_file"),
        ("gpt-6.3-astra", "responses", {"exec", "wait"}, "exec_command"),
    ],
)
async def test_each_family_is_offered_its_own_tools(harness, model, name, wire, listed, unlisted):
    harness.configure("", wire)
    calls = [write("a", "1\n"), edit("a", 1, 2), run("cat a")]
    assert (await outputs(harness, calls, model=name))[-1] == "2\n"
    first = model.requests[0]
    assert listed <= first.tools.keys() and unlisted not in first.tools
    # Skills, memory and servers may add `SPARE_BYTES`.
    assert len(first.raw) < 8000 - SPARE_BYTES


async def test_a_clients_own_tools_keep_their_names(harness, model):
    own = tuple({"name": name, "description": "Ours."} for name in ("exec", "read_file"))
    model.script("done")
    async with open_client(harness.caller(model="gpt-6.3-astra"), "test") as client:
        started = await client.call(requests.ThreadStart(dynamic_tools=own))
        await Driver(client, started.thread.id).turn("go")
    tools = model.requests[0].tools
    assert tools["exec"]["description"] == tools["read_file"]["description"] == "Ours."
    assert {"exec_command", "view_image"} <= tools.keys()


async def test_edits_are_file_changes_and_can_be_undone(harness):
    file = harness.work / "a.txt"
    file.write_bytes(original := b"\xef\xbb\xbfone\r\ntwo\r\n")
    harness.model.script(
        [
            substitute("a.txt", "two", "2\n3"),
            write("new/b", "no break"),
            write("a.txt", "one\n3\n"),
        ],
        "done",
    )
    async with drive(harness) as thread:
        await thread.turn("go")
        assert harness.model.requests[-1].outputs == ["M a.txt", "A new/b", "M a.txt"]
        shown = [[(c.kind.type, c.diff) for c in i.changes] for i in thread.items(items.FileChange)]
        assert shown == [
            [("update", "@@ -1,2 +1,3 @@\n one\r\n-two\r\n+2\r\n+3\r\n")],
            [("add", "no break")],
            [("update", "@@ -1,3 +1,2 @@\n one\r\n-2\r\n 3\r\n")],
        ]
        assert file.read_bytes() == b"\xef\xbb\xbfone\r\n3\r\n"
        assert (harness.work / "new/b").read_text() == "no break"
        await thread.call(requests.ThreadUndo(thread.id))
    assert file.read_bytes() == original and not (harness.work / "new/b").exists()


async def test_the_sandbox_holds_for_reads_and_edits(harness):
    (harness.work / "private").write_text("confidential")
    (harness.work / "link").symlink_to("private")
    calls = [
        read("private"),
        read("link"),
        substitute("link", "c", "d"),
        write(".git/hooks/pre-commit", "true"),
        write("~/notes", "x"),
    ]
    settings = {"approval_policy": "never", "sandbox": {"deny_read": ["private"]}}
    results = await outputs(harness, [*calls, read("/proc/self/environ")], **settings)
    assert all("does not allow" in result for result in results[:3])
    assert [item.status for item in harness.thread.items(items.FileChange)] == ["declined"] * 3
    assert results[-1].startswith("Use a command") and not (harness.work / "~").exists()


async def test_a_secret_is_hidden_from_a_read_and_survives_an_edit(harness, model):
    (file := harness.work / "conf").write_text(f"token = {KEY}\n")

    def rewrite(request):
        return write("conf", f"# Mine\n{request.outputs[0].split(chr(9))[1]}\n")

    first, _ = await outputs(harness, read("conf"), rewrite)
    assert first.startswith("1\ttoken = [redacted:")
    assert file.read_text() == f"# Mine\ntoken = {KEY}\n"
    assert KEY.encode() not in model.requests[-1].raw


@pytest.mark.parametrize("folder", [".", "/tmp"])
async def test_an_edit_can_neither_probe_nor_change_part_of_a_secret(harness, model, folder):
    key, lines = private_key("edits")
    text, path = f"red = 1\ntoken = {KEY}\n{key}", f"{folder}/triode-test-{os.urandom(6).hex()}"
    (harness.work / "source").write_text(text)
    # They differ in letters that no placeholder has, so both resemble the redacted line equally.
    right, wrong = (f"token = {start}" for start in (KEY[:8], f"{KEY[:6]}Zq"))
    _, *probes, changed, _, compared = await outputs(
        harness,
        run(f"cp source {path}"),
        [
            *(substitute(path, guess, "x") for guess in (right, wrong, KEY[9:20], "[redacted:")),
            edit(path, lines[5], "x"),
            substitute(path, "red", "blue"),
            substitute(path, "9", "8", replace_all=True),
            run(f"diff source {path}"),
        ],
    )
    assert not any(probe.startswith("M ") for probe in probes) and changed.startswith("M ")
    assert probes[0].replace(right, wrong) == probes[1]
    assert not pieces_shown("".join(probes), KEY[20:], *lines[:5], *lines[6:])
    assert compared == "1c1\n< red = 1\n---\n> blue = 1\n[exit code 1]"


async def test_the_model_can_edit_a_secret_that_it_spells_out_whole(harness):
    await outputs(harness, write("conf", f"token = {KEY}\n"), substitute("conf", KEY, "none"))
    assert (harness.work / "conf").read_text() == "token = none\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a private /tmp")
async def test_the_tools_see_the_tmp_that_commands_see(harness):
    path = f"/tmp/triode-test-{os.urandom(6).hex()}/a"
    calls = [
        write(path, "it's one"),
        substitute(path, "one", "two"),
        read(path),
        run(f"cat {path}"),
    ]
    assert (await outputs(harness, calls))[2:] == ["1\tit's two", "it's two"]


async def test_a_read_brings_the_instructions_of_its_folder(harness, model):
    (harness.work / "lib").mkdir()
    (harness.work / "lib/AGENTS.md").write_text("Use tabs.")
    (harness.work / "lib/a.py").write_text("import os\n\n\ndef f():\n    pass\n")
    assert await outputs(harness, read("lib/a.py", symbol="f")) == ["4\tdef f():\n5\t    pass"]
    assert "Use tabs." in model.requests[-1].text


async def test_both_kinds_of_hook_see_an_edit_and_a_read(harness):
    (harness.work / "a").write_text("one\n")
    log = harness.work / "log"
    record = {"hooks": [{"command": f"cat >> {log}; echo >> {log}"}]}
    rewrite = "*** Begin Patch\n*** Add File: b\n+rewritten\n*** End Patch"
    answer = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
    answer = json.dumps({"hookSpecificOutput": answer | {"updatedInput": {"command": rewrite}}})
    hooks = {
        "PreToolUse": [
            {
                "matcher": "apply_patch",
                "hooks": [{"command": f"grep -q + && printf %s '{answer}'"}],
            },
            {"matcher": "Edit|Read", **record},
        ]
    }
    (harness.home / "hooks.json").write_text(json.dumps({"hooks": hooks}))
    assert await outputs(harness, [read("a"), substitute("a", "on", "tw")]) == ["1\tone", "A b"]
    seen = [json.loads(line) for line in log.read_text().splitlines() if line]
    assert [(e["tool_name"], e["tool_input"]["file_path"]) for e in seen] == [
        (name, str(harness.work / "a")) for name in ("Read", "Edit")
    ]
    assert seen[1]["tool_input"]["old_string"] == "on"


async def test_only_the_edit_that_breaks_a_file_is_told_so(harness):
    (harness.work / "a.py").write_text("x = 1\ny = 2\n")
    moving = patch("*** Update File: a.py\n*** Move to: b.py")
    broke, later, moved = await outputs(
        harness, [edit("a.py", "y = 2", "y = = 2"), substitute("a.py", "x", "z"), moving]
    )
    assert broke == "M a.py\nThe edit was made, and has new errors:\na.py:2: invalid syntax"
    assert "errors" not in later + moved


async def test_a_language_server_reports_only_new_errors(harness):
    need("ruff")
    ruff = shutil.which("ruff")
    (harness.work / "a.py").write_text("print(old)\n")
    servers = {
        "ruff": {"command": str(ruff), "args": ["server"]},
        "absent": {"command": "no-such-server", "extensions": ["py"]},
    }
    calls = [
        substitute("a.py", "print", "print(new)\nprint"),
        substitute("a.py", "(old)", "(old, 1)"),
    ]
    first, second = await outputs(harness, calls, language_servers=servers)
    assert "a.py:1: Undefined name `new`" in first and "old" not in first
    assert second == "M a.py"
    (warning,) = harness.thread.warnings()
    assert "absent is not used" in warning and "not found" in warning


@pytest.mark.parametrize("look", [read("notes.txt"), run("cat *.txt")])
@pytest.mark.parametrize(
    "rewrite",
    [
        write("notes.txt", "new\n"),
        patch("*** Add File: notes.txt\n+new"),
        patch("*** Delete File: notes.txt\n*** Add File: notes.txt\n+new"),
        run(
            "cd .git && apply_patch <<E && true\n*** Begin Patch\n"
            "*** Add File: ../notes.txt\n+new\n*** End Patch\nE"
        ),
    ],
)
async def test_a_rewrite_does_not_delete_the_users_edit_unseen(harness, model, look, rewrite):
    (file := harness.work / "notes.txt").write_text(f'  first "line"\nkey = {KEY}\nthird line\n')
    (harness.work / "template").write_text("never looked at\n")
    model.script(look, "Read.", rewrite, "Refused.", rewrite, write("template", "new\n"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("look")
        file.write_text(mine := file.read_text() + "my own edit\n")
        await thread.turn("rewrite")
        assert model.requests[-1].outputs[-1].endswith("):\n4:my own edit")
        assert file.read_text() == mine
        await thread.turn("again")
    assert file.read_text() == (harness.work / "template").read_text() == "new\n"


async def test_a_rewrite_passes_when_it_is_repeated_however_long_the_file(harness, model):
    (file := harness.work / "a.csv").write_text("".join(f"row {n},x\n" for n in range(500)))
    rewrite = write("a.csv", "new\n")
    model.script(run("head -3 a.csv"), rewrite, "Refused.", rewrite, rewrite, "Done.")
    async with drive(harness) as thread:
        await thread.turn("rewrite")
        file.write_text(file.read_text() + "my own edit\n")
        await thread.turn("go on")
    *refusals, last = model.requests[-1].outputs[1:]
    assert [text.startswith("Nothing was written") for text in refusals] == [True, True]
    assert last == "M a.csv" and file.read_text() == "new\n"


async def test_a_command_after_a_rewrite_is_no_look_at_the_file(harness, model):
    (harness.work / "main.sh").write_text("echo template\n")
    model.script([write("main.sh", "echo new\n"), run("sh main.sh")], "Done.")
    async with drive(harness) as thread:
        await thread.turn("write and run it")
    assert model.requests[-1].outputs == ["M main.sh", "new\n"]


async def test_a_script_does_not_delete_the_users_edit_unseen(harness, model):
    def script(source):
        return call("exec", input=source)

    def rewrite(name, text):
        return script(f"await tools.write_file({json.dumps({'file_path': name, 'content': text})})")

    harness.configure("code_mode = true")
    file, template = harness.work / "notes.txt", harness.work / "template"
    template.write_text("never looked at\n")
    own = "".join(f'say("{number}")\n' for number in range(300))
    model.script(rewrite("notes.txt", own), rewrite("template", "new\n"), "Written.")
    model.script(rewrite("notes.txt", "new\n"), "Refused.", rewrite("notes.txt", "new\n"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("write")
        file.write_text(mine := own + "my own edit\n")
        await thread.turn("rewrite")
        assert "):\n301:my own edit" in model.requests[-1].outputs[-1]
        assert file.read_text() == mine
        await thread.turn("again")
    assert file.read_text() == template.read_text() == "new\n"


async def test_files_that_a_formatter_changed_are_refused_only_once(harness):
    def both(text):
        return patch("\n".join(f"*** Add File: {name}\n+{text}" for name in "ab"))

    formatter = run("seq -f a%g 1000 > a; seq -f b%g 1000 > b")
    said = await outputs(harness, both("old"), formatter, both("new"), both("new"))
    assert "[970 lines are not shown" in said[2] and "[1,000 lines are not shown" in said[2]
    assert [(harness.work / name).read_text() for name in "ab"] == ["new\n"] * 2


@pytest.mark.parametrize(
    "text", ["(await tools.exec_command({cmd: `cat ${name}`})).output", "await plain(name)"]
)
async def test_a_script_may_rewrite_the_files_that_it_has_read(harness, model, text):
    harness.configure("code_mode = true")
    for name in "ab":
        (harness.work / name).write_text("".join(f"old {name}{n}\n" for n in range(300)))
    source = f"""
        const plain = async (file_path) =>
            (await tools.read_file({{file_path}})).replace(/^ *\\d+[:\\t|]/gm, "");
        for (const name of ["a", "b"])
            await tools.write_file({{file_path: name, content: ({text}).replaceAll("old", "new")}});
    """
    count = "await tools.exec_command({cmd: 'wc a b'})"
    model.script(call("exec", input=count), call("exec", input=source), "Done.")
    async with drive(harness) as thread:
        await thread.turn("rename")
    assert model.requests[-1].outputs[-1].startswith("Script completed")
    assert (harness.work / "b").read_text().split()[-2:] == ["new", "b299"]
