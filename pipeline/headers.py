"""The HTTP headers that a user's settings add to requests."""

import re
from collections.abc import Mapping

from triode.pipeline.errors import TriodeError

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def configured_headers(
    values: Mapping[str, str], variables: Mapping[str, str], env: Mapping[str, str]
) -> dict[str, str]:
    """The headers by lower-case name. One whose variable is not set is left out."""
    from_env = {name: env[variable] for name, variable in variables.items() if env.get(variable)}
    return {name.lower(): value.strip() for name, value in {**values, **from_env}.items()}


def is_header_value(text: str) -> bool:
    return text.isascii() and text.isprintable()


def checked_headers(headers: dict[str, str], receiver: str) -> dict[str, str]:
    """Raises for an invalid header, since the HTTP library's own error would show its value."""
    for name, value in headers.items():
        if not (_NAME.fullmatch(name) and is_header_value(value)):
            raise TriodeError(
                f"The header {name!r} for {receiver} holds a line break or another "
                "character that HTTP does not allow. Check its key and its headers."
            )
    return headers
