"""What a provider's error means: its kind, whether and when to retry, and the advice to give."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.schema import Provider
from triode.pipeline.models.built_in import BUILT_IN
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.sampling import Failed, FailureKind
from triode.pipeline.wire.payload import Json, decode_leniently, whole_characters

# A part of the request that the server objects to, and that triode can do without.
Objection = Literal[
    "reasoning",
    "encryption",
    "effort",
    "summary",
    "images",
    "size",
    "schema",
    "roles",
    "extensions",
]

_Name = TypeVar("_Name")
_MESSAGE_LIMIT = 2000
_RESUME = "resume the thread"


_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|prompt is too long"
    r"|maximum context length|greater than the context length|input token count.*exceeds"
    r"|exceeds? (the )?(available )?context (window|size|limit)|context size has been exceeded"
    r"|input is too long|maximum prompt length|input token count is \d+ but"
    r"|longer than the model's context|reduce the length of the messages|input tokens exceed"
    # One request is above the account's tokens a minute, so no wait would let it through.
    r"|request too large for"
)
# The request has too many bytes, which says nothing about the model's window.
_TOO_MANY_BYTES = r"request_too_large|payload size exceeds"
# A plan that has no quota at all for a model, as Gemini's free one for Pro.
_NO_QUOTA = r"quota exceeded for metric: \S+ limit: 0\b"
_NEEDS_RESPONSES = r"use /v1/responses"
_QUOTA = (
    r"insufficient_quota|credit.balance|spend_limit_exceeded|usage_not_included"
    r"|usage_limit_reached|billing_error|reached your [\w ]{0,20}api usage limits"
    rf"|spend_limit_reached|used all available credits|have any credits|{_NO_QUOTA}"
    r"|subscription_sharing_\w*usage_limit_exceeded"
)
# llama.cpp answers 500 to a request that its model's chat template cannot render.
_UNRENDERABLE = r"jinja|chat template|image input is not supported|parse tool call arguments"
# Words in a code or message that say more than the status does. The first match counts.
_DECISIVE_WORDS: dict[FailureKind, str] = {
    "quota": _QUOTA,
    "overflow": f"{_OVERFLOW}|{_TOO_MANY_BYTES}",
    "auth": r"api key not valid|pass a valid api key|incorrect api key provided",
    # Groq refuses a call that its model wrote badly. The next try may be well formed.
    "server": r"tool_use_failed",
    "request": _UNRENDERABLE,
}
_STATUSES: dict[int | None, FailureKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "server",
    409: "server",
    413: "overflow",
    429: "rate",
}
_REFUSAL_CODES = r"invalid_prompt|_policy|content_filter"
# An error inside a stream has no status.
_CODES: dict[FailureKind, str] = {
    "rate": r"rate_limit|slow_down",
    "auth": r"authentication_error|permission_error|invalid_api_key"
    r"|user_not_eligible|invalid_user|chatpass_",
    "request": r"invalid_|not_found|unsupported_|not_supported|data_residency_mismatch"
    r"|image_(too_|parse_|file)|download_image",
}
_OBJECTIONS: dict[Objection, str] = {
    "encryption": r"encrypted content is not supported",
    "extensions": r"block_binding|eager_input_streaming|thinking-binding-controls",
    "roles": r"roles must alternate|role 'user' after role 'tool'|id.*length (of )?9\b",
    "summary": r"reasoning\.summary|reasoning summaries",
    "effort": r"reasoning[._ ]?effort",
    "reasoning": r"encrypted.content|different conversation|signature|of type 'reasoning'"
    r"|required 'reasoning' item|item with id .* not found|`(redacted_)?thinking`",
    "images": r"image(?!_generation)|multimodal|\bvision",
    "schema": r"response_format|json_schema|output_config\.format|text\.format|grammar",
}
_WINDOW = (
    r"(?:maximum (?:context|prompt) length is|context (?:size|length) \(|tokens > |supports up to"
    r"|tokens allowed \(?|context length of(?: only)?|configured limit of|model with"
    r"|\(tpm\): limit) ?(\d+)"
)


_DEFAULT_RETRIES = 8
_FIRST_DELAY = 0.25
# Rate limits are counted by the minute, so quick retries only use up the budget.
_FIRST_RATE_DELAY = 1.0
_LONGEST_BACKOFF = 30.0
# A server that asks for more than this is better reported than waited for.
LONGEST_WAIT = 600.0


# What the user is told when part of a request is left out. The other objections need no notice,
# since they change nothing that the user asked for.
OMISSION_NOTICES: dict[Objection, str] = {
    "images": "The images so far are left out from here on.",
    "size": "The request was too large, so the older images are left out from here on.",
    "effort": "The reasoning effort is left to the model from here on.",
}


class Fault(Struct, frozen=True):
    """Why one attempt failed, and whether another could succeed."""

    kind: FailureKind
    message: str
    transient: bool = False
    status: int | None = None
    code: str = ""
    # The seconds that the server asked us to wait.
    delay: float | None = None
    window: int | None = None
    objection: Objection | None = None


def dropped(message: str = "The connection closed before the response was complete.") -> Fault:
    return Fault("connection", message, transient=True)


def refused(reason: str = "") -> Fault:
    return Fault("refusal", f"The provider declined to answer. {reason}".strip())


def from_response(status: int, headers: Mapping[str, str], body: bytes, now: float) -> Fault:
    known_status = None if status == 200 else status
    try:
        fault = from_error(decode_leniently(body), known_status)
    except (ValueError, RecursionError):
        text = re.sub(r"<[^<>]*>", " ", body.decode(errors="replace"))
        fault = from_error(" ".join(text.split()), known_status)
    return with_headers(fault, headers, now)


def with_headers(fault: Fault, headers: Mapping[str, str], now: float) -> Fault:
    """Applies what the headers, named in lower case, say about trying again."""
    transient = {"true": True, "false": False}.get(
        headers.get("x-should-retry", ""), fault.transient
    )
    delay = _retry_after(headers, now)
    return replace(fault, transient=transient, delay=fault.delay if delay is None else delay)


def from_error(error: Any, status: int | None = None) -> Fault:
    """Reads an error body or event, in any provider's shape."""
    fields = whole_characters(_fields(error))
    if status is None and fields.get("code") in range(400, 600):
        status = fields["code"]
    message = _message(fields)[:_MESSAGE_LIMIT]
    code = str(fields.get("code") or "")
    codes = f"{code} {fields.get('type')} {_detailed_code(fields)}".lower()
    words = f"{codes} {fields.get('param')} {message}".lower()
    kind = _kind(status, codes, words)
    return Fault(
        kind,
        message,
        transient=kind in ("rate", "server"),
        status=status,
        code=code,
        delay=_delay_in(words),
        window=_window_in(words) if kind == "overflow" else None,
        objection=_objection(kind, words),
    )


