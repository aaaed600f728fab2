"""Command rules: how they are read from `.rules` files, and what they decide about a script.

A rule gives a decision for every command that begins with certain words: `allow` runs it outside
the sandbox without asking, `prompt` asks the user, and `forbidden` refuses it. A script can hold
many commands and can hide them, so the two directions use different readings from `shell.py`, each
of which errs on the safe side:

    decision            reads the script with   holds when
    allow               plain_commands          every command is known exactly, and is allowed
    prompt, forbidden   every_command           any command that the script might run matches

The strictest match wins. If a restricting rule matches only for some value of an unknown part, as
`git push` does for `git $VERB`, the result is `prompt` even for a `forbidden` rule: the user can
tell what the text cannot. With no match there is no decision, and the approval policy applies.

Paths are treated with the same bias. A restriction on `git` covers `/any/path/git`. An `allow`
covers a full path only if the rule spells it out or `host_executable` lists it, since the model
could have written a program of that name.

Codex saves its approval of a script that is not plain as `["/bin/bash", "-lc", SCRIPT]`. Such a
rule is for that very script, whichever of the system's shells runs it.

A `.rules` file is Starlark. Most are only calls with literal arguments, which `literal_calls` reads
without an interpreter. Either way the result is a list of `RuleCall`, which `rules_from` checks and
turns into `Rules`.
"""

import shlex
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from triode.pipeline.config.keys import ConfigError, show
from triode.pipeline.config.settings import Requirements
from triode.pipeline.config.validation import is_known, unknown_key
from triode.pipeline.hosts import check_pattern
from triode.pipeline.policy.shell import every_command, plain_commands
from triode.pipeline.policy.shell_syntax import SOME_TEXT, SOME_WORDS, Argv, is_certain
from triode.pipeline.policy.wrappers import SHELLS, UNREAD_SHELLS, WRAPPERS, program_of

RuleDecision = Literal["allow", "prompt", "forbidden"]

_INTERPRETERS = {"python", "pypy", "py", "node", "nodejs", "ruby", "perl", "php", "lua", "Rscript"}
_INTERPRETERS |= {"osascript", "pwsh", "java", "npx", "uvx", "bunx"}
WITH_SUBCOMMANDS = {"git", "gh", "npm", "pnpm", "yarn", "bun", "deno", "uv", "pip", "poetry"}
WITH_SUBCOMMANDS |= {"cargo", "go", "docker", "podman", "kubectl"}
# Tools that do nearly anything until a subcommand or an operand is named.
_BROAD = {*WITH_SUBCOMMANDS, "ssh", "rm", "mv", "cp", "dd", "chmod", "curl", "wget"}
# Whatever prefix is saved, a further argument makes these run any program.
_OPEN_ENDED = {"eval", "source", ".", "trap", "su", "find", "sed", "awk", "triode", "codex"}
_SYSTEM_SHELLS = {
    f"{folder}{shell}"
    for folder in ("", "/bin/", "/usr/bin/", "/usr/local/bin/", "/opt/homebrew/bin/")
    for shell in ("sh", "bash", "zsh")
}

_Words = Annotated[tuple[str, ...], Meta(min_length=1)]


class PrefixRule(Struct, frozen=True):
    """A decision for the commands that begin with certain words."""

    # The alternatives for each leading word.
    pattern: tuple[tuple[str, ...], ...]
    decision: RuleDecision = "allow"
    justification: str | None = None

    def begins(self, command: Sequence[str]) -> bool:
        pairs = zip(command, self.pattern, strict=False)
        return len(command) >= len(self.pattern) and all(word in some for word, some in pairs)

    def may_begin(self, command: Argv) -> bool:
        """Whether it would match for some value of the command's unknown parts."""
        for word, alternatives in zip(command, self.pattern, strict=False):
            if SOME_WORDS in word:
                return True
            if not any(_could_be(word, each) for each in alternatives):
                return False
        return len(command) >= len(self.pattern)

    @property
    def scripts(self) -> tuple[str, ...]:
        """The whole scripts that it is for, if it names a shell and what that runs."""
        match self.pattern:
            case shells, flags, scripts if {*shells} & _SYSTEM_SHELLS and {*flags} & {"-c", "-lc"}:
                return tuple(script.strip(" \t\n") for script in scripts)
        return ()

    def as_match(self) -> "RuleMatch":
        return RuleMatch(tuple(some[0] for some in self.pattern), self.decision, self.justification)

    def __str__(self) -> str:
        return " ".join("|".join(alternatives) for alternatives in self.pattern)


class RuleMatch(Struct, frozen=True):
    prefix: Argv
    decision: RuleDecision
    justification: str | None


class RulesVerdict(Struct, frozen=True):
    # None where the rules leave the script to the approval policy.
    decision: RuleDecision | None = None
    justification: str | None = None
    matched: tuple[RuleMatch, ...] = ()


