"""What triode knows about a model: its abilities, its prices, and the options sent to it."""

import re
from fnmatch import fnmatchcase
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from triode.pipeline.config.schema import ChatDialect, Effort, ModelOverrides, Price, Thinking, Wire
from triode.pipeline.sampling import Usage

EFFORTS: tuple[Effort, ...] = get_args(Effort)

_LOW_TO_HIGH: tuple[Effort, ...] = ("low", "medium", "high")
_LOW_TO_MAX: tuple[Effort, ...] = (*_LOW_TO_HIGH, "xhigh", "max")


# Each price holds for a request with more input tokens than its threshold. In rising order.
Tiers = tuple[tuple[int, Price], ...]


class ModelFacts(Struct, frozen=True, kw_only=True):
    """The defaults describe a model that triode has never heard of."""

    context_window: int = 128_000
    max_output_tokens: int | None = None
    images: bool = True
    # The reasoning efforts that it accepts. Empty if it does not reason.
    efforts: tuple[Effort, ...] = EFFORTS
    default_effort: Effort | None = None
    temperature: float | None = None
    # It does better with a short prompt and few tools.
    small: bool = False
    # It can write a patch as raw text, without JSON escapes.
    freeform_tools: bool = False
    # The server can hold its answer to a JSON schema.
    structured_output: bool = True
    # Whether it takes `model_verbosity`.
    verbosity: bool = True
    remote_compaction: bool = False
    # On Responses, tools and instructions travel as the first input items.
    lite: bool = False
    thinking: Thinking = "none"
    chat_dialect: ChatDialect = "standard"
    price: Price | None = None

    def effort_for(self, wanted: Effort | None) -> Effort | None:
        """The accepted effort nearest to the wanted one. A tie never switches reasoning off."""
        if not self.efforts:
            return None
        if wanted is None:
            return self.default_effort
        rank = EFFORTS.index
        return min(self.efforts, key=lambda e: (abs(rank(e) - rank(wanted)), e == "none"))


UNKNOWN = ModelFacts()


class Target(Struct, frozen=True, kw_only=True):
    """The model that a request is for, and the options that go with every request to it."""

    wire: Wire
    model: str
    # Whose ids, signatures and encrypted items the server can read.
    issuer: str
    thread_id: str
    facts: ModelFacts = UNKNOWN
    # The name by which the server knows the model, where that is not the user's name for it.
    served_as: str | None = None
    # The window that a local server has loaded the model with.
    loaded_window: int | None = None
    # The built-in provider whose own extensions and restrictions of the wire format apply.
    service: str | None = None
    # For a server that takes tools only in a namespace.
    namespace: str | None = None
    encrypted_reasoning: bool = True
    effort: Effort | None = None
    summary: str | None = None
    verbosity: str | None = None
    service_tier: str | None = None
    # For a gateway that caches only when it is asked to.
    cache_control: dict[str, str] | None = None
    web_search: str = "disabled"
    image_generation: bool = False


def facts_of(model: str, *layers: ModelOverrides | None) -> ModelFacts:
    """The table's facts, overridden by each layer in turn. A vendor's prefix is ignored."""
    name = re.sub(r"^.*/|^([a-z-]+\.)?(anthropic|openai|mistral|xai)\.", "", model.lower())
    facts = next((f for pattern, f in _BY_NAME.items() if fnmatchcase(name, pattern)), UNKNOWN)
    for layer in filter(None, layers):
        facts = replace(facts, **{k: v for k, v in asdict(layer).items() if v is not None})
    return facts


def models_in(listing: Any) -> dict[str, ModelOverrides]:
    """The facts in a server's list of models. Servers differ, and most give only names."""
    match listing:
        case {"data": list(entries)} | list(entries):
            named = (e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str))
            return {entry["id"].removeprefix("models/"): _facts(entry) for entry in named}
        case {"models": list(entries)}:  # A ChatGPT plan
            shown = (e for e in entries if isinstance(e, dict) and e.get("visibility") == "list")
            return {str(entry["slug"]): _facts(entry) for entry in shown if entry.get("slug")}
    return {}


