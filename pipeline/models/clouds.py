"""Addresses on Amazon Bedrock and Google Vertex, which depend on the region and on the model."""

import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from triode.pipeline.config.schema import AwsOptions, GoogleOptions, Provider, Wire

BEDROCK = "amazon-bedrock"
VERTEX = "google-vertex"

# Bedrock serves these on Responses, under a path of their own, and all but Claude on Chat.
_ON_RESPONSES = r"openai\.gpt-(?!oss)|xai\.|google\.gemma-4"
_VERTEX_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}


def located(provider_id: str, provider: Provider, env: Mapping[str, str]) -> Provider:
    """Fills in the region and project from the environment, and the address that follows."""
    if aws := provider.aws:
        region = aws.region or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
        provider = replace(provider, aws=AwsOptions(region=region, profile=aws.profile))
        if provider_id == BEDROCK and region and _is_label(region) and not provider.base_url:
            return replace(provider, base_url=f"https://bedrock-mantle.{region}.api.aws/v1")
    if provider_id == VERTEX and not provider.base_url:
        return replace(provider, base_url=_vertex_url(provider.google or GoogleOptions(), env))
    return provider


def routed(provider_id: str, provider: Provider, model: str) -> Provider:
    """The provider with the wire format and the path at which it serves this model."""
    base, is_claude = provider.base_url.rstrip("/"), "claude" in model
    wire: Wire = "anthropic" if is_claude else "chat"
    if provider_id == VERTEX:
        path = "publishers/anthropic/models" if is_claude else "endpoints/openapi"
        return replace(provider, wire_api=wire, base_url=f"{base}/{path}")
    if provider_id != BEDROCK:
        return provider
    path = "/anthropic/v1" if is_claude else "/v1"
    if re.search(_ON_RESPONSES, model):
        wire, path = "responses", "/openai/v1"
    if base and urlsplit(base).path in ("", "/v1", "/openai/v1", "/anthropic/v1"):
        base = urlsplit(base)._replace(path=path).geturl()
    return replace(provider, wire_api=provider.wire_api or wire, base_url=base)


def name_on_vertex(model: str) -> str:
    """On Chat Completions, Vertex wants a model's publisher before its name."""
    return model if "/" in model or "claude" in model else f"google/{model}"


def _vertex_url(options: GoogleOptions, env: Mapping[str, str]) -> str:
    project = options.project or env.get("GOOGLE_CLOUD_PROJECT")
    project = project or env.get("ANTHROPIC_VERTEX_PROJECT_ID")
    location = options.location or env.get("GOOGLE_CLOUD_LOCATION")
    location = location or env.get("CLOUD_ML_REGION") or "global"
    if not (project and _is_label(location)):
        return ""
    host = _VERTEX_HOSTS.get(location, f"{location}-aiplatform.googleapis.com")
    return f"https://{host}/v1/projects/{quote(project, safe=':')}/locations/{location}"


def _is_label(text: str) -> bool:
    """With any other character, a region could change the host whose name it is part of."""
    return bool(re.fullmatch(r"[a-z0-9-]+", text))
