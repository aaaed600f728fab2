"""The `apply_patch` command, which runs inside the sandbox, and its installation there."""

import os
import shlex
import sys
from functools import cache, partial
from pathlib import Path

import msgspec

from triode.actors.patching.plan import commit_plan, plan_patch
from triode.pipeline.errors import TriodeError
from triode.pipeline.patch import parse_patch


def main() -> int:
    text = _patch_text(sys.argv[1:])
    if not text:
        print("Usage: apply_patch PATCH, or apply_patch < FILE", file=sys.stderr)
        return 2
    try:
        make_plan = partial(plan_patch, parse_patch(text), Path.cwd())
        plan = commit_plan(make_plan(), plan_again=make_plan)
    except TriodeError as error:
        print(error, file=sys.stderr)
        return 1
    print(plan.summary)
    return 0


def install_apply_patch(bin_dir: Path) -> None:
    """Write the command into a session's own folder, under both names that models use."""
    bin_dir.mkdir(exist_ok=True)
    for path in (bin_dir / "apply_patch", bin_dir / "applypatch"):
        path.write_bytes(os.fsencode(_script()))
        path.chmod(0o755)
        if sys.platform == "win32":  # The first is for Git Bash, and this is for PowerShell.
            line = " ".join(f'"{word}"' for word in _command()).replace("%", "%%")
            path.with_suffix(".cmd").write_bytes(f"@chcp 65001 >nul\r\n@{line} %*\r\n".encode())


def _patch_text(arguments: list[str]) -> str | None:
    if arguments:
        return arguments[0] if len(arguments) == 1 else None
    return None if sys.stdin.isatty() else os.fsdecode(sys.stdin.buffer.read())


def _script() -> str:
    return f'#!/bin/sh\nexec {shlex.join(_command())} "$@"\n'


@cache
def _command() -> list[str]:
    # -I and -S keep out the workspace, PYTHONPATH and site hooks, so the packages are named here.
    packages = (Path(__file__).parents[2], Path(msgspec.__path__[0]))
    roots = sorted({str(package.parent) for package in packages})
    program = (
        f"import sys; sys.path += {roots!r}; "
        "from triode.actors.patching.command import main; sys.exit(main())"
    )
    return [os.path.realpath(sys.executable), "-ISXutf8", "-c", program]
