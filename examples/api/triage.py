"""Finds where a reported bug lies, as a typed answer. Usage: python triage.py 'THE REPORT'"""

import sys
from dataclasses import dataclass
from typing import Literal

import triode


@dataclass
class Triage:
    file: str
    cause: str
    effort: Literal["minutes", "hours", "days"]


prompt = f"Find the cause of this bug, but change nothing.\n\n{sys.argv[1]}"
found = triode.run(prompt, sandbox="read-only", output=Triage, config={"max_steps": 20}).output
print(f"{found.file}: {found.cause} ({found.effort})")
