"""triode and the `harbor` package agree. `scripts/test-benchmarks` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harbor.models.task.task import Task
from harbor.models.trajectories import Trajectory

from tests.support.benchmarks import harbor_task
from tests.support.model import call, think, usage
from tests.support.model.calls import run
from triode.actors.batch.harbor import harbor_rows

HARBOR = Path(sys.executable).with_name("harbor")
ENV = os.environ | {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def test_both_read_a_folder_alike(tmp_path):
    subprocess.run(
        [HARBOR, "init", "--task", "example/new"],
        cwd=tmp_path,
        check=True,
        stdin=subprocess.DEVNULL,
        env=ENV,
    )
    (tmp_path / "new/instruction.md").write_text("# canary\n\n# Title\nDo it.\n")
    harbor_task(tmp_path / "own")
    for _, cells in harbor_rows(tmp_path):
        theirs = Task(tmp_path / cells["id"])
        assert cells["prompt"] == theirs.instruction
        assert cells["max_time"] == theirs.config.agent.timeout_sec
        assert cells["max_check_time"] == theirs.config.verifier.timeout_sec


@pytest.mark.timeout(900)
def test_harbor_runs_triode_and_takes_its_trajectory(tmp_path, model):
    def reply(request):
        if "Look." in request.texts("user")[-1]:
            return "Seen."
        spawn = call(
            "call_tool", name="spawn_agent", arguments={"task_name": "look", "message": "Look."}
        )
        work = [think("Write it."), run("echo hello > greeting"), usage(input=100, output=7)]
        serve = run("echo $$ > server; exec sleep 600", yield_time_ms=1000)
        return [work, spawn, serve, "Done."][min(len(request.outputs), 3)]

    model.always(reply)
    task = harbor_task(tmp_path / "task")
    # It needs the model's background job to be alive, and then ends it.
    verifier = "#!/bin/sh\nkill $(cat /app/server) && grep -c hello /app/greeting"
    verifier += " > /logs/verifier/reward.txt\n"
    (task / "tests/test.sh").write_text(verifier)
    (config := tmp_path / "config.toml").write_text(model.config())
    agent = ["--agent", "triode.ui.harbor:Triode", "--agent-kwarg", f"config={config}"]
    places = ["--path", task, "--jobs-dir", tmp_path / "jobs"]
    environment = ["--env", "tests.references.harbor_environment:Bubblewrap"]
    env = ENV | {"PYTHONPATH": os.getcwd()}
    subprocess.run([HARBOR, "run", "--yes", *agent, *places, *environment], env=env, check=True)
    (trial,) = tmp_path.glob("jobs/*/task__*")
    result = json.loads((trial / "result.json").read_text())
    assert not result["exception_info"], result["exception_info"]["exception_message"]
    assert result["verifier_result"]["rewards"] == {"reward": 1}
    assert result["agent_result"]["n_input_tokens"] >= 100
    made = Trajectory.model_validate_json((trial / "agent/trajectory.json").read_text())
    first = next(step for step in made.steps if step.source == "agent")
    assert first.tool_calls[0].arguments == {"cmd": "echo hello > greeting"}
    assert first.observation.results[0].content and first.metrics.completion_tokens == 7
    assert made.subagent_trajectories[0].steps[-1].message == "Seen."
