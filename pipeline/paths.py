"""The paths that the sandbox protects or hides, and quick tests of what contains a path."""

import os
import re
import sys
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

# The home's dot-files are hidden, and so are these folders, or wherever they lead.
APPLICATION_DATA = (
    *(".config", ".local", ".cache", "snap"),
    *("Library/Application Support", "Library/Containers", "Library/Group Containers"),
    *("Library/Cookies", "Library/Safari", "Library/Mail", "Library/Messages"),
    *("Library/Caches", "Library/HTTPStorages", "Library/WebKit", "Library/Accounts"),
)
# What is shown in spite of that: in the home, and in two of its XDG folders. The caches are shown
# too (sandbox/caches.py). Nothing here is a usual place for a credential.
TOOLCHAINS = {
    "": (
        *(".local/bin", ".local/lib", ".local/lib64", ".local/libexec", ".local/include"),
        *(".pyenv", ".python-version", ".local/pipx", ".virtualenvs", ".venv", ".venvs", ".rye"),
        *(".conda/envs", ".conda/pkgs", ".conda/environments.txt", ".mamba/pkgs", ".pixi"),
        *(".nvm", ".nvmrc", ".node-version", ".volta", ".fnm", ".nodenv", ".npm-global"),
        *(".bun/bin", ".bun/install", ".deno/bin", ".yarn/bin", ".yarn/releases", ".node-gyp"),
        *(".rustup", ".goenv", ".gvm", ".sdkman", ".jenv", ".jdks", ".m2/toolchains.xml"),
        *(".ivy2/cache", ".ivy2/local", ".sbt/boot", ".konan", ".dotnet/sdk", ".dotnet/tools"),
        *(".rbenv", ".rvm", ".rubies", ".ruby-version", ".gem/ruby", ".plenv", ".phpenv"),
        *(".ghcup", ".stack/programs", ".stack/snapshots", ".cabal/store", ".opam", ".elan"),
        *(".julia/packages", ".julia/artifacts", ".julia/juliaup", ".mix", ".hex/packages"),
        *(".asdf", ".tool-versions", ".nix-profile", ".guix-profile", ".linuxbrew", ".swiftly"),
        *(".pub-cache/hosted", ".conan2/p", ".platformio", ".espressif", ".terminfo", ".fonts"),
        *(".gitignore", ".gitattributes", ".editorconfig", ".prettierrc", ".prettierrc.json"),
        *(".clang-format", ".rustfmt.toml", ".pylintrc", ".flake8", ".mypy.ini", ".ripgreprc"),
        *(".eslintrc", ".eslintrc.json", ".browserslistrc", ".rubocop.yml", ".shellcheckrc"),
        *(".ignore", ".rgignore", ".fdignore", ".ruff.toml", ".isort.cfg", ".golangci.yml"),
        *(".mise.toml", ".java-version", ".sdkmanrc", ".go-version", ".babelrc", ".swift-version"),
        *(".agents/skills", ".claude/skills"),
        *(f"Library/Caches/{name}" for name in ("ms-playwright", "Cypress", "electron")),
        *(
            f"Library/Application Support/{name}"
            for name in ("fnm", "pipx", "hatch", "pdm/venv", "pypoetry/venv", "virtualenv")
        ),
    ),
    "CONFIG": (
        *("git/ignore", "git/attributes", "mise", "nvm", "ruff", "black", "mypy", "flake8"),
        *("rustfmt", "fontconfig", "matplotlib", "yarn/global", "composer/vendor"),
    ),
    "DATA": (
        *("uv/python", "uv/tools", "pipx", "pypoetry", "virtualenv", "virtualenvs", "pdm", "hatch"),
        *("mamba", "mise", "asdf", "fnm", "nvm", "pnpm", "gem/ruby", "coursier", "swiftly"),
        *("jupyter/kernels", "fonts", "man"),
    ),
    "STATE": ("mise", "fnm_multishells", "nix"),
}
# Settings that often name a mirror. Each is shown unless it may hold the mirror's password too.
MIRROR_SETTINGS = (
    *(".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".condarc", ".mambarc", ".gemrc", ".bundle/config"),
    *(".bazelrc", ".sbt/repositories", ".nuget/NuGet/NuGet.Config", ".config/pypoetry/config.toml"),
    *(".config/pdm/config.toml", ".config/composer/config.json", ".conan2/remotes.json"),
)
# What these name is shown as well, like each folder on PATH.
TOOLCHAIN_VARIABLES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "MAMBA_ROOT_PREFIX", "PYENV_ROOT", "PYTHONPATH", "PIPX_HOME"),
    *("WORKON_HOME", "UV_PYTHON_INSTALL_DIR", "UV_TOOL_DIR", "NVM_DIR", "VOLTA_HOME", "FNM_DIR"),
    *("NODE_PATH", "PLAYWRIGHT_BROWSERS_PATH", "RUSTUP_HOME", "GOROOT", "GOBIN", "JAVA_HOME"),
    *("SDKMAN_DIR", "CLASSPATH", "ANDROID_HOME", "DOTNET_ROOT", "GEM_HOME", "GEM_PATH", "PERL5LIB"),
    *("RBENV_ROOT", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "VCPKG_ROOT", "CUDA_HOME"),
    *("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CONSTRAINT", "RIPGREP_CONFIG_PATH", "BASH_ENV"),
)
_XDG_FOLDERS = {
    "CONFIG": ".config",
    "DATA": ".local/share",
    "STATE": ".local/state",
    "CACHE": ".cache",
}

