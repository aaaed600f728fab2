"""Reads a Harbor task's `task.toml` and `instruction.md` as a task, and its verifier's reward."""

import math
import re
import shlex
import tomllib
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from triode.pipeline.batch.verdict import Verdict
from triode.pipeline.errors import TriodeError

REWARD_FILES = ("reward.json", "reward.txt")  # The first that exists counts.
_CANARIES = re.compile(r"(?i)\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)\s*\n)*")
_FROM_HOST = re.compile(r"\$\{(\w+)(?::-(.*))?\}")
_ROOT = (None, 0, "0", "root")

NetworkMode = Literal["no-network", "public", "allowlist"]


class Harbor(Struct, frozen=True, tag=True):
    """The hosts that the task lets each side reach. None is any. They only ever narrow."""

    agent_hosts: tuple[str, ...] | None
    verifier_hosts: tuple[str, ...] | None


class _Section(Struct):
    network_mode: NetworkMode | None = None
    allowed_hosts: tuple[str, ...] = ()
    env: dict[str, str] = {}
    timeout_sec: float | None = None
    user: str | int | None = None


class _Healthcheck(Struct):
    command: str
    interval_sec: float = 5
    start_period_sec: float = 0
    retries: int = 3


class _Environment(_Section):
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    allow_internet: bool = True
    healthcheck: _Healthcheck | None = None
    gpus: int = 0
    tpu: object = None
    mcp_servers: list[object] = []
    skills_dir: str | None = None


class _Verifier(_Section):
    timeout_sec: float | None = 600
    environment_mode: str = "shared"
    environment: object = None


class _Config(Struct):
    metadata: dict[str, Any] = {}
    environment: _Environment = field(default_factory=_Environment)
    agent: _Section = field(default_factory=_Section)
    verifier: _Verifier = field(default_factory=_Verifier)
    solution: _Section = field(default_factory=_Section)
    steps: list[object] = []


def task_cells(toml: str, instruction: str) -> dict[str, Any]:
    """All but what depends on the folder's other files. Plain metadata is kept as columns."""
    try:
        config = msgspec.convert(tomllib.loads(toml), _Config)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise TriodeError(f"task.toml: {error}") from None
    refuse(_unsupported(config))
    environment, agent, verifier = config.environment, config.agent, config.verifier
    setup = ["mkdir -p /logs/agent /logs/verifier /logs/artifacts", *_exports(environment.env)]
    if health := environment.healthcheck:
        tries = max(health.retries, 1) + int(health.start_period_sec / (health.interval_sec or 1))
        wait = f"[ $((tries += 1)) -lt {tries} ]; sleep {health.interval_sec:g}"
        setup.append(f"tries=0; until sh -c {shlex.quote(health.command)}; do {wait}; done")
    solution = ["export DEBIAN_FRONTEND=noninteractive", *_exports(config.solution.env)]
    metadata = config.metadata.items()
    return {f"metadata_{k}": v for k, v in metadata if isinstance(v, str | int | float)} | {
        "prompt": _CANARIES.sub("", instruction),
        "image": environment.docker_image,
        "cwd": environment.workdir,
        "setup": "\n".join(setup),
        # As in Harbor, only the reward counts, and not the status of either script.
        "solution": "\n".join([*solution, "/solution/solve.sh || echo solve.sh: exit code $?"]),
        "check": "\n".join([*_exports(verifier.env), "/tests/test.sh"]),
        "grade": "state",
        "grading_rules": Harbor(_hosts(agent, environment), _hosts(verifier, environment)),
        "max_time": agent.timeout_sec,
        "max_check_time": verifier.timeout_sec,
    }


def refuse(needs: dict[str, object]) -> None:
    """Running a task without something that it needs would give a wrong score."""
    if lacking := [name for name, is_needed in needs.items() if is_needed]:
        raise TriodeError(
            f"it needs {' and '.join(lacking)}, which a batch does not have; "
            "run it under Harbor, with triode's adapter"
        )


def grade(files: dict[str, bytes | None]) -> Verdict:
    """From the `REWARD_FILES`. Of several rewards, that named `reward` counts, or their mean."""
    if not (name := next((name for name in REWARD_FILES if files[name] is not None), None)):
        raise TriodeError("the verifier wrote no reward; see commands.log")
    content = files[name] or b""
    try:
        if name.endswith(".txt"):
            reward = float(content)
        else:
            rewards = msgspec.json.decode(content, type=dict[str, float | bool])
            reward = float(rewards.get("reward", sum(rewards.values()) / len(rewards)))
    except (ValueError, ZeroDivisionError, msgspec.DecodeError):
        reward = math.nan
    if not math.isfinite(reward):
        raise TriodeError(f"the verifier's {name} holds no reward")
    return Verdict(reward >= 1, reward)


def _unsupported(config: _Config) -> dict[str, object]:
    environment, verifier = config.environment, config.verifier
    return {
        "several steps": config.steps,
        "Windows": environment.os.lower() != "linux",
        "an accelerator": environment.gpus or environment.tpu,
        "MCP servers": environment.mcp_servers,
        "skills from its image": environment.skills_dir,
        "a separate verifier": verifier.environment_mode != "shared" or verifier.environment,
        "a user other than root": config.agent.user not in _ROOT or verifier.user not in _ROOT,
    }


def _hosts(phase: _Section, environment: _Environment) -> tuple[str, ...] | None:
    section = phase if phase.network_mode else environment
    mode = section.network_mode or ("public" if environment.allow_internet else "no-network")
    return {"public": None, "no-network": (), "allowlist": section.allowed_hosts}[mode]


def _exports(env: dict[str, str]) -> list[str]:
    """A task gets one of the user's variables only if the user passes it to commands."""
    lines = []
    for name, value in env.items():
        word = shlex.quote(value)
        if template := _FROM_HOST.fullmatch(value):
            source, default = template.groups()
            advice = f"echo {source} is not in shell_environment_policy.pass_through; exit 127"
            otherwise = advice if default is None else f"{source}={shlex.quote(default)}"
            lines.append(f'if [ -z "${{{source}+set}}" ]; then {otherwise}; fi')
            word = f'"${source}"'
        lines.append(f"export {shlex.quote(name)}={word}")
    return lines
