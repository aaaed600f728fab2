from itertools import combinations
from statistics import fmean

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from triode.pipeline.batch.runs import Outcome, Spent
from triode.pipeline.batch.scores import Score, compare
from triode.pipeline.batch.summary import Summary, Tally


def score(*tasks, cost=0.5):
    shared = {"status": "completed", "folder": "", "task_digest": "", "steps": 1, "tokens": 100}
    outcomes = (
        Outcome(id=str(number), repeat=repeat, passed=passed, cost=cost, **shared)
        for number, verdicts in enumerate(tasks)
        for repeat, passed in enumerate(verdicts)
    )
    total = Score()
    for outcome in outcomes:
        total.add(outcome)
    return total


def test_the_interval_is_wilsons_and_mere_repetition_does_not_narrow_it():
    once = [[True]] * 8 + [[False]] * 2
    assert score(*once).interval == approx((0.4902, 0.9433), abs=1e-4)
    assert score(*(verdicts * 5 for verdicts in once)).interval == approx(score(*once).interval)


def test_failed_runs_count_towards_the_price_of_a_solved_one():
    cells = score([True], [False], [None]).describe()
    assert (cells["tokens per solved"], cells["cost per solved"]) == ("200", "$1.0000")
    assert "cost per solved" not in score([True], cost=None).describe()


@given(st.lists(st.booleans(), min_size=3, max_size=7), st.integers(1, 3))
def test_pass_at_k_is_the_mean_over_every_choice_of_k_runs(verdicts, k):
    assert score(verdicts).pass_at(k) == approx(fmean(map(any, combinations(verdicts, k))))
    low, high = score(verdicts).interval
    assert low - 1e-9 <= fmean(verdicts) <= high + 1e-9


def test_variants_are_compared_on_shared_tasks_by_the_sign_test():
    before, after = score(*[[False]] * 9, [True], [True]), score(*[[True]] * 9, [False])
    found = compare(before, after)
    assert (found.better, found.worse, found.same) == (9, 1, 0)
    assert (found.difference, found.chance) == approx((0.8, 22 / 1024))


def test_a_task_with_more_runs_weighs_no_more_in_the_mean_score():
    tally, shared = Tally(), {"status": "completed", "folder": "", "task_digest": ""}
    for id, passed in (("a", True), ("b", False), ("b", False), ("b", False)):
        tally.add(Outcome(id=id, passed=passed, score=float(passed), **shared))
    assert tally.mean_score == tally.score.rate == 0.5


def test_variants_share_a_pass_at_k_though_one_has_fewer_scored_runs():
    shared = {"id": "t", "status": "completed", "folder": "", "task_digest": ""}
    verdicts = {"a": [True, False, False], "b": [True, False], "once": [True]}
    outcomes = (
        Outcome(variant=name, repeat=repeat, passed=passed, **shared)
        for name, own in verdicts.items()
        for repeat, passed in enumerate(own)
    )
    variants = Summary(outcomes, {}, Spent()).variants.values()
    assert [variant.describe().get("pass@2") for variant in variants] == ["67%", "100%", None]
