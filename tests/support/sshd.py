"""Another machine, for a test: OpenSSH's sshd on loopback, with a home and a project of its own."""

import getpass
import os
import shlex
import shutil
import socketserver
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.harness import processes_with
from tests.support.requirements import need

SSHD = "/usr/sbin/sshd"


class Box:
    """The harness's `ssh` knows it as `box`."""

    def __init__(self, harness):
        self.folder = harness.folder / "box"
        self.user_home = self.folder / "home"
        self.work = self.user_home / "project"
        self.address = "ssh://box/~/project"
        for made in (self.work, self.folder / "temp", self.folder / "bin"):
            made.mkdir(parents=True)
        shutil.copytree(harness.work / ".git", self.work / ".git")
        (self.user_home / ".triode").mkdir()
        shutil.copy(harness.home / "sandbox-test.json", self.user_home / ".triode")
        shutil.copy(harness.user_home / ".bash_profile", self.user_home)

    def processes(self, name=None):
        return processes_with("BOX", self.folder, name)


@contextmanager
def open_box(harness):
    need("ssh", "ssh-keygen", SSHD)
    box = Box(harness)
    folder, key = box.folder, box.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # Only root's sshd needs it.
    there = harness.env | {"HOME": box.user_home, "TMPDIR": folder / "temp", "BOX": folder}
    (folder / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nUsePAM yes\nAcceptEnv *\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv {shlex.join(f'{name}={value}' for name, value in there.items())}\n"
    )

    class Connection(socketserver.BaseRequestHandler):
        """As under inetd, since sshd cannot be asked to choose a free port."""

        def handle(self):
            command = [SSHD, "-i", "-f", folder / "sshd_config", "-E", folder / "sshd.log"]
            subprocess.run(command, stdin=self.request, stdout=self.request, check=False)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as server:
        server.daemon_threads = True
        (folder / "known_hosts").write_text(f"box {key.with_suffix('.pub').read_text()}")
        (folder / "ssh_config").write_text(
            f"HostName 127.0.0.1\nPort {server.server_address[1]}\nUser {getpass.getuser()}\n"
            f"IdentityFile {key}\nUserKnownHostsFile {folder}/known_hosts\nSendEnv *_KEY\n"
            "KexAlgorithms curve25519-sha256\nHost box\nHostKeyAlias box\n"
        )
        # ssh finds its config by the account, and not by HOME.
        ssh = folder / "bin/ssh"
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        ssh.chmod(0o755)
        harness.env["PATH"] = f"{ssh.parent}:{harness.env['PATH']}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield box
        finally:
            server.shutdown()
    log = box.user_home / ".triode/log/triode.log"
    assert "Traceback" not in (log.read_text() if log.exists() else ""), log.read_text()
