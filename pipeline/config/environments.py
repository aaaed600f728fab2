"""Where a thread's commands and edits run: on this machine, in an image, or over ssh."""

from urllib.parse import unquote

from msgspec.structs import replace

from triode.pipeline.config.keys import ConfigError, show
from triode.pipeline.config.schema import Config, Environment
from triode.pipeline.errors import TriodeError

LOCAL = "local"
SSH = "ssh://"


def environment_named(name: str, config: Config) -> Environment:
    """`name` is `local`, an entry of `environments`, or an address such as ssh://host/folder."""
    entry = config.environments.get(name, Environment())
    if name == LOCAL:
        return Environment()
    if name.startswith(SSH):
        at = environment_at(name)
        return replace(entry, ssh=at.ssh, cwd=entry.cwd or at.cwd)
    if not (entry.ssh or entry.image):
        known = ", ".join([LOCAL, *(n for n, e in config.environments.items() if e.ssh or e.image)])
        raise ConfigError(
            f"There is no environment {show(name)} (found: {known}). Give {SSH}HOST/FOLDER, or "
            "set ssh or image in a table [environments.NAME] of your config.toml."
        )
    return entry


def environment_at(address: str) -> Environment:
    """The machine and the folder of ssh://[user@]host[:port][/folder], where /~ is the home."""
    host, slash, folder = address.removeprefix(SSH).partition("/")
    if not (address.startswith(SSH) and host):
        raise ConfigError(f"{show(address)} is not an address of the form {SSH}HOST/FOLDER.")
    cwd = unquote(folder if folder.partition("/")[0] == "~" else slash + folder)
    try:
        # ssh takes a port only in an address of this form.
        return Environment(ssh=SSH + host if ":" in host else host, cwd=cwd or None)
    except ValueError as error:
        raise ConfigError(f"{show(address)}: {error}") from None


def chosen_environment(config: Config) -> Environment:
    return environment_named(config.environment, config)


def is_over_ssh(config: Config) -> bool:
    return config.environment != LOCAL and chosen_environment(config).ssh is not None


def only_local(what: str, name: str) -> TriodeError:
    return TriodeError(f"{what} cannot be used in {name}, whose files are on another machine.")


def refuse_ssh(what: str, config: Config) -> None:
    """For a command that works only on this machine, whatever the default environment is."""
    if is_over_ssh(config):
        refusal = only_local(what, config.environment)
        raise TriodeError(f"{refusal} To run it here, add `-c environment={LOCAL}`.")
