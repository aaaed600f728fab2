import pytest

from tests.support.terminal_user import TerminalUser


@pytest.fixture
def terminal_user(harness):
    with TerminalUser(harness) as user:
        yield user
