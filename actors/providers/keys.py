"""Finds a provider's key, and stores those of `triode login` in a file for their owner alone."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.chatgpt.store import signed_in
from triode.actors.system.files import read_text, update_text
from triode.pipeline.config.schema import Provider
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import NotSignedIn, TriodeError
from triode.pipeline.headers import is_header_value
from triode.pipeline.models.built_in import (
    BUILT_IN,
    NOT_SIGNED_IN,
    needs_key,
    origin_of,
    pick_provider,
    provider_named,
)
from triode.pipeline.models.clouds import located
from triode.pipeline.models.endpoint import Endpoint, endpoint_of

LONGEST_KEY = 16_384
_VERSION = 1
# Some keys would be valid names too, but they are long and mix small letters with digits.
_VARIABLE = r"(?!(?=.*[a-z])(?=.*\d).{24})[A-Za-z_]\w*"


class StoredKey(Struct, frozen=True):
    key: str
    # The key is sent to this scheme, host and port, and to no other.
    origin: str


class _KeyFile(Struct):
    version: int
    keys: dict[str, StoredKey]


def provider_for(provider_id: str, settings: Settings) -> Provider:
    """Like `provider_named`. Where nothing else names an AWS region, the profile's own is used."""
    caller = settings.caller
    provider = provider_named(provider_id, settings.config, caller.env)
    if provider.aws and not provider.aws.region:
        aws = replace(provider.aws, region=_region_of(provider.aws.profile, caller))
        return located(provider_id, replace(provider, aws=aws), caller.env)
    return provider


def key_file(home: Path) -> Path:
    return home / "auth.json"


def stored_keys(home: Path) -> dict[str, StoredKey]:
    return _parse(read_text(key_file(home)), home)


def store_key(home: Path, provider_id: str, key: StoredKey) -> None:
    if not 0 < len(key.key) < LONGEST_KEY or not is_header_value(key.key) or " " in key.key:
        raise TriodeError("That is not a key: expected one word of ASCII. Nothing was stored.")
    _update(home, lambda keys: keys | {provider_id: key})


def save_key(provider_id: str, key: str, settings: Settings) -> None:
    """Stores it for the provider's present address."""
    provider = provider_for(provider_id, settings)
    store_key(settings.caller.home, provider_id, StoredKey(key, origin_of(provider_id, provider)))


def forget_keys(home: Path, provider_ids: list[str]) -> None:
    _update(home, lambda keys: {name: k for name, k in keys.items() if name not in provider_ids})


def find_key(provider_id: str, provider: Provider, caller: Caller) -> tuple[str, str] | None:
    """The key, and where it came from."""
    if key := caller.env.get(provider.env_key or "", "").strip():
        return key, f"the key in {provider.env_key}"
    if provider.experimental_bearer_token:
        return provider.experimental_bearer_token, "its experimental_bearer_token"
    keys = stored_keys(caller.home)
    stored = keys.get(provider_id)
    if stored and provider.base_url and stored.origin == origin_of(provider_id, provider):
        return stored.key, "the key stored by `triode login`"
    if provider.requires_openai_auth and "openai" in keys:
        return keys["openai"].key, "the OpenAI key stored by `triode login`"
    return None


def has_key(provider_id: str, settings: Settings) -> bool:
    provider = provider_named(provider_id, settings.config, settings.caller.env)
    if provider.issuer:
        return signed_in(settings.caller.home, provider) is not None
    # Credentials for a cloud are on many machines, and do not show that its models are wanted.
    if (provider.aws or provider.google) and provider_id in settings.config.model_providers:
        return True
    if provider.aws and provider_id in stored_keys(settings.caller.home):  # It is for one region.
        provider = provider_for(provider_id, settings)
    return bool(provider.auth or find_key(provider_id, provider, settings.caller))


def chosen_provider(settings: Settings) -> str:
    env = settings.caller.env
    return pick_provider(settings.config, env, lambda provider_id: has_key(provider_id, settings))


