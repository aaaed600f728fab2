"""Takes what a task's `setup` did to a file out of the model's version of it."""

from difflib import SequenceMatcher


def without_setup(committed: bytes, set_up: bytes, final: bytes) -> bytes | None:
    """`committed` with the changes from `set_up` to `final`. None if both changed the same line.

    Unlike git's merge, it accepts changes to lines that are next to each other.
    """
    if any(b"\0" in text for text in (committed, set_up, final)):
        return None  # Parts of two versions of a database or an archive make a corrupt one.
    old, middle, new = (text.splitlines(keepends=True) for text in (committed, set_up, final))
    blocks = SequenceMatcher(None, middle, old).get_matching_blocks()
    places = {start + n: place + n for start, place, size in blocks for n in range(size)}
    places |= {-1: -1, len(middle): len(old)}
    lines, done = list[bytes](), 0
    for change, start, end, new_start, new_end in SequenceMatcher(None, middle, new).get_opcodes():
        if change == "equal":
            continue
        is_after_known_line = change == "insert" and start - 1 in places
        first = places[start - 1] + 1 if is_after_known_line else places.get(start)
        if first is None or any(places.get(start + n) != first + n for n in range(end - start)):
            return None
        lines += [*old[done:first], *new[new_start:new_end]]
        done = first + end - start
    lines += old[done:]
    # Only the last line may lack its end, or two would become one.
    return b"".join(lines) if all(line.endswith((b"\n", b"\r")) for line in lines[:-1]) else None
