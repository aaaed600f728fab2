"""The variables that hooks and `notify` start with."""

from pathlib import Path

from triode.pipeline.config.settings import Settings
from triode.pipeline.models.built_in import BUILT_IN


def hook_environment(settings: Settings) -> dict[str, str]:
    """For outside the sandbox: the user's own, without the keys of model providers."""
    keys = {
        "TRIODE_API_KEY",
        *(name for known in BUILT_IN.values() for name in known.key_variables),
    }
    for provider in settings.config.model_providers.values():
        keys.update(provider.secret_variables)
    return {
        name: value
        for name, value in settings.launch.env.items()
        if name not in keys and not name.startswith("TRIODE_MODEL_PROVIDERS")
    }


def path_variables(project: Path, data: Path) -> dict[str, str]:
    names = ("TRIODE_HOOK_DATA", "PLUGIN_DATA", "CLAUDE_PLUGIN_DATA")
    return {"CLAUDE_PROJECT_DIR": str(project), **dict.fromkeys(names, str(data))}
