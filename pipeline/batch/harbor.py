"""Reads a Harbor task's `task.toml` and `instruction.md` as a task, and its verifier's reward."""

import math
import re
import shlex
import tomllib
from collections.abc import Set
from pathlib import Path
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


class Artifact(Struct, frozen=True):
    source: str
    exclude: tuple[str, ...] = ()


class SeparateVerifier(Struct, frozen=True):
    """It runs in a new environment, which has only the artifacts of the model's."""

    image: str | None  # It holds the tests. None is the task's image, with the tests put in.
    workdir: str | None
    setup: str
    collect: tuple[str, ...]  # These commands make artifacts.
    artifacts: tuple[Artifact, ...]

    def saving_artifacts(self, folder: str) -> str:
        """A script that copies each one to a numbered entry of `folder`."""
        lines = ["set +e", *(f"sh -c {shlex.quote(command)}" for command in self.collect)]
        for number, artifact in enumerate(self.artifacts):
            source, saved = shlex.quote(artifact.source), shlex.quote(f"{folder}/{number}")
            lines.append(f"[ ! -e {source} ] || cp -RpH {source} {saved}")
            for pattern in artifact.exclude:
                left_out = shlex.quote(f"*/{pattern.removeprefix('./')}")
                lines.append(f"find {saved} -path {left_out} -prune -exec rm -rf {{}} +")
        return "\n".join([*lines, "true"])

    def placing_artifacts(self, folder: str) -> str:
        lines = []
        for number, artifact in enumerate(self.artifacts):
            target = shlex.quote(artifact.source.rstrip("/"))
            saved = shlex.quote(f"{folder}/{number}")
            place = f'rm -rf {target}; mkdir -p "$(dirname {target})"; cp -Rp {saved} {target}'
            lines.append(f"if [ -e {saved} ]; then {place}; fi")
        return "\n".join(lines)


class Harbor(Struct, frozen=True, tag=True):
    """How a Harbor task differs from others."""

    # The hosts that it lets each side reach. None is any. They only ever narrow.
    agent_hosts: tuple[str, ...] | None
    verifier_hosts: tuple[str, ...] | None
    verifier: SeparateVerifier | None = None
    has_tests_in_image: bool = False
    lacks: tuple[str, ...] = ()  # What it needs that a batch does not have.

    def require_support(self) -> None:
        """Running a task without something that it needs would give a wrong score."""
        if self.lacks:
            raise TriodeError(
                f"it needs {' and '.join(self.lacks)}, which a batch does not have; "
                "run it under Harbor, with triode's adapter"
            )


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


class _Collect(Struct):
    command: str


class _Verifier(_Section):
    timeout_sec: float | None = 600
    environment_mode: str | None = None
    environment: _Environment | None = None
    collect: list[_Collect] = []


class _Config(Struct):
    metadata: dict[str, Any] = {}
    environment: _Environment = field(default_factory=_Environment)
    agent: _Section = field(default_factory=_Section)
    verifier: _Verifier = field(default_factory=_Verifier)
    solution: _Section = field(default_factory=_Section)
    steps: list[object] = []
    artifacts: list[str | Artifact] = []


def task_cells(folder: Path, files: Set[str], toml: str, instruction: str) -> dict[str, Any]:
    """`files` has the paths in the folder, two levels deep. Plain metadata is kept as columns."""
    try:
        config = msgspec.convert(tomllib.loads(toml), _Config)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise TriodeError(f"task.toml: {error}") from None
    environment, agent, verifier = config.environment, config.agent, config.verifier
    rules = Harbor(
        _hosts(agent, environment),
        _hosts(verifier, verifier.environment or environment),
        _separate_verifier(config, folder, files),
        lacks=tuple(name for name, is_needed in _needs(config, files).items() if is_needed),
    )
    needed = ["instruction.md", "tests/test.sh"]
    needed += [] if environment.docker_image else ["environment/Dockerfile"]
    if not rules.lacks and (missing := [name for name in needed if name not in files]):
        raise TriodeError(f"it has no {missing[0]}")
    # As in Harbor, only the reward counts, and not the status of either script.
    solve = ["export DEBIAN_FRONTEND=noninteractive", *_exports(config.solution.env)]
    solve.append("/solution/solve.sh || echo solve.sh: exit code $?")
    metadata = config.metadata.items()
    return {f"metadata_{k}": v for k, v in metadata if isinstance(v, str | int | float)} | {
        "id": folder.name,
        "prompt": _CANARIES.sub("", instruction) or " and ".join(rules.lacks),
        "image": None if rules.lacks else environment.docker_image or str(folder / "environment"),
        "cwd": None if rules.lacks else environment.workdir,
        "setup": _setup(environment),
        "hidden": None if rules.lacks else str(folder),
        "solution": "\n".join(solve) if "solution/solve.sh" in files else None,
        "check": "\n".join([*_exports(verifier.env), "/tests/test.sh"]),
        "grade": "state",
        "grading_rules": rules,
        "max_time": agent.timeout_sec,
        "max_check_time": verifier.timeout_sec,
    }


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


def _needs(config: _Config, files: Set[str]) -> dict[str, object]:
    environment, verifier = config.environment, config.verifier
    both = (environment, verifier.environment or environment)
    is_prebuilt = environment.docker_image and "environment/Dockerfile" not in files
    return {
        "Docker Compose": any(re.search(r"/docker-compose\.ya?ml$", name) for name in files),
        "several steps": config.steps,
        "Windows": any(each.os.lower() != "linux" for each in both),
        "an accelerator": any(each.gpus or each.tpu for each in both),
        "MCP servers": environment.mcp_servers,
        "skills from its image": environment.skills_dir,
        "a user other than root": config.agent.user not in _ROOT or verifier.user not in _ROOT,
        "files beside its prebuilt image": is_prebuilt
        and any(name.startswith("environment/") for name in files),
        "an earlier trajectory": "trajectory.json" in files,
    }


def _setup(environment: _Environment) -> str:
    lines = ["mkdir -p /logs/agent /logs/verifier /logs/artifacts", *_exports(environment.env)]
    if health := environment.healthcheck:
        tries = max(health.retries, 1) + int(health.start_period_sec / (health.interval_sec or 1))
        wait = f"[ $((tries += 1)) -lt {tries} ]; sleep {health.interval_sec:g}"
        lines.append(f"tries=0; until sh -c {shlex.quote(health.command)}; do {wait}; done")
    return "\n".join(lines)


def _separate_verifier(config: _Config, folder: Path, files: Set[str]) -> SeparateVerifier | None:
    verifier, own = config.verifier, config.verifier.environment
    if verifier.environment_mode != "separate" and not own:
        return None
    built = str(folder / "tests") if "tests/Dockerfile" in files else None
    environment = own or config.environment
    named = ("/logs/artifacts", *config.artifacts)
    return SeparateVerifier(
        own.docker_image if own and own.docker_image else built,
        environment.workdir,
        _setup(environment),
        tuple(each.command for each in verifier.collect),
        tuple(Artifact(each) if isinstance(each, str) else each for each in named),
    )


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
