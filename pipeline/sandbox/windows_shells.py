"""How a script is handed to a shell on Windows, where a program gets no descriptor by number."""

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