class Rules(Struct, frozen=True, kw_only=True):
    """The rules of one file, or of several joined."""

    prefixes: tuple[PrefixRule, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    denied_hosts: tuple[str, ...] = ()
    # Full paths that an `allow` rule for their base name covers too.
    executables: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def joined(cls, parts: Iterable["Rules"]) -> "Rules":
        columns = zip(*map(astuple, parts), strict=True)
        fields = zip(cls.__struct_fields__, columns, strict=False)
        return cls(**{name: tuple(chain(*column)) for name, column in fields})

    @property
    def allows_any(self) -> bool:
        return any(rule.decision == "allow" for rule in self.prefixes)

    def allowing(self, prefix: Sequence[str]) -> "Rules":
        rule = PrefixRule(tuple((word,) for word in prefix))
        return replace(self, prefixes=(*self.prefixes, rule)) if prefix else self

    def restrictions(self) -> "Rules":
        """These rules without any that widens."""
        strict = tuple(rule for rule in self.prefixes if rule.decision != "allow")
        return replace(self, prefixes=strict, allowed_hosts=(), executables=())

    def judge(self, script: str) -> RulesVerdict:
        """`allow` needs every command to be plain and allowed. Any one can forbid or prompt."""
        if not self.prefixes:
            return RulesVerdict()
        restricting = tuple(dict.fromkeys(self._restricting_matches(script)))
        whole = tuple(self._allowing_scripts(script))
        commands = () if whole else plain_commands(script) or ()
        allowing = [tuple(self._allowing_matches(command)) for command in commands]
        allowing += [whole] if whole else []
        matched = restricting + tuple(match for some in allowing for match in some)
        if restricting:
            worst = next((m for m in restricting if m.decision == "forbidden"), restricting[0])
            return RulesVerdict(worst.decision, worst.justification, matched)
        if allowing and all(allowing):
            return RulesVerdict("allow", matched[0].justification, matched)
        return RulesVerdict(matched=matched)

    def _allowing_matches(self, command: Argv) -> Iterator[RuleMatch]:
        known = _by_name(command) if command[0] in self.executables else command
        for rule in self.prefixes:
            if rule.decision == "allow" and (rule.begins(command) or rule.begins(known)):
                yield RuleMatch(known[: len(rule.pattern)], "allow", rule.justification)
        if script := _script_of(command):
            yield from self._allowing_scripts(script)

    def _allowing_scripts(self, script: str) -> Iterator[RuleMatch]:
        for rule in self.prefixes:
            if rule.decision == "allow" and script.strip(" \t\n") in rule.scripts:
                yield rule.as_match()

    def _restricting_matches(self, script: str) -> Iterator[RuleMatch]:
        if not (strict := self.restrictions().prefixes):
            return
        lines = f"\n{script.strip()}\n"
        yield from (r.as_match() for r in strict if any(f"\n{s}\n" in lines for s in r.scripts))
        for command in every_command(script):
            named, inner = _by_name(command), _script_of(command)
            for rule in strict:
                if rule.begins(command) or rule.begins(named):
                    yield RuleMatch(named[: len(rule.pattern)], rule.decision, rule.justification)
                elif inner in rule.scripts:
                    yield rule.as_match()
                elif rule.may_begin(named) or rule.may_begin(command):
                    doubt = f"Part of the command cannot be read in advance, and may be `{rule}`."
                    yield replace(rule.as_match(), decision="prompt", justification=doubt)


def propose_prefix(script: str, suggested: list[str] | None) -> list[str] | None:
    """A prefix that would allow this very script and is narrow enough to offer as a rule."""
    commands = plain_commands(script)
    if not commands:
        return None
    for prefix in (tuple(suggested or ()), commands[0]):
        if prefix and _is_narrow(prefix) and all(c[: len(prefix)] == prefix for c in commands):
            return list(prefix)
    return None


class RuleCall(Struct, frozen=True):
    """One call that a `.rules` file makes, such as `prefix_rule(...)`."""

    function: str
    positional: list[Any]
    named: dict[str, Any]
    line: int | None = None


class _Prefix(Struct, frozen=True):
    pattern: Annotated[tuple[str | _Words, ...], Meta(min_length=1)]
    decision: RuleDecision = "allow"
    match: tuple[str | _Words, ...] = ()
    not_match: tuple[str | _Words, ...] = ()
    justification: str | None = None

    def rules(self) -> Rules:
        pattern = tuple((word,) if isinstance(word, str) else word for word in self.pattern)
        rule = PrefixRule(pattern, self.decision, self.justification)
        for samples, expected in ((self.match, True), (self.not_match, False)):
            for sample in samples:
                words = shlex.split(sample) if isinstance(sample, str) else sample
                if rule.begins(words) != expected:
                    verb = "does not match" if expected else "matches"
                    raise ValueError(f"`{rule}` {verb} its sample {show(sample)}")
        return Rules(prefixes=(rule,))


class _Network(Struct, frozen=True):
    host: str
    protocol: str
    decision: Literal["allow", "prompt", "deny", "forbidden"]
    justification: str | None = None

    def rules(self) -> Rules:
        check_pattern(self.host)
        if self.decision == "allow":
            return Rules(allowed_hosts=(self.host,))
        return Rules() if self.decision == "prompt" else Rules(denied_hosts=(self.host,))


class _Executable(Struct, frozen=True):
    name: str
    paths: tuple[str, ...]

    def rules(self) -> Rules:
        for path in self.paths:
            if not (path.startswith("/") and path.endswith(f"/{self.name}")):
                raise ValueError(f"{show(path)} is not an absolute path to {show(self.name)}")
        return Rules(executables=self.paths)


FUNCTIONS: dict[str, type[_Prefix | _Network | _Executable]] = {
    "prefix_rule": _Prefix,
    "network_rule": _Network,
    "host_executable": _Executable,
}


def literal_calls(text: str) -> list[RuleCall] | None:
    """The calls of a file that is nothing but calls on literals, which needs no interpreter."""
    import ast

    def read(statement: ast.stmt) -> RuleCall:
        match statement:
            case ast.Expr(ast.Call(ast.Name(name), args, keywords)) if name in FUNCTIONS:
                named = {each.arg or "**": ast.literal_eval(each.value) for each in keywords}
                if len(named) == len(keywords):
                    return RuleCall(
                        name, list(map(ast.literal_eval, args)), named, statement.lineno
                    )
        raise ValueError

    try:
        with warnings.catch_warnings(action="ignore"):
            return list(map(read, ast.parse(text).body))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def rules_from(source: str, calls: Iterable[RuleCall]) -> Rules:
    """A faulty call is skipped with a warning if it could only allow. Any other raises."""

    def checked(call: RuleCall) -> Rules:
        try:
            return _rules_of(source, call)
        except ConfigError as error:
            if call.function != "host_executable" and call.named.get("decision") != "allow":
                raise
            return Rules(warnings=(f"Rule skipped: {error}",))

    return Rules.joined(map(checked, calls))


def required_rules(requirements: Requirements) -> Rules:
    prefixes = (
        PrefixRule(
            tuple((word.token,) if word.token else word.any_of for word in rule.pattern),
            rule.decision,
            rule.justification,
        )
        for rule in requirements.rules.prefix_rules
    )
    return Rules(prefixes=tuple(prefixes))


def allow_line(prefix: Sequence[str]) -> str:
    return f'prefix_rule(pattern=[{", ".join(map(show, prefix))}], decision="allow")'


def widening_lines(rules: Rules) -> tuple[str, ...]:
    """What the user approves when a project brings these rules."""
    allowed = (rule.pattern for rule in rules.prefixes if rule.decision == "allow")
    spelled = ([some[0] if len(some) == 1 else some for some in pattern] for pattern in allowed)
    return (
        *(f"run {show(pattern)} outside the sandbox" for pattern in spelled),
        *(f"reach {show(host)}" for host in rules.allowed_hosts),
        *(f"apply allow rules to {show(path)}" for path in rules.executables),
    )


def _is_narrow(prefix: Argv) -> bool:
    program, arguments = program_of(prefix), prefix[1:]
    program = program.rstrip("0123456789.") or program
    if program in SHELLS | UNREAD_SHELLS or program in WRAPPERS or program in _OPEN_ENDED:
        return False
    if program not in _INTERPRETERS and program not in _BROAD:
        return True
    if arguments[:1] in (("-m",), ("run",), ("exec",), ("x",), ("dlx",), ("eval",)):
        rest = arguments[1:]
        return bool(rest) and not rest[0].startswith("-") and _is_narrow(rest)
    return bool(arguments) and not arguments[0].startswith("-")


def _script_of(command: Argv) -> str | None:
    """The script of a command that only has a shell run it."""
    return next(iter(PrefixRule(tuple((word,) for word in command)).scripts), None)


def _by_name(command: Argv) -> Argv:
    return (program_of(command), *command[1:])


def _could_be(word: str, literal: str) -> bool:
    if is_certain(word):
        return word == literal
    start, *middle, end = word.split(SOME_TEXT)
    return literal.startswith(start) and literal.endswith(end) and all(m in literal for m in middle)


def _rules_of(source: str, call: RuleCall) -> Rules:
    kind = FUNCTIONS[call.function]
    place = f"{source}:{call.line}" if call.line else source
    place = f"{place}: {call.function}"
    positional = dict(zip(kind.__struct_fields__, call.positional, strict=False))
    arguments = positional | call.named
    if len(arguments) < len(call.positional) + len(call.named):
        raise ConfigError(f"{place}: an argument is given twice, or there are too many.")
    for name, value in arguments.items():
        if not is_known(kind, place, (name,), value):
            raise ConfigError(unknown_key(kind, place, (name,)))
    try:
        return msgspec.convert(arguments, kind).rules()
    except (msgspec.ValidationError, ValueError) as error:
        raise ConfigError(f"{place}: {error}.") from None
