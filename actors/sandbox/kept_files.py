"""Keeps what the user was promised in /tmp, since a session's own /tmp is deleted with it.

The files do not go to the same names in the machine's /tmp, where other programs might trust them.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from triode.actors.sandbox.folder import KEPT, TMP, in_private_tmp
from triode.actors.system.files import resolved
from triode.actors.system.trees import files_under, make_folder
from triode.pipeline.policy.permissions import Permissions

# A name with spaces counts only between quotes.
_NAMED = r"""(?<=[`"'])/tmp/[^`"'\n\0]+(?=[`"'])|(?<![\w/.])/tmp/[^\s`"'*()<>\[\],;:\0]+"""


def keep_named(texts: Iterable[str], permissions: Permissions) -> Iterator[tuple[Path, Path]]:
    """Each file or folder of the session's /tmp that the texts name, and where it now lasts."""
    session = permissions.temp.parent
    names = (name.rstrip(".!?") for text in texts for name in re.findall(_NAMED, text))
    for path in dict.fromkeys(Path(os.path.normpath(name)) for name in names):
        if not (source := _own(path, permissions)):
            continue
        kept = session.parent / KEPT / session.name / path.relative_to(TMP)
        for file in files_under(source) if os.path.isdir(source) else [source]:
            with suppress(OSError):
                _keep(file, kept / file.relative_to(source))
        if os.path.exists(kept):
            yield path, kept


def _own(path: Path, permissions: Permissions) -> Path | None:
    """Where the session has the path, unless a link leads it out of the session's own files."""
    with suppress(OSError):
        if found := in_private_tmp(path, permissions):
            real = resolved(found)
            if any(map(real.is_relative_to, (permissions.temp.parent, TMP / path.parts[2]))):
                return real
    return None


def _keep(file: Path, kept: Path) -> None:
    if os.path.isfile(file) or os.path.islink(file):
        make_folder(kept.parent)
        kept.unlink(missing_ok=True)
        try:
            os.link(file, kept, follow_symlinks=False)  # It takes no room, however large the file.
        except OSError:
            shutil.copy2(file, kept, follow_symlinks=False)
