"""Finds secrets in any text, by their format or by the name that they are assigned to."""

import re
import string
from binascii import a2b_base64
from collections.abc import Callable, Iterator
from typing import NamedTuple

from triode.pipeline.output import without_colours

Span = tuple[int, int]
KEY_BEGINS = "-----BEGIN"
LONGEST_SECRET = 2**13  # A private key of 8,192 bits fits.

# What manuals, tests and development set-ups use in place of a password.
_DUMMY_PASSWORDS = frozenset(
    {"admin", "administrator", "bar", "baz", "default", "demo", "dev", "development", "empty"}
    | {"foo", "guest", "key", "localhost", "mysql", "none", "null", "p", "pass", "passwd", "port"}
    | {"password", "postgres", "postgresql", "production", "pw", "pwd", "redis", "root", "secret"}
    | {"test", "testing", "tiger", "token", "user", "username", "x-oauth-basic", "true", "false"}
    | {"string", "value", "undefined", "nil", "required", "optional", "todo", "hidden", "redacted"}
)
# Patterns are kept as text, so that each is compiled only when some text needs it.
_TEMPLATE = (
    r"\$[{(]|^\$[A-Za-z_]+$|^\$[A-Z_\d]+$|\{\w*\}|\{\{|^[{<\[].*[}>\]]$|^%(\(\w+\))?s$|^%\w+%$|`"
    r"|^(?i:(.)\2*)$|xxxxx|XXXXX|(?i:example|change.?me|placeholder|^(your|my)[-_]?(\w+[-_])?"
    r"(pass|password|secret|token|key)([-_]here)?$)|\*\*\*|\.\.\.|\[redacted"
)


def is_real(value: str) -> bool:
    return bool(value) and value.lower() not in _DUMMY_PASSWORDS and not re.search(_TEMPLATE, value)


def is_random(value: str) -> bool:
    """Whether it has a long run of letters and digits that is not made of words."""
    runs = re.findall(r"[A-Za-z0-9]{8,}", value)
    changes = (len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]{2}", run)) for run in runs)
    return sum(changes) >= 2


def _is_key(value: str) -> bool:
    return is_random(value) and is_real(value)


def is_scrambled(value: str) -> bool:
    """Whether no person would use it as a name, as they do `argon2id` and `base64Encoded`."""
    if re.search(r"[!#$%^&*?]|@(?![\w-]+\.)", value) and not re.search(r"[\\(\[/]", value):
        kinds = (str.isdigit, str.isupper, str.islower)
        if all(any(map(kind, value)) for kind in kinds):
            return True
    runs = []
    for run in re.findall(r"[A-Za-z0-9]{8,}", value):
        pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", run)
        if 10 <= len(run) < 2.5 * len(pieces):
            return True
        if len(run) < 3 * len(pieces) or sum(map(str.isdigit, pieces)) > 1:
            runs.append(run)
    return is_random(" ".join(runs))


def is_generated(value: str) -> bool:
    """Whether it looks like a generated password, which may resemble a template by chance."""
    kinds = (str.isdigit, str.isupper, str.islower)
    is_reference = re.search(r"\$\{\w+\}|\$\(\w+ |^\$\w+$", value)
    return all(any(map(kind, value)) for kind in kinds) and not is_reference


def _is_path_token(segment: str) -> bool:
    """Whether a part of an address is generated, and not a name such as `maven2-Releases`."""
    if len(segment) < 12 or not re.fullmatch(r"[\w=~+%-]+(?:\.[\w=~+%-]{6,})*", segment):
        return False
    if re.fullmatch(r"(?i)[\da-f-]{16,}", segment):
        is_commit = re.fullmatch(r"[\da-f]{40}", segment)
        return not is_commit and bool(re.search(r"(?i)[a-f]", segment))
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", segment)
    mixes_cases = segment not in (segment.lower(), segment.upper())
    is_choppy = len(segment) < 3.4 * len(pieces) and re.search(r"[A-Za-z\d]{10}", segment)
    return is_scrambled(segment) or bool(mixes_cases and (is_choppy or is_random(segment)))


