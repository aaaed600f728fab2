import pytest

from tests.support.browser import AppUser, chromium
from tests.support.requirements import need
from tests.support.terminal_user import TerminalUser


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with chromium() as started:
        yield started


@pytest.fixture
def user(harness, browser):
    user = AppUser(harness, browser)
    yield user
    user.close()


@pytest.fixture
def shop(harness):
    with TerminalUser(harness) as terminal_user:
        harness.git("add", ".")
        harness.git("commit", "-qm", "Start")
        yield terminal_user
