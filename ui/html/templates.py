"""Jinja's environment, in which every value is escaped and its unseen characters spelled out."""

from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from triode.ui import humanize
from triode.ui.text import printable


def environment(package: str, folder: str = "") -> Environment:
    """For the templates in a package. They can call `humanize`."""
    made = Environment(
        loader=PackageLoader(package, folder),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    made.globals["humanize"] = humanize
    return made


def stylesheet() -> str:
    """The colours of both themes, and the rules for all that this package renders."""
    return files(__package__).joinpath("items.css").read_text("utf-8")


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value
