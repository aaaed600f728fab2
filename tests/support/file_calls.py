"""A program that makes seeded random file calls, and prints each result and the final tree.

`file_calls.py COUNT SEED...` works in the folder SEED/inner. A path has at most one `..`, and a
link's target has none, so no call gets out of the folder SEED.
"""

import ctypes
import errno
import fcntl
import os
import random
import stat
import struct
import sys
import threading

libc = ctypes.CDLL(None, use_errno=True)
CWD, NOFOLLOW, REMOVEDIR, FOLLOW, EMPTY = -100, 0x100, 0x200, 0x400, 0x1000
NAMES = ["a", "b", "c", "d", "é \n"]
MODES = [0o777, 0o755, 0o755, 0o700, 0o666, 0o644, 0o2755, 0o1777, 0o555, 0o300]
FLAGS = {
    os.O_CREAT: 0.6,
    os.O_EXCL: 0.2,
    os.O_TRUNC: 0.3,
    os.O_APPEND: 0.2,
    os.O_NOFOLLOW: 0.15,
    os.O_CLOEXEC: 0.5,
    os.O_NONBLOCK: 0.1,
    os.O_DIRECTORY: 0.05,
    os.O_PATH: 0.03,
    os.O_TMPFILE: 0.06,
}


class Calls:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.root = os.getcwd()
        self.fds = []

    def pick(self, *options):
        return self.random.choice(options)

    def fd(self):
        return self.pick(*self.fds, 999)

    def folder(self):
        return self.fd() if self.random.random() < 0.15 else CWD

    def path(self, up=True):
        names = self.random.choices(NAMES, k=self.pick(1, 1, 1, 1, 2, 2, 3))
        odd = self.random.random()
        if odd < 0.12:
            extra = self.pick(".", ".." if up else ".", "x" * 256)
            names.insert(self.random.randint(0, len(names)), extra)
        elif odd < 0.18:
            names.append("")
        elif odd < 0.19:
            return b""
        starts = [self.root, "/proc/self/cwd", "//proc/./thread-self/cwd", f"/dev/fd/{self.fd()}"]
        start = [self.pick(*starts)] if self.random.random() < 0.2 else []
        return os.fsencode(self.pick("/", "/", "//").join(start + names))

    def next(self):
        """A function of the C library, and its arguments."""
        pick, at, path, mode = self.pick, self.folder, self.path, self.pick(*MODES)
        flags = sum({flag for flag, odds in FLAGS.items() if self.random.random() < odds})
        times = struct.pack("4q", 5, 6, 7, pick(8, 8, 2**30 - 2, -5))
        opened = pick(b"/dev/fd/%d", b"/proc/self/fd/%d") % pick(*self.fds) if self.fds else b"a"
        return pick(
            *[("openat", at(), path(), flags | pick(0, 1, 1, 2), mode)] * 6,
            *[("mkdirat", at(), path(), mode)] * 3,
            *[("symlinkat", path(up=False), at(), path())] * 2,
            *[("renameat2", at(), path(), at(), path(), pick(0, 0, 0, 1, 2, 3))] * 3,
            *[("unlinkat", at(), path(), pick(0, 0, REMOVEDIR))] * 3,
            ("openat", at(), path(), os.O_RDONLY, 0),
            ("openat", CWD, opened, flags & ~(os.O_NOFOLLOW | os.O_EXCL) | pick(0, 1, 2), mode),
            ("rename", path(), path()),
            ("rmdir", path()),
            ("unlink", path()),
            ("mkfifoat", at(), path(), mode),
            ("linkat", at(), path(), at(), path(), pick(0, FOLLOW)),
            ("linkat", CWD, opened, at(), path(), FOLLOW),
            ("truncate", pick(path(), opened), ctypes.c_long(pick(0, 3, 50, -1))),
            ("fchmodat", at(), path(), mode, pick(0, NOFOLLOW)),
            ("chmod", pick(path(), opened), mode),
            ("fchmod", self.fd(), mode),
            ("fchownat", at(), path(), -1, os.getgid(), pick(0, NOFOLLOW, EMPTY)),
            ("utimensat", at(), path(), times, pick(0, NOFOLLOW)),
            ("futimens", self.fd(), times),
            (pick("setxattr", "lsetxattr"), path(), b"user.x", b"value", 5, pick(0, 1, 2)),
            (pick("removexattr", "lremovexattr"), path(), b"user.x"),
            ("umask", pick(0, 0o22, 0o27, 0o77)),
        )

    def make(self, name, *arguments):
        if name == "openat" and is_fifo(*arguments[:2]):  # Nobody is at its other end.
            arguments = (*arguments[:2], arguments[2] | os.O_NONBLOCK, arguments[3])
        if (result := getattr(libc, name)(*arguments)) < 0:
            result = errno.errorcode[ctypes.get_errno()]
        elif name == "openat":
            result = self.use(result, keep=b".." not in arguments[1])
        elif name == "utimensat" and arguments[2].endswith(struct.pack("q", 8)):
            folder, path, _, flags = arguments
            folder = None if folder == CWD else folder
            result = os.stat(path, dir_fd=folder, follow_symlinks=not flags).st_mtime_ns
        print(name, repr(arguments).replace(self.root, "ROOT"), result)

    def use(self, fd, keep):
        # The listener opens with O_NOFOLLOW, which has no effect afterwards.
        flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW
        status = os.fstat(fd)
        result = fd, flags, os.get_inheritable(fd), status.st_mode
        if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE:
            os.write(fd, b"%d" % self.random.getrandbits(24))
        # A journal cannot say which name a file has once the one that it was opened by has gone.
        keep = keep and not (os.getenv("JOURNALLED") and stat.S_ISREG(status.st_mode))
        if keep and not flags & os.O_PATH and not stat.S_ISFIFO(status.st_mode):
            self.fds.append(fd)
        else:
            os.close(fd)
        if len(self.fds) > 4:
            os.close(self.fds.pop(0))
        return result

    def run(self, count):
        for _ in range(count):
            if self.random.random() < 0.1:
                (thread := threading.Thread(target=self.make, args=self.next())).start()
                thread.join()
            else:
                self.make(*self.next())
        for fd in self.fds:
            os.close(fd)


