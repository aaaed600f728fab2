"""The variables of a login shell, read once: a profile can take half a second to run."""

import logging

from triode.actors.sandbox.programs import default_shell, outside_environment, run_briefly
from triode.pipeline.config.settings import Settings
from triode.pipeline.sandbox.environment import with_login

_OF_THAT_SHELL = ("PWD", "OLDPWD", "SHLVL", "_", "")

_log = logging.getLogger(__name__)


async def login_environment(settings: Settings) -> dict[str, str]:
    """If the profile fails, the variables that triode was started with have to do."""
    env, shell = settings.launch.env, default_shell(settings)
    # The profile runs outside the sandbox, so it must not find the workspace's programs.
    given = outside_environment(settings)
    argv = [shell, "-lc", r"printf '\0'; exec /usr/bin/env -0"]
    succeeded, output = await run_briefly(argv, "stdout", env=given)
    if not succeeded:
        _log.warning("The login profile of %s failed; going on without it", shell)
        return env
    entries = [entry.partition("=") for entry in output.split("\0")[1:]]
    login = {name: value for name, _, value in entries if name not in _OF_THAT_SHELL}
    return with_login(env, login | ({"PATH": ""} if login.get("PATH") == given["PATH"] else {}))
