"""What one side made of a workload, and whether two sides made the same."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Answers:
    """In row order: `texts`, or `scores` for each row's choices."""

    seconds: float
    output_tokens: int
    cached_tokens: int
    texts: list[str | None] | None = None
    scores: list[list[float] | None] | None = None


def identical_texts(ours: Answers, theirs: Answers) -> int:
    return sum(a is not None and a == b for a, b in zip(ours.texts or [], theirs.texts or [], strict=True))


def alike(ours: Answers, theirs: Answers) -> bool:
    """Loose enough for 16-bit rounding, and tight enough that no time is won by shorter or wrong answers."""
    if ours.texts and theirs.texts:
        same = [(a or "")[:16] == (b or "")[:16] for a, b in zip(ours.texts, theirs.texts, strict=True)]
    else:
        rows = zip(ours.scores or [], theirs.scores or [], strict=True)
        same = [all(abs(x - y) < 1 for x, y in zip(a, b, strict=True)) if a and b else False for a, b in rows]
    return sum(same) >= len(same) * 2 / 3 and ours.output_tokens >= 0.95 * theirs.output_tokens


def agreement(ours: Answers, theirs: Answers) -> str:
    """Rounding differs between engines, so in 16 bits a long greedy answer often takes another turn somewhere."""
    if ours.texts and theirs.texts:
        return f"{identical_texts(ours, theirs)}/{len(ours.texts)} texts identical"
    rows = list(zip(ours.scores or [], theirs.scores or [], strict=True))
    scored = [(a, b) for a, b in rows if a and b]
    same = sum(a.index(max(a)) == b.index(max(b)) for a, b in scored)
    gap = max((abs(x - y) for a, b in scored for x, y in zip(a, b, strict=True)), default=math.nan)
    return f"{same}/{len(rows)} same best choice; scores within {gap:.2g}"
