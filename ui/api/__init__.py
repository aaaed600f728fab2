"""The Python API, which `import triode` exports."""

import logging

from triode.pipeline.errors import TriodeError
from triode.ui.api import events
from triode.ui.api.agent import Agent, open_agent, run, run_async
from triode.ui.api.result import Result, TurnFailed
from triode.ui.api.thread import Thread, Turn

__all__ = [
    "Agent",
    "Result",
    "Thread",
    "TriodeError",
    "Turn",
    "TurnFailed",
    "events",
    "open_agent",
    "run",
    "run_async",
]

# What is logged is also reported, so a program that sets up no logging is spared it.
logging.getLogger("triode").addHandler(logging.NullHandler())
