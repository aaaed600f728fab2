from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from triode.actors.sandbox.denials import explain_denial
from triode.actors.sandbox.grants import grant_from, granting
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.turn.resources import Parent
from triode.pipeline.config.settings import Requirements
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.approval import rule_on_command
from triode.pipeline.policy.rules import Rules

with_site = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def permissions(machine, session="a", **config):
    return permissions_for(machine.settings(**config), machine.temp / "all" / session / "tmp", [])


@pytest.mark.parametrize("name", [".git/hooks/x", ".triode/config.toml", ".CODEX/x", ".agents"])
def test_protected_names_are_unwritable_before_they_exist(machine, name):
    assert not permissions(machine).can_write(machine.work / name)
    assert permissions(machine).can_write(machine.work / ".gitignore")
    assert permissions(machine).unconfined().can_write(machine.work / name)


def test_a_workspace_inside_triodes_home_is_open_and_the_rest_is_not(machine):
    found = permissions(machine, cwd=machine.home / ".triode/worktrees/a")
    assert found.can_write(machine.home / ".triode/worktrees/a/file")
    assert not found.can_read(machine.home / ".triode/auth.json")


def under_administrator(machine, *denied, roots=(), cwd=None):
    listed = {"deny_read": [*map(str, denied)]}
    required = msgspec.convert({"permissions": {"filesystem": listed}}, Requirements)
    settings = machine.settings(sandbox=listed, cwd=cwd)
    bounded = msgspec.structs.replace(settings, requirements=required)
    return bounded, permissions_for(bounded, machine.temp / "all/a/tmp", roots)


def test_no_grant_lifts_an_administrators_denial(machine):
    _, found = under_administrator(machine, machine.outside)
    assert not granting(found, [machine.outside, machine.outside / "a", "/"]).can_read(
        machine.outside / "a"
    )


def test_nor_does_an_added_root_or_the_working_folder(machine):
    _, found = under_administrator(
        machine, machine.outside, "~/.triode", roots=[machine.outside / "a"]
    )
    assert not found.can_read(machine.outside / "a/file")
    assert not found.can_read(machine.home / ".triode/skills/a")
    with pytest.raises(TriodeError, match="administrator"):
        under_administrator(machine, machine.outside, cwd=machine.outside / "a")


@pytest.mark.parametrize("name", [".env", "~/private"])
def test_what_the_administrator_denies_is_neither_offered_nor_put_to_the_user(machine, name):
    machine.write("work/.env"), machine.write("me/private")
    bounded, found = under_administrator(machine, name)
    wanted = grant_from(True, [name], found, machine.work)
    assert rule_on_command(bounded, Rules(), found, "ls", None, wanted, "").action == "refuse"
    denial = explain_denial(f"cat: {name}: Permission denied", 1, machine.work, found)
    assert (denial.paths, "administrator" in denial.message) == ((), True)


def test_a_sub_agent_elsewhere_keeps_the_administrators_denials(machine):
    bounded, users = under_administrator(machine, ".env")
    _, in_worktree = under_administrator(machine, ".env", cwd=machine.outside)
    turn = SimpleNamespace(config=SimpleNamespace(permissions=users))
    found = Parent(turn, "/root", "worker", bounded, frozenset(), ()).restrict(in_worktree)
    assert not granting(found, [machine.work / ".env"]).can_read(machine.work / ".env")


def test_lists_keep_an_open_network_behind_the_proxy(machine):
    opened = {"sandbox_workspace_write": {"network_access": True}}
    found = permissions(machine, network={"deny": ["a.test"]}, **opened)
    assert not found.open_network
    assert [found.hosts.judge(host) for host in ("a.test", "b.test")] == ["deny", "allow"]
    assert not permissions(machine, sandbox_mode="read-only", **opened).open_network


def test_the_description_is_the_same_in_every_session(machine):
    assert permissions(machine, "a").describe() == permissions(machine, "b").describe()
    assert str(machine.work) in permissions(machine).describe()


@pytest.mark.parametrize(
    "line",
    [
        "touch: cannot touch ‘{}’: Read-only file system",
        "bash: line 1: {}: Permission denied",
        "OSError: [Errno 30] Read-only file system: '{}'",
        "Error: EROFS: read-only file system, open '{}'",
        "open {}: read-only file system",
        "error: couldn't create {} (Read-only file system)",
    ],
)
def test_a_denial_is_found_in_the_words_of_common_tools(machine, line):
    denial = explain_denial(
        line.format(machine.outside / "a/b"), 1, machine.work, permissions(machine)
    )
    assert denial.paths == (machine.outside,)
    assert f'grant: ["{machine.outside}"]' in denial.message


@pytest.mark.parametrize(
    ("output", "status"),
    [
        ("bash: ./script: Permission denied", 126),
        ("cat: ../out/gone: No such file or directory", 1),
        ("AssertionError", 1),
        ("notes.txt: it said Could not resolve host", 0),
    ],
)
def test_an_ordinary_failure_is_not_blamed_on_the_sandbox(machine, output, status):
    assert explain_denial(output, status, machine.work, permissions(machine)) is None


def test_a_denied_host_is_not_offered_as_a_grant(machine):
    found = permissions(machine, network={"deny": ["a.test"]})
    denial = explain_denial("", 1, machine.work, found, ["a.test"])
    assert (denial.hosts, "settings deny it" in denial.message) == ((), True)


@with_site
@given(
    st.lists(
        st.sampled_from(["'", "/", "..", "~", "\0", "é" * 200, ": ", "Permission denied", "\n"])
    )
)
def test_any_output_can_be_explained(machine, pieces):
    denial = explain_denial("".join(pieces), 1, machine.work, permissions(machine))
    assert denial is None or all(path.exists() for path in denial.paths)
