"""The listener makes a command's writes, so they must go as the kernel's would, and no further."""

import os
import shlex
import sys
import textwrap

import pytest

from tests.support import file_calls
from tests.support.sandbox import CONFINED
from triode.actors.system.trees import remove_tree

pytestmark = pytest.mark.parametrize("backend", CONFINED)

SEEDS = " ".join(map(str, range(12 * int(os.getenv("TRIODE_TEST_FUZZ", "1")))))
PRELUDE = """
import ctypes, errno, os, signal, sys, threading
libc = ctypes.CDLL(None, use_errno=True)
def attempt(function, *arguments, **options):
    try:
        function(*arguments, **options)
        return "done"
    except OSError as error:
        return errno.errorcode[error.errno]
"""


def python(code):
    return shlex.join([sys.executable, "-ISc", PRELUDE + textwrap.dedent(code)])


async def run_in_and_outside(machine, backend, script):
    outside = machine.shell(f"exec 2>&1 </dev/null; {script}")
    remove_tree(machine.work)
    machine.work.mkdir()
    inside = await machine.run(script, backend)
    remove_tree(machine.work)
    assert inside.status == 0, inside.output[-2000:]
    return inside.output.splitlines(), outside.splitlines()


async def test_random_calls_have_the_same_results_as_outside(machine, backend):
    script = f"{sys.executable} -IS {file_calls.__file__} 250 {SEEDS}"
    inside, outside = await run_in_and_outside(machine, backend, script)
    assert len(outside) > 3000
    for ours, theirs in zip(inside, outside, strict=True):
        assert ours == theirs


