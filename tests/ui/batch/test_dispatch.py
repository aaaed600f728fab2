from contextlib import closing

import pytest

from triode.actors.batch.output import OutputFolder, Results
from triode.pipeline.batch.runs import Deferred, Spent
from triode.pipeline.errors import TriodeError
from triode.ui.batch.dispatch import Dispatcher, Limits, Progress


@pytest.mark.parametrize(
    ("seconds_per_save", "on_disk"), [(0, [10, 20, 30]), (0.5, [10, 10, 10])], ids=["fast", "slow"]
)
async def test_spending_is_saved_at_once_unless_the_disk_is_slow(
    tmp_path, mock_clock, seconds_per_save, on_disk
):
    """What is on the disk is all that a killed batch leaves."""
    seen = []

    class Output(OutputFolder):
        def save_spent(self, spent, sync=True):
            super().save_spent(spent, sync)
            mock_clock.jump(seconds_per_save * bool(spent.tokens))

    class Pool:
        async def run(self, run, report, retrying):
            for _ in range(3):
                await report(Spent(10, 1))
                seen.append(Results(tmp_path).spent().tokens)
            return Deferred("broken", "gone")

    output, limits = Output(tmp_path, tmp_path / "home"), Limits(1, None, None, None)
    with closing(Progress(1)) as progress, pytest.RaisesGroup(TriodeError, flatten_subgroups=True):
        await Dispatcher(Pool(), None, output, progress, limits).run(iter([[None]]))
    assert seen == on_disk
    assert output.spent() == Spent(30, 3)
