"""What a run's score depends on besides its task, and what a batch set out to do."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from triode.pipeline.batch.tasks import LIMITS
from triode.pipeline.config.keys import Key, join_key, leaves
from triode.pipeline.config.schema import Config

DEFAULT_TASK_SECONDS = 3600
# These decide how a machine is reached, paid for and watched, and not what the model does.
_INCIDENTAL = {
    *("profile", "projects", "model_providers", "openai_base_url", "marketplaces", "undo", "tui"),
    *("trace", "telemetry", "notify", "hide_agent_reasoning", "unsandboxed_hooks", "headless"),
    *("model_instructions_file", *LIMITS),
}
_INCIDENTAL_PARTS = {"price", "backend", "max_cache_mb", "env", "http_headers", "oauth"}
# Results are passed on, so what could hold a secret is only recorded as a digest.
_PRIVATE = {"hooks", "mcp_servers", "plugins", "search_service", "shell_environment_policy"}
_PRIVATE |= {"instructions", "developer_instructions", "compact_prompt"}


class Conditions(Struct, frozen=True):
    """A variant's model, settings and limits. Runs that differ in them never share a score."""

    settings: dict[str, Any]  # Those that are not the default, by dotted key.
    limits: dict[str, int | float]

    def changes_since(self, earlier: "Conditions") -> str:
        """Empty if there are none."""
        old, new = earlier.settings | earlier.limits, self.settings | self.limits
        return "; ".join(
            f"{key} is {new.get(key, 'not set')} and was {old.get(key, 'not set')}"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key)
        )


class Plan(Struct, frozen=True):
    """The runs that an output folder holds once its batch is finished."""

    runs: dict[str, int] = {}  # How many, by variant, in the order in which they were given.
    # The thread and task digest of each result whose task has been edited since.
    outdated: frozenset[tuple[str | None, str]] = frozenset()
    lenient_shell: bool = False  # The batch began before scripts stopped at their first error.
    removed: frozenset[str] = frozenset()  # The ids of tasks that their file no longer has.
    # The runs of an unfinished --retry-failed: each one's id, variant and repeat, and how many
    # retries its failure had at the start. That is None if it had no scored result to retry.
    retrying: frozenset[tuple[str, str, int, int | None]] = frozenset()

    def unfinished(self, variants: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Given each result's variant, how many runs the unfinished variants have and need."""
        done = Counter(variants)
        return {name: (done[name], runs) for name, runs in self.runs.items() if done[name] < runs}


def conditions_of(config: Config, address: str, texts: Mapping[str, str | None]) -> Conditions:
    """`address` is the provider's, and `texts` are the files of instructions, by name."""
    settings = {
        join_key(key): _digest(value) if key[0] in _PRIVATE else value
        for key, value in _values(config).items()
        if value != _DEFAULTS.get(key) and value != []
    }
    settings |= {name: _digest(text) for name, text in texts.items() if text}
    if host := urlsplit(address).hostname:
        settings["provider_host"] = host
    limits = {key: value for key in LIMITS if (value := getattr(config, key))}
    return Conditions(settings, {"max_time": DEFAULT_TASK_SECONDS} | limits)


def _values(config: Config) -> dict[Key, Any]:
    """As they read back from JSON, so that they compare equal to stored ones."""
    table = msgspec.json.decode(msgspec.json.encode(config))
    table["models"] = {name: own for name, own in table["models"].items() if name == config.model}
    return {
        key: value
        for key, value in leaves({k: v for k, v in table.items() if k not in _INCIDENTAL})
        if _INCIDENTAL_PARTS.isdisjoint(key)
    }


def _digest(value: object) -> str:
    if isinstance(value, list):  # A hook names the file that it came from.
        value = [each | {"source": ""} if isinstance(each, dict) else each for each in value]
    return f"#{hashlib.sha256(msgspec.json.encode(value, order='sorted')).hexdigest()[:8]}"


_DEFAULTS = _values(Config())
