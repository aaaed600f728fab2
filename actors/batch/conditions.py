"""Finds the conditions under which this machine would do a variant's runs."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from triode.actors.config.load import find_project
from triode.actors.providers.keys import chosen_provider
from triode.actors.system.files import read_prose
from triode.pipeline.batch.conditions import Conditions, conditions_of
from triode.pipeline.config.settings import Caller
from triode.pipeline.models.built_in import provider_named


def conditions_for(caller: Caller, overrides: dict[str, Any]) -> Conditions:
    """`overrides` are the variant's profile and model."""
    model = {"model": overrides["model"]} if "model" in overrides else {}
    profile = overrides.get("profile", caller.profile)
    settings = find_project(replace(caller, profile=profile, overrides=caller.overrides | model))
    config, address = settings.config, ""
    if not config.oss:
        config = replace(config, model_provider=(provider := chosen_provider(settings)))
        address = provider_named(provider, config, caller.env).base_url
    files = {name: caller.home / name for name in ("AGENTS.md", "AGENTS.override.md")}
    if config.model_instructions_file:
        files["model_instructions_file"] = Path(config.model_instructions_file)
    return conditions_of(config, address, {name: read_prose(file) for name, file in files.items()})
