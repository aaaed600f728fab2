import random

import pytest

from triode.pipeline.undo import Authorship, Idle, Patched, Working


def at(seconds):
    """Never a whole second, which would suggest a coarse file system."""
    return 10**18 + int(seconds * 1e9) + 1


def log(*spans, patches=()):
    marks = [mark for start, end in spans for mark in (Working(at(start)), Idle(at(end)))]
    return [Idle(at(0)), *marks, *patches]


def test_a_write_is_the_turns_own_only_while_it_alone_was_at_work():
    chance = random.Random(0)
    for _ in range(50):
        own, *others = ([(s, s + 1) for s in sorted(chance.sample(range(20), 6))] for _ in "abc")
        authorship = Authorship(log(*own), [log(*each) for each in others], at(21))
        for second in range(20):
            span = (second, second + 1)
            alone = span in own and not any(span in each for each in others)
            assert authorship.is_shared(b"f", at(second + 0.5)) != alone


@pytest.mark.parametrize("ctime", [0, at(-3600), at(3600), at(3) - 1])
def test_deletions_and_clocks_that_are_off_or_coarse_take_nothing_from_the_turn(ctime):
    assert not Authorship(log((3.7, 3.8)), [], at(10)).is_shared(b"f", ctime)


def test_a_killed_turn_stops_counting_soon_after_its_last_heartbeat():
    killed = [Idle(at(0)), Working(at(1)), Working(at(4))]
    authorship = Authorship(log((1, 9)), [killed], at(10))
    assert [authorship.is_shared(b"f", at(s)) for s in (2, 4.5, 6)] == [True, True, False]


def test_patches_claim_their_files_whatever_else_runs():
    twice = [Patched(at(2), b"f", at(-9), at(2)), Patched(at(5), b"f", at(2), at(5))]
    theirs = [Patched(at(3), b"gone", at(-9), 0), Patched(at(-1), b"f", 0, at(-1))]
    authorship = Authorship(log(patches=twice), [log((1, 9), patches=theirs)], at(10))
    assert not authorship.is_shared(b"f", at(5))
    assert authorship.is_shared(b"f", at(6)) and authorship.is_shared(b"gone", 0)
