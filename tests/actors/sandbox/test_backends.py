import os
import shutil
import sys

import pytest

from tests.support.sandbox import processes_of, read_until
from triode.actors.sandbox import describe_backend
from triode.pipeline.errors import TriodeError

BASICS = ("bash", "cat", "sleep", "touch", "setsid")


def stub(site, path, body):
    return site.write(path, f"#!/bin/sh\necho >> {site.outside}/ran\n{body}\n", 0o755)


async def test_a_broken_bubblewrap_is_probed_once_and_landlock_takes_over(site):
    site.env["PATH"] = site.path_with_only(*BASICS)
    stub(site, "bin/bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    async with site.session() as session:
        for _ in range(2):
            assert "Permission denied" in (await session.run("touch ../out/f")).output
    assert (site.outside / "ran").read_text() == "\n"
    name, *limits = (await describe_backend(site.settings())).splitlines()
    assert name == "landlock"
    assert "uid map: Permission denied" in limits[-1]


@pytest.mark.parametrize("backend", ["bubblewrap", "seatbelt"])
async def test_with_no_back_end_nothing_runs(site, backend):
    site.env["PATH"] = site.path_with_only(*BASICS)
    async with site.session(sandbox={"backend": backend}) as session:
        session.sandbox.prepare(session.permissions)
        with pytest.raises(TriodeError, match=r"No sandbox is available.*Install bubblewrap"):
            await session.spawn("touch ran")
    assert os.listdir(site.work) == []


async def test_programs_in_the_workspace_never_run_outside(site):
    for name in ("bwrap", "perl", "nsenter", "setsid", "bash", "id"):
        stub(site, f"work/bin/{name}", "exit 1")
    (site.root / "door").symlink_to(site.work / "bin")
    site.write("me/.profile", "id\n")
    site.env |= {"SHELL": f"{site.work}/bin/bash"}
    site.env["PATH"] = f"bin:{site.work}/bin:{site.root}/door:{site.env['PATH']}"
    assert (await site.run("echo fine", "bubblewrap", allow_login_shell=True)).output == "fine\n"
    assert os.listdir(site.outside) == []


async def test_bubblewrap_without_perl_still_confines_and_kills(site):
    site.env["PATH"] = site.path_with_only("bwrap", *BASICS)
    site.write("me/.cache/old")
    unix = "import socket; socket.socketpair(); print('pair'); socket.socket(socket.AF_UNIX)"
    async with site.session("bubblewrap") as session:
        assert (await session.run("touch ../out/f")).status == 1
        assert (await session.run("echo $XDG_CACHE_HOME")).output.startswith(str(site.temp))
        sockets = await session.run(f'{sys.executable} -uc "{unix}"')
        assert sockets.output.startswith("pair\n")
        assert "not permitted" in sockets.output
        assert "left running" in (await session.run("setsid sleep 300 &")).notes[0]
        process = await session.spawn("echo ready; cat", tty=True)
        await read_until(process, "ready")
        process.interrupt()
        assert await process.wait() == 130
    assert processes_of(site) == []
    assert "Without perl" in await describe_backend(site.settings())


async def test_bubblewrap_too_old_to_cap_shared_memory_still_works(site):
    site.env["PATH"] = site.path_with_only("perl", "nsenter", *BASICS)
    refusal = "case $* in *--size*) echo 'bwrap: Unknown option --size' >&2; exit 1; esac"
    site.write("bin/bwrap", f'#!/bin/sh\n{refusal}\nexec {shutil.which("bwrap")} "$@"\n', 0o755)
    assert (await site.run("touch /dev/shm/f", "bubblewrap")).status == 0
    assert "cannot cap" in await describe_backend(site.settings())


async def test_the_login_profile_runs_once_and_keeps_the_users_path_in_front(site):
    profile = (
        "echo noise; echo >> ~/ran; export FROM_PROFILE=yes MY_TOKEN=x PATH=/opt/tool:/usr/bin:/bin"
    )
    site.write("me/.profile", profile)
    site.env["PATH"] = f"{site.work}/venv:/usr/bin:/bin"
    async with site.session(allow_login_shell=True) as session:
        script = "echo $FROM_PROFILE $MY_TOKEN ${PATH#*:}; which apply_patch > /dev/null"
        for _ in range(2):
            result = await session.run(script)
            assert result.output == f"yes {site.work}/venv:/opt/tool:/usr/bin:/bin\n"
            assert result.status == 0
        assert (await session.run("echo $FROM_PROFILE", login=False)).output == "\n"
    assert (site.home / "ran").read_text() == "\n"


async def test_a_broken_login_profile_does_not_stop_commands(site):
    site.write("me/.profile", "exit 3")
    assert (await site.run("echo fine", allow_login_shell=True)).output == "fine\n"


@pytest.mark.parametrize("way", ["bubblewrap", "landlock", "unconfined"])
async def test_keys_are_not_inherited(site, way):
    site.env |= {"OPENAI_API_KEY": "secret", "GATE": "secret", "PLAIN": "é\n=x"}
    providers = {"gate": {"env_key": "GATE"}}
    result = await site.run('env | grep -c secret; echo "$PLAIN"', way, model_providers=providers)
    assert result.output == "0\né\n=x\n"


async def test_a_temp_folder_that_is_not_ours_is_refused(site):
    (site.temp / f"triode-{os.getuid()}").symlink_to(site.outside)
    async with site.session() as session:
        with pytest.raises(TriodeError, match="Set TMPDIR"):
            await session.spawn("true")
    assert os.listdir(site.outside) == []
