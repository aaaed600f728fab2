import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.batch import Batch
from tests.support.waiting import wait_until

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


@pytest.fixture
def batch(harness):
    yield Batch(harness)
    assert not list(harness.home.glob("batch/*")), "a copy was left behind"


@pytest.fixture
def cluster(harness):
    """The scheduler's address, and the workers' processes. Each has a home and a key of its own."""
    pytest.importorskip("distributed", reason="needs the `cluster` extra")
    with ExitStack() as stack:

        def start(role, *arguments, **env):
            argv = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOOPBACK, *arguments]
            log = stack.enter_context((harness.folder / "dask.log").open("a"))
            process = subprocess.Popen(argv, cwd=harness.temp, env=harness.env | env, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        found_in = harness.folder / "scheduler.json"
        start("scheduler", "--port", "0", "--scheduler-file", found_in)
        workers = []
        for name in ("one", "two"):
            (home := harness.folder / name).mkdir()
            config = harness.model.config(experimental_bearer_token=f"key-{name}")
            (home / "config.toml").write_text(config)
            flags = ["--scheduler-file", found_in, "--no-nanny", "--nthreads", "1"]
            workers.append(start("worker", *flags, TRIODE_HOME=str(home)))
        wait_until(lambda: found_in.exists() and found_in.read_text().endswith("}"))
        yield json.loads(found_in.read_text())["address"], workers
