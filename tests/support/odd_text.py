"""Text that is hard on a Markdown parser, a layout or a terminal."""

from hypothesis import strategies as st

PIECES = [
    *("\n", "\n", "\n", "\n\n", " ", "  ", "    ", "\t", "\r", "\r\n", "\xa0", "a", "word ", "W"),
    *("- ", "* ", "+ ", "-", "1. ", "2) ", "123456789. ", "> ", ">", "# ", "## User", "===", "---"),
    *("*", "**", "_", "~~", "~~~", "`", "``", "```", "```python\n", "\\", "|", "|-|-|\n", "a|b\n"),
    *("[", "]", "(", ")", "![", "](", "!", "[x]", "[x]: ", ":", '"', "<", "&", "&lt;", "&#10;"),
    *("<script>", "<img src=x>", "<!--", "<javascript:x>", "](javascript:x)", "](//a.test/i)"),
    *("javascript&colon;x", "&amp;colon;", "http://a.test/", "&#x202e;", "&#27;", "&#32;"),
    *("\x1b[2J", "\x1b]0;", "\x07", "\0", "\x9b", "\u202e", "\u2028", "山", "\u0301", "👩\u200d💻"),
    *("@@ -1 +1 @@\n", "diff --git ", 'diff --git "a\\x" "b/\\x"\n'),
]
_runs = st.tuples(st.sampled_from(PIECES), st.sampled_from([1] * 20 + [2, 3, 40]))
odd_text = st.lists(_runs, max_size=30).map(lambda runs: "".join(piece * n for piece, n in runs))
