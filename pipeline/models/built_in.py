"""The providers that need no configuration, and the choice of one."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import asdict, replace

from triode.pipeline.config.choices import LOCAL_URLS
from triode.pipeline.config.schema import AwsOptions, Config, GoogleOptions, Provider
from triode.pipeline.errors import NotSignedIn, TriodeError
from triode.pipeline.models.clouds import BEDROCK, VERTEX, located


class BuiltIn(Struct, frozen=True, kw_only=True):
    """A provider that triode knows, with the variables that configure it."""

    provider: Provider
    # The first that is set gives the key.
    key_variables: tuple[str, ...] = ()
    needs_key: bool = True
    # Headers, each with the variables that can give its value.
    header_variables: dict[str, tuple[str, ...]] = {}
    # A key that was meant for a gateway must not go to the vendor's own address.
    url_variable: str = ""
    url_suffix: str = ""
    # What else gives it an address, for one that has none by default.
    address_hint: str = ""
    # The first is the default.
    models: tuple[str, ...] = ()
    # How its model names start.
    family: str | None = None

    @property
    def usual_key_variable(self) -> str | None:
        """The one to name to a user who has set none."""
        return next((name for name in self.key_variables if not name.startswith("CODEX_")), None)


CHATGPT = "chatgpt"
NOT_SIGNED_IN = "You are not signed in to ChatGPT. Run `triode login chatgpt`."

# With several keys in the environment, the first provider that has one is chosen.
BUILT_IN = {
    CHATGPT: BuiltIn(
        provider=Provider(
            name="ChatGPT",
            base_url="https://api.openai.com/v1",
            issuer="https://auth.openai.com",
            ask_model_facts=True,
        ),
        family="gpt-",
    ),
    "openai": BuiltIn(
        provider=Provider(name="OpenAI", base_url="https://api.openai.com/v1"),
        key_variables=("CODEX_API_KEY", "OPENAI_API_KEY"),
        header_variables={
            "OpenAI-Organization": ("OPENAI_ORG_ID", "OPENAI_ORGANIZATION"),
            "OpenAI-Project": ("OPENAI_PROJECT_ID", "OPENAI_PROJECT"),
        },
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
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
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
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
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
    "xai": BuiltIn(
        provider=Provider(name="xAI", base_url="https://api.x.ai/v1"),
        key_variables=("XAI_API_KEY",),
        models=("grok-4.7", "grok-4.3"),
        family="grok-",
    ),
    "mistral": BuiltIn(
        provider=Provider(
            name="Mistral",
            base_url="https://api.mistral.ai/v1",
            wire_api="chat",
            ask_model_facts=True,
        ),
        key_variables=("MISTRAL_API_KEY",),
        models=("mistral-large-latest", "mistral-small-latest"),
        family="mistral-",
    ),
    "groq": BuiltIn(
        provider=Provider(
            name="Groq",
            base_url="https://api.groq.com/openai/v1",
            wire_api="chat",
            ask_model_facts=True,
        ),
        key_variables=("GROQ_API_KEY",),
        models=("openai/gpt-oss-120b", "qwen/qwen3.8-27b"),
    ),
    BEDROCK: BuiltIn(
        provider=Provider(name="Amazon Bedrock", key_header="Authorization", aws=AwsOptions()),
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        address_hint="AWS_REGION (or your AWS profile's region) to one such as us-east-1",
        models=("openai.gpt-5.6-sol", "openai.gpt-6.2-sol", "anthropic.claude-opus-5-5"),
    ),
    VERTEX: BuiltIn(
        provider=Provider(name="Google Vertex", key_header="Authorization", google=GoogleOptions()),
        address_hint="GOOGLE_CLOUD_PROJECT (and GOOGLE_CLOUD_LOCATION, unless it is `global`)",
        models=("gemini-3.1-pro-preview", "gemini-3.8-flash", "claude-opus-5-6"),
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
  With ChatGPT: run `triode login chatgpt`, if you have a Plus or Pro plan
  With a key:   set OPENAI_API_KEY, ANTHROPIC_API_KEY or another provider's, or run `triode login`
  Without one:  add --oss to use a model on this machine"""

_GATEWAY_TOKEN = "ANTHROPIC_AUTH_TOKEN"
# Other programs read these too, so they choose a provider only when nothing else does.
_SHARED_VARIABLES = (_GATEWAY_TOKEN, "GOOGLE_API_KEY")
_UNSET = asdict(Provider())


def pick_provider(config: Config, env: Mapping[str, str], has_key: Callable[[str], bool]) -> str:
    """The configured provider, else one that has a key, preferring the model's own vendor."""
    if config.model_provider:
        return config.model_provider
    if config.openai_base_url:
        return "openai"
    usable = [name for name, known in BUILT_IN.items() if known.needs_key and has_key(name)]
    # CODEX_API_KEY is given for one run, and a gateway's address says where code may be sent.
    wants_key = "openai" in usable and (env.get("CODEX_API_KEY") or env.get("OPENAI_BASE_URL"))
    if CHATGPT in usable and (wants_key or _is_users_own(CHATGPT, config)):
        usable.remove(CHATGPT)
    if not usable:
        raise NotSignedIn(_HOW_TO_START)
    model = config.model or ""
    vendor = next(
        (n for n in usable if (start := BUILT_IN[n].family) and model.startswith(start)), ""
    )
    if "/" in model:
        vendor = "openrouter"
    if vendor in usable:
        return vendor
    usable.sort(key=lambda name: _key_variable(BUILT_IN[name], env) in _SHARED_VARIABLES)
    return next((name for name in usable if model in BUILT_IN[name].models), usable[0])


