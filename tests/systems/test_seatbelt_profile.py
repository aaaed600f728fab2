"""What the macOS profile allows, found by evaluating its rules. No Mac is needed."""

from pathlib import Path

import pytest

from tests.support.sandbox import machine  # noqa: F401
from tests.support.seatbelt import Profile
from triode.actors.sandbox.denials import explain_denial
from triode.actors.sandbox.folder import SessionFolder, usual_parent
from triode.actors.sandbox.grants import granting
from triode.actors.sandbox.home import spelled_out
from triode.actors.sandbox.permissions import permissions_for
from triode.pipeline.sandbox.caches import find_caches
from triode.pipeline.sandbox.mounts import named_paths
from triode.pipeline.sandbox.seatbelt import seatbelt_arguments

PROXY, RESERVED, TERMINAL = 50001, 50002, "/dev/ttys007"
OPEN = {"sandbox_workspace_write": {"network_access": True}}


@pytest.fixture
def mac(machine):  # noqa: F811
    for name in (
        ".ssh/id",
        ".pyenv/version",
        ".zsh_history",
        ".triode/auth.json",
        ".triode/skills/a/SKILL.md",
    ):
        machine.write(f"me/{name}")
    for name in ("Application Support/Google/Chrome/Cookies", "Application Support/fnm/node"):
        machine.write(f"me/Library/{name}")
    machine.write("work/.git/HEAD")
    return machine


def permissions(mac, **config):
    return permissions_for(mac.settings(**config), mac.temp / "all/a/tmp", [], "thread")


def profile(found):
    return Profile(seatbelt_arguments(spelled_out(found, False), PROXY, [RESERVED], TERMINAL))


def test_the_evaluator_notices_a_denial_that_a_family_cannot_undo():
    rules = '(version 1)(deny default)(deny file-read-data (subpath "/a"))(allow file-read*)'
    with pytest.raises(AssertionError, match="cannot undo"):
        Profile(["-p", rules, "--"]).can_read("/a/b")


@pytest.mark.parametrize("mode", ["read-only", "workspace-write"])
@pytest.mark.parametrize("cwd", ["work", "me/.triode/worktrees/thread/a", "me"])
@pytest.mark.parametrize("grants", [[], [".git"], ["~/.ssh/id", "~/.zsh_history", "../out"]])
def test_it_agrees_with_the_permissions(mac, mode, cwd, grants):
    odd = mac.outside / 'a") (allow default'
    (mac.root / cwd).mkdir(parents=True, exist_ok=True)
    limits = {"deny_read": [str(odd), "secret"], "deny_write": ["deep/er/fixed"]}
    found = permissions(mac, cwd=mac.root / cwd, sandbox_mode=mode, sandbox=limits)
    found = granting(found, grants)
    rules = profile(found)
    assert "allow default" not in rules.text
    more = (Path("/etc"), mac.home / ".made-later", mac.home / "Documents")
    for place in {*named_paths(spelled_out(found, False)), *found.guarded, *more}:
        assert rules.can_read(place / "x") == found.can_read(place / "x"), place
        assert rules.can_write(place / "x") == found.can_write(place / "x"), place


def test_skills_and_a_worktree_are_open_in_triodes_hidden_home(mac):
    home = mac.home / ".triode"
    rules = profile(permissions(mac, cwd=(worktree := home / "worktrees/thread/a")))
    assert rules.can_read(home / "skills/a/SKILL.md") and not rules.can_write(home / "skills/b")
    assert rules.can_read(worktree / "file") and rules.can_write(worktree / "file")
    assert rules.allows("file-read-data", path=home / "worktrees")
    assert not rules.can_read(home / "auth.json") and not rules.can_read(home / "worktrees/b/file")


@pytest.mark.parametrize(
    "name, is_readable",
    [
        ("Application Support/Google/Chrome/Cookies", False),
        ("Application Support/Firefox/Profiles/a/logins.json", False),
        ("Caches/Google/Chrome/a", False),
        ("Cookies/a", False),
        ("Keychains/login.keychain-db", False),
        ("Application Support/fnm/node", True),
        ("Developer/Toolchains/a", True),
    ],
)
def test_the_library_shows_only_toolchains(mac, name, is_readable):
    assert profile(permissions(mac)).can_read(mac.home / "Library" / name) == is_readable


def test_no_folder_above_a_limit_can_be_moved_away_or_into_place(mac):
    found = permissions(mac, sandbox={"deny_read": ["deep/er/secret"]})
    rules = profile(found)
    for path in (found.temp, *(mac.work / name for name in ("", "deep", "deep/er", ".github"))):
        assert not rules.allows("file-write-unlink", path=path)
        assert not rules.allows("file-write-create", path=path)
        assert rules.can_write(path / "other")


def test_other_processes_are_out_of_reach(mac):
    rules = profile(permissions(mac))
    for operation in ("process-info-pidinfo", "process-info-listpids", "signal"):
        assert not rules.allows(operation, target="others")
        assert rules.allows(operation, target="same-sandbox")
    for name in ("kern.procargs", "kern.procargs2", "kern.procargs2.1", "kern.proc.all", ""):
        assert not rules.allows("sysctl-read", sysctl_name=name)
    assert not any(rules.allows("system-fcntl", fcntl_command=number) for number in (80, 110))


