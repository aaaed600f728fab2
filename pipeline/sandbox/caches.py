"""Where package managers and compilers keep their caches, found as each tool finds its own.

Only the user's settings are read. A project's could be written by a command, and could then name
any private folder as a cache.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct

from triode.pipeline.paths import is_absolute, is_within, xdg_folder

# The folders of ~/.cache that commands see. The rest belong to browsers, editors and the like.
_TOOLS_IN_CACHE_HOME = (
    *("pip", "pip-tools", "pipenv", "pipx", "uv", "pypoetry", "pdm", "hatch", "virtualenv"),
    *("pre-commit", "black", "pylint", "pyright-python", "rattler", "conda", "matplotlib"),
    *("huggingface", "torch", "yarn", "pnpm", "node", "node-gyp", "deno", "typescript", "prisma"),
    *("ms-playwright", "puppeteer", "Cypress", "electron", "selenium", "go-build", "golangci-lint"),
    *("staticcheck", "ccache", "sccache", "bazel", "bazelisk", "zig", "vcpkg", "coursier", "mise"),
    *("composer", "gem", "cabal", "dune", "mix", "rebar3", "R", "nix", "helm", "fontconfig"),
)


class Cache(Struct, frozen=True):
    """One tool's cache."""

    name: str
    variable: str  # It moves the cache. With a dot in it, it is a Java property in MAVEN_OPTS.
    inner: str = ""  # Where the cache is in the folder that the variable names.
    only: tuple[str, ...] = ()  # If set, commands see no other entry.
    # The rest is for a cache that has to move, and so would lack what the user's has.
    settings: tuple[str, ...] = ()  # Files that the tool looks for in it.
    installs: tuple[str, ...] = ()  # Folders whose entries are whole programs or environments.
    downloads: tuple[str, ...] = ()  # Folders that an offline build needs,
    used_by: tuple[str, ...] = ()  # in a project that has one of these files.


CACHE_HOME = Cache(
    "cache",
    "XDG_CACHE_HOME",
    only=_TOOLS_IN_CACHE_HOME,
    installs=("ms-playwright", "Cypress", "pypoetry/virtualenvs", "huggingface/hub"),
)
CARGO = Cache(
    "cargo",
    "CARGO_HOME",
    settings=("config", "config.toml", "credentials.toml"),
    downloads=("registry/cache", "registry/index", "git/db"),
    used_by=("Cargo.toml",),
)
_GRADLE = Cache(
    "gradle",
    "GRADLE_USER_HOME",
    settings=("gradle.properties", "init.gradle", "init.gradle.kts", "init.d", "jdks"),
    downloads=("wrapper/dists", "caches/modules-2"),
    used_by=("gradlew", "build.gradle", "build.gradle.kts"),
)
MAVEN = Cache("maven", "maven.repo.local", downloads=("",), used_by=("pom.xml",))
_MAVEN_WRAPPER = Cache("mvnw", "MAVEN_USER_HOME", "wrapper", installs=("dists",))
_GO = Cache("go", "GOPATH", "pkg", downloads=("mod/cache/download",), used_by=("go.mod",))
_GO_MODULES = Cache("go-modules", "GOMODCACHE", downloads=("cache/download",), used_by=("go.mod",))
# These tools use a folder of ~/.cache, unless their variable is set.
_RARELY_SET = (
    *("YARN_CACHE_FOLDER", "COREPACK_HOME", "DENO_DIR", "POETRY_CACHE_DIR", "PDM_CACHE_DIR"),
    *("PRE_COMMIT_HOME", "CCACHE_DIR", "SCCACHE_DIR", "COMPOSER_CACHE_DIR", "COURSIER_CACHE"),
)
# On macOS these ignore XDG_CACHE_HOME, and use a folder of ~/Library/Caches.
_IN_LIBRARY = {
    "GOCACHE": "go-build",
    "GOLANGCI_LINT_CACHE": "golangci-lint",
    "STATICCHECK_CACHE": "staticcheck",
    "PIP_CACHE_DIR": "pip",
    "POETRY_CACHE_DIR": "pypoetry",
    "PDM_CACHE_DIR": "pdm",
    "YARN_CACHE_FOLDER": "Yarn",
    "npm_config_devdir": "node-gyp",
    "DENO_DIR": "deno",
    "CCACHE_DIR": "ccache",
    "SCCACHE_DIR": "Mozilla.sccache",
    "COMPOSER_CACHE_DIR": "composer",
    "COURSIER_CACHE": "Coursier/v1",
    "CLANG_MODULE_CACHE_PATH": "clang",  # Moving it keeps it from one session to the next.
}
_IN_APP_DATA = {
    "GOCACHE": "go-build",
    "PIP_CACHE_DIR": "pip/cache",
    "UV_CACHE_DIR": "uv/cache",
    "YARN_CACHE_FOLDER": "Yarn/Cache",
    "DENO_DIR": "deno",
}
_NATIVE_CACHES = {
    "darwin": ("Library/Caches", _IN_LIBRARY),
    "win32": ("AppData/Local", _IN_APP_DATA),
}


