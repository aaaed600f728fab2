"""Where tools keep the user's settings, and those settings without their credentials."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from triode.pipeline.secrets import is_random

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Kind = Literal[
    "pip",
    "uv",
    "npm",
    "yarn",
    "cargo",
    "go",
    "maven",
    "maven security",
    "gradle",
    "gradle script",
    "netrc",
    "git",
]

# Some tools do not start without a credential. The proxy replaces whichever one they send.
_PLACEHOLDER = "withheld-by-triode"
# A password may hold a slash that nobody escaped. A port and a scope's `@` are not a login.
_LOGIN_IN_URL = r'(?<=://)([^\s/"<>]*|[^\s/"<>:]*:(?!\d+/)[^\s"<>,]*)@'
_IN_OPTION = r"""(?i)((?:-D|[?&])[\w.-]*(?:password|token|secret|key|sig)=)[^\s&"'<]+"""
_SECRET_NAME = (
    r"(?i).*(passw|secret|token).*"
    r"|.*(pass(phrase)?|pwd|credentials?|authident|_auth|key|[._-]pat|otp)"
)
_QUOTED = r'"""[\s\S]*?"""|' + r"""'''[\s\S]*?'''|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_INDEX_VARIABLE = (
    r"(?i)(pip|uv|npm_config|yarn|corepack|cargo_registries|org_gradle_project)_|GOPROXY"
)
# The user's own proxy is out of the sandbox's reach, and uv would insist on a credential.
_OWN_PROXY = (
    r"(?im)^[ \t]*(systemProp\.)?(https?[-_.]?)?proxy(Host|Port|User|Password)?[ \t]*[=:].*\n?"
)
_IN_GIT_CONFIG = (
    r"""(?im)(?:(?<=http://)|(?<=https://))[^\s/"]*@"""
    r"|^[^\[\n]*(token|pass(word)?|secret|api.?key|extraheader)[ \t]*=(\\\r?\n|.)*\n?"
)
_INSISTS = r"""(?<=authenticate)(\s*=\s*["'])always"""
_GRADLE_SCRIPTS = ("init.gradle", "init.gradle.kts", "init.d")


class SettingsFile(NamedTuple):
    """A file that one of the user's tools would read, or a folder of such."""

    kind: Kind
    path: Path
    variable: str = ""  # It can send the tool to a copy of the file.


def settings_files(home: Path, env: Mapping[str, str]) -> list[SettingsFile]:
    """For each tool, a later file overrides an earlier one."""

    def place(usual: str, *variables: str) -> Path:
        return home / next(filter(None, map(env.get, variables)), usual)

    config = place(".config", "XDG_CONFIG_HOME")
    cargo, gradle = place(".cargo", "CARGO_HOME"), place(".gradle", "GRADLE_USER_HOME")
    own_pip = [home / ".pip/pip.conf", config / "pip/pip.conf"]
    own_pip.append(home / "Library/Application Support/pip/pip.conf")
    pip = [Path("/etc/pip.conf"), *own_pip]
    if named := env.get("PIP_CONFIG_FILE"):
        pip[1:] = [home / named]
    if named := env.get("UV_CONFIG_FILE"):
        uv = [SettingsFile("uv", home / named, "UV_CONFIG_FILE")]
    else:  # That variable would turn a project's own settings off.
        folders = (Path("/etc"), config)
        uv = [SettingsFile("uv", folder / "uv/uv.toml", "XDG_CONFIG_DIRS") for folder in folders]
    npmrc = place(".npmrc", "npm_config_userconfig", "NPM_CONFIG_USERCONFIG")
    in_cargo = ("config", "config.toml", "credentials", "credentials.toml")
    return [
        *(SettingsFile("pip", path, "PIP_CONFIG_FILE") for path in pip),
        *uv,
        SettingsFile(
            "npm", place("/etc/npmrc", "npm_config_globalconfig", "NPM_CONFIG_GLOBALCONFIG")
        ),
        SettingsFile("npm", config / "pnpm/rc", "npm_config_userconfig"),
        SettingsFile("npm", npmrc, "npm_config_userconfig"),
        *(SettingsFile("yarn", home / name) for name in (".yarnrc", ".yarnrc.yml")),
        *(SettingsFile("cargo", cargo / name) for name in in_cargo),
        SettingsFile("go", place(str(config / "go/env"), "GOENV"), "GOENV"),
        SettingsFile("maven", home / ".m2/settings.xml"),
        SettingsFile("maven security", home / ".m2/settings-security.xml"),
        SettingsFile("gradle", gradle / "gradle.properties"),
        *(SettingsFile("gradle script", gradle / n) for n in _GRADLE_SCRIPTS),
        SettingsFile("netrc", place(".netrc", "NETRC"), "NETRC"),
    ]


def variable_for(file: SettingsFile, copy: Path, env: Mapping[str, str]) -> dict[str, str]:
    """What sends the tool to the copy of its file."""
    if file.variable == "XDG_CONFIG_DIRS":
        return {file.variable: f"{copy.parents[1]}:{env.get(file.variable) or '/etc/xdg'}"}
    names = {file.variable} | ({file.variable.upper()} & env.keys())
    return dict.fromkeys(filter(None, names), str(copy))


def certificates_named_in(text: str) -> list[str]:
    """The files of the authorities that pip, npm or cargo is set to trust."""
    named = re.findall(r"(?m)^[ \t]*(?:cert|cafile|cainfo)[ \t]*[=:](.*)", text)
    return [path.strip().strip("\"'") for path in named]


@lru_cache(maxsize=32)
def holds_credential(kind: Kind, text: str) -> bool:
    return kind in ("maven", "maven security", "netrc") or _masked(kind, text) != text


def without_credentials(kind: Kind, text: str, *, keep_proxy: bool) -> str:
    """What commands are shown. Comments go too, since old credentials are often kept there."""
    if kind in ("netrc", "maven security"):
        return ""
    if kind == "maven":
        return _clean_maven(text, keep_proxy)
    if kind == "git":
        return re.sub(r"(?m)^[ \t]*[#;].*\n?", "", _masked(kind, text))
    comment = "//" if kind == "gradle script" else "[#;!]"
    text = re.sub(rf"(?m)^[ \t]*{comment}.*\n?", "", _masked(kind, text))
    if kind == "npm":  # A line that is no setting may be a token that was pasted there.
        text = re.sub(r"(?m)^(?![a-z]+(-[a-z]+)+$)[^=\n]+$\n?", "", text)
    text = re.sub(_INSISTS, r"\1auto", text)
    return text if keep_proxy else re.sub(_OWN_PROXY, "", text)


def variables_without_credentials(env: Mapping[str, str]) -> dict[str, str]:
    """The package managers' variables that held one. Withholding these would change the index."""
    cleaned = {}
    for name, value in env.items():
        if re.match(_INDEX_VARIABLE, name):
            is_required = name.startswith(("CARGO_", "ORG_GRADLE_")) and _is_secret(name, value)
            cleaned[name] = _PLACEHOLDER if is_required else _without_logins(value)
    return {name: value for name, value in cleaned.items() if value != env[name]}


def maven_tree(text: str) -> "Element | None":
    """The settings with no namespace in their tags, or None if they are not XML."""
    from xml.etree import ElementTree

    try:
        root = ElementTree.fromstring(text.encode(errors="surrogateescape"))
    except (ElementTree.ParseError, LookupError, ValueError):
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    root.attrib.clear()
    return root


def _is_secret(name: str, value: str) -> bool:
    if value.lower() in ("", "true", "false"):
        return False
    is_token = re.fullmatch(r"[\w+=-]{20,}", value) and is_random(value)
    return bool(is_token or re.fullmatch(_SECRET_NAME, name))


def _without_logins(text: str) -> str:
    return re.sub(_IN_OPTION, rf"\1{_PLACEHOLDER}", re.sub(_LOGIN_IN_URL, "", text))


def _masked(kind: Kind, text: str) -> str:
    if kind == "git":  # The user in an ssh:// address is no secret, and neither is a signing key.
        return re.sub(_IN_GIT_CONFIG, "", text)
    text = _without_logins(text)
    if kind == "yarn":  # YAML can hold a whole table on one line.
        text = re.sub(r"(?im)^.*npmAuth(Token|Ident).*\n?", "", text)

    def in_quotes(match: re.Match[str]) -> str:
        is_secret = _is_secret(match[1], match[3].strip("\"'"))
        return f'{match[1]}{match[2]}"{_PLACEHOLDER}"' if is_secret else match[0]

    def on_a_line(match: re.Match[str]) -> str:
        if not _is_secret(match[2].strip("\"'"), match[4].strip().strip("\"'")):
            return match[0]
        return f"{match[1]}{match[2]}{match[3]}{_PLACEHOLDER}\n" if kind == "gradle" else ""

    if kind in ("uv", "cargo", "gradle script"):
        text = re.sub(r"""(?i)(["'])(bearer|basic) [^"'\n]+\1""", f'"{_PLACEHOLDER}"', text)
        return re.sub(rf"""\b([\w-]+)(["']?[ \t]*[=( ][ \t]*)({_QUOTED})""", in_quotes, text)
    # npm's names hold colons. The others also take a colon or a space for `=`.
    name, between = (r"[^\s=]+", "=") if kind == "npm" else (r'"[^"\n]*"|[^\s=:]+', "[=: ]")
    line = rf"(?m)^([ \t#;]*)({name})([ \t]*{between}[ \t]*)((?:\\\r?\n|.)*)\n?"
    return re.sub(line, on_a_line, text)


def _clean_maven(text: str, keep_proxy: bool) -> str:
    from xml.etree import ElementTree

    if (root := maven_tree(text)) is None:
        return "The user's own file is not valid XML.\n"
    for proxies in [] if keep_proxy else root.findall("proxies"):
        root.remove(proxies)
    for element in root.iter():
        if _is_secret(element.tag, (element.text or "").strip()):
            element.text = _PLACEHOLDER
        element.text = element.text and _without_logins(element.text)
    for header in _header_values(root):
        header.text = _PLACEHOLDER
    return ElementTree.tostring(root, "unicode") + "\n"


def _header_values(root: "Element") -> Iterator["Element"]:
    return (
        value for server in root.iter("server") for value in server.iterfind(".//property/value")
    )
