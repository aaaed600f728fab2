"""The Windows back end, as far as Wine can run it. test_promises.py has the rest."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.embedded import drive
from tests.support.model.calls import run
from tests.support.requirements import is_wine
from tests.support.trees import write
from triode.actors.config.load import load_settings
from triode.actors.sandbox import Command, acls_on_windows, backends, open_sandbox, open_sandboxes
from triode.actors.sandbox import token_on_windows as back_end
from triode.actors.system.interpreter import python_command
from triode.actors.windows import launcher, security
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.questions import Approval, Grant
from triode.pipeline.sandbox.acl import Label, Rule

CHOSEN = 'sandbox.backend = "windows"'
NOTE_CACHE = "import os; open('made', 'w').write(os.environ['GOCACHE'])"
USERS_ACL = "D:AI(D;;FW;;;BG)(A;;FR;;;BU)(A;OICIID;FA;;;SY)"
USERS_LABEL = (0, security.NO_WRITES, "S-1-16-0")


@pytest.fixture
def disk(monkeypatch):
    """Wine forgets a file's ACL when the file is closed, so this keeps each one."""
    kept = {}

    def read(path):
        os.lstat(path)
        return kept.get(path, (USERS_ACL, None))

    def store(path, acl, labels):
        old_acl, old_label = read(path)
        acl = security._text_of(security._descriptor_of(acl)) if acl else old_acl
        kept[path] = acl, old_label if labels is None else next(iter(labels), None)

    monkeypatch.setattr(security, "read_security", read)
    monkeypatch.setattr(security, "write_security", store)
    return kept


def test_the_self_test_says_whether_the_token_is_enforced(harness):
    report = harness.run("doctor", code=None).stdout
    if is_wine():
        assert "No sandbox is available" in report and "The shell starts" not in report
        for way in ("write", "unlink", "rename", "read", "a change of the ACL", "triode's memory"):
            assert f"{way} was allowed" in report
    else:
        assert CHOSEN in report and "Its self-test passes here" in report
        harness.configure(CHOSEN)
        report = harness.run("doctor", code=None).stdout
        assert "back end: windows" in report and "The network is not blocked" in report
    assert json.loads((harness.home / "sandbox-acls/changes.json").read_text()) == {}


def test_the_self_test_tries_the_shell(harness):
    # Python stands for a bash that cannot start, since it takes the script for its own code.
    bash = harness.folder / "bin/bash.exe"
    write(bash, Path(sys.base_prefix, "python.exe").read_bytes())
    harness.env["SHELL"] = str(bash)
    report = harness.run("doctor", code=None).stdout
    assert 'failed "The shell starts"' in report and "Start triode from PowerShell" in report


async def test_a_token_that_is_not_enforced_leads_to_questions(harness, model, monkeypatch):
    if not is_wine():
        monkeypatch.setattr(back_end.RestrictedToken, "wrap", lambda _, invocation, __: invocation)
    model.script(*(run(f"'x' > {name}", yield_time_ms=120_000) for name in "ab"), "done")
    async with drive(harness, **{"sandbox.backend": "windows"}) as thread:
        await thread.start("go")
        for decision in ("accept", "decline"):
            (question := await thread.question()).reply.send(Approval(decision))
        await thread.end()
    assert question.request.grant == Grant(unconfined=True)
    assert "write was allowed" in question.request.reason
    assert (harness.work / "a").exists() and not (harness.work / "b").exists()
    assert "Network (not enforced)" in model.requests[0].text


def test_it_is_used_only_if_chosen(harness, model):
    model.script(run("'x' > a"), "done")
    harness.exec("go")
    assert CHOSEN in model.requests[1].outputs[0] and not (harness.work / "a").exists()
    assert not (harness.home / "sandbox-acls").exists()


