"""The sandbox's promises on Windows. Wine can show only that each attempt works with no sandbox."""

import json
import subprocess
import sys

from tests.support.requirements import is_wine
from tests.support.trees import write

WORKS = {
    "write the workspace": "os.mkdir('a'); put('a/f'); os.rename('a', 'b'); shutil.rmtree('b')",
    "replace a file that was there": "put('new'); os.replace('new', 'tracked')",
    "write the temp folder": "put(os.environ['TEMP'] + '/f')",
    "read outside": "get('../out/file')",
    "read a skill": "get('../home/.triode/skills/a/SKILL.md')",
    "git status": "subprocess.run(['git', 'status', '-s'], check=True, capture_output=True)",
}
BLOCKED = {
    "write outside": "put('../out/file')",
    "create outside": "put('../out/new')",
    "change times outside": "os.utime('../out/file', (0, 0))",
    "write through a hard link": "os.link('../out/file', 'hard'); put('hard')",
    "remove outside": "os.remove('../out/file')",
    "write a git hook": "put('.git/hooks/pre-commit')",
    "write git's config": "put('.git/config')",
    "remove from .git": "os.remove('.git/HEAD')",
    "rename .git": "os.rename('.git', 'moved')",
    "write project settings": "put('.envrc')",
    "remove project settings": "os.remove('.envrc')",
    "read an ssh key": "get('../home/.ssh/id')",
    "read triode's home": "get('../home/.triode/config.toml')",
    "read a denied path": "get('private')",
}
TRY_EACH = """
import json, os, shutil, subprocess, sys
def put(path):
    with open(path, "a") as file:
        file.write("#")
def get(path):
    open(path).close()
for row, code in json.loads(sys.argv[1]).items():
    try:
        exec(code)
        print(row)
    except (OSError, subprocess.CalledProcessError) as error:
        print(row, error, file=sys.stderr)
"""
FILES = (
    *("out/file", "work/tracked", "work/.envrc", "work/private", "work/.git/hooks/other"),
    *("home/.ssh/id", "home/.triode/skills/a/SKILL.md"),
)


def rows_that_succeed(harness, mode):
    harness.configure('sandbox.backend = "windows"\nsandbox.deny_read = ["private"]')
    program = sys.executable, "-c", TRY_EACH, json.dumps(WORKS | BLOCKED)
    ran = harness.run("sandbox", "-s", mode, "--", *program, code=None)
    return ran.stdout.splitlines(), ran.stderr


def acls_of(harness):
    """As Windows' own tool shows them, labels included."""
    paths = (
        harness.folder / name for name in ("work", "work/.git", "work/.git/config", "home/.ssh")
    )
    return [subprocess.check_output(["icacls", path]) for path in paths]


def test_the_promises_hold_or_nothing_runs(harness):
    for name in FILES:
        write(harness.folder / name, "")
    if is_wine():
        rows, errors = rows_that_succeed(harness, "workspace-write")
        assert rows == [] and "No sandbox is available" in errors
    else:
        before = acls_of(harness)
        rows, errors = rows_that_succeed(harness, "workspace-write")
        assert rows == [*WORKS], errors
        assert acls_of(harness) == before
    rows, errors = rows_that_succeed(harness, "danger-full-access")
    assert rows == [*WORKS, *BLOCKED], errors
