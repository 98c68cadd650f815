"""What every drafter hands over."""

import enum
from dataclasses import dataclass


class Source(enum.IntEnum):
    OWN = 0  # the prompt and the answer so far
    EARLIER = 1  # the tenant's earlier answers
    MODEL = 2


@dataclass(frozen=True, slots=True)
class Guess:
    """A sequence's next tokens, each with its drafter's grade: how sure that is, on a scale of its own."""

    source: Source
    tokens: tuple[int, ...]
    grades: tuple[int, ...]