class RetryPolicy(Struct, frozen=True):
    """How often to retry a provider, and its timeouts in seconds."""

    retries: int
    first_byte: float
    idle: float
    progress: float

    @classmethod
    def of(cls, provider: Provider) -> "RetryPolicy":
        given = (provider.request_max_retries, provider.stream_max_retries)
        idle = provider.stream_idle_timeout_ms
        return cls(
            retries=max((count for count in given if count is not None), default=_DEFAULT_RETRIES),
            first_byte=(provider.first_byte_timeout_ms or idle) / 1000,
            idle=idle / 1000,
            progress=(provider.stream_progress_timeout_ms or 2 * idle) / 1000,
        )

    def delay(self, fault: Fault, failures: int) -> float | None:
        """The least wait after so many failures in a row, or None to give up."""
        if not fault.transient or failures > self.retries:
            return None
        if fault.delay is not None:
            return fault.delay if fault.delay <= LONGEST_WAIT else None
        first = _FIRST_RATE_DELAY if fault.kind == "rate" else _FIRST_DELAY
        return min(first * 2.0 ** (failures - 1), _LONGEST_BACKOFF)


class Deadline:
    """When to give up on a response, and why."""

    def __init__(self, policy: RetryPolicy, now: float) -> None:
        self.at = now + policy.first_byte
        self._policy = policy
        self._progress = -1
        self._stalls_at = self.at

    def heard(self, now: float, progress: int) -> None:
        """Bytes have come. `progress` counts the events so far that were more than heartbeats."""
        policy = self._policy
        if progress > self._progress:
            self._progress, self._stalls_at = progress, now + policy.progress
        self.at = min(now + policy.idle, self._stalls_at)

    @property
    def cause(self) -> str:
        if self._progress < 0:
            return f"No response began for {self._policy.first_byte:g} s."
        if self.at == self._stalls_at:
            return f"The model made no progress for {self._policy.progress:g} s."
        return f"The stream was silent for {self._policy.idle:g} s."


def jittered(delay: float, chance: float) -> float:
    """Up to a quarter longer, so that sessions which failed together do not return together."""
    return delay + min(delay / 4, 5) * chance


def with_advice(fault: Fault, endpoint: Endpoint, attempts: int) -> Failed:
    """The final failure: the provider's message, and what the user can do about it."""
    status = f" (HTTP {fault.status})" if fault.status else ""
    tries = f", after {attempts} attempts" if fault.transient and attempts > 1 else ""
    said = f"{endpoint.provider.name}{status}{tries}: {fault.message}"
    said = said.rstrip()
    if advice := _advice(fault, endpoint):
        # Some clients show both on one line.
        stop = "" if said.endswith((".", "!", "?", "。")) else "."
        said = f"{said}{stop}\n{advice}"
    return Failed(fault.kind, said, fault.status, fault.window)


def without_thread(message: str, instead: str) -> str:
    """A failure's message for a caller that has no thread to resume, and goes on by `instead`."""
    said, line_break, advice = message.rpartition("\n")
    return said + line_break + advice.replace(_RESUME, instead) if said else message