def provider_named(provider_id: str, config: Config, env: Mapping[str, str]) -> Provider:
    """The user's table over the built-in one, with the address and key variable filled in."""
    configured = config.model_providers.get(provider_id)
    if (known := BUILT_IN.get(provider_id)) and not _is_users_own(provider_id, config):
        provider = replace(known.provider, **_from_environment(known, env))
        if provider_id == "openai" and config.openai_base_url:
            provider = replace(provider, base_url=config.openai_base_url)
        changes = asdict(configured or Provider())
        changes["env_http_headers"] = provider.env_http_headers | changes["env_http_headers"]
        provider = replace(provider, **{k: v for k, v in changes.items() if v != _UNSET[k]})
        return located(provider_id, provider, env)
    if configured is None:
        choices = ", ".join([*config.model_providers, *BUILT_IN])
        raise TriodeError(
            f"There is no model provider {provider_id!r}. Choose one of {choices}, use --oss, "
            f"or add [model_providers.{provider_id}] to config.toml."
        )
    if configured.requires_openai_auth and not configured.env_key:
        configured = replace(configured, env_key=_key_variable(BUILT_IN["openai"], env))
    return located(provider_id, replace(configured, name=configured.name or provider_id), env)


def _is_users_own(provider_id: str, config: Config) -> bool:
    """A `chatgpt` table with an address but no issuer has nothing to do with signing in."""
    table = config.model_providers.get(provider_id)
    return bool(provider_id == CHATGPT and table and table.base_url and not table.issuer)


def local_url(provider_id: str, env: Mapping[str, str]) -> str:
    """Where a local server is, by the variables of Codex and of Ollama's own clients."""
    usual, port = LOCAL_URLS[provider_id], env.get("CODEX_OSS_PORT", "").strip()
    for_codex = env.get("CODEX_OSS_BASE_URL") or (port and f"http://localhost:{port}/v1")
    if for_codex and provider_id != "llamacpp":
        return for_codex
    host = env.get("OLLAMA_HOST", "").strip().rstrip("/").removesuffix("/v1")
    if not host or provider_id != "ollama":
        return usual
    if "://" in host:
        return f"{host}/v1"
    host, slash, path = re.sub("^:", "localhost:", host).partition("/")
    port = "" if re.search(r":\d+$", host) else f":{urlsplit(usual).port}"
    return f"http://{host}{port}{slash}{path}/v1"


def _key_variable(known: BuiltIn, env: Mapping[str, str]) -> str | None:
    return next(filter(env.get, known.key_variables), known.usual_key_variable)


def _from_environment(known: BuiltIn, env: Mapping[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {"env_key": _key_variable(known, env)}
    if url := env.get(known.url_variable, "").strip():
        fields["base_url"] = _with_suffix(url, known.url_suffix)
    # Gateways for Claude have their users set this token. A key beside it is Anthropic's own.
    is_moved = url and fields["base_url"] != known.provider.base_url
    if is_moved and _GATEWAY_TOKEN in known.key_variables and env.get(_GATEWAY_TOKEN):
        fields["env_key"] = _GATEWAY_TOKEN
    if fields["env_key"] == _GATEWAY_TOKEN:
        fields["key_header"] = "Authorization"
    fields["env_http_headers"] = {
        header: variable
        for header, variables in known.header_variables.items()
        if (variable := next(filter(env.get, variables), None))
    }
    return fields


def _with_suffix(url: str, suffix: str) -> str:
    if suffix.startswith("/openai"):
        # Azure's portal also shows the full address of one deployment, with a query.
        url = re.sub(r"(?<!/)/openai([/?].*)?$|\?.*", "", url)
    return url.rstrip("/").removesuffix(suffix) + suffix


def is_vendor(provider_id: str, config: Config, env: Mapping[str, str]) -> bool:
    """Whether it is the maker of its models, at its own address. None of their names has a `/`."""
    known = BUILT_IN.get(provider_id)
    if not (known and known.family):
        return False
    return provider_named(provider_id, config, env).base_url == known.provider.base_url


def needs_key(provider_id: str, provider: Provider) -> bool:
    """A built-in provider that was pointed elsewhere may well need none."""
    if provider.aws or provider.google:
        return False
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
    if known and known.address_hint:
        variable = f"{known.address_hint}, or "
    raise TriodeError(
        f"{provider.name or provider_id} has no usable address. Set {variable}"
        f"model_providers.{provider_id}.base_url to an http:// or https:// URL, with no user name "
        "or password in it."
    )
