"""The model never sees this file. It is laid over the copy only for the check."""

import unittest

from pages import page_count
from words import word_count


class Pages(unittest.TestCase):
    def test_a_page_that_is_not_full_counts(self):
        self.assertEqual([page_count(range(n), 5) for n in (0, 1, 5, 6)], [0, 1, 1, 2])


class Words(unittest.TestCase):
    def test_any_white_space_separates_words(self):
        self.assertEqual([word_count(text) for text in ("", "a  b", "a\nb\tc")], [0, 2, 3])