def _fields(error: Any) -> Json:
    match error:
        case [first, *_] | {"error": dict(first)}:
            return _fields(first)
        case {"error": str(message)} | {"detail": message} if message:
            return {"message": message, **error}
        case dict():
            return error
    return {"message": error}


def _message(fields: Json) -> str:
    message = str(fields.get("message") or fields.get("code") or "No reason was given.")
    match fields:
        # OpenRouter's own message is generic. This is the one from the provider behind it.
        case {"metadata": {"raw": str(upstream)}}:
            return f"{message}: {upstream}"
    return message


def _kind(status: int | None, codes: str, words: str) -> FailureKind:
    if kind := _first_match(_DECISIVE_WORDS, words) or _STATUSES.get(status):
        return kind
    if re.search(_REFUSAL_CODES, codes):
        return "refusal"
    if status is None:
        return _first_match(_CODES, codes) or "server"
    return "server" if status >= 500 else "request"


def _detailed_code(fields: Json) -> str:
    match fields:
        case {"details": {"error_code": str(code)}}:  # Anthropic
            return code
    return ""


def _objection(kind: FailureKind, words: str) -> Objection | None:
    if kind == "overflow":
        return None if re.search(_OVERFLOW, words) else "size"
    # On Chat Completions such a model fails with its default effort too.
    if kind != "request" or re.search(_NEEDS_RESPONSES, words):
        return None
    return _first_match(_OBJECTIONS, words)


def _first_match(patterns: dict[_Name, str], text: str) -> _Name | None:
    return next((name for name, pattern in patterns.items() if re.search(pattern, text)), None)


def _window_in(words: str) -> int | None:
    found = re.search(_WINDOW, words)
    return int(found[1]) if found else None


def _delay_in(words: str) -> float | None:
    found = re.search(r"(?:try again|retry) (?:in|after) (?:(\d+)m)?(\d+(?:\.\d+)?) ?(ms|s)", words)
    if not found:
        return None
    return int(found[1] or 0) * 60 + float(found[2]) / (1000 if found[3] == "ms" else 1)


def _retry_after(headers: Mapping[str, str], now: float) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) / per_second
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - now) if date else None
    except (ValueError, OverflowError):
        return None


def _advice(fault: Fault, endpoint: Endpoint) -> str:
    login = f"`triode login {endpoint.provider_id}`"
    is_plan = endpoint.provider.issuer is not None
    match fault.kind:
        case "quota" if is_plan:
            return (
                "You have reached the limit of your ChatGPT plan, or the one set for triode. See "
                f"https://chatgpt.com/settings/usage. Once it has reset, {_RESUME}, or "
                "switch to a provider with a key."
            )
        case "auth" if is_plan and (fault.status == 401 or "invalid_user" in fault.code):
            return f"Sign in again with {login}."
        case "auth" if is_plan:
            return "Plus and Pro plans can be used in triode. With any other, use an API key."
        case "auth" if endpoint.key_source:
            return f"Check {endpoint.key_source}, and that it may use this model."
        case "auth":
            return f"No key was sent. Set the provider's env_key, or run {login}."
        case "quota" if re.search(_NO_QUOTA, fault.message.lower()):
            return (
                "Your plan has no quota for this model. Turn on billing, or choose another with "
                "-m, such as gemini-flash-latest."
            )
        case "quota":
            return f"Add credit or wait for the quota to renew, then {_RESUME}."
        case "rate" if fault.delay:
            return f"It asks for a wait of {fault.delay:.0f} s. After that, {_RESUME}."
        case "rate" | "server":
            return f"You can {_RESUME} later, or switch to another model."
        case "connection" if fault.transient:
            return f"Check the network and that the server is running, then {_RESUME}."
        case "request" if re.search(_NEEDS_RESPONSES, fault.message.lower()):
            return f'Set wire_api = "responses" in [model_providers.{endpoint.provider_id}].'
        case "request" if fault.status in (404, 405):
            return _advice_for_not_found(endpoint)
        case "request" if fault.status:
            return "Check the model's name and options. With --trace, triode keeps what it sent."
    return ""


def _advice_for_not_found(endpoint: Endpoint) -> str:
    """The address's path is not shown, since some gateways take a token in it."""
    advice = "Check the model's name (`triode models`), and the base_url and wire_api."
    path = urlsplit(endpoint.provider.base_url).path.rstrip("/")
    if route := re.search(r"/(chat/completions|responses|messages)$", path):
        return f"{advice} Remove {route[0]} from base_url, since triode adds it."
    if not path and endpoint.wire != "anthropic":
        return f"{advice} Most servers need a base_url that ends in /v1."
    if endpoint.provider.wire_api is None and endpoint.provider_id not in BUILT_IN:
        return f'{advice} If the server has only Chat Completions, set wire_api = "chat".'
    return advice
