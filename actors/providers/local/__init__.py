"""Models that need no key: on a server that the user runs, or on the embedded engine."""

from triode.actors.providers.local.engines import (
    LOCAL_PROVIDERS,
    LocalEngines,
    LocalModel,
    open_local_engines,
    wants_local,
)

__all__ = ["LOCAL_PROVIDERS", "LocalEngines", "LocalModel", "open_local_engines", "wants_local"]