def key_of_another(provider_id: str, settings: Settings) -> str | None:
    """Says so, if a built-in provider's variable holds the key for a server of the user's own.

    Gateways often take their key from OPENAI_API_KEY, and then it is no key of OpenAI's.
    """
    config, env = settings.config, settings.caller.env
    if provider_id not in BUILT_IN:
        return None
    provider = provider_named(provider_id, config, env)
    variable = provider.env_key or ""
    for other, table in config.model_providers.items():
        if other == provider_id or table.env_key != variable or not env.get(variable):
            continue
        with suppress(TriodeError):
            if origin_of(other, table) == origin_of(provider_id, provider):
                continue
        return f"{variable} holds the key for {other}, so it is not sent to {provider_id}."
    return None


def provider_to_ask(provider_id: str, settings: Settings, key: str = "model_provider") -> Provider:
    """Like `provider_for`. It takes another provider's key only if the setting `key` chose it."""
    provider, config = provider_for(provider_id, settings), settings.config
    chosen = config.model_provider or (config.openai_base_url and "openai")
    is_named = key in settings.origins or chosen == provider_id
    if is_named or not (problem := key_of_another(provider_id, settings)):
        return provider
    provider = replace(provider, env_key=None)
    if provider.auth or find_key(provider_id, provider, settings.caller):
        return provider
    raise TriodeError(
        f"{problem} Set {key} in config.toml to the one that you mean, or store a separate key "
        f"with `triode login {provider_id}`."
    )


def endpoint_for(provider_id: str, provider: Provider, caller: Caller) -> Endpoint:
    if provider.issuer:
        if not signed_in(caller.home, provider):
            raise NotSignedIn(NOT_SIGNED_IN)
        return endpoint_of(provider_id, provider, caller.env, None, "your ChatGPT sign-in")
    if provider.auth:
        return endpoint_of(provider_id, provider, caller.env, None, "its auth.command")
    found = find_key(provider_id, provider, caller)
    if found is None and needs_key(provider_id, provider):
        raise NotSignedIn(_how_to_give_a_key(provider_id, provider, caller))
    cloud = "AWS" if provider.aws else "Google Cloud" if provider.google else None
    key, source = found or (None, f"your {cloud} credentials" if cloud else "")
    return endpoint_of(provider_id, provider, caller.env, key, source)


def _how_to_give_a_key(provider_id: str, provider: Provider, caller: Caller) -> str:
    login, variable = f"`triode login {provider_id}`", provider.env_key or ""
    if re.fullmatch(_VARIABLE, variable):
        advice = f"Set {variable}, or run {login}."
    else:  # It may be the key itself, so it is not shown.
        advice = (
            "Its env_key must be the name of the variable that holds the key, such as MY_KEY, "
            f"with no $. To store the key itself, run {login}."
        )
    if stored := stored_keys(caller.home).get(provider_id):
        advice += f" The key that you stored is only for {stored.origin}."
    return f"{provider.name} needs a key. {advice} {provider.env_key_instructions or ''}".strip()


def _region_of(profile: str | None, caller: Caller) -> str | None:
    """botocore is not asked, since a Bedrock API key works without it."""
    import configparser

    name = profile or caller.env.get("AWS_PROFILE") or "default"
    file = caller.locate(caller.env.get("AWS_CONFIG_FILE") or "~/.aws/config")
    profiles = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, TriodeError):  # The user is then asked for a region.
        profiles.read_string(read_text(file) or "")
    bare = profiles.get(name, "region", fallback=None) if name == "default" else None
    return profiles.get(f"profile {name}", "region", fallback=bare)


def _update(home: Path, change: Callable[[dict[str, StoredKey]], dict[str, StoredKey]]) -> None:
    def rewrite(text: str) -> str:
        if text:
            key_file(home).chmod(0o600)
        return msgspec.json.encode(_KeyFile(_VERSION, change(_parse(text, home)))).decode() + "\n"

    update_text(key_file(home), rewrite)


def _parse(text: str | None, home: Path) -> dict[str, StoredKey]:
    if not text or text.isspace():
        return {}
    try:
        content = msgspec.json.decode(text, type=_KeyFile)
    except ValueError:
        content = None
    if content is None or content.version != _VERSION:
        raise TriodeError(
            f"{key_file(home)} is not a key file that this version of triode can read. "
            "Move it away and run `triode login` again."
        )
    return content.keys
