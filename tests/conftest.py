import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.support.config_dirs import ConfigDirs
from tests.support.harness import Harness
from tests.support.model import ScriptedModel
from tests.support.requirements import need

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A run in a shell's background ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_ignore = [] if sys.platform == "win32" else ["windows"]


@pytest.fixture
def config_dirs(tmp_path):
    return ConfigDirs(tmp_path)


@pytest.fixture
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture
def harness(tmp_path, model):
    """After each test, no process is left and triode has logged no fault of its own."""
    need("git", *["bash"] * (sys.platform != "win32"))
    harness = Harness(tmp_path, model)
    yield harness
    harness.check_nothing_is_left()


@pytest.fixture
def bubblewrap(harness):
    """For a test that names this back end."""
    tried = harness.run("sandbox", "-c", "sandbox.backend=bubblewrap", "--", "true", code=None)
    if tried.returncode:
        pytest.skip(f"needs bubblewrap: {tried.stderr}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where everything that the tests need was supplied, a skip hides a fault."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.getenv("TRIODE_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped: {report.longrepr[2]}"
    return report
