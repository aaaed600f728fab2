"""Evaluates a Seatbelt profile, as others have measured macOS to do. It knows only triode's forms.

The rules that name an operation are tried first, from the last, and then those for its family. A
few operations are allowed in spite of `(deny default)` unless a rule says otherwise.
"""

import re
from pathlib import PurePosixPath

_TOKEN = re.compile(r'\s*(?:(#?"[^"]*")|([()])|([^\s()"]+))')
_ALLOWED_ANYWAY = ("process-info", "file-link", "system-fcntl")
_MAX_STRING_BYTES = 1024


class Profile:
    def __init__(self, arguments):
        """`arguments` are those of `sandbox-exec`, up to its `--`."""
        option, self.text, *defined, end = arguments
        assert (option, end) == ("-p", "--") and all(word.startswith("-D") for word in defined)
        self._parameters = dict(word[2:].split("=", 1) for word in defined)
        version, default, *rules = _parse(self.text)
        assert (version, default) == (["version", "1"], ["deny", "default"])
        self._rules = []
        for verdict, *rest in rules:
            operations = [each for each in rest if isinstance(each, str)]
            assert verdict in ("allow", "deny") and operations
            self._rules.append((verdict == "allow", operations, rest[len(operations) :]))

    def allows(self, operation, **facts):
        """It fails if the answer would depend on whether a name wins over its family."""
        matching = [
            (allowed, name)
            for allowed, names, filters in self._rules
            for name in names
            if name == operation or (name.endswith("*") and operation.startswith(name[:-1]))
            if not filters or any([self._matches(each, facts) for each in filters])  # noqa: C419
        ]
        if not matching:
            return operation.startswith(_ALLOWED_ANYWAY)
        by_name = [allowed for allowed, name in matching if name == operation]
        assert by_name[-1:] in ([], [matching[-1][0]]), f"a family cannot undo {operation} {facts}"
        return matching[-1][0]

    def can_read(self, path, **facts):
        return self._all_or_none(("file-read-data", "file-read-xattr"), path, facts)

    def can_write(self, path):
        kinds = ("data", "create", "unlink", "mode", "times", "xattr", "flags")
        return self._all_or_none((*(f"file-write-{kind}" for kind in kinds), "file-link"), path, {})

    def _all_or_none(self, operations, path, facts):
        [answer] = {self.allows(operation, path=path, **facts) for operation in operations}
        return answer

    def _matches(self, condition, facts):
        kind, *given = condition
        path = facts.get("path")
        if kind == "require-all":
            return all(self._matches(each, facts) for each in given)
        if kind in ("local", "remote"):
            return self._matches_address(given, facts.get(kind))
        values = [*map(self._value, given)]
        if kind == "prefix":
            return bool(path) and str(path).startswith(*values)
        if kind in ("literal", "subpath", "regex"):
            [value] = values
            if kind == "subpath":
                return bool(path) and PurePosixPath(path).is_relative_to(value)
            return bool(
                path and (re.search(value, str(path)) if kind == "regex" else str(path) == value)
            )
        fact = facts.get(kind.removesuffix("-prefix").replace("-", "_"))
        assert kind.removesuffix("-prefix") in _PLAIN_FILTERS, kind
        if kind.endswith("-prefix"):
            return bool(fact) and fact.startswith(tuple(values))
        return str(fact) in values

    def _matches_address(self, given, address):
        """`address` is a path, or a protocol, a host and a port."""
        protocol, *rest = given
        if protocol == "unix-socket":
            is_path = address and not isinstance(address, tuple)
            return bool(is_path) and self._matches(rest[0], {"path": address})
        assert protocol in ("ip", "tcp", "udp")
        host, port = self._value(rest[0]).split(":") if rest else ("*", "*")
        assert host in ("*", "localhost") and (port == "*" or port.isdecimal())
        if not isinstance(address, tuple) or protocol not in ("ip", address[0]):
            return False
        is_local = address[1] in ("127.0.0.1", "::1", "0.0.0.0", "::")
        return (host == "*" or is_local) and port in ("*", str(address[2]))

    def _value(self, word):
        if isinstance(word, list):
            assert word[0] == "param"
            return self._parameters[word[1].strip('"')]
        return word.removeprefix("#").strip('"')


_PLAIN_FILTERS = (
    *("target", "extension", "global-name", "local-name", "sysctl-name", "ipc-posix-name"),
    *("socket-domain", "socket-protocol", "fcntl-command", "iokit-registry-entry-class"),
)


def _parse(text):
    stack, end = [[]], 0
    for token in _TOKEN.finditer(text):
        assert token.start() == end and len(token[0].encode()) < _MAX_STRING_BYTES
        end = token.end()
        if token[2] == "(":
            stack.append([])
        else:
            value = stack.pop() if token[2] else token[1] or token[3]
            stack[-1].append(value)
    assert end == len(text) and len(stack) == 1
    return stack[0]
