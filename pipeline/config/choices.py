"""Values that both settings and flags offer. They are apart so that flags load no schema."""

from typing import Literal

SandboxMode = Literal["read-only", "workspace-write", "danger-full-access"]
ApprovalPolicy = Literal["untrusted", "on-request", "on-failure", "never"]
LocalProvider = Literal["ollama", "lmstudio", "llamacpp", "embedded"]
