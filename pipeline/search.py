"""How text is prepared for a search, and how its words and its meaning make one score."""

import itertools
import re
from collections.abc import Mapping

PASSAGE_CHARS = 500
# Chosen on bench/recall/tuning.jsonl. A text with all of a query's words gains this much.
_WORDS_WEIGHT = 0.3
_WORDS_ALONE = 0.75  # The score of such a text if it has no vector, as a command has none.
_LEAST_SIMILARITY = 0.2  # Unrelated sentences score below this.
_MAX_TERMS = 40
# Scripts that put no spaces between words. Each of their letters counts as one.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
_CHANGE_OF_CASE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_MIXED_CASE = re.compile(r"\b[A-Za-z][a-z0-9]{0,40}[A-Z][A-Za-z0-9]{0,80}\b")
_WORD = re.compile(r"[^\W_]+")
_FILLERS = {
    *("a", "about", "an", "and", "are", "can", "did", "do", "does", "for", "how", "i", "in", "is"),
    *("it", "my", "of", "on", "or", "our", "s", "that", "the", "to", "was", "we", "were", "what"),
    *("when", "where", "which", "who", "why", "with"),
}


def passages_of(text: str) -> list[str]:
    """Cuts a text at its lines, sentences or words. "…" marks where it goes on."""
    text, pieces, start = text.strip(), [], 0
    while start < len(text):
        end = start + PASSAGE_CHARS
        if end < len(text):
            cuts = (text.rfind(mark, end - PASSAGE_CHARS // 2, end) for mark in ("\n", ". ", " "))
            end = next((cut + 1 for cut in cuts if cut > 0), end)
        pieces.append(f"{'…' * bool(start)}{text[start:end].strip()}{'…' * (end < len(text))}")
        start = end
    return pieces


def spaced(text: str) -> str:
    """The text with spaces between all its words. `useCart` is found whole or by its parts."""
    whole = " ".join(_MIXED_CASE.findall(text))
    return f"{_split(text)} {whole}"


def terms_of(query: str) -> list[str]:
    """The words and phrases to look for. An identifier counts as a phrase too."""
    terms: list[str] = _MIXED_CASE.findall(query)
    for typed in query.split():
        terms += (words := _WORD.findall(_split(typed)))
        if _UNSPACED_LETTER.search(typed):
            terms += map(" ".join, itertools.pairwise(words))
        elif len(words) > 1 and len(words[-1]) > 1:
            terms.append(" ".join(words))
    unique = [*dict.fromkeys(term.lower() for term in terms)]
    return ([term for term in unique if term not in _FILLERS] or unique)[:_MAX_TERMS]


def best_first(by_words: Mapping[int, float], by_meaning: Mapping[int, float]) -> list[int]:
    """The keys of the texts that match, where the higher key wins a tie.

    `by_words` is about 1 for a text with all of the query's words, and small if it lacks the rare
    ones. So words decide for an identifier, and hardly disturb a paraphrase, as merging the two
    orders would. `by_meaning` has cosines, for the texts that have a vector.
    """

    def score(key: int) -> tuple[float, int]:
        words = min(by_words.get(key, 0), 1.5)
        if key not in by_meaning:
            return words * _WORDS_ALONE, key
        # Cubed, since a text with just some of a question's words is seldom its answer.
        return by_meaning[key] + _WORDS_WEIGHT * min(words, 1) ** 3, key

    similar = (key for key, cosine in by_meaning.items() if cosine >= _LEAST_SIMILARITY)
    return sorted({*by_words, *similar}, key=score, reverse=True)


def _split(text: str) -> str:
    return _UNSPACED_LETTER.sub(r" \g<0> ", _CHANGE_OF_CASE.sub(" ", text))
