"""Long and rough use."""

import psutil
import pytest

from tests.support.model import call
from tests.support.stress import StressTest


@pytest.mark.parametrize("seed", [1, 2])
async def test_random_interruptions_leak_nothing_and_lose_nothing(harness, seed):
    stress = StressTest(harness, seed)
    await stress.run(rounds=96)
    kinds = (
        "interrupt",
        "steer",
        "kill",
        "kill after steering",
        "approval",
        "merge",
        "kill in a merge",
        "compaction",
        "check",
        "queue start",
        "queue update",
        "queue reorder",
    )
    assert [kind for kind in kinds if not stress.counts[kind]] == []


def test_a_turn_of_2000_steps_keeps_flat_memory(harness, model):
    memory, sizes = [], []

    def reply(request):
        model.requests.clear()
        sizes.append(len(request.raw))
        if request.asks_for_summary:
            return "summary"
        memory.append(psutil.Process(process.pid).memory_info().rss)
        step = {"step": f"{len(memory)} " + "x" * 1000, "status": "pending"}
        return call("update_plan", plan=[step]) if len(memory) < 2000 else "done"

    model.always(reply)
    harness.configure("model_context_window = 10000\nmax_steps = 3000")
    with harness.start("exec", "go") as process:
        assert process.communicate()[0] == "done\n"
    assert len(harness.records("checkpoint")) > 50 and max(sizes) < 50_000
    assert max(memory[1500:]) - max(memory[:500]) < 4 * 2**20
