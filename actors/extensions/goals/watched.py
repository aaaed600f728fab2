"""Finds the files that decide what a check tests, so that a change to one can be pointed out.

triode cannot know what a command will read. It goes by the usual names of tests and of their
runners' settings, and by the paths in the command.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import islice
from pathlib import Path

from triode.actors.system import fs
from triode.actors.system.files import resolved
from triode.actors.system.trees import walk
from triode.pipeline.paths import is_absolute, relative
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.shell import every_command

_MAX_FILES = 10_000
_MAX_FOLDERS, _MAX_READ_BYTES = 50_000, 2**20
_NOT_SOURCE = re.compile(r"\..*|node_modules|__pycache__|target|build|dist|vendor|site-packages")
_TEST = re.compile(
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)(/|$)"
    r"|(^|[/_.-])(tests?|spec)([_.-][^/]*)?$|(?-i:[a-z]Tests?)\.\w+$",
    re.IGNORECASE,
)
_OUTPUT = re.compile(r"\.(log|pyc|o|class)$")
_SCRIPT = re.compile(r"\.(sh|bash)$|check|verify|validate", re.IGNORECASE)
_ALL = r"(?s).+"
# The name of a runner's settings, a word that the check must have, and the part that counts.
_SETTINGS = (
    (r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|noxfile\.py", "", _ALL),
    (r"(site|user)customize\.py|(pytest|unittest)\.py|.+\.pth", "", _ALL),
    (r"(jest|vitest|playwright)\.config\.\w+|\.mocharc\.\w+", "", _ALL),
    (r"pyproject\.toml|setup\.cfg", "", r"(?ms)^\[tool[.:]pytest.*?(?=^\[|\Z)"),
    (r"package\.json", "", r'"(?:pre|post)?test[^"\n]{0,50}": *".*'),
    (r"(GNU)?[Mm]akefile", "make", _ALL),
    (r"[Jj]ustfile", "just", _ALL),
    (r".*\.rs", "cargo", r"(?s)#\[(?:cfg\(test\)|test)\].*"),
)


def fingerprints(check: str, permissions: Permissions) -> dict[str, str]:
    """By path in the workspace. The same check gives the same answer until a file changes.

    They are stored in the transcript, so too many files get one fingerprint for each folder.
    """
    root, found = permissions.workspace, {}
    for path, part in counted_parts(check, root, _files(root)):
        with suppress(OSError):
            if permissions.can_read(resolved(root / path)) and (data := _read(root / path, part)):
                found[os.fsencode(path).decode(errors="replace")] = _digest(data)
    return found if len(found) <= _MAX_FILES else _by_folder(found)


def _is_by_folder(found: Mapping[str, str]) -> bool:
    return next(iter(found), "").endswith("/")


def _by_folder(found: Mapping[str, str]) -> dict[str, str]:
    if _is_by_folder(found):
        return dict(found)
    folders = defaultdict[str, list[str]](list)
    for name, digest in found.items():
        folders[f"{os.path.dirname(name) or '.'}/"].append(f"{name}\0{digest}")
    return {folder: _digest("\0".join(files).encode()) for folder, files in folders.items()}


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    if _is_by_folder(before) != _is_by_folder(after):  # The count has crossed `_MAX_FILES`.
        before, after = _by_folder(before), _by_folder(after)
    return {
        path: "added" if path not in before else "changed" if path in after else "deleted"
        for path in sorted(before.keys() | after.keys())
        if before.get(path) != after.get(path)
    }


def is_runner_setting(path: str) -> bool:
    return any(re.fullmatch(name, os.path.basename(path)) for name, _, _ in _SETTINGS)


def counted_parts(check: str, root: Path, files: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The check's scripts and those `files` that it relies on, with the part that counts."""
    commands = [[word for word in argv if word.isprintable()] for argv in every_command(check)]
    programs = {_inside(word, root) for argv in commands for word in argv[:1] if "/" in word}
    named = {_inside(word.partition("::")[0], root) for argv in commands for word in argv}
    scripts = programs | {path for path in named if _SCRIPT.search(path)}
    yield from ((path, _ALL) for path in sorted(scripts))
    # A script or a second command may run any test, so only a single plain command narrows them.
    chosen = {path for path in named if _TEST.search(path) and os.path.exists(root / path)}
    narrows = len(commands) == 1 and not any(os.path.isfile(root / path) for path in scripts)
    within = tuple(f"{path}/" for path in chosen) if chosen and narrows else ("",)
    settings = [(re.compile(name), part) for name, word, part in _SETTINGS if word in check]
    for path in files:
        name = os.path.basename(path)
        if _TEST.search(path) and f"{path}/".startswith(within) and not _OUTPUT.search(name):
            yield path, _ALL
        elif part := next((part for pattern, part in settings if pattern.fullmatch(name)), None):
            yield path, part


def _files(root: Path) -> Iterator[str]:
    for parent, folders, files in islice(walk(root), _MAX_FOLDERS):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = sorted(f for f in folders if not (is_environment or _NOT_SOURCE.fullmatch(f)))
        folder = relative(parent, root)
        yield from (f"{folder}/{name}".removeprefix("./") for name in sorted(files))


def _inside(word: str, root: Path) -> str:
    """The path from the workspace, or nothing if it lies outside."""
    path = relative(os.path.join(root, word), root)
    return "" if path.startswith("..") or is_absolute(path) else path


def _read(path: Path, part: str) -> bytes:
    """Empty if nothing in it counts. It must not wait for a FIFO."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        return b""
    if status.st_size > _MAX_READ_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}".encode() if part == _ALL else b""
    with open(fs.open(path, os.O_RDONLY | fs.O_NONBLOCK), "rb") as file:
        data = file.read(_MAX_READ_BYTES) or b""
    return data + b"\n" if part == _ALL else b"\n".join(re.findall(part.encode(), data))
