"""Whether an action goes ahead, is refused, or is put to the user."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import is_powershell, program_name
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.rules import Rules, RulesVerdict
from triode.pipeline.policy.shell import only_reads
from triode.pipeline.policy.shell_syntax import SOME_WORDS
from triode.pipeline.policy.wrappers import SHELLS, UNREAD_SHELLS
from triode.pipeline.protocol.questions import Grant, Right

READ_ONLY_HINT = (
    "The sandbox is read-only. The user can allow writes with `/permissions` or "
    "`-s workspace-write`, or with `triode trust` if this folder is not trusted yet."
)
WRITING = ("write", "commit")  # The kinds of right that change files.
_SYSTEM_SHELL = re.compile(r"(/usr)?/bin/(ba|z|da)?sh")


class Ruling(Struct, frozen=True):
    """What the policy decides about one action, before the user is asked."""

    action: Literal["run", "ask", "refuse"]
    reason: str = ""
    by_grant: bool = False  # Only the grant is in question, not the command.
    # The user may save an allow rule, since that would give no more than was asked for.
    may_save: bool = False


def rule_on_command(
    settings: Settings,
    rules: Rules,
    held: Permissions,
    script: str,
    shell: str | None,
    wanted: Grant,
    why: str,
    is_own_shell: bool = False,
) -> Ruling:
    """`held` is what commands may do now, `wanted` what more this one asks for.

    `is_own_shell` says that triode chose `shell`, and not the model.
    """
    # If the model chose an unknown shell, that program need not do what the script says.
    plain = shell is None or _SYSTEM_SHELL.fullmatch(shell) is not None
    if shell and is_powershell(shell):
        from triode.pipeline.policy.powershell import for_rules

        script, is_certain = for_rules(script)
        plain = is_certain and is_own_shell
    verdict = rules.judge(script if plain else f"{shlex.quote(shell or '')} -c x\n{script}")
    if objection := barred(settings, held, wanted) or _objection(settings, verdict):
        return objection
    if verdict.decision == "allow" and plain:
        return Ruling("run")
    strict = settings.config.approval_policy == "untrusted"
    if wanted:
        ruling = asking(settings, why or "The command needs more than the sandbox allows.")
        return replace(ruling, by_grant=not strict, may_save=plain and wanted.unconfined)
    if strict and not (plain and not is_own_shell and only_reads(script)):
        reason = "The approval policy asks about every command that may change something."
        return Ruling("ask", reason, may_save=plain)
    return Ruling("run")


def rule_on_typing(settings: Settings, rules: Rules, script: str, chars: str) -> Ruling:
    """For input `chars` that the model types into the running `script`."""
    if not chars.strip("\x03\x04\r\n "):
        return Ruling("run")
    if settings.read_only_reason:  # The job may date from a turn that could write.
        return _read_only(settings)
    programs = {program_name(word.rstrip("/")) for word in script.split()}
    typed = f"{_typed(chars)}\n{SOME_WORDS}" if programs & UNREAD_SHELLS else _typed(chars)
    into_shell = programs & (SHELLS | UNREAD_SHELLS)
    if into_shell and (objection := _objection(settings, rules.judge(typed))):
        return replace(objection, reason=f"{objection.reason} The input is {chars!r}.")
    if settings.config.approval_policy == "untrusted":
        return Ruling("ask", f"The model wants to type {chars!r} into this command.")
    return Ruling("run")


def _typed(chars: str) -> str:
    """The input as a script. An unfinished or edited line may yet become any command."""
    lines = chars.replace("\r", "\n").strip("\x03\x04")
    whole = re.fullmatch(r"[^\x00-\x09\x0b-\x1f\x7f]*(?<!\\)\n", lines)
    return lines if whole else f"{lines}\n{SOME_WORDS}"


def refusal(ruling: Ruling, wanted: Grant, note: str | None) -> str:
    """What the model is told when the policy or the user refuses."""
    if ruling.action == "refuse":
        return ruling.reason
    asked = f"The call had asked to {wanted}." if wanted else None
    hint = ruling.reason if ruling.reason == READ_ONLY_HINT else None
    return " ".join(filter(None, ["Refused: approval was declined.", asked, note, hint]))


def _objection(settings: Settings, verdict: RulesVerdict) -> Ruling | None:
    because = f" {verdict.justification}" if verdict.justification else ""
    if verdict.decision == "forbidden":
        return Ruling("refuse", f"Refused: this command is forbidden by a rule.{because}")
    if verdict.decision == "prompt":
        return asking(settings, f"A rule asks for approval of this command.{because}")
    return None


def rule_on_patch(settings: Settings, wanted: Grant) -> Ruling:
    if settings.read_only_reason:
        return _read_only(settings)
    if objection := _beyond_requirements(settings, wanted):
        return objection
    if wanted and settings.config.sandbox_mode == "read-only":
        return asking(settings, READ_ONLY_HINT)
    if wanted:
        return asking(settings, "The patch writes where the sandbox does not allow it.")
    if settings.config.approval_policy == "untrusted":
        return Ruling("ask", "The approval policy asks about every patch.")
    return Ruling("run")


def rule_on_grant(settings: Settings, wanted: Grant, reason: str) -> Ruling:
    return _beyond_requirements(settings, wanted) or asking(settings, reason)


def in_force(settings: Settings, rights: Iterable[Right], may_write: bool) -> list[Right]:
    """Those of the rights from earlier approvals that hold under these settings."""
    allowed, off = settings.requirements, set()
    if not may_write:
        off |= {*WRITING}
    if not allowed.may_grant_writes:
        off |= {"read", *WRITING}
    if not allowed.may_grant_hosts:
        off |= {"host", "port", "socket"}
    if settings.read_only_reason:  # The user's services can be changed through their ports.
        off |= {*WRITING, "port", "socket"}
    return [right for right in rights if right.kind not in off]


def asking(settings: Settings, reason: str) -> Ruling:
    if settings.config.approval_policy == "never":
        return Ruling("refuse", f"Refused: it needs approval, and the policy is `never`. {reason}")
    return Ruling("ask", reason)


def _read_only(settings: Settings) -> Ruling:
    return Ruling("refuse", f"Refused: {settings.read_only_reason}")


def barred(settings: Settings, held: Permissions, wanted: Grant) -> Ruling | None:
    """The refusal of a grant that not even the user may give."""
    if any(held.is_sealed(Path(path)) for path in wanted.paths):
        return _not_allowed(wanted)
    return _beyond_requirements(settings, wanted)


def _beyond_requirements(settings: Settings, wanted: Grant) -> Ruling | None:
    if wanted and settings.read_only_reason:
        return _read_only(settings)
    allowed = settings.requirements
    if (
        (wanted.unconfined and not allowed.may_leave_sandbox)
        or (wanted.paths and not allowed.may_grant_writes)
        or ((wanted.hosts or wanted.ports or wanted.sockets) and not allowed.may_grant_hosts)
    ):
        return _not_allowed(wanted)
    return None


def _not_allowed(wanted: Grant) -> Ruling:
    return Ruling("refuse", f"Refused: the administrator does not allow you to {wanted}.")
