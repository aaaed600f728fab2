"""Reads a PowerShell script for the rules, which know only the syntax of bash.

Few scripts mean the same in both: programs with literal words, joined by `;`, `|`, `&&` or `||`.
Any other counts as one that may run anything, so no rule allows it and each restriction asks.
"""

import re

from triode.pipeline.policy.shell_syntax import SOME_WORDS

# PowerShell ends a quotation at a typographic quote too, and splits `-a.b` into two arguments.
_WORD = r"""(?:(?!-[^- ]*[.:])[A-Za-z0-9_./:=+-]+|'[^'"%&|<>^\\\n\r‘-‟]+')"""
_COMMAND = rf"[A-Za-z][A-Za-z0-9_.-]*(?: +{_WORD})*"
_GAP = r" *(?:&&|\|\||[;|\n]) *"
# Its keywords, and its other names for what runs a script or renames a command.
_NOT_PROGRAMS = (
    r"(?i)(call|icm|iex|ii|ihy|r|saps|sajb|nal|sal|ipal|ipmo|si|ni|sc|set|sv|ac|foreach|where"
    r"|return|throw|exit|break|continue|using|data|[a-z]+-[a-z]+)"
)


def for_rules(script: str) -> tuple[str, bool]:
    """A bash script that may run all that this one may, and whether the two mean the same."""
    script = script.replace("\r\n", "\n").strip(" \n")
    if re.fullmatch(rf"{_COMMAND}(?:{_GAP}{_COMMAND})*", script):
        programs = re.findall(rf"(?:^|{_GAP})([\w.-]+)", script)
        if not any(re.fullmatch(_NOT_PROGRAMS, program) for program in programs):
            return script, True
    return f"{script}\n{SOME_WORDS}", False
