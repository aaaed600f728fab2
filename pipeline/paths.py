"""The paths that the sandbox protects or hides, and quick tests of what contains a path."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

# Whoever writes here can make triode, Codex or git run a program outside the sandbox.
PROTECTED_NAMES = (".git", ".triode", ".codex", ".agents")
# These can name a program that a shell, an editor or another agent runs on opening the folder.
TOOL_SETTINGS = (
    *(".envrc", ".envrc.local", "mise.toml", ".mise.toml", "mise.local.toml", ".mise.local.toml"),
    *(".vscode", ".idea", ".zed", ".helix", ".devcontainer", ".devcontainer.json", ".vim"),
    *(".exrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".dir-locals.el", ".dir-locals-2.el"),
    *(".mcp.json", ".claude", ".cursor", ".gemini", ".qwen", ".windsurf", ".kiro", ".amazonq"),
    *(".opencode", "opencode.json", "opencode.jsonc", ".continue", ".roo", ".factory", ".pi"),
    *(".aider.conf.yml", ".crush.json", "crush.json", ".clinerules/hooks", ".github/hooks"),
)
# What the model is meant to read in an agent's home.
SHOWN_IN_HOMES = ("skills", "plugins")

_CREDENTIALS_IN_HOME = (
    *(".ssh", ".gnupg", ".password-store", ".netrc", ".git-credentials", ".pgpass", ".my.cnf"),
    *(".aws", ".azure", ".kube", ".oci", ".s3cfg", ".boto", ".vault-token", ".databrickscfg"),
    *(".terraform.d/credentials.tfrc.json", ".docker/config.json", ".npmrc", ".pypirc"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".kaggle"),
    *(".m2/settings-security.xml", ".huggingface/token", ".local/share/keyrings"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".mozilla"),
    *(".claude/.credentials.json", ".gemini/oauth_creds.json", "Library/Keychains"),
    *(".triode", ".codex"),
)
_CREDENTIALS_IN_CONFIG = (
    *("gcloud", "gh", "glab-cli", "hub", "git/credentials", "containers/auth.json", "doctl"),
    *("rclone", "op", "sops", "pypoetry/auth.toml", "github-copilot", "google-chrome", "chromium"),
)
_CREDENTIAL_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_CONFIG_DIR"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "KUBECONFIG", "GNUPGHOME", "NETRC"),
    *("GH_CONFIG_DIR", "HF_TOKEN_PATH", "CODEX_HOME"),
)


def is_within(path: Path, folder: Path) -> bool:
    """`Path.is_relative_to` for absolute paths, at a tenth of its cost."""
    return path.parts[: len(folder.parts)] == folder.parts


def folders_up_to(folder: Path, root: Path) -> list[Path]:
    """`folder`, then each above it as far as `root`. Only `folder`, if it is not in `root`."""
    below = len(folder.parts) - len(root.parts) if is_within(folder, root) else 0
    return [folder, *folder.parents[:below]]


def credential_paths(user_home: Path, env: Mapping[str, str]) -> list[Path]:
    """Where credentials would be, if the user had them all."""
    named = [path for name in _CREDENTIAL_VARIABLES for path in env.get(name, "").split(":")]
    return [
        *_usual_stores(user_home, env.get("XDG_CONFIG_HOME")),
        *(Path(path) for path in named if path.startswith("/") and not path.startswith("/dev/")),
    ]


@lru_cache(maxsize=8)
def _usual_stores(user_home: Path, config_home: str | None) -> tuple[Path, ...]:
    """Made once, since a path is slow to build and remembers its hash and its text."""
    configs = {user_home / ".config", Path(config_home or user_home / ".config")}
    return (
        *(user_home / name for name in _CREDENTIALS_IN_HOME),
        *(folder / name for folder in sorted(configs) for name in _CREDENTIALS_IN_CONFIG),
        *map(Path, ("/etc/shadow", "/run/secrets")),
    )
