"""Measures how well and how fast past threads are searched: `python -m bench.memory_search SPLIT`.

SPLIT names a file of questions in `recall/`. Their answers are hidden among the paragraphs of this
repository's manual and the other file's answers. It needs the extra `memory`.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from triode.actors.search.embedding import Embedder, Vectors
from triode.actors.storage.passages import PassageIndex
from triode.actors.storage.store import ThreadStore
from triode.pipeline.config.schema import Memories

HERE = Path(__file__).parent
LARGE = 100_000


class OneVectorFor16(Embedder):
    """Fills a large index sooner. A search costs the same whatever the vectors are."""

    def embed(self, texts: list[str]) -> Vectors:
        return super().embed([texts[0][:80]]).repeat(len(texts), axis=0)


def questions(split: str) -> list[dict[str, str]]:
    return [*map(json.loads, (HERE / "recall" / f"{split}.jsonl").read_text().splitlines())]


def indexed(folder: Path, lines: list[str], embedder: Embedder) -> PassageIndex:
    index = PassageIndex(folder / f"{len(lines)}.md")
    index.catch_up(ThreadStore(folder), "\n".join(lines), bool, lambda: None)
    while index.embed_some(embedder):
        pass
    return index


def main(split: str) -> None:
    asked, model = questions(split), Memories().embedding_model
    embedder = Embedder(model)
    pages = (page.read_text() for page in sorted(HERE.parent.glob("docs/*.md")))
    others = [line for page in pages for line in page.splitlines() if len(line) > 60]
    answers = [each["answer"] for name in ("tuning", "held-out") for each in questions(name)]
    with tempfile.TemporaryDirectory() as folder:
        index = indexed(Path(folder), answers + others, embedder)
        print(f"In the top five, among {len(answers + others):,} texts:")
        for name, used in (("words", None), ("words and meaning", embedder)):
            hits = defaultdict(list)
            for each in asked:
                found = [entry.text for entry in index.search(each["question"], used, 5, bool)]
                hits[each["kind"]].append(each["answer"] in found)
                hits["all"].append(each["answer"] in found)
            print(f"  {name}:", *(f"{kind} {sum(h)}/{len(h)}" for kind, h in sorted(hits.items())))
        if "--speed" not in sys.argv:
            return
        words, chance = " ".join(answers * 5 + others).split(), random.Random(0)
        lines = [" ".join(chance.choices(words, k=50)) for _ in range(LARGE)]
        index, times = indexed(Path(folder), lines, OneVectorFor16(model)), []
        for each in asked:
            began = time.perf_counter()
            index.search(each["question"], embedder, 5, bool)
            times.append((time.perf_counter() - began) * 1e3)
        first, median, most = times[0], statistics.median(times), max(times[1:])
        print(f"{LARGE:,} passages: first {first:.0f} ms, median {median:.0f}, slowest {most:.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
