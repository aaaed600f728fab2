import subprocess
import sys

from triode.actors.storage.log import MAX_LOG_BYTES

FLOOD = """
import logging, pathlib, sys
from triode.actors.storage.log import MAX_LOG_BYTES, log_to

log_to(pathlib.Path(sys.argv[1]))
log = logging.getLogger("triode.test")
for _ in range(3 * MAX_LOG_BYTES // 3000):
    log.info("雪" * 1000)
log.error("x" * 2 * MAX_LOG_BYTES, exc_info=ValueError("y" * 2 * MAX_LOG_BYTES))
log.info("the last words")
"""


def test_a_flood_leaves_two_private_files_within_the_cap_and_nothing_on_the_screen(tmp_path):
    done = subprocess.run([sys.executable, "-c", FLOOD, tmp_path], capture_output=True, check=True)
    newer, older = files = sorted((tmp_path / "log").iterdir())
    assert not (done.stdout or done.stderr)
    assert "the last words" in newer.read_text() and older.name == "triode.log.1"
    assert all(f.stat().st_size <= MAX_LOG_BYTES and not f.stat().st_mode & 0o077 for f in files)
