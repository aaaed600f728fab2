"""A turn that compacts again and again, and gets nowhere."""

import pytest

from tests.support.embedded import drive
from tests.support.model.calls import run
from triode.pipeline.protocol.threads import LIMIT_REACHED


@pytest.mark.parametrize("summary_words", [10, 4000])
async def test_rereading_what_each_compaction_drops_is_stopped(harness, model, summary_words):
    (harness.work / "large.txt").write_text("a line of a large file\n" * 600)

    def reply(request):
        return "word " * summary_words if request.asks_for_summary else run("cat large.txt")

    model.always(reply)
    async with drive(harness, model_context_window=8000) as thread:
        turn = await thread.turn("go")
    assert turn.error.codex_error_info == LIMIT_REACHED and "same" in turn.error.message
    assert harness.records("checkpoint") and len(model.requests) < 20
    assert "Files read: large.txt" in model.requests[-1].text
    assert not model.rejections
