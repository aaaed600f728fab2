"""Container images made of this machine's own programs, and a registry for them on loopback."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.requirements import need
from tests.support.trees import write_tree
from tests.support.waiting import wait_until


def make_root(root, files=None, programs=()):
    """Busybox, with these `programs` and their libraries."""
    need("bwrap", "busybox", *programs)
    (root / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in {*_output("busybox", "--list").split()} - {"busybox", *programs}:
        (root / "bin" / applet).symlink_to("/bin/busybox")
    for program in map(shutil.which, programs):
        shutil.copy(program, root / "bin")
        for library in re.findall(r"/\S+", _output("ldd", program)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    write_tree(root, files or {})
    return root


class Registry:
    def __init__(self, address, folder):
        self._address = address
        self._folder = folder

    def push(self, name, root, *config, removed=()):
        """Returns its reference. A second layer deletes the `removed` paths."""
        layout = self._folder / f"layout-{root.name}"
        image = ("--image", f"{layout}:image")
        _output("umoci", "init", "--layout", layout)
        _output("umoci", "new", *image)
        _output("umoci", "insert", "--rootless", *image, root, "/")
        for path in removed:
            _output("umoci", "insert", "--rootless", *image, "--whiteout", path)
        _output("umoci", "config", *image, *config)
        reference = f"{self._address}/{name}"
        source, target = f"oci:{layout}:image", f"docker://{reference}"
        _output("skopeo", "copy", "--dest-tls-verify=false", "--format=v2s2", source, target)
        return reference


@contextmanager
def open_registry(folder: Path):
    need("docker-registry", "skopeo", "umoci")
    folder.mkdir()
    storage = f"storage: {{filesystem: {{rootdirectory: {folder}/data}}}}"
    (config := folder / "config.yml").write_text(
        f'version: 0.1\n{storage}\nhttp: {{addr: "127.0.0.1:0"}}\n'
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", config], **quiet) as server:
        try:
            wait_until(sockets := psutil.Process(server.pid).net_connections)
            yield Registry(f"127.0.0.1:{sockets()[0].laddr.port}", folder)
        finally:
            server.kill()


def allow_builds(env, folder):
    """Has buildah keep its layers in `folder`, and work without a container runtime."""
    need("buildah", "skopeo", "umoci")
    (config := folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    )
    env |= {"CONTAINERS_STORAGE_CONF": str(config), "BUILDAH_ISOLATION": "chroot"}


def _output(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout
