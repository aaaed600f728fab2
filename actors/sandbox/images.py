"""Container images, unpacked once into triode's home so that a sandbox can use them as its root.

skopeo pulls an image, podman or buildah builds one from a Dockerfile, and umoci unpacks it. None of
them needs root or a daemon. Each image has a folder under `images` in triode's home:

    root/          its files, which nothing ever changes
    config.json    its variables and its working folder
    size           its bytes, for the limit on all images

The folder is locked while a sandbox uses it. Past the limit, the longest unused are removed.
"""

import hashlib
import os
import re
import stat
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from triode.actors.sandbox.caches import bytes_in, prune
from triode.actors.system import lock_folder
from triode.actors.system.files import private_folder, read_text, replace_file
from triode.actors.system.programs import find_programs, outside_environment
from triode.actors.system.spawn import run_tied
from triode.actors.system.trees import matching, remove_tree, scratch_folder, walk
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hosts import is_loopback, plain_host

_SECONDS = 3600
_MAX_LINKS = 40
_USUAL_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
}
_TRANSPORT = re.compile(r"(docker|oci|(oci|docker)-archive|docker-daemon|containers-storage):\D")
_COPY = re.compile(r"(?i)\s*(?:COPY|ADD)\s+((?:--\S+\s+)*)(.*)")
_FROM = re.compile(r"(?im)^\s*FROM\s+(?:--\S+\s+)*(\S+)(?:[ \t]+AS[ \t]+(\S+))?")
_WITHOUT_REGISTRY = re.compile(r"(?!localhost/|[^/]*[.:][^/]*/)[\w./:@-]+")


class Image(Struct, frozen=True):
    """An unpacked image."""

    root: Path
    digest: str | None  # Of its manifest or its build context. A folder has none.
    env: dict[str, str]
    workdir: str

    @property
    def shell(self) -> str:
        return self.program("bash") or "/bin/sh"

    def program(self, name: str) -> str | None:
        """Where commands find it."""
        folders = [""] if name.startswith("/") else self.env["PATH"].split(":")
        paths = (os.path.join(folder, name) for folder in folders)
        return next((path for path in paths if self.locate(path).is_file()), None)

    def locate(self, path: str) -> Path:
        """Where one of its paths is on this machine. Its links are followed within it."""
        found, names, links = self.root, path.split("/")[::-1], 0
        while names:
            name = names.pop()
            if name == "..":
                found = found if found == self.root else found.parent
            elif not (found / name).is_symlink():
                found /= name
            elif (links := links + 1) > _MAX_LINKS:
                raise TriodeError(f"The image has a loop of links at {path}.")
            else:
                target = os.readlink(found / name)
                found = self.root if target.startswith("/") else found
                names += target.split("/")[::-1]
        return found


class _Process(Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str = ""


class _Configuration(Struct):
    config: _Process = msgspec.field(default_factory=_Process)


class Images:
    """Gets images for all the sandboxes of a process."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}  # A name keeps its meaning, even if its tag is moved.
        self._locks: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, name: str, settings: Settings, held: ExitStack) -> Image:
        """`name` is a reference, or the absolute path of a Dockerfile or of a folder.

        The image stays on disk until `held` is closed.
        """
        try:
            async with self._locks[name]:
                image = await self._get(name, _Store(settings), held)
            if not image.program("/bin/sh"):
                raise TriodeError("it has no /bin/sh")
            return image
        except (TriodeError, OSError) as error:
            raise TriodeError(f"The image {name} cannot be used: {error}") from None

    async def _get(self, name: str, store: "_Store", held: ExitStack) -> Image:
        path = Path(name)
        if not path.is_absolute():
            digest = self._digests.get(name) or await store.digest_of(name)
            make = partial(store.pull, name)
        elif dockerfile := dockerfile_at(path):
            digest = self._digests.get(name) or await trio.to_thread.run_sync(
                context_digest, dockerfile
            )
            make = partial(store.build, dockerfile)
        else:
            return _unpacked(path)
        self._digests[name] = digest
        return await store.get(digest, make, held)


class _Store:
    """The images on disk, and the tools that make them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Not `images`, where pruning would delete the pictures that models have made.
        self._folder = private_folder(settings.caller.home / "image-roots").resolve()

    async def get(
        self, digest: str, make: Callable[[str], Awaitable[None]], held: ExitStack
    ) -> Image:
        """`make` writes the image to the OCI layout that it is given."""
        folder = self._folder / digest.partition(":")[2][:32]
        held.callback(os.close, await _locked(folder, shared=True))
        os.utime(folder)
        if not (folder / "root").exists():
            making = await _locked(folder / "making", shared=False)
            try:
                if not (folder / "root").exists():  # Another process may have made it meanwhile.
                    await self._unpack(make, folder)
            finally:
                os.close(making)
        stored = msgspec.json.decode((folder / "config.json").read_bytes(), type=_Configuration)
        env = dict(entry.partition("=")[::2] for entry in stored.config.env or ())
        return Image(folder / "root", digest, _USUAL_VARIABLES | env, stored.config.working_dir)

    async def digest_of(self, name: str) -> str:
        """What the name means now or, if the registry does not answer, what it last meant."""
        note = self._folder.with_name("image-tags") / hashlib.sha256(name.encode()).hexdigest()
        try:
            manifest = await self._run(
                ["skopeo"], "inspect", "--raw", *_tls("--tls-verify", [name]), _source(name)
            )
        except TriodeError:
            if known := read_text(note):
                return known
            raise
        digest = f"sha256:{hashlib.sha256(manifest).hexdigest()}"
        private_folder(note.parent)
        replace_file(note, digest.encode())
        return digest

    async def pull(self, name: str, layout: str) -> None:
        options = ("--quiet", "--retry-times=3", *_tls("--src-tls-verify", [name]))
        await self._run(["skopeo"], "copy", *options, _source(name), f"oci:{layout}")

    async def build(self, dockerfile: Path, layout: str) -> None:
        bases = _bases_of(dockerfile.read_text(errors="replace"))
        options = ["--file", str(dockerfile), *_tls("--tls-verify", bases)]
        # Docker takes these from Docker Hub, but buildah and podman know only a few of them.
        short = (name for name in bases if _WITHOUT_REGISTRY.fullmatch(name))
        options += (f"--build-context={name}=docker://docker.io/{name}" for name in short)
        context = str(dockerfile.parent)
        await self._run(["buildah", "podman"], "build", *options, f"--tag=oci:{layout}", context)

    async def _unpack(self, make: Callable[[str], Awaitable[None]], folder: Path) -> None:
        self._program(["umoci"])  # Its absence is reported before a long download.
        for abandoned in (folder / "making").iterdir():
            await trio.to_thread.run_sync(remove_tree, abandoned)
        with scratch_folder("draft-", folder / "making") as draft:
            await make(layout := f"{draft}/layout:image")
            config = await self._run(["skopeo"], "inspect", "--config", f"oci:{layout}")
            root = draft / "root"
            await self._run(["umoci"], "raw", "unpack", "--rootless", "--image", layout, str(root))
            (folder / "config.json").write_bytes(config)
            (folder / "size").write_text(str(await trio.to_thread.run_sync(bytes_in, root)))
            root.chmod(0o755)
            root.rename(folder / "root")
        limit = self._settings.config.sandbox.max_images_mb * 2**20
        await trio.to_thread.run_sync(prune, self._folder, limit)

    async def _run(self, programs: list[str], *arguments: str) -> bytes:
        program = self._program(programs)
        done = await run_tied(
            [program, *arguments],
            _SECONDS,
            stdin=subprocess.DEVNULL,
            capture_stdout=True,
            capture_stderr=True,
            env=outside_environment(self._settings),
            cwd=self._settings.caller.cwd,
        )
        if done.returncode:
            said = (done.stdout[-300:] + done.stderr[-700:]).decode(errors="replace").strip()
            before, _, cause = said.rpartition("\n")  # It comes first, as a line may be cut.
            failure = f"{Path(program).name} {arguments[0]} failed: {cause}"
            raise TriodeError(f"{failure}\nBefore that:\n{before}" if before else failure)
        return done.stdout

    def _program(self, names: list[str]) -> str:
        if found := next(filter(None, find_programs(self._settings, *names)), None):
            return found
        raise TriodeError(f"install {' or '.join(names)}, which is not on PATH")


def _unpacked(root: Path) -> Image:
    if not root.is_dir():
        raise TriodeError("there is no such file or folder")
    # The sandbox has one user id, so the files of any other user could not be changed there.
    if root.stat().st_uid != os.getuid():
        raise TriodeError("its files belong to another user. Make a copy of your own")
    return Image(root.resolve(), None, _USUAL_VARIABLES, "")


def _source(name: str) -> str:
    return name if _TRANSPORT.match(name) else f"docker://{name}"


def _tls(option: str, names: list[str]) -> list[str]:
    """A registry on this machine needs no certificate, as for Docker."""
    hosts = [plain_host(name.removeprefix("docker://").partition("/")[0]) for name in names]
    return [f"{option}=false"] if hosts and all(map(is_loopback, hosts)) else []


def dockerfile_at(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path, path / "Dockerfile")), None)


def context_digest(dockerfile: Path) -> str:
    """Of the Dockerfile and the files that it copies. Others, such as results, may be beside it."""
    digest, context = hashlib.sha256(text := dockerfile.read_bytes()), dockerfile.parent
    sources = _copied_by(text.decode(errors="replace"))
    for path in sorted({file for source in sources for file in _files_at(context, source)}):
        name = os.path.relpath(path, context)
        mode, content = path.lstat().st_mode, b""
        if stat.S_ISLNK(mode):
            content = os.fsencode(os.readlink(path))
        elif stat.S_ISREG(mode):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        digest.update(repr((name, mode & stat.S_IXUSR, content)).encode())
    return f"sha256:{digest.hexdigest()}"


def _bases_of(dockerfile: str) -> list[str]:
    """The images that its stages start from, other than its own stages."""
    stages = _FROM.findall(dockerfile)
    own = {"scratch", *(name.lower() for _, name in stages)}
    return [base for base, _ in stages if base.lower() not in own]


def _copied_by(dockerfile: str) -> Iterator[str]:
    """Patterns in the context. Where only a build could tell, all of it counts."""
    for line in re.sub(r"\\\s*\n", " ", dockerfile).splitlines():
        if re.match(r"(?i)\s*RUN\s.*--mount=", line):
            yield "."
        elif (copy := _COPY.match(line)) and "--from=" not in copy[1].lower():
            words = copy[2].split()[:-1]
            yield from ["."] if re.search(r"""[$"']""", "".join(words)) else words


def _files_at(context: Path, pattern: str) -> Iterator[Path]:
    for match in matching(Path(os.path.normpath(f"{context}/{pattern}"))):
        if not match.is_dir():
            yield match
        for parent, folders, files in walk(match):
            is_output = "batch.json" in files  # A batch's results change with every run.
            folders[:] = () if is_output else (name for name in folders if name != ".git")
            yield from () if is_output else (Path(parent, name) for name in files)


async def _locked(folder: Path, shared: bool) -> int:
    while True:
        with suppress(BlockingIOError, FileNotFoundError):  # It is being made, or removed.
            return lock_folder(private_folder(folder), shared=shared)
        await trio.sleep(0.05)
