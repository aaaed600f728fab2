import pytest
import trio

from tests.support.requirements import need
from tests.support.sandbox import CONFINED, machine  # noqa: F401
from triode.actors.sandbox import describe_backend
from triode.pipeline.errors import TriodeError

_problems = {}


@pytest.fixture(autouse=True)
def skip_without_requirements(request, machine):  # noqa: F811
    """Checked here, since a skip from inside an async test loses its reason."""
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    need("bash", "git", "curl", "setsid", given.get("shell", "sh"))
    need(*{"node", "cc"} & {given.get("row")})
    for backend in {given["backend"]} & {*CONFINED} if "backend" in given else CONFINED:
        if backend not in _problems:
            _problems[backend] = trio.run(problem_with, machine.settings(backend))
        if _problems[backend]:
            pytest.skip(_problems[backend])


async def problem_with(settings):
    try:
        await describe_backend(settings)
    except TriodeError as error:
        return str(error)
    return None
