"""Runs commands in a sandbox, and leaves none of their processes behind. See `sandbox.py`."""

from triode.actors.sandbox.backends import Sandboxes, describe_backend, open_sandboxes
from triode.actors.sandbox.denials import Denial, explain_denial
from triode.actors.sandbox.process import Process
from triode.actors.sandbox.sandbox import Command, Sandbox, open_sandbox
from triode.actors.system.programs import default_shell, users_shell

__all__ = [
    "Command",
    "Denial",
    "Process",
    "Sandbox",
    "Sandboxes",
    "default_shell",
    "describe_backend",
    "explain_denial",
    "open_sandbox",
    "open_sandboxes",
    "users_shell",
]
