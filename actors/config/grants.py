"""The rights that the user approved for good, by project. Commands cannot see their file."""

from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from triode.actors.system.files import read_text, update_text
from triode.actors.system.project_root import main_checkout, project_top
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.questions import Right

_ByProject = dict[str, tuple[Right, ...]]


class ProjectGrants:
    """One project's entry in that file. A linked worktree shares its repository's."""

    def __init__(self, settings: Settings) -> None:
        caller = settings.caller
        top = project_top(caller.cwd, settings)
        self.project = str(main_checkout(top) or top)
        self.is_ignored = caller.ignore_rules or caller.ignore_user_config
        self._file = caller.home / "grants.json"

    def read(self) -> tuple[Right, ...]:
        if self.is_ignored:
            return ()
        return _parse(self._file, read_text(self._file) or "").get(self.project, ())

    def change(self, edit: Callable[[tuple[Right, ...]], Iterable[Right]]) -> None:
        """Waits for the file's lock, since other processes change it too."""

        def changed(text: str) -> str:
            stored = _parse(self._file, text)
            stored[self.project] = tuple(dict.fromkeys(edit(stored.get(self.project, ()))))
            kept = {project: rights for project, rights in stored.items() if rights}
            return msgspec.json.format(msgspec.json.encode(kept)).decode() + "\n"

        update_text(self._file, changed)


def _parse(file: Path, text: str) -> _ByProject:
    try:
        return msgspec.json.decode(text.strip() or "{}", type=_ByProject)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TriodeError(f"{file} is not valid: {error}. Mend or delete it.") from None
