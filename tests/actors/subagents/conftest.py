import pytest

from tests.support.agent_scripts import AgentScripts


@pytest.fixture
def crew(model):
    return AgentScripts(model)