def _decoded(value: str) -> bytes:
    """The start of a value in base64."""
    start = value.rstrip("=")[:400]
    return a2b_base64(start[: len(start) // 4 * 4])


class _Format(NamedTuple):
    """The pattern runs only on text that holds a marker. Its group is the secret."""

    markers: tuple[str, ...]
    pattern: str
    accepts: Callable[[str], bool] = is_real


def _token(prefixes: str, rest: str, accepts: Callable[[str], bool] = is_real) -> _Format:
    markers = tuple(prefixes.split())
    # A key may follow an escape, such as `\n` in JSON or a terminal's colour.
    start = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=[\d\[][mK])|(?<=%3D))"
    pattern = f"{start}((?:{'|'.join(map(re.escape, markers))}){rest})"
    return _Format(markers, f"(?a){pattern}", accepts)


_QUERY_NAMES = "token|api_?key|key|secret|sig|signature|auth"
_FORMATS = (
    _token("sk-", r"[\w-]{20,400}", _is_key),  # OpenAI, Anthropic, OpenRouter and DeepSeek
    _token("sk_live_ sk_test_ rk_live_ rk_test_ whsec_", r"[A-Za-z0-9]{16,400}"),  # Stripe
    _token("ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", r"\w{30,400}"),
    _token("glpat- glrt- gldt-", r"[\w-]{20,400}"),  # GitLab
    _token("xoxb- xoxp- xoxa- xoxs- xoxr- xapp-", r"\d[A-Za-z0-9-]{10,400}"),  # Slack
    _token("AKIA ASIA", r"[A-Z0-9]{16}(?![A-Za-z0-9+/])"),  # AWS
    _token("AIza", r"[\w-]{35}(?![\w+/-])"),  # Google
    _token("GOCSPX- ya29.", r"[\w-]{24,2000}"),
    # Hugging Face, npm, Groq, xAI, DigitalOcean and Shopify
    _token("hf_ npm_ gsk_ xai- dop_v1_ shpat_", r"[A-Za-z0-9]{32,400}", _is_key),
    _token("pypi-AgE hvs. dckr_pat_ AGE-SECRET-KEY-1", r"[\w-]{24,1000}", _is_key),
    _token("SG.", r"[\w-]{22}\.[\w-]{43}"),  # SendGrid
    _token("eyJ", r"(?<!-eyJ)(?<!_eyJ)[\w-]{10,2000}+\.eyJ[\w-]{10,6000}+\.[\w-]{16,1400}"),  # JWT
    _Format(("hooks.slack.com/",), r"hooks\.slack\.com/services/\w+/\w+/(\w{20,400})"),
    _Format(("/api/webhooks/",), r"/api/webhooks/\d+/([\w-]{60,400})"),  # Discord
    _Format(("://",), r"""://[^\s/:@"'<>\[]{0,200}+:([^\s/"'<>\\]{1,2000})@(?=[\w\[$<{/])"""),
    _Format(("://",), r"://([\w-]{16,400})(?::|:x-oauth-basic)?@", _is_key),
    _Format(
        ("://",),
        rf"(?i)[?&](?:[\w-]{{0,30}}[_-])?(?:{_QUERY_NAMES})=([\w%+/=.~-]{{12,2000}})",
        _is_key,
    ),
    _Format(
        ("assword=", "ASSWORD=", "Pwd=", "pwd=", "PWD=", "AccountKey=", "AccessKey="),
        r"(?i)(?:[?&;]|=[\w.-]{1,100}+;? )(?:password|pwd|accountkey|sharedaccesskey)="
        r"""([^\s;&"'<>\\(),]{1,400}+)(?![(,)])""",
        lambda value: is_real(value) and not value.startswith(("/", "$", "%")),
    ),
    _Format(
        ("Bearer ", "bearer ", "Basic ", "basic ", ": token "),
        r"(?i)authorization\W{1,5}(?:bearer|basic|token) ([\w+/=.~-]{16,6000})",
        _is_key,
    ),
    _Format(
        ("ookie: ",),
        r"(?i)[:;] [\w.-]{0,40}(?:sess|sid|token|auth)[\w.-]{0,20}=([\w%+/=.:~-]{16,4000})",
        _is_key,
    ),
    _Format(  # An option of a command, or a line of .netrc
        ("assword ", "-token ", "-secret ", "-key "),
        r"""(?:password|--(?:[a-z]{1,12}-)?(?:token|secret)|--(?:api|access|secret)-key) ["']?"""
        r"""([^\s"'`<>(),;]{8,400}+)(?<![.:])(?!\()""",
        lambda value: is_real(value) and is_scrambled(value) and not value.startswith("/"),
    ),
    _Format(
        (" -u ", " --user "),
        r""" (?:-u|--user) ["']?[\w.@-]{1,100}+:([^\s"'`]{8,400})""",
        lambda value: is_real(value) and is_scrambled(value),
    ),
    _Format(  # The login of npm or Docker
        ("_auth=", "_auth = ", '"auth":', '"auth": '),
        r"""(?:_auth(?:=| = )"?|"auth": ?")([A-Za-z0-9+/]{8,6000}+={0,2})""",
        lambda value: bool(re.fullmatch(rb"[!-~]+:[!-~]+", _decoded(value))),
    ),
    _Format(  # A private key in base64, as Kubernetes keeps it
        ("LS0tLS1CRUdJTi",),
        r"(LS0tLS1CRUdJTi[A-Za-z0-9+/]{50,8000}+={0,2})",
        lambda value: b"PRIVATE KEY" in _decoded(value),
    ),
)
MARKERS = tuple(dict.fromkeys(marker for each in _FORMATS for marker in each.markers))
# Looking for one character is many times faster, and rules out most markers in most output.
_RARE_CHARACTERS = {marker: min(marker.strip(), key=str.islower) for marker in MARKERS}


def find_secrets(text: str) -> Iterator[Span]:
    """Where the text holds a secret of a known format. The spans may overlap."""
    if present := {m for m, rare in _RARE_CHARACTERS.items() if rare in text and m in text}:
        for markers, pattern, accepts in _FORMATS:
            if not present.isdisjoint(markers):
                yield from (f.span(1) for f in re.finditer(pattern, text) if accepts(f[1]))
    if "://" in text:
        for setting in re.finditer(_REGISTRY_SETTING, _in_lower_case(text)):
            yield from path_tokens(text, *setting.span(1))
    if any(mark in text for mark in "=:>,"):
        yield from _assigned_secrets(text)
    if "PRIVATE KEY" in text:
        yield from private_key_lines(text)


# Other addresses are full of harmless ids, so a token in a path counts only in a registry's.
_REGISTRY_SETTING = (
    r"(?:registry(?:server)?|index(?:[-_]url|es)?|find[-_]links|goproxy)"
    r"""["']?[ \t]{0,40}[=: ][ \t]{0,40}["'\[]{0,2}((?:(?:[a-z]+\+)?https?://\S{1,2000} ?){1,9})"""
)


def _in_lower_case(text: str) -> str:
    return text.replace("\u0130", "i").lower()  # That letter alone would become two.


def path_tokens(text: str, start: int, end: int) -> Iterator[Span]:
    address = re.compile(r"""https?\\?://[^\s/"'<>]+(/[^\s"'<>,|?#\\]*)""")
    for found in address.finditer(text, start, end):
        for segment in re.compile(r"[^/]+").finditer(text, *found.span(1)):
            if _is_path_token(segment[0]):
                yield segment.span()


# The patterns for assignments are in lower case. Each search starts with one of these words, which
# is many times faster than a pattern for the whole name.
_NAME_WORDS = ("pass", "secret", "token", "key", "pwd")
_ASSIGNS = (
    r"""[\w-]{0,24}(?:(?:\\?["'])?[ \t]{0,40}(?:=>|:=|[:=])[ \t]{0,40}"""
    # An XML element, two arguments of a call, and a name with its `value` in XML or YAML.
    r"""|>|["'], ?(?=["'])|["']?\s{1,40}value(?:=|: ))"""
)
# This quickly rules out most source code, where a value follows a space and has no digit.
_LIKELY = r"""(?:(?<==)|(?=[^\n\d]{0,60}\d|["']?[a-z]{12,200}(?![\w(.])))"""
_VALUE = r"""(?:"((?:[^"\\\n]|\\.){4,2000})"|'([^'\n]{4,2000})'|(?:\\?["'])?([^\s"'=]\S{3,2000}))"""
# Among other text, a value without quotes ends at any of these.
_VALUE_END = r"""["'`\\(){}\[\]<>,;\x1b]|&\w+=|$"""
# What may come before a variable's name in a line of a .env file: the prefix of grep, `cat -n` or
# a diff, and then the mark of a comment or of a list. Source code would be indented instead.
_LINE_START = (
    r"(?:\S*:|.*:\d+:|\S+-\d+-|\s*\d+\t|[+ -]|[<>] |\ufeff)?"
    r"(?:#+ ?|\s*- |\s*(?:export|ENV) +|declare -x )?"
)
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_"
_ATTRIBUTE_OR_TYPE = (
    r"^[\w$]+\??\.[a-z_]{3}|^[A-Za-z_]+\.[A-Za-z_.]+$"
    r"|(?:Key|Token|Secret|Password|Str|String|Bytes|Array)$"
)


def _assigned_secrets(text: str) -> Iterator[Span]:
    """The values after a secret's name, in .env files, YAML, JSON, INI, TOML and source code."""
    lower = _in_lower_case(text)
    for word in _NAME_WORDS:
        if word not in lower:  # Its pattern takes over a millisecond to compile.
            continue
        judged = 0
        for found in re.finditer(f"{word}(?={_ASSIGNS}{_LIKELY}{_VALUE})", lower):
            if found.start() < judged:
                continue
            start, end = found.span(found.lastindex or 0)
            value, is_quoted = text[start:end], found.lastindex != 3
            if not is_quoted:
                value = re.split(_VALUE_END, value, maxsplit=1)[0]
            if len(value) > 200:  # Judging it again for each name inside would be slow.
                judged = start + len(value)
            if secret := _assigned_secret(text, found.start(), (start, end), value, is_quoted):
                yield start, start + len(secret)


def _assigned_secret(text: str, word: int, span: Span, value: str, is_quoted: bool) -> str | None:
    """The secret, if any: `value`, or the whole `span` that it begins. The name includes `word`."""
    start, end = span
    whole, tail = text[start:end], text[word:start]
    is_variable = tail.isupper() and re.fullmatch(r"""\w+=["']?""", tail)
    if not (is_variable or (len(value) >= 8 and is_scrambled(value))):
        return None
    earlier = without_colours(text[max(0, word - 300) : word].rpartition("\n")[2])
    before = earlier.rstrip(_NAME_CHARACTERS if is_variable else f"{_NAME_CHARACTERS}-")
    name = earlier[len(before) :] + re.split(r"[^\w-]", tail)[0]
    is_certain = names_the_secret(name)
    if before.endswith(("?", "&")) or not (is_certain or (is_variable and name.endswith("KEY"))):
        return None
    after = text[end + is_quoted : end + 80].partition("\n")[0]
    is_env_line = (
        is_variable
        and re.fullmatch(_LINE_START, before)
        and re.match(r"\s*$|\s+#", after)
        and (is_quoted or not re.search(r"""^[\w.]*[(\[{].*[)\]}]$|[,;)]$|["'`\\]""", whole))
    )
    if is_env_line:
        value = whole
    elif whole[len(value) :].startswith(("(", "[", "{")):
        return None
    is_sample = re.search(r"(?i:example)|[{<`]|\.\.\.|\$\(|^\$\w+$", value)
    if not (is_real(value) or (is_generated(value) and not is_sample)):
        return None
    if not is_named_secret(name, value):
        return None
    is_code = not is_quoted and re.search(_ATTRIBUTE_OR_TYPE, value)
    if not is_variable:
        return None if is_code or value.count(" ") > 1 else value
    if len(value) >= 6 and is_scrambled(value):
        return value
    if re.search(r"^\$|\$[A-Z_]{2}", value) or (is_code and "." in value):
        return None
    has_digit = len(value) >= 8 and any(map(str.isdigit, value))
    if is_env_line:
        return value if has_digit or (is_certain and name not in ("PASS", "TOKEN")) else None
    is_argument = re.fullmatch(r"[\w.]+[,)]\S*|\w+[._][\w.]+", whole) and not is_quoted
    return value if has_digit and not is_argument and " " not in value else None


def unfinished_value(text: str) -> int:
    """How many characters at the end of an incomplete line may be the start of such a value."""
    pattern = rf"""(?i)(?:{"|".join(_NAME_WORDS)}){_ASSIGNS}("[^"\n]*|'[^'\n]*|\S+)\Z"""
    found = re.search(pattern, text[-2100:])
    return len(found[1]) if found else 0


def private_key_lines(text: str) -> Iterator[Span]:
    """Each line is a secret by itself, so that line numbers and the marks of a diff stay."""
    pieces = re.finditer(
        r"(?P<edge>-----(?:BEGIN|END) [A-Z\d ]{1,40}-----)"
        r"|(?P<line>(?<!\\)[A-Za-z0-9/][A-Za-z0-9+/]{58,}={0,2})",
        text,
    )
    lines: list[Span] = []
    begun, position = False, 0
    for piece in pieces:
        # Between two lines there may be a file's name, or the headers of a key.
        adjacent = piece.start() - position <= 300
        if piece["line"] and adjacent:
            lines.append(piece.span())
        else:
            private = "PRIVATE KEY" in (piece["edge"] or "")
            opens = piece[0].startswith(KEY_BEGINS)
            closes = private and adjacent and not opens
            if lines and closes:
                last = r"""(?<!\\)([A-Za-z0-9/][A-Za-z0-9+/=]+)(?=\\[rn]|["',+ ]*(?:\r?\n|\Z))"""
                found = re.compile(last).search(text, position, piece.start())
                lines += [found.span()] if found else []
            if begun or closes:
                yield from lines
            begun, lines = private and opens, [piece.span()] if piece["line"] else []
        position = piece.end()
    if begun:
        yield from lines


_SECRET_WORD = (
    r"(?:SECRETS?|TOKEN|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(?<!MON)(?<!HOT)KEY"
    r"|(?<!BY)(?<!COM)PASS|(?<![A-Z])(?:PAT|PW|AUTH|DSN|JWT|COOKIE|AUTHORIZATION|WEBHOOK|SALT)"
    r"|_PWD|(?:API|ACCESS|AUTH|SECRET)_?(?:KEYS|TOKENS)|^OTEL_\w*HEADERS)(?![A-Z])"
)
# These names tell something about a secret, or mean another kind of key.
_ABOUT_A_SECRET = (
    r"(?<!WEBHOOK)_UR[LI]$|_(?:FILE|PATH|DIR|NAME|HOST|PORT|DOMAIN|ENDPOINT|TYPE|MODE|METHOD"
    r"|PROVIDER|BACKEND|HELPER|LENGTH|SIZE|LIMIT|COUNT|TTL|TIMEOUT|EXPIRY|ALGORITHM|PREFIX|REGION"
    r"|HASHERS?|STORAGE|DRIVER|MODEL|GUARD|BROKER|TABLE|HEADER|FIELD|CLASS|POLICY|REGEX|PATTERN"
    r"|STRATEGY|SCHEME|SCOPES?|ALGO|ENCODER|VALIDATORS?|ROUNDS|LIFETIME|EXPIRATION|EXPIRES_IN"
    r"|USER|USERNAME|ISSUER|AUDIENCE|SOCK|ENABLED)$|ASKPASS$|^GIT_CONFIG_KEY_\d+$"
    r"|(?:^|_)(?:SORT|PARTITION|PRIMARY|FOREIGN|HASH|RANGE|CACHE|ROUTING|OBJECT|PROJECT|ISSUE"
    r"|IDEMPOTENCY|PUBLIC|PUBLISHABLE)_?KEY$|^GPG_KEY$"
)
# The last word of a name says what the value is: `DB_PASSWORD`, but `PASSWORD_RESET_VIEW`.
_THE_SECRET = (
    r"(?:PASSWORD|PASSWD|PASSPHRASE|(?<!BY)(?<!COM)PASS|_PWD?|SECRET|TOKEN"
    r"|(?:API|APP|ACCESS|AUTH|SECRET|PRIVATE|MASTER|LICENSE|SIGNING|ENCRYPTION)_?KEY)"
    r"(?:_?\d+|_(?:BASE|VALUE|B64|BASE64|OLD|NEW|PROD|PRODUCTION|LIVE|STAGING|DEV|TEST|LOCAL))*$"
)
# These give no access, and the model may have to repeat them, as for the next page of a list.
_PUBLIC_TOKEN = (
    r"(?:PAGE|PAGINATION|NEXT|CONTINUATION|CURSOR|SYNC|RESUME|IDEMPOTENCY|PUBLIC_?KEY)_?TOKEN$"
)


def in_capitals(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).upper()


def names_the_secret(name: str) -> bool:
    name = in_capitals(name)
    return bool(re.search(_THE_SECRET, name)) and not re.search(_PUBLIC_TOKEN, name)


def is_named_secret(name: str, value: str) -> bool:
    name = in_capitals(name)
    if not re.search(_SECRET_WORD, name) or re.search(_ABOUT_A_SECRET, name):
        return False
    is_switch = value.lower() in ("", "0", "1", "true", "false", "yes", "no", "on", "off")
    is_path = re.fullmatch(r"(?:~|\.\.?)?/[\w.@-]+(?:/[\w.@-]+|\.\w+)+/?", value)
    return not is_switch and not (is_path and not is_random(value.rpartition("/")[2]))
