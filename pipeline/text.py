"""Spells out the characters that would act on a terminal or that a reader cannot see."""

import re

# These are compiled at their first use, which most starts never reach.
_UNSEEN_ASCII = "[\x00-\x08\x0b-\x1f\x7f]+"
_UNSEEN = (
    "[\x00-\x08\x0b-\x1f\x7f-\x9f"  # Controls, except the tab and the newline.
    "\u2028\u2029\ud800-\udfff\ufff9-\ufffb"  # Separators, lone surrogates and annotations.
    # Unicode's default ignorable code points, which include the bidirectional controls.
    "\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    "\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]+"
)
# Emoji and scripts such as Persian need one variation selector or joiner after a character.
_SHAPING = "[\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]?[\u200c\u200d]?"
_TAG_FLAGS = {
    "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in f"{region}\x7f")
    for region in ("gbeng", "gbsct", "gbwls")
}


def spelled_out(text: str) -> str:
    """The text with those characters escaped, such as `\\x1b`. Newlines and tabs stay."""
    return re.sub(_UNSEEN_ASCII if text.isascii() else _UNSEEN, _spelling, text)


def spelled_line(text: str) -> str:
    """For a name or a command in a list, where a newline would start a false entry."""
    return spelled_out(text).replace("\n", "\\n")


def _spelling(found: re.Match[str]) -> str:
    run, text = found[0], found.string
    before = text[max(found.start() - 1, 0) : found.start()]
    is_keycap = run == "\ufe0f" and text.startswith("\u20e3", found.end())
    is_shaping = not before.isascii() and re.fullmatch(_SHAPING, run)
    return run if is_keycap or is_shaping or before + run in _TAG_FLAGS else ascii(run)[1:-1]
