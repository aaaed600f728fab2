"""What one `exec` costs before it does any work."""

from bench.harness import Harness
from bench.workload import Row, Workload


def start(harness: Harness) -> list[float]:
    """Twice in one home, because the first start also makes databases and caches."""
    with harness.in_one_home() as at_home:
        fresh, used = (at_home.exec([], harness.repository()) for _ in range(2))
    return [
        fresh.start_ms,
        used.start_ms,
        fresh.peak_mb,
        fresh.conversation.first_request_bytes / 1e3,
    ]


WORKLOADS = [
    Workload(
        "start",
        start,
        [
            Row("Cold start to the first request, fresh home", "ms"),
            Row("Cold start to the first request, used home", "ms"),
            Row("Peak memory of one `exec`", "MB"),
            Row('First request for "hi"', "KB"),
        ],
        with_pi=True,
    ),
]