def cost_of(usage: Usage, tiers: Tiers) -> float | None:
    """The cost in dollars, or None if the price is not known."""
    if not tiers:
        return None
    price = next((p for start, p in reversed(tiers) if usage.input > start), tiers[0][1])
    dollars_a_million = (
        max(0, usage.input - usage.cached - usage.cache_written) * price.input
        + usage.cached * _or(price.cached, price.input)
        + usage.cache_written * _or(price.cache_written, price.input)
        + usage.output * price.output
    )
    return dollars_a_million / 1e6


_GPT = ModelFacts(
    context_window=272_000,
    efforts=_LOW_TO_MAX,
    default_effort="medium",
    freeform_tools=True,
    remote_compaction=True,
    chat_dialect="openai",
)
_GPT_6 = replace(_GPT, default_effort="low")
_GPT_6_WIDE = replace(_GPT_6, context_window=500_000)
_NONE_TO_MAX: tuple[Effort, ...] = ("none", *_LOW_TO_MAX)
_PLAIN = ModelFacts(verbosity=False)
_GPT_CHAT = replace(_PLAIN, efforts=(), chat_dialect="openai")
_CLAUDE = replace(
    _PLAIN,
    context_window=1_000_000,
    # Thinking counts towards it. The models allow 128,000.
    max_output_tokens=64_000,
    efforts=_LOW_TO_MAX,
    thinking="adaptive",
)
_CLAUDE_4 = replace(
    _PLAIN,
    context_window=200_000,
    max_output_tokens=32_000,
    efforts=("none", *_LOW_TO_HIGH),
    thinking="budget",
)
_GEMINI = replace(_PLAIN, context_window=1_048_576, efforts=_LOW_TO_HIGH, chat_dialect="gemini")
_DEEPSEEK = replace(_PLAIN, images=False, structured_output=False, chat_dialect="deepseek")
_DEEPSEEK_4 = replace(_DEEPSEEK, context_window=1_000_000)
_GROK = replace(_PLAIN, context_window=500_000, efforts=_LOW_TO_HIGH)
_MISTRAL = replace(_PLAIN, efforts=("none", "high"), chat_dialect="mistral")

