"""Reads the settings of the user's package managers, and shows them to commands in a safe form."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.home import git_config_files
from triode.actors.sandbox.permissions import denied
from triode.actors.sandbox.public_registries import public_hosts
from triode.actors.system.files import resolved
from triode.pipeline.config.schema import SandboxConfig
from triode.pipeline.paths import is_absolute, is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.registries import Registries, find_registries
from triode.pipeline.sandbox.tool_settings import (
    SettingsFile,
    certificates_named_in,
    holds_credential,
    settings_files,
    variable_for,
    variables_without_credentials,
    without_credentials,
)


def with_credentials_hidden(permissions: Permissions, env: Mapping[str, str]) -> Permissions:
    """Hides each file that holds one, wherever it is, and shows the certificates that they name."""
    files = list(_read_all(permissions, env))
    hidden = (real for file, text, real in files if holds_credential(file.kind, text))
    named = (path for _, text, _ in files for path in certificates_named_in(text))
    certificates = (resolved(path) for path in named if os.path.isfile(path))
    return replace(
        permissions,
        hidden=(*permissions.hidden, *hidden),
        toolchains=(*permissions.toolchains, *filter(permissions.is_private, certificates)),
    )


class ToolSettings:
    """What one session knows of the user's package managers."""

    def __init__(self, folder: SessionFolder) -> None:
        self.registries = Registries()
        self.redirects: dict[str, str] = {}  # The variables that send tools to the copies.
        self.cleaned_variables: dict[str, str] = {}
        self._folder = folder
        self._source: object = None

    def read(
        self, env: Mapping[str, str], permissions: Permissions, sandbox: SandboxConfig
    ) -> None:
        """`env` is the user's own, with its secrets. A file that is denied by name is left out."""
        home = permissions.user_home
        outside = (path for path in sandbox.deny_read if is_absolute(path) or path[:1] == "~")
        barred = (*permissions.sealed, *denied(outside, home, home, home, sandbox.glob_skips))
        texts = [
            (file, text, real)
            for file, text, real in _read_all(permissions, env)
            if not any(is_within(real, path) for path in barred)
        ]
        if (source := (env, texts, permissions.open_network)) == self._source:
            return
        self._source, self.redirects = source, {}
        for file, text, real in texts:
            if not permissions.can_read(real):
                shown = without_credentials(file.kind, text, keep_proxy=permissions.open_network)
                copy = self._folder.replace_hidden(
                    file.path, shown.encode(errors="surrogateescape")
                )
                self.redirects |= variable_for(file, copy, env)
        self.cleaned_variables = variables_without_credentials(env)

        def is_trusted(path: Path) -> bool:
            return not any(is_within(path, root) for root in permissions.write_roots)

        self.registries = find_registries(
            env,
            [(file.kind, text) for file, text, _ in texts],
            cache(partial(public_hosts, env=env, home=home, is_trusted=is_trusted)),
        )


def _read_all(
    permissions: Permissions, env: Mapping[str, str]
) -> Iterator[tuple[SettingsFile, str, Path]]:
    """Each file that exists and is not a project's, with its text and its resolved path."""
    home = permissions.user_home
    of_git = (SettingsFile("git", path) for path in git_config_files(home, permissions.git_configs))
    for file in (*settings_files(home, env), *of_git):
        if not os.access(file.path, os.F_OK):
            continue
        for path in filter(os.path.isfile, sorted(file.path.glob("*.gradle*")) or [file.path]):
            real = resolved(path)
            if not any(is_within(real, root) for root in permissions.write_roots):
                with suppress(OSError):  # The tool could not read it either.
                    text = real.read_text("utf-8-sig", "surrogateescape")
                    yield file._replace(path=path), text, real
