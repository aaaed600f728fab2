"""Skills and custom prompts: what their files say, how they are offered and how they are named."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.prompt.context import layer_bytes
from triode.pipeline.protocol.items import SkillInput, UserMessage

_BLOCK = re.compile(r"\A\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:""", re.MULTILINE)
_COMMENT = re.compile(r"^#.*|\s#\s.*", re.MULTILINE)
_MAX_YAML_CHARS = 2**14


Scope = Literal["repo", "user", "admin"]

_TOOL_PREFIX = "skill__"
_HOW = f"Before a task that a skill fits, read it: call_tool with the name {_TOOL_PREFIX}NAME."
_SIGIL = re.compile(r"(?<![\w$@])([$@])(\w(?:[\w:.-]*\w)?)")
_COMMAND = re.compile(r"/(?:prompts:)?([\w:.-]+)(?:\s+(.*))?", re.DOTALL)
_PLACEHOLDER = re.compile(r"\$(\$|[1-9](?!\d)|ARGUMENTS\[\d+]|[A-Z][A-Z0-9_]*)")
# Without braces, a shorter name is too often a script's own variable.
_VARIABLE = re.compile(r"\$\{([\w.]+)(?::-[^{}]*)?\}|\$(CLAUDE_\w+)")
_INLINE_COMMAND = re.compile(r"(?<!\S)!`|^```!", re.MULTILINE)
# Those that triode reads, and those that only describe.
_FIELDS = {"name", "description", "argument-hint", "disable-model-invocation", "when-to-use"}
_FIELDS |= {"license", "version", "author", "homepage", "tags", "metadata", "compatibility"}
_RESTRICTING_FIELDS = ("hooks", "disallowed-tools", "disallowedtools")


class Skill(Struct, frozen=True, kw_only=True):
    """Instructions under a name, read from a SKILL.md file or from a custom prompt."""

    name: str
    description: str
    body: str
    path: Path
    scope: Scope
    plugin: str | None = None
    argument_hint: str = ""
    implicit: bool = True  # The model may choose it by itself.
    enabled: bool = True
    unused_fields: tuple[str, ...] = ()

    @property
    def tool_name(self) -> str:
        return _TOOL_PREFIX + self.name

    @property
    def warnings(self) -> list[str]:
        """What to tell the user when the skill is used."""
        unused = ", ".join(self.unused_fields)
        return [f"{self.path}: no effect in triode: {unused}."] if unused else []

    def instructions(self, has_files: bool) -> str:
        """`has_files` is false if the model's commands run on another machine."""
        where = f"in {self.path.parent}" if has_files else "not on the machine where you work"
        return f"Skill {self.name}. Its files are {where}.\n\n{self.body}"


def parse_skill(text: str, path: Path, scope: Scope, plugin: str | None) -> Skill:
    fields, body = split_front_matter(text)
    if guard := next((key for key in _RESTRICTING_FIELDS if fields.get(key)), None):
        raise TriodeError(f"{path} is not used, since triode cannot enforce its `{guard}`.")
    is_skill_file = path.name.lower() == "skill.md"
    name = _one_word(fields.get("name") or path.parent.name if is_skill_file else path.stem)
    inline = ["!`command`, which the model must run itself"] * bool(_INLINE_COMMAND.search(body))
    return Skill(
        name=f"{plugin}:{name}" if plugin else name,
        description=(fields.get("description") or _first_line(body))[:1024],
        body=body,
        path=path,
        scope=scope,
        plugin=plugin,
        argument_hint=fields.get("argument-hint", ""),
        implicit=not is_on(fields.get("disable-model-invocation"), False),
        unused_fields=(*sorted(fields.keys() - _FIELDS), *inline),
    )


def catalogue(skills: Sequence[Skill], max_bytes: int) -> str:
    """The list of skills for the prompt.

    To fit in `max_bytes`, it first shortens descriptions, then drops them, and then drops names.
    """
    if not skills:
        return ""
    for width in (300, 150, 80, 40):
        lines = (f"{skill.name}: {_shortened(skill.description, width)}" for skill in skills)
        if layer_bytes(text := "\n".join([_HOW, *lines])) <= max_bytes:
            return text
    text = f"{_HOW} find_tools finds all {len(skills)} by what they do."
    for place, skill in enumerate(skills):
        longer = f"{text}{',' if place else ' They include:'} {skill.name}"
        if layer_bytes(longer) > max_bytes:
            break
        text = longer
    return text


