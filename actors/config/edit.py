"""Changes the user's config.toml, and leaves the rest of it as the user wrote it."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from triode.actors.config.spelling import as_saved
from triode.actors.system.files import update_text
from triode.pipeline.config.keys import Key, leaves
from triode.pipeline.config.layers import combine, make_layer, parse_toml
from triode.pipeline.config.rewrite import rewrite
from triode.pipeline.config.settings import Caller


def write_values(caller: Caller, values: Mapping[Key, Any]) -> None:
    """Save all of `values`, or none if the file would no longer load."""
    file = as_saved(caller.config_file)
    source, lenient = str(file), replace(caller, strict_config=False)

    def change(before: str) -> str:
        after = rewrite(source, before, values)
        combine([make_layer(source, leaves(parse_toml(source, after)), caller.home, lenient)])
        return after

    update_text(file, change)
