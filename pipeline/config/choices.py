"""Values that both settings and flags offer. They are apart so that flags load no schema."""

from typing import Literal

SandboxMode = Literal["read-only", "workspace-write", "danger-full-access"]
ApprovalPolicy = Literal["untrusted", "on-request", "on-failure", "never"]
LocalProvider = Literal["ollama", "lmstudio", "llamacpp", "embedded"]

# Where triode looks for servers on this machine, unless it is told of other places.
LOCAL_URLS = {
    "ollama": "http://localhost:11434/v1",
    "lmstudio": "http://localhost:1234/v1",
    "llamacpp": "http://localhost:8080/v1",
}
DEFAULT_COLLECTOR = "http://localhost:4318"
