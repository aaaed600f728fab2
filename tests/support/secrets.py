"""Made-up secrets. They are generated, so that no scanner takes a test for a leak."""

import random
import re
import string


def made_up(seed, length=32):
    return "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=length))


def private_key(seed):
    """Its text, and its secret lines."""
    lines = [*(made_up(f"{seed}{n}", 64) for n in range(12)), made_up(seed, 22) + "=="]
    edges = [f"-----{edge} RSA PRIVATE KEY-----" for edge in ("BEGIN", "END")]
    return "\n".join([edges[0], *lines, edges[1], ""]), lines


def placeholders(text):
    return re.findall(r"\[redacted:\w+\]", text)


def pieces_shown(text, *secrets):
    """Even a part of a secret counts."""
    pieces = (secret[n : n + 7] for secret in secrets for n in range(len(secret) - 6))
    return [piece for piece in pieces if piece in text]
