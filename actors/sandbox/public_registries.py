"""Finds where each package manager goes when nothing is set, in the tool's own installed files.

Nothing is run. A tool whose files do not say is left out, and its hosts are asked for one by one.
"""

import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from triode.actors.system.files import resolved

_HOST = r"([a-z0-9-]+(?:\.[a-z0-9-]+)+)"
_IN_PIP = "pip/_internal/models/index.py"


class _Source(NamedTuple):
    """Each group of `pattern` is a host, in the first of the files that has any."""

    globs: tuple[str, ...]  # From the folder above the one that holds the program.
    pattern: str
    member: str = ""  # The file to read in an archive.


_SOURCES = {
    "python": _Source(
        (
            f"lib/python3*/*-packages/{_IN_PIP}",
            "lib/python3*/ensurepip/_bundled/pip-*.whl",
            "share/python-wheels/pip-*.whl",
        ),
        rf'\bPyPI = PackageIndex\(\s*"https://{_HOST}/",\s*file_storage_domain="{_HOST}"',
        _IN_PIP,
    ),
    "npm": _Source(
        (
            "node_modules/@npmcli/config/lib/definitions/definitions.js",
            "lib/utils/config/definitions.js",
        ),
        rf"\('registry', {{\s*default: 'https://{_HOST}",
    ),
    "go": _Source(("go.env",), rf"(?s)\nGOPROXY=https://{_HOST}.*?\nGOSUMDB={_HOST}"),
    "mvn": _Source(
        ("lib/maven-model-builder*.jar", "lib/maven-impl*.jar"),
        rf"(?s)<id>central</id>.*?<url>https://{_HOST}",
        "org/apache/maven/model/pom-4.0.0.xml",
    ),
}


def public_hosts(
    tool: str, env: Mapping[str, str], home: Path, is_trusted: Callable[[Path], bool]
) -> tuple[str, ...]:
    """A file that a command could have written must not count, so `is_trusted` judges each."""
    if tool == "cargo":
        index = home / env.get("CARGO_HOME", ".cargo") / "registry/index"
        return tuple(_of_cargo(index)) if is_trusted(index) else ()
    program = shutil.which("python3" if tool == "python" else tool, path=env.get("PATH"))
    prefixes = [resolved(program).parent.parent] if program else []
    prefixes += [Path(sys.base_prefix)] if tool == "python" else []
    found = (_hosts_below(prefix, _SOURCES[tool]) for prefix in filter(is_trusted, prefixes))
    return next(filter(None, found), ())


@lru_cache(maxsize=16)
def _hosts_below(prefix: Path, source: _Source) -> tuple[str, ...]:
    for file in (file for glob in source.globs for file in sorted(prefix.glob(glob))):
        if found := re.search(source.pattern, _text_of(file, source.member)):
            return found.groups()
    return ()


def _text_of(file: Path, member: str) -> str:
    if file.suffix not in (".whl", ".jar"):
        with suppress(OSError):
            return file.read_text(errors="replace")
        return ""
    import zipfile

    with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return archive.read(member).decode(errors="replace")
    return ""


def _of_cargo(index: Path) -> Iterator[str]:
    """Cargo names the folder of each index that it has used after its host."""
    for file in sorted(index.glob("*/config.json")):
        if downloads := re.search(rf'"dl":\s*"https://{_HOST}', _text_of(file, "")):
            yield from (file.parent.name.rpartition("-")[0], downloads[1])