@pytest.mark.parametrize("network", [{}, OPEN])
def test_nothing_can_be_started_outside(mac, network):
    rules = profile(permissions(mac, **network))
    for operation in ("lsopen", "appleevent-send", "job-creation", "user-preference-write"):
        assert not rules.allows(operation)
    for name in ("coreservices.launchservicesd", "coreservices.appleevents", "pasteboard.1"):
        assert not rules.allows("mach-lookup", global_name=f"com.apple.{name}")
    assert not rules.allows("network-outbound", remote="/private/var/run/docker.sock")


def test_what_tools_are_known_to_need_is_allowed(mac):
    rules = profile(permissions(mac))
    names = ("hw.ncpu", "hw.optional.arm.FEAT_AES", "hw.pagesize_compat", "kern.osproductversion")
    names += ("kern.usrstack64", "kern.sysv.semmns", "machdep.cpu.brand_string", "kern.proc.pid.7")
    assert all(rules.allows("sysctl-read", sysctl_name=name) for name in names)
    assert rules.allows("sysctl-write", sysctl_name="kern.grade_cputype")  # Java.
    assert rules.allows("iokit-open", iokit_registry_entry_class="RootDomainUserClient")
    for name in ("PowerManagement.control", "cfprefsd.agent", "SystemConfiguration.configd"):
        assert rules.allows("mach-lookup", global_name=f"com.apple.{name}")
    assert rules.allows("system-socket", socket_domain="AF_SYSTEM", socket_protocol=2)
    assert not rules.allows("system-socket", socket_domain="AF_SYSTEM", socket_protocol=1)
    assert rules.allows("ipc-posix-shm-write-create", ipc_posix_name="/psm_1")
    assert rules.allows("file-write-data", path="/dev/null")


def test_only_its_own_terminals_can_be_used(mac):
    rules = profile(permissions(mac))
    for path, facts, is_own in (
        (TERMINAL, {}, True),
        ("/dev/ttys009", {"extension": "com.apple.sandbox.pty"}, True),
        ("/dev/ttys001", {}, False),
    ):
        assert rules.can_read(path, **facts) == is_own
        assert rules.allows("file-write-data", path=path, **facts) == is_own
    assert not rules.can_read("/dev/rdisk1")


def reached(rules, port, host="127.0.0.1", protocol="tcp"):
    return rules.allows("network-outbound", remote=(protocol, host, port))


def test_a_closed_network_has_the_proxy_and_own_servers(mac):
    rules = profile(found := permissions(mac))
    assert reached(rules, PROXY) and not reached(rules, PROXY, protocol="udp")
    assert not reached(rules, 50003) and not reached(rules, PROXY, "192.0.2.1")
    assert not rules.allows("network-outbound", path="/private/var/run/mDNSResponder")
    assert not rules.allows("mach-lookup", global_name="com.apple.trustd.agent")
    for port, is_free in ((50003, True), (0, True), (PROXY, False), (RESERVED, False)):
        assert rules.allows("network-bind", local=("tcp", "127.0.0.1", port)) == is_free
    assert rules.allows("network-inbound", local=("tcp", "::1", 50003))
    assert not rules.allows("network-bind", local=("udp", "127.0.0.1", 50003))
    assert rules.allows("network-outbound", remote=found.temp / "own.sock")
    assert not rules.allows("network-outbound", remote=mac.work / "users.sock")


@pytest.mark.parametrize(
    "network, ports",
    [
        ({"allow": ["localhost:50003"]}, [50003]),
        ({"allow": ["localhost"], "deny": ["localhost:50003"]}, [50004]),
        ({"allow": ["localhost:50003"], "deny": ["localhost"]}, []),
        ({"allow": ["*"]}, []),
    ],
)
def test_the_users_ports_open_as_listed(mac, network, ports):
    rules = profile(permissions(mac, network=network))
    assert [port for port in (50003, 50004, PROXY) if reached(rules, port)] == [*ports, PROXY]
    assert not reached(rules, 443, "192.0.2.1")
    assert rules.allows("mach-lookup", global_name="com.apple.trustd.agent")


def test_an_open_network_can_look_names_up(mac):
    rules = profile(permissions(mac, **OPEN))
    assert reached(rules, 443, "192.0.2.1")
    assert rules.allows("network-outbound", path="/private/var/run/mDNSResponder")


def test_a_certificate_that_could_not_be_checked_is_explained(mac):
    output = "tls: failed to verify certificate: x509: OSStatus -26276"
    assert "grant the host" in explain_denial(output, 1, mac.work, permissions(mac)).advice


def test_caches_are_found_in_the_library():
    def found(**env):
        caches = find_caches(Path("/me"), env, lambda _: "", Path("/me"), "darwin")
        assert len(caches) == len({cache.variable for cache in caches})
        return {cache.variable: str(path) for cache, path in caches.items()}

    assert found()["GOCACHE"] == "/me/Library/Caches/go-build"
    assert found()["PNPM_HOME"] == "/me/Library/pnpm/store"
    assert "CLANG_MODULE_CACHE_PATH" in found()
    assert (
        found(GOCACHE="/go", DENO_DIR="/deno").items()
        > {"GOCACHE": "/go", "DENO_DIR": "/deno"}.items()
    )


def test_the_long_temp_folder_of_macos_is_not_used(monkeypatch):
    monkeypatch.setattr("os.path.isdir", lambda _: True)
    folder = SessionFolder.new({"TMPDIR": f"/var/folders/ab/{'c' * 30}/T/"})
    assert folder.path.parent == usual_parent()
