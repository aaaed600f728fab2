"""How a script is handed to a shell on Windows, where a program gets no descriptor by number."""

import re
from pathlib import Path

from triode.pipeline.paths import is_powershell, program_name

# Programs and files are then read and written as UTF-8, and not in the system's code page.
# A locked-down PowerShell refuses the first part.
_BEFORE = (
    "try { $OutputEncoding = [Console]::OutputEncoding = [Text.UTF8Encoding]::new() } catch {}; "
    "$PSDefaultParameterValues['Get-Content:Encoding'] = 'utf8'; "
    "$ProgressPreference = 'SilentlyContinue'; "
)
# By itself PowerShell exits with 1 for every failure, and a hook's 2 means something else.
_AFTER = "\n\nif (-not $?) { if ($LASTEXITCODE) { exit $LASTEXITCODE }; exit 1 }"
_NOTE = (
    "[IO.File]::WriteAllText(FILE, "
    """((Get-ChildItem env: | % { $_.Name.ToUpper() + '=' + $_.Value }) -join "`0"))"""
)
# Git Bash splits its command line by rules of its own, so its script goes in a variable.
_RUN_VARIABLE = 'eval "unset TRIODE_SCRIPT; $TRIODE_SCRIPT"'


def shell_command(shell: str, script: str, tty: bool = False) -> tuple[list[str], dict[str, str]]:
    """The arguments, and the variables to add."""
    if is_powershell(shell):
        options = ["-NoLogo", "-NoProfile", *["-NonInteractive"] * (not tty)]
        return [shell, *options, "-Command", f"{_BEFORE}\n{script}{_AFTER}"], {}
    if program_name(shell) == "cmd":
        return [shell, "/d", "/c", "%TRIODE_SCRIPT%"], {"TRIODE_SCRIPT": script}
    return [shell, "-c", _RUN_VARIABLE, "bash"], {"TRIODE_SCRIPT": script}


def ending_at_failure(shell: str, script: str) -> str:
    """Before version 7.4, PowerShell goes on after a program has failed, but not after a cmdlet."""
    if not is_powershell(shell):
        return f"set -eo pipefail\n{script}"
    stop = "$ErrorActionPreference = 'Stop'; $PSNativeCommandUseErrorActionPreference = $true"
    return f"{stop}\n{script}"


def noting_exports(shell: str, script: str, before: Path, after: Path) -> str:
    """Has PowerShell write its variables to two files, as `env -0` does.

    Git Bash notes none, since it spells their paths in its own way.
    """
    if not is_powershell(shell):
        return script
    first, last = (_NOTE.replace("FILE", _quoted(str(file))) for file in (before, after))
    return f"{first}\ntry {{\n{script}{_AFTER}\n}} finally {{ {last} }}"


def _quoted(text: str) -> str:
    return "'{}'".format(re.sub("['‘-‛]", lambda quote: quote[0] * 2, text))
