import pytest

from triode.pipeline.batch.unmixing import without_setup


@pytest.mark.parametrize(
    ("set_up", "final", "expected"),
    [
        ("abcS", "abMS", "abM"),
        ("Sabc", "SMabc", "Mabc"),
        ("abcS", "abcSM", "abcM"),
        ("aSc", "MScN", "MbcN"),
        ("ac", "a", "ab"),
        ("aSc", "aMc", None),
        ("aSTc", "aSMTc", None),
        ("ac", "M", None),
    ],
)
def test_only_the_models_lines_reach_the_committed_file(set_up, final, expected):
    def lines(letters):
        return letters and "".join(f"{letter}\n" for letter in letters).encode()

    assert without_setup(lines("abc"), lines(set_up), lines(final)) == lines(expected)


def test_binary_files_are_not_merged():
    assert without_setup(b"\0a\nb\n", b"\0a\nb\nS\n", b"\0M\nb\nS\n") is None
