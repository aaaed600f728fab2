"""The providers that need no configuration, and the choice of one."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import asdict, replace

from triode.pipeline.config.schema import Config, Provider
from triode.pipeline.errors import TriodeError


class BuiltIn(Struct, frozen=True, kw_only=True):
    """A provider that triode knows, with the variables that configure it."""

    provider: Provider
    # The first that is set gives the key.
    key_variables: tuple[str, ...] = ()
    needs_key: bool = True
    # A key that was meant for a gateway must not go to the vendor's own address.
    url_variable: str = ""
    url_suffix: str = ""
    # The first is the default.
    models: tuple[str, ...] = ()
    # How its model names start.
    family: str | None = None


# With several keys in the environment, the first provider that has one is chosen.
BUILT_IN = {
    "openai": BuiltIn(
        provider=Provider(name="OpenAI", base_url="https://api.openai.com/v1"),
        key_variables=("CODEX_API_KEY", "OPENAI_API_KEY"),
        url_variable="OPENAI_BASE_URL",
        models=("gpt-6.3-astra", "gpt-6.2-sol", "gpt-6.1-terra", "gpt-6-luna", "gpt-5.5"),
        family="gpt-",
    ),
    "anthropic": BuiltIn(
        provider=Provider(
            name="Anthropic",
            base_url="https://api.anthropic.com/v1",
            wire_api="anthropic",
            ask_model_facts=True,
        ),
        key_variables=("ANTHROPIC_API_KEY",),
        url_variable="ANTHROPIC_BASE_URL",
        url_suffix="/v1",
        models=("claude-opus-5-6", "claude-sonnet-5-6", "claude-fable-5-2", "claude-haiku-5-5"),
        family="claude-",
    ),
    "azure": BuiltIn(
        provider=Provider(name="Azure OpenAI", key_header="api-key"),
        key_variables=("AZURE_OPENAI_API_KEY",),
        url_variable="AZURE_OPENAI_ENDPOINT",
        url_suffix="/openai/v1",
        models=("gpt-6.3-astra",),
    ),
    "gemini": BuiltIn(
        provider=Provider(
            name="Gemini",
            base_url="https://generativelanguage.googleapis.com/v1beta/openai",
            wire_api="chat",
        ),
        key_variables=("GEMINI_API_KEY",),
        models=("gemini-pro-latest", "gemini-flash-latest"),
        family="gemini-",
    ),
    "openrouter": BuiltIn(
        provider=Provider(
            name="OpenRouter",
            base_url="https://openrouter.ai/api/v1",
            wire_api="chat",
            ask_model_facts=True,
        ),
        key_variables=("OPENROUTER_API_KEY",),
        models=("openai/gpt-6.3-astra",),
    ),
    "deepseek": BuiltIn(
        provider=Provider(name="DeepSeek", base_url="https://api.deepseek.com", wire_api="chat"),
        key_variables=("DEEPSEEK_API_KEY",),
        models=("deepseek-v4-pro",),
        family="deepseek-",
    ),
    "vllm": BuiltIn(
        provider=Provider(
            name="vLLM", base_url="http://localhost:8000/v1", wire_api="chat", ask_model_facts=True
        ),
        key_variables=("VLLM_API_KEY",),
        needs_key=False,
    ),
}

_HOW_TO_START = """\
No model is set up yet. Choose one way:
  With a key:   set OPENAI_API_KEY, ANTHROPIC_API_KEY or another provider's, or run `triode login`
  Without one:  add --oss to use a model on this machine"""

_UNSET = asdict(Provider())


def pick_provider(config: Config, has_key: Callable[[str], bool]) -> str:
    """The configured provider, else one that has a key, preferring the model's own vendor."""
    if config.model_provider:
        return config.model_provider
    if config.openai_base_url:
        return "openai"
    usable = [name for name, known in BUILT_IN.items() if known.needs_key and has_key(name)]
    if not usable:
        raise TriodeError(_HOW_TO_START)
    model = config.model or ""
    vendor = next((n for n, b in BUILT_IN.items() if b.family and model.startswith(b.family)), "")
    if "/" in model:
        vendor = "openrouter"
    return vendor if vendor in usable else usable[0]


def provider_named(provider_id: str, config: Config, env: Mapping[str, str]) -> Provider:
    """The user's table over the built-in one, with the address and key variable filled in."""
    configured = config.model_providers.get(provider_id)
    if known := BUILT_IN.get(provider_id):
        provider = replace(known.provider, **_from_environment(known, env))
        if provider_id == "openai" and config.openai_base_url:
            provider = replace(provider, base_url=config.openai_base_url)
        changes = asdict(configured or Provider())
        return replace(provider, **{k: v for k, v in changes.items() if v != _UNSET[k]})
    if configured is None:
        choices = ", ".join([*config.model_providers, *BUILT_IN])
        raise TriodeError(
            f"There is no model provider {provider_id!r}. Choose one of {choices}, use --oss, "
            f"or add [model_providers.{provider_id}] to config.toml."
        )
    if configured.requires_openai_auth and not configured.env_key:
        configured = replace(configured, env_key=_key_variable(BUILT_IN["openai"], env))
    return replace(configured, name=configured.name or provider_id)


def _key_variable(known: BuiltIn, env: Mapping[str, str]) -> str:
    return next(filter(env.get, known.key_variables), known.key_variables[-1])


def _from_environment(known: BuiltIn, env: Mapping[str, str]) -> dict[str, Any]:
    fields = {"env_key": _key_variable(known, env)}
    if url := env.get(known.url_variable, "").rstrip("/"):
        fields["base_url"] = url.removesuffix(known.url_suffix) + known.url_suffix
    return fields


def is_vendor(provider_id: str, config: Config, env: Mapping[str, str]) -> bool:
    """Whether it is the maker of its models, at its own address. None of their names has a `/`."""
    known = BUILT_IN.get(provider_id)
    if not (known and known.family):
        return False
    return provider_named(provider_id, config, env).base_url == known.provider.base_url


def needs_key(provider_id: str, provider: Provider) -> bool:
    """A built-in provider that was pointed elsewhere may well need none."""
    if known := BUILT_IN.get(provider_id):
        return known.needs_key and known.provider.base_url in ("", provider.base_url)
    return provider.env_key is not None


def origin_of(provider_id: str, provider: Provider) -> str:
    """The scheme, host and port of the provider's address, which must be a usable one."""
    try:
        url = urlsplit(provider.base_url)
        is_plain = re.fullmatch(r"[\w.:\[\]-]+", url.netloc, re.ASCII)
        if url.scheme in ("http", "https") and is_plain and url.hostname and url.port != 0:
            return f"{url.scheme}://{url.netloc.lower()}"
    except ValueError:
        pass
    known = BUILT_IN.get(provider_id)
    variable = f"{known.url_variable} or " if known and known.url_variable else ""
    raise TriodeError(
        f"{provider.name or provider_id} has no usable address. Set {variable}"
        f"model_providers.{provider_id}.base_url to an http:// or https:// URL without a login."
    )
