import os

import pytest

from tests.support.sandbox import processes_of, read_until
from triode.actors.sandbox import describe_backend
from triode.pipeline.errors import TriodeError

BASICS = ("bash", "cat", "sleep", "touch")


def stub(machine, path, body):
    return machine.write(path, f"#!/bin/sh\necho >> {machine.outside}/ran\n{body}\n", 0o755)


async def test_a_broken_bubblewrap_is_probed_once_and_landlock_takes_over(machine):
    machine.env["PATH"] = machine.path_with_only(*BASICS)
    stub(machine, "bin/bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    async with machine.session() as session:
        for _ in range(2):
            assert "Read-only" in (await session.run("touch ../out/f")).output
    assert (machine.outside / "ran").read_text() == "\n"
    name, _, findings = (await describe_backend(machine.settings())).partition("\n")
    assert name == "landlock"
    assert "not using bubblewrap: bwrap: setting up uid map: Permission denied" in findings


@pytest.mark.parametrize("backend, fix", [("bubblewrap", "Install"), ("seatbelt", '"auto"')])
async def test_with_no_back_end_nothing_runs(machine, backend, fix):
    machine.env["PATH"] = machine.path_with_only(*BASICS)
    async with machine.session(sandbox={"backend": backend}) as session:
        session.sandbox.prepare(session.permissions)
        with pytest.raises(TriodeError, match=f"No sandbox is available.*{fix}"):
            await session.spawn("touch ran")
    assert os.listdir(machine.work) == []


async def test_programs_in_the_workspace_never_run_outside(machine):
    for name in ("bwrap", "bash", "id"):
        stub(machine, f"work/bin/{name}", "exit 1")
    (machine.root / "door").symlink_to(machine.work / "bin")
    machine.write("me/.profile", "id\n")
    machine.env |= {"SHELL": f"{machine.work}/bin/bash"}
    machine.env["PATH"] = f"bin:{machine.work}/bin:{machine.root}/door:{machine.env['PATH']}"
    assert (await machine.run("echo fine", "bubblewrap", allow_login_shell=True)).output == "fine\n"
    assert os.listdir(machine.outside) == []


async def test_bubblewrap_needs_no_other_program(machine):
    machine.env["PATH"] = machine.path_with_only("bwrap", *BASICS)
    machine.write("me/.cache/pip/old")
    async with machine.session("bubblewrap") as session:
        assert (await session.run("touch ../out/f")).status == 1
        assert (await session.run("touch ~/.cache/new; cat ~/.cache/pip/old")).status == 0
        process = await session.spawn("echo ready; cat", tty=True)
        await read_until(process, "ready")
        process.interrupt()
        assert await process.wait() == 130
    assert processes_of(machine) == []


async def test_the_login_profile_runs_once_and_keeps_the_users_path_in_front(machine):
    profile = (
        "echo noise; echo >> ~/ran; export FROM_PROFILE=yes MY_TOKEN=x PATH=/opt/tool:/usr/bin:/bin"
    )
    machine.write("me/.profile", profile)
    machine.env["PATH"] = f"{machine.work}/venv:/usr/bin:/bin"
    async with machine.session(allow_login_shell=True) as session:
        script = "echo $FROM_PROFILE $MY_TOKEN ${PATH#*:}; which apply_patch > /dev/null"
        for _ in range(2):
            result = await session.run(script)
            assert result.output == f"yes {machine.work}/venv:/opt/tool:/usr/bin:/bin\n"
            assert result.status == 0
        assert (await session.run("echo $FROM_PROFILE", login=False)).output == "\n"
    assert (machine.home / "ran").read_text() == "\n"


async def test_a_broken_login_profile_does_not_stop_commands(machine):
    machine.write("me/.profile", "exit 3")
    assert (await machine.run("echo fine", allow_login_shell=True)).output == "fine\n"


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "unconfined"])
async def test_keys_are_not_inherited(machine, backend):
    machine.env |= {"OPENAI_API_KEY": "secret", "GATE": "secret", "PLAIN": "é\n=x"}
    providers = {"gate": {"env_key": "GATE"}}
    result = await machine.run(
        'env | grep -c secret; echo "$PLAIN"', backend, model_providers=providers
    )
    assert result.output == "0\né\n=x\n"


async def test_a_temp_folder_that_is_not_ours_is_refused(machine):
    (machine.temp / f"triode-{os.getuid()}").symlink_to(machine.outside)
    async with machine.session() as session:
        with pytest.raises(TriodeError, match="Set TMPDIR"):
            await session.spawn("true")
    assert os.listdir(machine.outside) == []