# These stay hidden inside a folder that is shown or granted, and wherever a link puts them.
_CREDENTIALS_IN_HOME = (
    *(".ssh", ".gnupg", ".password-store", ".netrc", ".git-credentials", ".pgpass", ".my.cnf"),
    *(".aws", ".azure", ".kube", ".oci", ".s3cfg", ".boto", ".vault-token", ".databrickscfg"),
    *(".terraform.d/credentials.tfrc.json", ".docker/config.json", ".npmrc", ".pypirc"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".kaggle"),
    *(".m2/settings-security.xml", ".huggingface/token", ".local/share/keyrings"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".mozilla"),
    *(".claude/.credentials.json", ".gemini/oauth_creds.json", "Library/Keychains"),
    *(".triode", ".codex", ".gradle/gradle.properties", ".m2/settings.xml"),
)
if sys.platform == "win32":
    _IN_ROAMING = ("gcloud", "GitHub CLI", "rclone", "gnupg", "postgresql", "pypoetry/auth.toml")
    _CREDENTIALS_IN_HOME += ("_netrc", *(f"AppData/Roaming/{name}" for name in _IN_ROAMING))
_CREDENTIALS_IN_CONFIG = (
    *("gcloud", "gh", "glab-cli", "hub", "git/credentials", "containers/auth.json", "doctl"),
    *("rclone", "op", "sops", "pypoetry/auth.toml", "github-copilot", "google-chrome", "chromium"),
)
_CREDENTIAL_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_CONFIG_DIR"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "KUBECONFIG", "GNUPGHOME", "NETRC"),
    *("GH_CONFIG_DIR", "HF_TOKEN_PATH", "CODEX_HOME"),
)
_CREDENTIALS_IN_TOOL_HOMES = (
    ("CARGO_HOME", "credentials"),
    ("CARGO_HOME", "credentials.toml"),
    ("GRADLE_USER_HOME", "gradle.properties"),
)


if sys.platform == "win32":

    def slashed(path: str | Path) -> str:
        """The path with `/` between its names, as git, the write journal and the rules have it."""
        return os.fspath(path).replace("\\", "/")

    def is_absolute(path: str) -> bool:
        return Path(path).is_absolute()

else:
    slashed = str

    def is_absolute(path: str) -> bool:
        return path.startswith("/")


def with_home(name: str, user_home: Path) -> Path:
    """The path, with a first name of `~` as the home. On Windows a backslash may follow it."""
    first, _, rest = slashed(name).partition("/")
    return user_home / rest.lstrip("/") if first == "~" else Path(name)


def relative(path: str | Path, start: str | Path) -> str:
    """From `start`, with `/` between its names. A path on another drive stays as it is."""
    try:
        return slashed(os.path.relpath(path, start))
    except ValueError:
        return slashed(path)


def with_drive(path: str) -> str:
    """On Windows, Claude Code and Git Bash write `C:/src` as `/c/src`."""
    if sys.platform == "win32" and (found := re.match(r"/([a-zA-Z]):?(/|$)", path)):
        return f"{found[1].upper()}:/{path[found.end() :]}"
    return path


def program_name(path: str) -> str:
    """Its last name. On Windows, neither letter case nor an ending such as `.exe` counts."""
    if sys.platform != "win32":
        return path.rpartition("/")[2]
    name = os.path.basename(path).lower()
    return name[:-4] if name.endswith((".exe", ".com", ".cmd", ".bat", ".ps1")) else name


def is_powershell(shell: str) -> bool:
    """On Windows. Elsewhere it is run like any other unknown shell."""
    return sys.platform == "win32" and program_name(shell) in ("pwsh", "powershell")


def is_within(path: Path, folder: Path) -> bool:
    """`Path.is_relative_to` for absolute paths, at a tenth of its cost."""
    if sys.platform == "win32":  # Letter case does not count there.
        return path.is_relative_to(folder)
    return path.parts[: len(folder.parts)] == folder.parts


def folders_up_to(folder: Path, root: Path) -> list[Path]:
    """`folder`, then each above it as far as `root`. Only `folder`, if it is not in `root`."""
    below = len(folder.parts) - len(root.parts) if is_within(folder, root) else 0
    return [folder, *folder.parents[:below]]


def xdg_folder(kind: str, user_home: Path, env: Mapping[str, str]) -> Path:
    named = env.get(f"XDG_{kind}_HOME", "")
    return Path(named) if is_absolute(named) else user_home / _XDG_FOLDERS[kind]


def credential_paths(user_home: Path, env: Mapping[str, str]) -> list[Path]:
    """Where credentials would be, if the user had them all."""
    named = [path for name in _CREDENTIAL_VARIABLES for path in env.get(name, "").split(os.pathsep)]
    named += (f"{env[home]}/{name}" for home, name in _CREDENTIALS_IN_TOOL_HOMES if env.get(home))
    return [
        *_usual_stores(user_home, env.get("XDG_CONFIG_HOME")),
        *(Path(path) for path in named if is_absolute(path) and not path.startswith("/dev/")),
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