# The first pattern that matches counts.
_BY_NAME = {
    "gpt-6.[12]-sol*": _GPT_6_WIDE,
    "gpt-6.1-terra*": replace(_GPT_6_WIDE, efforts=_NONE_TO_MAX),
    "gpt-6*-astra*": _GPT_6,
    "gpt-6-sol*": replace(_GPT, efforts=_NONE_TO_MAX),
    "gpt-6-luna*": replace(_GPT, efforts=_NONE_TO_MAX),
    "gpt-6*": _GPT,
    "gpt-daybreak-red*": replace(_GPT, context_window=372_000),
    "gpt-daybreak*": _GPT_6,
    "gpt-5.6-sol*": replace(_GPT_6, efforts=_NONE_TO_MAX),
    "gpt-5.6*": replace(_GPT, efforts=_NONE_TO_MAX),
    "gpt-5*-chat*": _GPT_CHAT,
    "gpt-5.[2-5]-[cp]*": replace(_GPT, efforts=(*_LOW_TO_HIGH, "xhigh")),  # Codex and Pro.
    "gpt-5.[2-5]*": replace(_GPT, efforts=("none", *_LOW_TO_HIGH, "xhigh")),
    "gpt-5.1": replace(_GPT, efforts=("none", *_LOW_TO_HIGH), remote_compaction=False),
    "gpt-5*": replace(_GPT, efforts=_LOW_TO_HIGH, remote_compaction=False),
    "gpt-4.1*": replace(_GPT_CHAT, context_window=1_000_000),
    "gpt-4*": _GPT_CHAT,
    "gpt-oss*": replace(_PLAIN, context_window=131_072, images=False, efforts=_LOW_TO_HIGH),
    "claude-*-4[-.][7-9]*": _CLAUDE,
    "claude-*-4[-.]6*": replace(_CLAUDE, efforts=(*_LOW_TO_HIGH, "max")),
    "claude-*-4*": _CLAUDE_4,
    "claude-3*": replace(_CLAUDE_4, max_output_tokens=4096, efforts=(), thinking="none"),
    "claude-*": _CLAUDE,
    "gemini-*": _GEMINI,
    "deepseek-chat": _DEEPSEEK,
    "deepseek-reasoner": _DEEPSEEK,
    "deepseek-flash*": replace(_DEEPSEEK_4, images=True),
    "deepseek-v[4-9]*": _DEEPSEEK_4,
    "grok-4.20*": replace(_GROK, context_window=1_000_000, efforts=()),
    "grok-4.3*": replace(_GROK, context_window=1_000_000, efforts=("none", *_LOW_TO_HIGH)),
    "grok-4.7*": replace(_GROK, efforts=(*_LOW_TO_HIGH, "xhigh")),
    "grok-4.[5-9]*": _GROK,
    "mistral-large-latest": replace(_MISTRAL, context_window=1_048_576, efforts=_LOW_TO_HIGH),
    "mistral-small-latest": replace(_MISTRAL, context_window=262_144),
    "*[iev]stral*": _MISTRAL,  # Mistral, Codestral, Devstral and their like.
    "qwen3.8-27b": replace(_PLAIN, context_window=131_072, efforts=("none", *_LOW_TO_HIGH)),
}


def _facts(entry: dict[str, Any]) -> ModelOverrides:
    facts = ModelOverrides(context_window=_window(entry), images=_images(entry))
    match entry:
        case {"capabilities": {"thinking": {"types": kinds}, "effort": levels}}:  # Anthropic
            if isinstance(most := entry.get("max_tokens"), int) and most > 0:
                facts = replace(facts, max_output_tokens=most)
            if _supports(kinds, "adaptive"):
                efforts = tuple(effort for effort in EFFORTS if _supports(levels, effort))
                return replace(facts, thinking="adaptive", efforts=efforts)
            if _supports(kinds, "enabled"):
                return replace(facts, thinking="budget", efforts=_CLAUDE_4.efforts)
            return replace(facts, thinking="none", efforts=())
        case {"reasoning_efforts": list(levels)}:  # Mistral
            return replace(facts, efforts=tuple(effort for effort in EFFORTS if effort in levels))
        case {"capabilities": {"reasoning": False}}:
            return replace(facts, efforts=())
    return facts


def _supports(capabilities: Any, name: str) -> bool:
    entry = capabilities.get(name) if isinstance(capabilities, dict) else None
    return isinstance(entry, dict) and entry.get("supported") is True


def _window(entry: dict[str, Any]) -> int | None:
    match entry:
        case (
            {"context_length": int(tokens)}  # OpenRouter
            | {"max_model_len": int(tokens)}  # vLLM
            | {"max_input_tokens": int(tokens)}  # Anthropic
            | {"max_context_length": int(tokens)}  # Mistral
            | {"context_window": int(tokens)}  # Groq, a ChatGPT plan
            | {"meta": {"n_ctx": int(tokens)}}  # llama.cpp
        ) if tokens > 0:
            return tokens
    return None


def _images(entry: dict[str, Any]) -> bool | None:
    match entry:
        case {"architecture": {"input_modalities": list(kinds)}}:
            return "image" in kinds
        case {"capabilities": {"image_input": {"supported": bool(supported)}}}:
            return supported
        case {"capabilities": {"vision": bool(supported)}}:
            return supported
    return None


def _or(rate: float | None, default: float) -> float:
    return default if rate is None else rate
