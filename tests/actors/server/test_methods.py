from collections import Counter

from triode.actors.server.methods import handler_tables
from triode.pipeline.protocol import catalog
from triode.pipeline.protocol.requests import SessionRequest


def test_every_request_has_exactly_one_handler():
    kinds = catalog.client_requests().values()
    by_the_session = [kind for kind in kinds if issubclass(kind, SessionRequest)]
    by_the_server = [kind for table in handler_tables() for kind in table]
    assert Counter(by_the_session + by_the_server) == Counter(kinds)
