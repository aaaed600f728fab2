import pytest

from tests.support.browser import AppUser, chromium
from tests.support.requirements import need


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
