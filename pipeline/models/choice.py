"""From settings and what is known of a model to the options of its requests."""

import re
from collections.abc import Collection
from typing import get_args

from msgspec.structs import replace

from triode.pipeline.config.choices import LocalProvider
from triode.pipeline.config.schema import Config, ModelOverrides, Provider
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import BUILT_IN, CHATGPT
from triode.pipeline.models.clouds import VERTEX, name_on_vertex
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.models.facts import ModelFacts, Target, facts_of
from triode.pipeline.models.truncation import configured_window

_OTHER_KINDS = r"embed|whisper|\btts\b|dall-e|moderation|transcribe|realtime|\bimage|sora|\bveo\b"

_HAVE_SEARCH = ("openai", "chatgpt", "xai", "anthropic")


def default_model(provider_id: str) -> str | None:
    known = BUILT_IN.get(provider_id)
    return known.models[0] if known and known.models else None


def offered_models(provider_id: str, selected: str | None, served: Collection[str]) -> list[str]:
    """The selected model, then the provider's usual ones, then the others that can chat."""
    usual = BUILT_IN[provider_id].models if provider_id in BUILT_IN else ()
    names = [selected] if selected else []
    names += [name for name in usual if name in served or not served]
    others = [name for name in served if not re.search(_OTHER_KINDS, name)]
    names += others if provider_id == CHATGPT else sorted(others)  # A plan's list has an order.
    return list(dict.fromkeys(names))


def model_among(served: Collection[str], endpoint: Endpoint) -> str:
    """The model to use on a provider that has no default of its own."""
    vendor = {"responses": "openai", "anthropic": "anthropic"}.get(endpoint.wire)
    usual = default_model(vendor or "")
    if usual and (usual in served or not served):
        return usual
    if len(served) == 1 or endpoint.provider.issuer:
        return next(iter(served))
    offer = f"It offers {', '.join(list(served)[:10])}." if served else "It lists none."
    raise TriodeError(f"Choose a model of {endpoint.provider.name} with -m or `model`. {offer}")


def facts_on(
    provider_id: str,
    provider: Provider,
    model: str,
    config: Config,
    reported: ModelOverrides | None,
) -> ModelFacts:
    """A model's facts, limited to what the provider's wire format can do.

    The user's settings override what the server `reported`, which overrides the built-in table.
    """
    # A gateway that serves OpenAI's models seldom serves its compaction too.
    own_vendor = provider_id == "openai" or provider.name == "OpenAI"
    facts = facts_of(
        model,
        reported and _within_table(reported, facts_of(model)),
        ModelOverrides(remote_compaction=None if own_vendor else False),
        # Mistral holds the other makers' models that it serves to its own rules too.
        ModelOverrides(chat_dialect="mistral" if provider_id == "mistral" else None),
        config.models.get(model),
        ModelOverrides(context_window=config.model_context_window),
    )
    if provider.issuer:  # A ChatGPT plan refuses these.
        facts = replace(facts, temperature=None, max_output_tokens=None)
    if provider_id in get_args(LocalProvider) and reported and reported.context_window:
        # No setting can give a model more than the window that it was loaded with.
        wanted, loaded = configured_window(config, model), reported.context_window
        facts = replace(facts, context_window=min(wanted or loaded, loaded))
    if provider.wire_api in (None, "responses"):
        return facts
    return replace(facts, freeform_tools=False, remote_compaction=False, lite=False)


def target_of(
    endpoint: Endpoint, model: str, facts: ModelFacts, config: Config, thread_id: str
) -> Target:
    """The model with the options of its requests, less those that it does not accept."""
    effort = facts.effort_for(config.model_reasoning_effort)
    reasons = effort not in (None, "none") or facts.thinking == "adaptive"
    summary = config.model_reasoning_summary or ("auto" if reasons else "none")
    # OpenRouter has Claude read every prompt at full price, unless the request says otherwise.
    asks_for_cache = endpoint.host == "openrouter.ai" and "anthropic/" in model
    return Target(
        wire=endpoint.wire,
        model=model,
        issuer=f"{endpoint.provider_id}:{endpoint.wire}",
        thread_id=thread_id,
        facts=facts,
        served_as=name_on_vertex(model) if endpoint.provider_id == VERTEX else None,
        service=_service(endpoint),
        namespace="triode" if endpoint.provider.issuer else None,
        effort=effort,
        summary=None if summary == "none" or not facts.efforts else summary,
        verbosity=config.model_verbosity if facts.verbosity else None,
        service_tier="priority" if config.service_tier == "fast" else config.service_tier or None,
        cache_control={"type": "ephemeral"} if asks_for_cache else None,
        web_search=config.web_search if _hosts_search(endpoint, config) else "disabled",
        image_generation=config.image_generation and not endpoint.provider.issuer,
    )


def unusable_options(target: Target, config: Config) -> list[str]:
    if config.image_generation and not target.image_generation:
        return ["`image_generation` has no effect with a ChatGPT plan."]
    warnings = []
    if target.image_generation and target.wire != "responses":
        warnings.append("`image_generation` has no effect: it needs the Responses API.")
    if config.web_search != target.web_search and not config.search_service:
        other = 'set it to "live"' if target.service == "anthropic" else "set up `search_service`"
        warnings.append(f"`web_search` has no effect with this provider until you {other}.")
    return warnings


def _hosts_search(endpoint: Endpoint, config: Config) -> bool:
    """An unknown server counts, unless a service is set, since it may be a gateway."""
    if config.search_service and _service(endpoint) not in _HAVE_SEARCH:
        return False
    if endpoint.wire == "anthropic":  # Its search always reaches the live web.
        return config.web_search == "live" and endpoint.provider_id != "amazon-bedrock"
    return endpoint.wire == "responses"


def _within_table(reported: ModelOverrides, known: ModelFacts) -> ModelOverrides:
    """Some of the table's limits are lower than the model's, since a longer request costs more."""
    window, output = reported.context_window, reported.max_output_tokens
    if window and known.chat_dialect == "openai":
        window = min(window, known.context_window)
    if output and known.max_output_tokens:
        output = min(output, known.max_output_tokens)
    return replace(reported, context_window=window, max_output_tokens=output)


def _service(endpoint: Endpoint) -> str | None:
    """Gateways for Claude refuse the fields that only Anthropic's own address takes."""
    is_gateway = endpoint.provider_id == "anthropic" and endpoint.host != "api.anthropic.com"
    return endpoint.provider_id if endpoint.provider_id in BUILT_IN and not is_gateway else None
