import pytest

from tests.support.batch import Batch


@pytest.fixture
def batch(harness):
    yield Batch(harness)
    assert not list(harness.home.glob("batch/*")), "a copy was left behind"