def find_caches(
    home: Path,
    env: Mapping[str, str],
    read: Callable[[Path], str],
    account_home: Path,
    platform: str = "linux",
) -> dict[Cache, Path]:
    """Each cache's folder, whether or not it exists. `read` gives a file's text, or none.

    `account_home` is the one in the password database, which Java prefers to $HOME.
    """
    config, is_mac = xdg_folder("CONFIG", home, env), platform == "darwin"
    native_config = home / "Library/Application Support" if is_mac else config
    native_data = home / "Library" if is_mac else xdg_folder("DATA", home, env)

    def expanded(value: str) -> Path | None:
        known = {**env, "user.home": str(java_home(env, account_home))}
        value = re.sub(r"\$\{(?:env\.)?([\w.]+)\}", lambda name: known.get(name[1], ""), value)
        path = home / value[2:] if value.startswith("~/") else Path(value)
        return path if is_absolute(value) or value.startswith("~/") else None

    def setting(key: str, *files: str | Path) -> str:
        """The value in the first of the files that sets it, which may be INI or TOML."""
        line = rf"""(?m)^[ \t]*{key}[ \t]*[=:][ \t]*["']?([^"'\r\n]*[^"'\s])"""
        found = (re.findall(line, read(Path(file))) for file in files if file)
        return next((values[-1] for values in found if values), "")

    def npm(key: str) -> str:
        variable = f"npm_config_{key.replace('-', '_')}"
        values = {name.lower(): value for name, value in env.items() if name[:4].lower() == "npm_"}
        npmrc = values.get("npm_config_userconfig") or home / ".npmrc"
        return values.get(variable) or setting(key, npmrc)

    def go(name: str) -> str:
        return env.get(name) or setting(name, env.get("GOENV") or native_config / "go/env")

    java = java_home(env, account_home)
    xml = re.sub(r"(?s)<!--.*?-->", "", read(java / ".m2/settings.xml"))
    in_xml = re.findall(r"<localRepository>\s*(.*?)\s*<", xml)
    pip_files = (env.get("PIP_CONFIG_FILE", ""), config / "pip/pip.conf", home / ".pip/pip.conf")
    uv_file = env.get("UV_CONFIG_FILE") or config / "uv/uv.toml"
    # For each cache: what the settings say if its variable is not set, and then its usual place.
    places: dict[Cache, tuple[str, Path | None]] = {
        CACHE_HOME: ("", home / ".cache"),
        CARGO: ("", home / ".cargo"),
        _GRADLE: ("", java / ".gradle"),
        MAVEN: (_property(MAVEN.variable, env) or "".join(in_xml[:1]), java / ".m2/repository"),
        _MAVEN_WRAPPER: ("", home / ".m2"),
        _GO: (go("GOPATH"), home / "go"),
        _GO_MODULES: (go("GOMODCACHE"), None),
        Cache("go-build", "GOCACHE"): (go("GOCACHE"), None),
        Cache("pip", "PIP_CACHE_DIR"): (setting("cache[-_]dir", *pip_files, "/etc/pip.conf"), None),
        Cache("uv", "UV_CACHE_DIR"): (setting("cache-dir", uv_file), None),
        Cache("npm", "npm_config_cache"): (npm("cache"), home / ".npm"),
        Cache("pnpm", "PNPM_HOME", "store"): ("", native_data / "pnpm"),
        Cache("pnpm-store", "npm_config_store_dir"): (npm("store-dir"), None),
        Cache("yarn", "YARN_GLOBAL_FOLDER"): ("", home / ".yarn/berry"),
        Cache("bun", "BUN_INSTALL_CACHE_DIR"): ("", home / ".bun/install/cache"),
        Cache("nuget", "NUGET_PACKAGES"): ("", home / ".nuget/packages"),
        **{Cache(name.lower(), name): ("", None) for name in _RARELY_SET if name in env},
    }
    native, names = _NATIVE_CACHES.get(platform, ("", {}))
    for variable, name in names.items():
        known = (cache for cache in places if cache.variable == variable)
        installs = ("virtualenvs",) if name == "pypoetry" else ()
        cache = next(known, Cache(variable.lower(), variable, installs=installs))
        places[cache] = places.get(cache, ("",))[0], home / native / name
    found = {}
    for cache, (configured, usual) in places.items():
        named = (env.get(cache.variable) or configured).partition(os.pathsep)[0]
        # A relative one is in the workspace, and a word such as `off` is no folder.
        if path := expanded(named) if named else usual:
            found[cache] = path / cache.inner
    return found


def java_home(env: Mapping[str, str], account_home: Path) -> Path:
    """Java's `user.home`."""
    return Path(_property("user.home", env) or account_home)


def visible_parts(cache: Cache, path: Path, home: Path) -> list[Path]:
    """What commands may read of it. A cache that holds the whole home opens nothing."""
    return [] if is_within(home, path) else [path / name for name in cache.only] or [path]


def _property(name: str, env: Mapping[str, str]) -> str:
    options = " ".join(env.get(each, "") for each in ("JAVA_TOOL_OPTIONS", "MAVEN_OPTS"))
    return "".join(re.findall(rf"-D{name}=(\S+)", options)[-1:])
