import pytest
import trio

from tests.support.requirements import need
from tests.support.sandbox import CONFINED
from triode.actors.sandbox import describe_backend
from triode.pipeline.errors import TriodeError

_problems = {}


@pytest.fixture(autouse=True)
def supplies(request, site):
    """Checked here, since a skip from inside an async test loses its reason."""
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    need("bash", "git", "curl", "perl", "nsenter", "setsid", given.get("shell", "sh"))
    need(*{"node", "cc"} & {given.get("row")})
    for way in {given["way"]} & {*CONFINED} if "way" in given else CONFINED:
        if way not in _problems:
            _problems[way] = trio.run(problem_with, site.settings(way))
        if _problems[way]:
            pytest.skip(_problems[way])


async def problem_with(settings):
    try:
        await describe_backend(settings)
    except TriodeError as error:
        return str(error)
    return None
