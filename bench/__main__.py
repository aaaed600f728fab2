"""Measures triode, and Codex and pi beside it, against a scripted model."""

import argparse
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from bench import system
from bench.agents import find_codex, find_pi, find_triode
from bench.harness import Harness
from bench.model import start_model
from bench.runner import Report, check_sandbox, run_workload
from bench.tables import markdown
from bench.workload import WorkNotDone
from bench.workloads import WORKLOADS

# Not /tmp: it is often in memory, and the sandboxes treat it specially.
SCRATCH_PARENT = "/var/tmp"
QUICK = [name for name, workload in WORKLOADS.items() if not workload.slow]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--codex", type=Path, metavar="PATH", help="the codex command")
    parser.add_argument("--pi", type=Path, metavar="PATH", help="the pi command")
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, metavar="NAME", help=f"of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="per agent (default: 5)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    for program in (options.codex, options.pi):
        if program and not program.is_file():
            parser.error(f"there is no file {program}")
    return options


def measure(options: argparse.Namespace) -> Report:
    peers = ((find_codex, options.codex), (find_pi, options.pi))
    agents = [find_triode(), *(find(program) for find, program in peers if program)]
    report = Report(
        command=f"python -m bench {shlex.join(sys.argv[1:])}",
        machine=system.describe_machine(),
        versions={agent.name: agent.version() for agent in agents},
    )
    with tempfile.TemporaryDirectory(dir=SCRATCH_PARENT) as folder, start_model() as model:
        for agent in agents:
            check_sandbox(Harness(agent, model, Path(folder)))
        for name, workload in WORKLOADS.items():
            if name in (options.only or QUICK):
                run_workload(workload, agents, model, Path(folder), options.runs, report)
    return report


def publish(report: Report, folder: Path) -> None:
    # Only now: matplotlib starts threads, and a process with threads cannot change namespaces.
    from bench.plots import draw

    (folder / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    (folder / "results.md").write_text(markdown(report))
    draw(report, folder)
    print(markdown(report))


def main() -> None:
    options = parse_arguments()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        # By an exception, so that the agent, the model and the scratch folder go too.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        system.leave_the_network()
        system.adopt_orphans()
        report = measure(options)
    except (OSError, subprocess.CalledProcessError, WorkNotDone) as error:
        sys.exit(f"The benchmarks cannot run: {error}")
    publish(report, options.out)
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