def is_fifo(folder, path):
    try:
        return stat.S_ISFIFO(os.stat(path, dir_fd=None if folder == CWD else folder).st_mode)
    except OSError:
        return False


def snapshot(root, details=False):
    """The mode and the content of all that is in a folder. It leaves the modes as they were."""
    found, status = {}, os.lstat(root)
    content = os.readlink(root) if stat.S_ISLNK(status.st_mode) else None
    extra = ()
    if content is None:
        os.chmod(root, status.st_mode | 0o700)
        extra = (status.st_nlink, os.listxattr(root)) if details else ()
        if stat.S_ISREG(status.st_mode):
            with open(root, "rb") as file:
                content = file.read()
        elif stat.S_ISDIR(status.st_mode):
            for name in sorted(os.listdir(root)):
                found |= snapshot(f"{root}/{name}", details)
        os.chmod(root, status.st_mode)
    return {str(root): (oct(status.st_mode), content, *extra), **found}


def main(count, *seeds):
    # Root has no capabilities in the sandbox, so it must have none outside.
    libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24))
    start = os.getcwd()
    for seed in seeds:
        os.umask(0o22)
        os.makedirs(f"{start}/{seed}/inner", exist_ok=True)
        os.chdir(f"{start}/{seed}/inner")
        Calls(f"{seed} {count}").run(int(count))
        os.chdir(start)
        if not os.getenv("NO_TREE"):
            for entry in snapshot(seed, details=True).items():
                print(repr(entry).replace(start, "START"))


if __name__ == "__main__":
    main(*sys.argv[1:])
