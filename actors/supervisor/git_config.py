"""Finds the files that git would run, or read settings from, for a checkout.

Both triode and the listener ask, the listener while a command waits, so no git process is started.
A path is named whether or not it exists, and an include is followed whatever its condition.
"""

import os
import re
import shlex
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise

# What names a program in a git folder.
GIT_CONTROLS = ("config", "config.worktree", "commondir", "hooks")

_SYSTEM_CONFIGS = ("/etc/gitconfig", "/usr/local/etc/gitconfig", "/opt/homebrew/etc/gitconfig")
_HOOKS = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit commit-msg
    prepare-commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update
    proc-receive post-receive post-update reference-transaction push-to-checkout pre-auto-gc
    post-rewrite sendemail-validate fsmonitor-watchman post-index-change""".split()  # noqa: SIM905
# A hook with this text in it only runs the commands that these files list.
_HOOK_MANAGERS = {
    "pre-commit-config": [".pre-commit-config.yaml"],
    "lefthook": [
        f"{start}lefthook{local}{end}"
        for start in ("", ".", ".config/")
        for local in ("", "-local")
        for end in (".yml", ".yaml", ".toml", ".json", "")
        if end or start == "."  # Those without a suffix are its folders of scripts.
    ],
}
_MAX_BYTES, _MAX_FILES, _MAX_LINKS, _MAX_ENTRIES = 2**20, 100, 40, 500

# These patterns are compiled on first use, to keep start-up fast.
_ENTRY = (
    r'(?s)\[(?P<section>[\w-]++)(?:"(?:[^"\\\n]|\\.)*"|[^]["\n])*\]|[#;][^\n]*'
    r'|(?P<name>[\w-]+)[ \t]*(?:=(?P<value>(?:"(?:[^"\\\n]|\\.)*"|\\.|[^"\\\n#;])*))?'
)
_ESCAPED = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
_COMMAND_SETTING = (
    r"core\.(fsmonitor|pager|askpass|gitproxy)|filter\.(clean|smudge|process)|merge\.driver"
    r"|diff\.(external|textconv)|(difftool|mergetool|browser|man)\.path|credential\.helper"
    r"|gpg\.program|interactive\.difffilter|remote\.(upload|receive)pack|sendemail\.smtpserver"
    r"|submodule\.update|imap\.tunnel|instaweb\.httpd|(pager|alias)\..*|.*(command|cmd|editor|hook)"
)
_SCRIPT = r"\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php|lua|awk|sed|jq|jar)$"
_INTERPRETER = r"(.*/)?((ba|da|z)?sh|python[\d.]*|node|ruby|perl|php|source|\.)"
_TOP = r"\$\(git rev-parse --show-toplevel\)|\$\(pwd\)|\$\{?(PWD|GIT_WORK_TREE)\b\}?"


def user_configs(home: str, env: Mapping[str, str]) -> tuple[str, ...]:
    """The files whose settings hold in every repository."""
    named = (env.get(name, "") for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"))
    usual = (f"{home}/.gitconfig", f"{env.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git/config")
    return tuple(path for path in (*named, *usual, *_SYSTEM_CONFIGS) if os.path.isabs(path))


def git_folders_of(checkout: str) -> list[str]:
    """A checkout's git folder and, for a linked worktree, the one it shares."""
    if not os.access(entry := f"{checkout}/.git", os.F_OK):
        return []
    own = pointer_in(entry, "gitdir:") or route(entry)[-1]
    common = pointer_in(f"{own}/commondir") or own
    # A command that may commit can remove HEAD for a while, but cannot put a config back.
    return [
        folder
        for folder in dict.fromkeys([own, common])
        if os.path.isfile(f"{folder}/HEAD") or os.path.isfile(f"{folder}/config")
    ]


def pointer_in(file: str, prefix: str = "") -> str | None:
    """The path that a file such as `.git` or `commondir` names."""
    target = _read(file).partition("\n")[0].removeprefix(prefix).strip()
    return route(os.path.join(os.path.dirname(file), target))[-1] if target else None


def pointed_at(
    checkout: str, git_folders: Iterable[str], configs: Iterable[str], home: str
) -> set[str]:
    """The real paths, and the links that lead to them. `configs` are the `user_configs`."""
    found: list[str] = []
    files = [*configs]
    for folder in git_folders:
        files += (f"{folder}/config", f"{folder}/config.worktree")
        found += (*_hooks(f"{folder}/hooks", checkout), f"{folder}/commondir")
    for file in islice(files, _MAX_FILES):  # It grows, and includes can form a loop.
        found += route(file)
        for key, value in settings_in(file):
            if key in ("include.path", "includeif.path"):
                files.append(_located(value, os.path.dirname(file), home))
            else:
                found += _named_by(key, value, checkout, home)
    return {path for path in found if not _holds(path, checkout)}


def settings_in(file: str) -> tuple[tuple[str, str], ...]:
    """Each `section.name` that has a value, in lower case and without its subsection."""
    try:
        status = os.stat(file)
    except OSError:
        return ()
    return _parsed(file, (status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns))


