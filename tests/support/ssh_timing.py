"""Times steps here and over ssh on loopback: `python -m tests.support.ssh_timing`."""

import tempfile
from collections import defaultdict
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from time import perf_counter

from tests.support.harness import Harness
from tests.support.model import ScriptedModel
from tests.support.model.calls import edit, run
from tests.support.sshd import open_box

RUNS, STEPS = 5, 40
CALLS = {"command": lambda n: run(f"echo {n}"), "edit": lambda n: edit("a", n - 1, n)}


def time_run(harness, environment, make_call):
    """The seconds until the first request, and those of the median step."""
    times = []

    def reply(_):
        times.append(perf_counter())
        return make_call(len(times)) if len(times) <= STEPS else "Done."

    harness.model.always(reply)
    start = perf_counter()
    harness.exec("--env", environment, "Work.")
    return times[0] - start, median(later - earlier for earlier, later in pairwise(times))


def main():
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ScriptedModel() as model:
        harness = Harness(Path(folder).resolve(), model)
        with open_box(harness) as box:
            places = {"local": harness.work, box.address: box.work}
            for _, place, kind in product(range(RUNS), places, CALLS):
                (places[place] / "a").write_text("0\n")
                start, step = time_run(harness, place, CALLS[kind])
                seconds["start", place].append(start)
                seconds[kind, place].append(step)
    for (kind, place), values in sorted(seconds.items()):
        print(f"{kind:8} {place:20} {median(values) * 1000:7.1f} ms")


if __name__ == "__main__":
    main()
