"""Whether a configured server may start."""

from msgspec.structs import replace

from triode.actors.config.project import trust_entry
from triode.actors.config.scripts import server_scripts
from triode.actors.sandbox.programs import outside_environment
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp.route import Route, route_to


def admit(name: str, settings: Settings) -> Route:
    """Raises with the reason if it may not."""
    launch = replace(settings.launch, env=outside_environment(settings))
    route = route_to(name, settings.config.mcp_servers[name], replace(settings, launch=launch))
    if settings.trust != "trusted":  # Then no server is the project's.
        return route
    for script in server_scripts(settings).get(name, ()):
        if not script.is_approved(trust_entry(settings)):
            raise TriodeError(
                f"{script.file} is new or has changed. Approve it with `triode trust`"
            )
    return route