PROGRAMS = {
    "streams": """
        echo one > /dev/stdout; echo two >> /dev/stderr; echo three | tee /dev/fd/1 > /dev/null
        ln -s /proc/self/fd fds; echo four > fds/1; exec 7> file; echo five > fds/7; cat file
        bash -c 'echo six > >(cat); wait $!'; mkdir d; exec 8< d; touch fds/8/new; ls d
    """,
    "fifo": "mkfifo p; (sleep 0.05; touch other; cat p) & echo through >> p; wait",
    "a signal ends the wait for a fifo": python("""
        os.mkfifo("p")
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        print(libc.open(b"p", os.O_WRONLY), errno.errorcode[ctypes.get_errno()])
    """),
    "signals repeat no call": python("""
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        for _ in range(300):
            os.mkdir("d"), os.close(os.open("d/f", os.O_CREAT | os.O_EXCL))
            os.rename("d/f", "f"), os.unlink("f"), os.rmdir("d")
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(os.listdir())
    """),
    "threads share a umask": python("""
        def create(name):
            os.close(os.open(name, os.O_CREAT, 0o777))
            return oct(os.stat(name).st_mode)
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            for number in range(100):
                meanwhile = pool.submit(create, f"early{number}")
                os.umask(number % 64)
                print(pool.submit(create, f"late{number}").result())
    """),
    "terminal": python("""
        import pty
        child, terminal = pty.fork()
        if not child:
            for name in ("/dev/tty", os.ttyname(0), "/dev/stdout"):
                os.write(os.open(name, os.O_WRONLY), b"x")
            os._exit(0)
        seen = b""
        while len(seen) < 3:
            seen += os.read(terminal, 9)
        print(seen, os.wait()[1])
    """),
    "deep folders": python("""
        for _ in range(30):
            os.mkdir("n" * 200), os.chdir("n" * 200)
        os.fchmod(fd := os.open("f", os.O_CREAT | os.O_WRONLY), 0o640), os.utime(fd, (1, 2))
        os.symlink(".", "here"), os.rename("here/f", "../g")
        print(oct(os.stat("../g").st_mode), os.stat("../g").st_mtime, os.listdir())
        print(attempt(os.mkdir, "here/" + "./" * 1900 + "d"), attempt(os.mkdir, "./" * 2048 + "e"))
        print(attempt(os.mkdir, "here/" * 40 + "f"), attempt(os.mkdir, "here/" * 41 + "g"))
    """),
    "bad pointers": python("""
        for pointer in (None, ctypes.c_void_p(8)):
            print(libc.mkdir(pointer, 0), errno.errorcode[ctypes.get_errno()])
    """),
    "a new program runs at once": "for n in $(seq 30); do cp /bin/true t$n; ./t$n; done; echo ok",
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_does_the_same_as_outside(machine, backend, name):
    inside, outside = await run_in_and_outside(machine, backend, PROGRAMS[name])
    assert inside == outside != []


async def test_no_other_name_for_a_protected_file_lets_it_change(machine, backend):
    machine.make_repository()
    machine.write("out/file", "kept")
    before = [file_calls.snapshot(path) for path in (machine.work / ".git", machine.outside)]
    root = os.stat(machine.root)
    code = f"""
        os.mkdir("d"), os.symlink("../.git", "d/git"), os.rename("d", "e")
        os.symlink("/proc/self/cwd/.git/config", "link")
        config, git = os.open(".git/config", os.O_RDONLY), os.open(".git", os.O_PATH)
        for path in (
            "link", "e/git/config", "e/../.git/config", f"/dev/fd/{{config}}", "../out/file",
            f"/proc/self/fd/{{git}}/config", "/proc/self/root{machine.outside}/file",
        ):
            print(attempt(open, path, "a"), attempt(os.truncate, path, 0))
            print(attempt(os.chmod, path, 0o777), attempt(os.utime, path))
            print(attempt(os.link, path, "second", src_dir_fd=os.open(".", 0)))
        print(attempt(os.fchmod, config, 0o777), attempt(os.rename, "e/git/HEAD", "head"))
        for folder in ("..", "e/../..", "e/git/."):
            print(attempt(os.utime, folder, (1, 1), follow_symlinks=False))
            print(attempt(os.open, folder, os.O_TMPFILE | os.O_WRONLY | os.O_NOFOLLOW))
    """
    result = await machine.run(python(code), backend)
    assert set(result.output.split()) == {"EROFS", "EXDEV"}, result.output
    assert before == [file_calls.snapshot(p) for p in (machine.work / ".git", machine.outside)]
    assert os.stat(machine.root).st_mtime_ns == root.st_mtime_ns


async def test_a_path_that_changes_during_the_call_is_still_checked(machine, backend):
    code = """
        os.mkdir("plain00")
        path = ctypes.create_string_buffer(b"plain00/f")
        if not (child := os.fork()):
            while True:
                for target in ("plain00", ".triode"):
                    os.symlink(target, "next"), os.rename("next", "link")
        def swap():
            while True:
                path.value = b".triode/f"
                path.value = b"plain00/f"
        sys.setswitchinterval(1e-5)
        threading.Thread(target=swap, daemon=True).start()
        for _ in range(300):
            libc.close(libc.creat(path, 0o600)), libc.close(libc.creat(b"link/f", 0o600))
        os.kill(child, 9), os.wait()
    """
    (machine.work / ".triode").mkdir()
    result = await machine.run(python(code), backend)
    assert result.status == 0, result.output
    assert os.listdir(machine.work / ".triode") == []
    assert os.listdir(machine.work / "plain00") == ["f"]


async def test_a_hook_cannot_be_written_in_a_folder_too_deep_to_have_a_path(machine, backend):
    code = """
        for _ in range(22):
            os.mkdir("n" * 200), os.chdir("n" * 200)
        os.makedirs(".git/hooks")
        print(attempt(open, ".git/hooks/pre-commit", "w"))
    """
    result = await machine.run(python(code), backend)
    remove_tree(machine.work)
    assert result.output == "EROFS\n"


async def test_the_listener_opens_nothing_of_its_own_for_a_command(machine, backend):
    code = """
        own = f"/proc/{os.getppid()}"
        os.symlink(own, "link")
        paths = [f"{start}/{name}" for start in (own, "link") for name in ("mem", "environ")]
        paths += [f"{start}/fd/{n}{end}" for start in (own, "link") for n in range(12)
                  for end in ("", "/0", "/../mem")]
        pinned = libc.open(f"{own}/mem".encode(), os.O_PATH)
        for path in (*paths, f"/dev/fd/{pinned}"):
            for flags in (os.O_RDWR, os.O_RDONLY | os.O_CREAT):
                print(attempt(os.open, path, flags))
    """
    result = await machine.run(f"exec {python(code)}", backend)
    assert result.status == 0, result.output
    assert set(result.output.split()) <= {"EACCES", "EROFS", "EBADF", "ENOENT"}


async def test_another_terminal_cannot_be_read_through_the_listener(machine, backend):
    ours, theirs = os.openpty()
    code = f"print(attempt(os.open, {os.ttyname(theirs)!r}, os.O_RDONLY | os.O_CREAT))"
    result = await machine.run(python(code), backend)
    os.close(ours), os.close(theirs)
    assert result.output.strip() in ("EROFS", "EACCES")


async def test_a_fault_in_one_call_fails_only_that_call(machine, backend, monkeypatch):
    from triode.actors.sandbox import supervisor

    fault = "from triode.actors.supervisor.files import Files; Files._mknod = lambda *_: 1 / 0; "
    monkeypatch.setattr(supervisor, "_RUN_HOST", fault + supervisor._RUN_HOST)
    result = await machine.run("mkfifo p; echo written > f; cat f", backend)
    assert "Input/output error" in result.output
    assert (result.status, result.output.split()[-1]) == (0, "written")
    assert "ZeroDivisionError" in result.notes[0]


async def test_the_descriptor_of_a_new_git_config_writes_nothing_unchecked(machine, backend):
    code = """
        os.makedirs("new/.git")
        fd = libc.creat(b"new/.git/config", 0o666)
        os.write(fd, b"[core]")
        with open(f"/dev/fd/{fd}", "a") as again:
            again.write("pager = evil")
        os.mkdir("later")
        print(os.path.getsize("new/.git/config"))
    """
    assert (await machine.run(python(code), backend)).output == "0\n"
    assert (machine.work / "new/.git/config").read_text() == ""
