"""The folders against which hooks read the paths in a call."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from triode.pipeline.paths import with_home
from triode.pipeline.policy.permissions import Alias
from triode.pipeline.turn_config import TurnConfig


class Folders(Struct, frozen=True):
    """They are those of the machine that has the files, so a guard sees what the tool will."""

    cwd: Path
    root: Path
    home: Path
    real: Callable[[Path], Path]  # Resolves links.
    alias: Alias | None = None  # As in an image, where the model knows the workspace as /app.

    def locate(self, *names: str) -> Path:
        """The file that a call means by the last name, after it has changed to the others."""
        path, alias = self.cwd, self.alias
        for name in names:
            path = path / with_home(name, self.home)
        if (
            alias
            and normal(path).is_relative_to(alias.shown)
            and not path.is_relative_to(alias.real)
        ):
            return alias.real / normal(path).relative_to(alias.shown)
        return path


def folders_of(config: TurnConfig, real: Callable[[Path], Path]) -> Folders:
    """`real` resolves links on this machine, which says nothing of those on another."""
    if config.remote:
        alias = Alias(real=Path(config.remote.cwd), shown=config.shown_cwd)
        return Folders(alias.real, config.project, config.shown_home, normal, alias)
    home = config.settings.caller.user_home
    return Folders(config.cwd, config.project, home, real, config.permissions.alias)


def normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
