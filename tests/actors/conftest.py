import pytest

from tests.support.agent_scripts import AgentScripts


@pytest.fixture
def scripts(model):
    return AgentScripts(model)
