import pytest

from tests.support.images import open_registry


@pytest.fixture
def registry(tmp_path):
    with open_registry(tmp_path / "registry") as started:
        yield started