def words_after(sigils: str, text: str) -> list[str]:
    return [word for sigil, word in _SIGIL.findall(text) if sigil in sigils]


def skill_named(word: str, skills: Sequence[Skill]) -> Skill | None:
    """The nearest with that name. It needs no prefix unless another has the name."""
    word = word.casefold()
    whole = (skill for skill in skills if skill.name.casefold() == word)
    short = (skill for skill in skills if skill.name.casefold().endswith(f":{word}"))
    return next(whole, None) or next(short, None)


def skills_in(text: str, skills: Sequence[Skill]) -> Iterator[Skill]:
    for word in dict.fromkeys(words_after("$", text)):
        # $PATH is the shell's, even where a skill is called path.
        skill = skill_named(word, skills)
        if skill and (not word.isupper() or skill.name.endswith(word)):
            yield skill


def skill_inputs(typed: UserMessage) -> list[SkillInput]:
    return [part for part in typed.content if isinstance(part, SkillInput)]


def split_command(text: str) -> tuple[str, str] | None:
    """The name and the arguments of `/name arguments`."""
    found = _COMMAND.fullmatch(text.strip())
    return (found[1], found[2] or "") if found else None


def fill_arguments(template: str, arguments: str) -> str:
    """A prompt with its arguments filled in.

    A placeholder with no value stays, since it may be a shell variable or a price.
    """
    try:
        words = shlex.split(arguments)
    except ValueError:  # An apostrophe, most likely.
        words = arguments.split()
    values = {name: value for name, is_pair, value in (w.partition("=") for w in words) if is_pair}
    values |= {str(place): word for place, word in enumerate(words, 1)}
    values |= {f"ARGUMENTS[{place}]": word for place, word in enumerate(words)}
    values |= {"ARGUMENTS": arguments, "$": "$"}
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


def fill_variables(text: str, variables: Mapping[str, str]) -> str:
    """Fills in only these variables, and leaves the others for a shell."""
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), text)


def split_front_matter(text: str) -> tuple[dict[str, str], str]:
    """A Markdown file's top-level YAML fields, each on one line, and the text after them.

    Keys are spelled like `argument-hint`. People seldom write valid YAML here, so each field is
    read alone, and a mistake in one does not lose the others.
    """
    text = re.sub(r"\r\n?", "\n", text)
    if not (block := _BLOCK.match(text)):
        return {}, text.strip()
    _, *parts = _KEY.split(block[1])
    pairs = zip(parts[::2], parts[1::2], strict=True)
    fields = {key.lower().replace("_", "-"): " ".join(_value(raw).split()) for key, raw in pairs}
    return fields, text[block.end() :].strip()


def is_on(value: object, default: bool) -> bool:
    if not isinstance(value, str) or not value:
        return default
    return value.lower() in ("true", "yes", "on")


def read_yaml(text: str) -> Any:
    """Every scalar stays text. None if it is not valid."""
    import yaml

    with suppress(yaml.YAMLError, ValueError, OverflowError, RecursionError):
        return yaml.load(text, yaml.BaseLoader) if len(text) <= _MAX_YAML_CHARS else None
    return None


def _value(raw: str) -> str:
    # Unquoted text stays away from YAML, which would choke on `: ` and cut it off at ` #12`.
    if raw.lstrip().startswith(("'", '"', "|", ">")):
        match read_yaml(f"field: {raw.lstrip()}"):
            case {"field": str(text)}:
                return valid_unicode(text)
    return _COMMENT.sub("", raw)


def _one_word(name: str) -> str:
    return "-".join(re.findall(r"\w+(?:\.\w+)*", name))[:64] or "unnamed"


def _first_line(body: str) -> str:
    """A heading only if there is nothing else."""
    lines = sorted(filter(str.strip, body.splitlines()), key=lambda line: line.startswith("#"))
    return lines[0].strip("# \t") if lines else ""


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[:width].rsplit(" ", 1)[0] + "…"
