"""A coding agent for the terminal, and for Python programs: see docs/python-api.md."""

__all__ = [
    "Agent",
    "BatchResult",
    "Result",
    "Thread",
    "TriodeError",
    "Turn",
    "TurnFailed",
    "batch",
    "batch_async",
    "events",
    "open_agent",
    "run",
    "run_async",
]

# Every command imports this file, so it loads nothing else, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from triode.ui.api import (
        Agent,
        Result,
        Thread,
        TriodeError,
        Turn,
        TurnFailed,
        events,
        open_agent,
        run,
        run_async,
    )
    from triode.ui.cli.batch_api import BatchResult, batch, batch_async
    from triode.version import __version__ as __version__
else:

    def __getattr__(name):
        if name not in (*__all__, "__version__"):
            raise AttributeError(f"module 'triode' has no attribute {name!r}")
        from importlib import import_module

        module = "triode.ui.api" if name in __all__ else "triode.version"
        if name.lower().startswith("batch"):
            module = "triode.ui.cli.batch_api"
        return getattr(import_module(module), name)

    def __dir__():
        return sorted({*globals(), *__all__, "__version__"})
