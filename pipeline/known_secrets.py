"""Collects the secret values in variables and files, so that they are found in any context."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from triode.pipeline.secrets import (
    Span,
    find_secrets,
    in_capitals,
    is_generated,
    is_named_secret,
    is_random,
    is_real,
    is_scrambled,
    names_the_secret,
    path_tokens,
    private_key_lines,
)

# A password among other settings, as in a connection string, a list of options or JSON.
_EMBEDDED = (
    r"(?i)(?:password|passwd|(?<![a-z])pwd|secret|token|(?:api|account|access)[_-]?key)"
    r"""(?:\s*=\s*|"\s*:\s*)(?:"([^"]+)"|'([^']+)'|\{([^}]+)\}|([^\s;&,"']+))"""
    r"|://[^/@:\s]{0,200}:(?!\d+/)([^\s]{1,400})@|^[\w.-]+:([^\s@]+)@(?:tcp|unix)\("
    r"|^jdbc:oracle:\w+:\w+/([^\s@]+)@|^(?:bearer|basic) (\S{16,})$"
)
# Under these names, even plain words may be a password.
_MAY_BE_WORDS = r"PASS|SECRET|CREDENTIAL|WEBHOOK|(?:KEYS?|TOKENS?|AUTH|SALT|PAT|PWD?)$"
_REGISTRY_VARIABLE = (
    r"(?i)(?:^|_)(?:registry(?:_url|_server)?|index(?:_url)?|find_links|goproxy|channels?)$"
    r"|^(?:npm_config|org_gradle_project|poetry_repositories|bundle_mirror)_|(?:pypi|mirror)_url$"
)


def _embedded(value: str) -> list[str]:
    found = [value[start:end] for start, end in find_secrets(value)]
    lower = value.lower()
    if any(
        mark in lower
        for mark in ("pass", "pwd", "secret", "token", "key", "@", "bearer ", "basic ")
    ):
        found += (match[match.lastindex or 0] for match in re.finditer(_EMBEDDED, value))
    return [secret for secret in found if secret.lower() not in ("true", "false")]


@lru_cache(maxsize=1024)  # Each new session asks about the same variables.
def looks_secret(name: str, value: str) -> bool:
    """Whether a variable or a setting holds a secret, however weak."""
    return is_named_secret(name, value) or bool(_embedded(value))


class KnownSecret(NamedTuple):
    """A secret value. One that could be an ordinary word counts only after its `lead`."""

    value: str
    lead: str = ""


def known_secret(value: str, *leads: str) -> Iterator[KnownSecret]:
    """The ways in which to look for a value that is certainly meant as a secret."""
    if "\n" in (value := value.strip()):
        lines = (line.strip() for line in value.split("\n") if "-----" not in line)
        yield from (KnownSecret(line) for line in lines if is_random(line))
    elif is_real(value) or is_generated(value):
        is_word = re.fullmatch(r"[A-Za-z_. -]+|\d+", value)
        if len(value) >= (12 if is_word else 6):
            yield KnownSecret(value)
        else:
            yield from (KnownSecret(value, lead) for lead in leads)


def secrets_seen(text: str, spans: Iterable[Span]) -> Iterator[KnownSecret]:
    """How to recognise the values that `find_secrets` found when they come in another form."""
    for value in dict.fromkeys(text[start:end] for start, end in spans):
        if len(value) >= 8 and is_scrambled(value):
            yield KnownSecret(value)
        elif len(value) >= 6:
            leads = ("assword: ", 'assword: "', 'assword": "', "ASSWORD: ", "assword = ")
            yield from (KnownSecret(value, lead) for lead in leads)


def assignments(name: str) -> tuple[str, ...]:
    return f"{name}=", f'{name}="', f"{name}='"


def _named_secret(name: str, value: str, leads: Iterable[str]) -> Iterator[KnownSecret]:
    """A value that source code could hold too is a secret only after its name, if at all."""
    if not is_named_secret(name, value):
        return
    is_label = re.fullmatch(r"(?i)[a-z_.-]*(?:secret|pass|token|key)[a-z_.-]*", value)
    is_long = re.search(r"[A-Za-z0-9]{24}", value) and not re.search(r"[A-Z][a-z]{4}", value)
    if is_scrambled(value) or is_long or (names_the_secret(name) and not is_label):
        yield from known_secret(value, *leads)
    elif is_real(value) and re.search(_MAY_BE_WORDS, in_capitals(name)):
        yield from (KnownSecret(value, lead) for lead in leads)


def _tokens_in_variable(name: str, value: str) -> Iterator[KnownSecret]:
    """The variable is still passed on, or its tool would turn to the public registry."""
    if "://" in value and re.search(_REGISTRY_VARIABLE, name):
        yield from (KnownSecret(value[a:b]) for a, b in path_tokens(value, 0, len(value)))


def secrets_in_variable(name: str, value: str) -> Iterator[KnownSecret]:
    embedded = _embedded(value)
    yield from _tokens_in_variable(name, value)
    for secret in embedded:
        before = value[: value.rfind(secret)]
        yield from known_secret(secret, *filter(None, [before[-12:]]))
    # Of an address with a password, the rest is worth seeing.
    if not (embedded and "://" in value):
        yield from _named_secret(name, value, assignments(name))


def secrets_in_variables(variables: Mapping[str, str]) -> Iterator[KnownSecret]:
    for name, value in variables.items():
        yield from secrets_in_variable(name, value)


# In Maven's XML, Gradle's scripts and .netrc. Comments and code have other words after "password".
_PASSWORD_ENTRIES = (
    r"<(password>)([^\s<]+)<",
    r"""\b(password[ \t]+["'])([^\s"']+)["']""",
    r"(?m)^[ \t]*(?:(?:machine|login|account)\s+\S+\s+|default\s+)+(password[ \t]+)(\S+)",
)


def secrets_in_tool_settings(text: str) -> Iterator[KnownSecret]:
    """For a package manager's file, in which any address may be that of a registry.

    A token in the path cannot be kept from commands as a password is: tools write the address into
    lock files, so a stand-in would spoil those.
    """
    yield from (KnownSecret(text[a:b]) for a, b in path_tokens(text, 0, len(text)))
    yield from secrets_seen(text, find_secrets(text))
    for pattern in _PASSWORD_ENTRIES:
        for lead, value in re.findall(pattern, text):
            if is_real(value):
                yield KnownSecret(value, "" if is_scrambled(value) else lead)


def is_key_file(name: str) -> bool:
    return name.endswith((".pem", ".key", ".p8", "_rsa", "_dsa", "_ecdsa", "_ed25519"))


def secrets_in_key_file(text: str) -> Iterator[KnownSecret]:
    """A search can print a line from the middle of a key, where nothing shows what it is."""
    return (KnownSecret(text[a:b]) for a, b in private_key_lines(text) if b - a >= 16)


def is_env_file(name: str) -> bool:
    """Whether a file holds variables. An example file is public, so it does not count."""
    name = name.lower()
    named = name.startswith((".env.", ".env-", ".env_")) or name.endswith(".env")
    if not (named or name in (".envrc", ".flaskenv", ".dev.vars")):
        return False
    return not any(word in name for word in ("example", "sample", "template", ".dist"))


def secrets_in_env_file(text: str) -> Iterator[KnownSecret]:
    """Values count as they are written, and also in lines that are commented out."""
    entries = re.findall(
        r"(?m)^[ \t#]*+(?:export[ \t]+)?(([\w.-]++)[ \t]*[=:][ \t]*)"
        r"""(?:"((?:\\.|[^"\\]){0,8192})"|'([^']{0,8192}+)'|([^\r\n]*))""",
        text.removeprefix("\ufeff"),
    )
    values = [
        (lead, name, double or single or re.split(r"(?:^|\s)#", bare)[0].strip())
        for lead, name, double, single, bare in entries
    ]
    ordinary = {value for _, name, value in values if not looks_secret(name, value)}
    for lead, name, value in values:
        leads = (lead, f'{lead}"', f"{lead}'")
        yield from _tokens_in_variable(name, value)
        if value not in ordinary:
            found = {*secrets_in_variable(name, value)}
            found |= {*secrets_in_variable(name, value.replace('\\"', '"').replace("\\n", "\n"))}
            # A password that is also the project's name, say, cannot be hidden everywhere.
            yield from (known for known in found if known.lead or known.value not in ordinary)
            yield from (known for known in _named_secret(name, value, leads) if known.lead)
        elif is_real(value) and any(_named_secret(name, value, leads)):
            yield from (KnownSecret(value, each) for each in leads)
        elif re.fullmatch(r"[\w+/=-]{20,}", value) and is_random(value):
            public = r"(?i)PUBLI|(?:^|_)(?:ID|SHA|COMMIT|HASH|VERSION|BUCKET|NAME|PATH|DIR|TAG)$"
            yield from [] if re.search(public, name) else [KnownSecret(value)]
