"""What the Windows sandbox's entries allow, found by evaluating them. No Windows is needed."""

import pytest

from tests.support.sandbox import machine  # noqa: F401
from triode.actors.sandbox.grants import granting
from triode.actors.sandbox.permissions import permissions_for
from triode.pipeline.sandbox.acl import (
    Label,
    rules_for,
    sids_in,
    split_acl,
    with_entries,
    without_entries,
)
from triode.pipeline.sandbox.mounts import named_paths

WRITE_DATA, DELETE = 0x2, 0x10000


def permissions(host, cwd="work", **config):
    limits = {"deny_read": ["secret"], "deny_write": ["deep/fixed"]}
    settings = host.settings(cwd=host.root / cwd, sandbox=limits, **config)
    return permissions_for(settings, host.temp / "all/a/tmp", [], "thread")


def label_of(path, on_disk):
    nearest = (up for up in (path, *path.parents) for r in on_disk if r.path == up and r.label)
    return max(
        (r.label for up in [next(nearest, None)] for r in on_disk if r.path == up), default=0
    )


def may(right, path, on_disk, sids):
    """The first entry for one of the token's SIDs decides: its own, then those that it inherits."""
    for place in (path, *path.parents):
        added = [entry for rule in on_disk if rule.path == place for entry in rule.entries(True)]
        for entry in split_acl(with_entries("D:", added))[1]:
            kind, flags, mask, _, _, sid = entry.strip("()").split(";")
            applies = "IO" not in flags if place == path else "OI" in flags
            if applies and sid in (*sids, "WD") and int(mask, 16) & right:
                return kind == "A" and label_of(path, on_disk) == Label.WRITABLE
    return False


def test_each_token_gets_its_own_permissions_from_the_entries_of_all(machine):  # noqa: F811
    machine.write("work/.git/HEAD")
    plain = permissions(machine)
    sessions = [
        plain,
        permissions(machine, sandbox_mode="read-only"),
        permissions(machine, cwd="me/.triode/worktrees/thread/a"),
        granting(plain, [".git"]),
        granting(plain, ["../out"]),
    ]
    on_disk = [rule for each in sessions for rule in rules_for(each)]
    places = {path for each in sessions for path in (*named_paths(each), *each.guarded)}
    for session in sessions:
        sids = sids_in(rules_for(session))
        for file in (place / "x" for place in places):
            assert may(WRITE_DATA, file, on_disk, sids) == session.can_write(file), file
            assert may(DELETE, file, on_disk, sids) == session.can_write(file), file
    for kept in (machine.work, machine.work / ".git"):
        assert not may(DELETE, kept, on_disk, sids_in(rules_for(plain)))


@pytest.mark.parametrize("grants", [[], ["~/.ssh/id"]])
def test_credentials_are_labelled_hidden_and_skills_are_not(machine, grants):  # noqa: F811
    rules = rules_for(granting(permissions(machine), grants))
    for name in ("me/.ssh/id", "me/.cargo/credentials", "me/.triode/auth.json", "work/secret"):
        assert label_of(machine.root / name, rules) == Label.HIDDEN
    assert label_of(machine.home / ".triode/skills/a", rules) == Label.SHOWN
    assert not any(rule.entries(True) for rule in rules if rule.path.is_relative_to(machine.home))


def test_entries_go_in_windows_order_and_come_out_without_a_trace():
    odd = '(XA;;FR;;;WD;(@User.Title == ")(ID"))'
    before = f"D:PAI(D;;FW;;;BG){odd}(A;OICIID;FA;;;SY)"
    added = ["(A;;FW;;;S-1-5-21-1)", "(D;CI;DT;;;WD)"]
    after = with_entries(before, added)
    assert after == f"D:PAI{added[1]}(D;;FW;;;BG){odd}{added[0]}(A;OICIID;FA;;;SY)"
    assert without_entries(after, added) == before
