"""triode as an agent for Harbor: `harbor run --agent triode.ui.harbor:Triode`.

Harbor imports this module, and nothing in triode does. It installs the very code that it was
imported from in the task's container, and runs `triode exec` there. The container is the sandbox.
"""

import json
import shlex
import shutil
import tempfile
import tomllib
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import tomlkit
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from harbor.models.trajectories import Trajectory

from triode.pipeline.models.built_in import BUILT_IN
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.trajectory import Json, trajectory
from triode.version import __version__

_INSTALLED = "/installed-agent"
_TRIODE = f"{_INSTALLED}/venv/bin/python -I -m triode"
_HAS_PYTHON = "python3 -c 'import ensurepip, tomllib' 2>/dev/null"
_WITH_PIP = "python3 -m venv venv && venv/bin/pip install -qr requirements.txt"
_WITH_UV = """
curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$PWD/uv sh &&
UV_PYTHON_INSTALL_DIR=$PWD/python uv/uv venv -q --python 3.12 venv &&
uv/uv pip install -q --python venv -r requirements.txt"""
# The verifier may need the model's servers, so triode stays behind with them after its last event.
# Work that a limit cut short is graded too.
_RUN = """
mkdir -p {home} && ln -sf {installed}/config.toml {home}/ && : > {events} || exit
TRIODE_HOME={home} nohup {command} < {installed}/prompt.md > {events} 2> {errors} &
has_ended() {{ tail -n 1 {events} | grep -qE '^."type":"turn[.](completed|failed)"'; }}
is_running() {{ grep -qs '^State:[^ZX]*(' /proc/$1/status; }}
while is_running $! && ! has_ended; do sleep 1; done
rm -f {home}/config.toml; chmod -R a+rX {home}; cat {errors} >&2; tail -n 1 {events}
tail -n 1 {events} | grep -qE '"reason":"(completed|max_[a-z]+|repeating|check_failed)"'
"""


class Triode(BaseInstalledAgent):  # type: ignore[misc]
    """Takes `--model PROVIDER/MODEL`, and a config.toml as `--agent-kwarg config=FILE`."""

    capabilities = AgentCapabilities(atif=True, native_config=True)

    @staticmethod
    def name() -> str:
        return "triode"

    def version(self) -> str:
        return __version__

    async def install(self, environment: BaseEnvironment) -> None:
        with tempfile.TemporaryDirectory() as folder:
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(Path(__file__).parents[1], f"{folder}/code/triode", ignore=ignored)
            needed = (line for line in requires("triode") or () if "extra ==" not in line)
            Path(folder, "requirements.txt").write_text("\n".join(needed))
            await environment.upload_dir(folder, _INSTALLED)
        lacks_python = (await environment.exec(command=_HAS_PYTHON, user="root")).return_code
        if lacks_python:
            await self.ensure_system_dependencies(environment, ("curl",))
        script = (
            f"cd {_INSTALLED} && {_WITH_UV if lacks_python else _WITH_PIP} && "
            f'echo "$PWD/code" > "$(echo venv/lib/*/site-packages)/triode.pth" && chmod -R a+rX .'
        )
        await self.exec_as_root(environment, command=script)

    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        logs = self.environment_logs_dir
        files = {"config.toml": tomlkit.dumps(self._settings())}
        files["prompt.md"] = self.render_instruction(instruction)
        for name, content in files.items():  # Not in the logs, since a config can hold a key.
            await self._upload_config_text(
                environment, content=content, remote_path=f"{_INSTALLED}/{name}", filename=name
            )
        flags = ["--dangerously-bypass-approvals-and-sandbox", "--skip-git-repo-check", "--json"]
        flags += ["--keep-jobs", *(["--model", self.model_name] if self.model_name else [])]
        script = _RUN.format(
            command=f"{_TRIODE} exec {shlex.join(flags)} -",
            installed=_INSTALLED,
            home=shlex.quote(f"{logs}/home"),
            events=shlex.quote(f"{logs}/triode.jsonl"),
            errors=shlex.quote(f"{logs}/triode.log"),
        )
        await self.exec_as_agent(environment, command=script, env=self._provider_variables())

    def populate_context_post_run(self, context: AgentContext) -> None:
        if not (made := self.convert_trajectory(self.logs_dir)):
            return
        (self.logs_dir / "trajectory.json").write_text(json.dumps(made.to_json_dict(), indent=2))
        totals = made.final_metrics
        context.n_input_tokens = totals.total_prompt_tokens
        context.n_cache_tokens = totals.total_cached_tokens
        context.n_output_tokens = totals.total_completion_tokens
        context.cost_usd = totals.total_cost_usd

    def convert_trajectory(self, logs_dir: Path) -> Trajectory | None:
        home = logs_dir / "home"
        if not (threads := sorted(home.glob("threads/*.jsonl"))):
            return None
        made = _read(threads[-1])
        subagents = map(_read, sorted(home.glob(f"subagents/{made['session_id']}/threads/*.jsonl")))
        made["subagent_trajectories"] = [each for each in subagents if each["steps"]] or None
        return Trajectory.model_validate(made) if made["steps"] else None

    def _settings(self) -> dict[str, Any]:
        given = self.config_source or {}
        if isinstance(given, Path):
            given = tomllib.loads(given.read_text(encoding="utf-8-sig"))
        servers = {
            server.name: {"command": server.command, "args": server.args}
            if server.command
            else {"url": server.url, "http_headers": server.headers}
            for server in self.mcp_servers
        }
        servers |= given.get("mcp_servers", {})
        return {"undo": {"enabled": False}, **given, "mcp_servers": servers}

    def _provider_variables(self) -> dict[str, str]:
        """Only the chosen provider's key enters the container. `--agent-env` adds others."""
        if not (provider := BUILT_IN.get((self.model_name or "").partition("/")[0])):
            return {}
        names = filter(None, (*provider.key_variables, provider.url_variable))
        return {name: value for name in names if (value := self._get_env(name))}


def _read(file: Path) -> Json:
    return trajectory(Transcript(file.read_bytes(), bytes, file.name).between(0))
