"""No git outlives the triode that started it, and neither does what that git started."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import trio

from tests.support.harness import running_in
from tests.support.waiting import eventually, wait_until
from triode.actors.system.git import GitError, plain_git
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def git_in(folder):
    caller = Caller(cwd=folder, env={"PATH": os.environ["PATH"], "HOME": str(folder)})
    return plain_git(Settings(caller=caller, config=Config()), folder)


@pytest.mark.parametrize(
    ("call", "stuck"),
    [
        ("trio.run(git, '-c', 'alias.hang=!sleep 300', 'hang')", "sleep"),
        ("git.at_terminal('hash-object', 'pipe', seconds=300)", "git"),
    ],
)
def test_git_dies_with_a_killed_triode(tmp_path, call, stuck):
    os.mkfifo(tmp_path / "pipe")
    program = (
        "import pathlib, sys, trio; from tests.actors.system.test_git import git_in; "
        f"git = git_in(pathlib.Path(sys.argv[1])); {call}"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path]) as triode:
        wait_until(lambda: running_in(tmp_path, stuck))
        wait_until(lambda: all(t.status() == "sleeping" for t in threads_of(triode.pid)))
        triode.kill()
    wait_until(lambda: not running_in(tmp_path, "git") + running_in(tmp_path, stuck))


def threads_of(pid):
    return [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]


async def test_a_cancelled_git_takes_its_children_along(tmp_path):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(git_in(tmp_path), "-c", "alias.hang=!sleep 300 & wait", "hang")
        await eventually(lambda: running_in(tmp_path, "sleep"))
        nursery.cancel_scope.cancel()
    await eventually(lambda: not running_in(tmp_path, "sleep"))


def test_git_at_the_terminal_has_a_deadline(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GitError, match="took over"):
        git_in(tmp_path).at_terminal("hash-object", "pipe", seconds=0.1)
    assert not running_in(tmp_path, "git")