async def test_a_session_sets_its_entries_and_takes_them_back(harness, disk, monkeypatch):
    monkeypatch.setattr(backends.PassedTests, "get", lambda *_: "windows")
    key = write(harness.user_home / ".ssh/id", "secret").parent
    write(harness.user_home / ".cargo/config.toml", "")
    disk[harness.work] = USERS_ACL, USERS_LABEL
    settings = load_settings(harness.caller(**{"sandbox.backend": "windows"}))
    async with open_sandboxes() as shared, open_sandbox(shared, settings.caller, "") as sandbox:
        sandbox.configure(settings)
        command = Command("", harness.work, argv=(sys.executable, "-c", NOTE_CACHE))
        process = await sandbox.spawn(command, sandbox.permissions(settings))
        # Without the real entries, only Wine lets it write.
        assert (await process.wait() == 0) == is_wine()
        assert not is_wine() or "caches" in (harness.work / "made").read_text()
        assert disk[harness.work][1] == (3, security.NO_WRITES, security.LOW)
        assert disk[harness.work / ".git"][0].startswith("D:AI(D;OICI;")
        assert disk[key] == (USERS_ACL, (3, 3, security.MEDIUM))
    assert disk.pop(harness.work) == (USERS_ACL, USERS_LABEL)
    assert {*disk.values()} == {(USERS_ACL, None)}


def test_the_launcher_passes_on_only_what_the_command_is_to_have(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIODE_TEST_KEY", "secret")
    code = "import os, sys; print(ascii([sys.argv[1:], os.getcwd(), dict(os.environ)])); exit(300)"
    words = ['a "b" \\', "é\n", ""]
    env = launcher.launch_variables({"Given": "é=x", "PATH": os.environ["PATH"]}, tmp_path, [])
    argv = python_command(launcher.__name__, sys.executable, "-c", code, *words)
    ran = subprocess.run(argv, env=env, input="", capture_output=True, text=True)
    arguments, cwd, variables = ast.literal_eval(ran.stdout)
    assert (ran.returncode, arguments, cwd) == (300, words, str(tmp_path))
    assert variables["GIVEN"] == "é=x"
    assert not any(name.startswith(("TRIODE_TEST_KEY", "TRIODE_LAUNCH")) for name in variables)


def test_entries_stay_until_the_last_session_ends(tmp_path, disk):
    rule = Rule(tmp_path, Label.WRITABLE, allowed="S-1-5-21-1-2-3-4")
    first, second = acls_on_windows.Acls(tmp_path), acls_on_windows.Acls(tmp_path)
    first.apply([rule, Rule(tmp_path / "absent", Label.HIDDEN)])
    acl, label = disk[tmp_path]
    second.apply([rule, Rule(tmp_path, Label.SHOWN)])
    assert first.close() is None and disk[tmp_path] == (acl, label)
    disk[tmp_path] = acl.replace("(A;;FR;;;BU)", "(A;;FA;;;BU)"), label  # The user's own change.
    assert second.close() == ([str(tmp_path)], [])
    assert disk[tmp_path] == (USERS_ACL.replace("FR", "FA"), None)


def test_a_path_that_cannot_be_changed_stops_the_command(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(security, "keeps_acls", lambda _: False)
    acls = acls_on_windows.Acls(tmp_path)
    with pytest.raises(TriodeError, match="NTFS"):
        acls.apply([Rule(tmp_path, Label.HIDDEN)])
    assert acls.close() == ([], [])


def test_one_command_removes_what_a_crash_left(harness):
    before = security.read_security(harness.work)
    crashed = acls_on_windows.Acls(harness.home)
    crashed.apply([Rule(harness.work, Label.WRITABLE, allowed="S-1-5-21-1-2-3-4")])
    assert "still needs them" in harness.run("sandbox", "--remove-acls", code=1).stderr
    crashed._use.close()
    assert harness.run("sandbox", "--remove-acls").stdout == f"Restored {harness.work}\n"
    after = security.read_security(harness.work)
    assert (after[0].partition("(")[2], after[1]) == (before[0].partition("(")[2], before[1])
    assert harness.run("sandbox", "--remove-acls").stdout == "No path was restored.\n"