def route(path: str) -> list[str]:
    """Each link on the way to an absolute path, and then the real path.

    Whoever can replace one of them decides which file the path means.
    """
    if sys.platform == "win32":
        from triode.actors.windows.files import route as route_on_windows

        return route_on_windows(path)
    links: list[str] = []
    real, rest = "", path.split("/")[::-1]
    while rest:
        if (name := rest.pop()) == "..":
            real = real.rpartition("/")[0]
        elif name not in ("", "."):
            above, real = real, f"{real}/{name}"
            if len(links) < _MAX_LINKS and os.path.islink(real):
                with suppress(OSError):
                    target = os.readlink(real)
                    links.append(real)
                    rest += target.split("/")[::-1]
                    real = "" if target.startswith("/") else above
    return [*links, real or "/"]


def linked_from(folder: str, levels: int = 2) -> Iterator[str]:
    """The routes of the links near the top of a folder. The cost is bounded, whatever it holds."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, _MAX_ENTRIES):
            if entry.is_symlink():
                yield from route(entry.path)
            elif levels > 1 and entry.is_dir():
                yield from linked_from(entry.path, levels - 1)


def _named_by(key: str, value: str, checkout: str, home: str) -> Iterator[str]:
    if key == "core.hookspath":
        yield from _hooks(folder := _located(value, checkout, home).rstrip("/"), checkout)
        if folder.endswith("/_"):  # husky's hooks run the scripts one level up.
            yield from _hooks(folder.removesuffix("/_"), checkout)
    elif key == "init.templatedir":
        folder = _located(value, checkout, home)
        yield from (*route(folder), *route(f"{folder}/config"))
        yield from _hooks(f"{folder}/hooks", checkout)
    elif key == "core.attributesfile":
        yield from route(_located(value, checkout, home))
    elif re.fullmatch(_COMMAND_SETTING, key):
        for word in _words(value):
            path = _located(word, checkout, home)
            if key.startswith("alias."):  # Its other words are mostly branches and data.
                is_named = word.startswith("./") or os.access(path, os.X_OK)
            else:
                is_named = "/" in word or ("." in word and os.path.isfile(path))
            if (is_named or re.search(_SCRIPT, word)) and not os.path.isdir(path):
                yield from route(path)


def _hooks(folder: str, checkout: str) -> Iterator[str]:
    yield from (way := route(folder))
    if _holds(way[-1], checkout):  # The rest of the checkout must stay writable.
        for name in _HOOKS:
            yield from route(f"{way[-1]}/{name}")
    else:
        yield from linked_from(way[-1])
    usual = "".join(_read(f"{folder}/{name}") for name in ("pre-commit", "commit-msg", "pre-push"))
    for sign, names in _HOOK_MANAGERS.items():
        for name in names if sign in usual else ():
            yield from route(f"{checkout}/{name}")


@lru_cache(maxsize=1024)
def _words(command: str) -> tuple[str, ...]:
    """The words of a shell command that could be files, also those of a command quoted in it."""
    command = re.sub(r"\$\{?HOME\b\}?", "~", re.sub(_TOP, ".", command.removeprefix("!")))
    words = _split(command)
    words += [inner for word in words if " " in word for inner in _split(word)]
    for before, word in pairwise([word for word in words if not word.startswith("-")]):
        if re.fullmatch(_INTERPRETER, before) and not re.search("[ /]", word):
            words.append(f"./{word}")
    if " " in command and (os.path.isabs(command) or command.startswith("./")):
        words.append(command)  # Some settings are a path, and are not given to a shell.
    for module in re.findall(r"python\S* -m ([\w.]+)", command):  # It looks in the checkout first.
        words += (module.replace(".", "/") + end for end in (".py", "/__main__.py"))
    return tuple(filter(None, (re.sub(r"^-[\w-]*=?", "", word) for word in words)))


def _split(command: str) -> list[str]:
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    try:
        return list(words)
    except ValueError:  # A quote is not closed.
        return command.split()


@lru_cache(maxsize=1024)
def _parsed(file: str, version: tuple[int, ...]) -> tuple[tuple[str, str], ...]:
    """`version` changes with the file, so that it is read again."""
    settings, section = [], ""
    for entry in re.finditer(_ENTRY, _read(file).replace("\r\n", "\n")):
        section = entry["section"] or section
        if value := re.sub(r'(?s)\\(.)|"', _unescaped, (entry["value"] or "").strip(" \t")):
            settings.append((f"{section}.{entry['name']}".lower(), value))
    return tuple(settings)


def _unescaped(match: re.Match[str]) -> str:
    return _ESCAPED.get(match[1], match[1] or "")


def _read(file: str) -> str:
    with suppress(OSError):
        if stat.S_ISREG(os.stat(file).st_mode):  # Opening a pipe could wait for ever.
            with open(file, "rb") as opened:
                return os.fsdecode(opened.read(_MAX_BYTES).partition(b"\0")[0])
    return ""


def _located(path: str, folder: str, home: str) -> str:
    if path.partition("/")[0] == "~":
        return home + path[1:]
    return os.path.join(folder, os.path.expanduser(path))


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
