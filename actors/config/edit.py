"""Changes the user's config.toml, and leaves the rest of it as the user wrote it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from triode.actors.config.spelling import as_saved
from triode.actors.system.files import update_text
from triode.pipeline.config.keys import ConfigError, Key, leaves, nest
from triode.pipeline.config.layers import (
    check_destinations,
    combine,
    file_layer,
    make_layer,
    parse_toml,
)
from triode.pipeline.config.rewrite import rewrite
from triode.pipeline.config.settings import Caller


def write_values(
    caller: Caller,
    values: Mapping[Key, Any],
    folder: Path | None = None,
    version: str | None = None,
) -> None:
    """Saves all of `values`, or none if one is bad or the file would no longer load.

    `folder` has the config.toml to change, if that is not the user's own. With a `version`, the
    file must still have it.
    """
    file = as_saved(folder / "config.toml" if folder else caller.config_file)
    source, lenient = str(file), replace(caller, strict_config=False)
    # A bad value is not in the file, so its error must not name that.
    check_destinations("Nothing was saved", leaves(nest(values.items())))
    make_layer("Nothing was saved", leaves(nest(values.items())), file.parent, lenient)

    def change(before: str) -> str:
        if version not in (None, version_of(before)):
            raise ConfigError(f"{file} has changed since it was read, so nothing was saved.")
        after = rewrite(source, before, values)
        combine([file_layer(source, leaves(parse_toml(source, after)), file.parent, lenient)])
        return after

    update_text(file, change)


def version_of(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
