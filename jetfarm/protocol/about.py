"""What a dispatcher tells a producer about one of its lanes."""

import msgspec

from jetfarm.protocol.bodies import sort_of
from jetfarm.protocol.money import Price


class Served(msgspec.Struct, frozen=True):
    """One of the models that a name stands for. With no worker, it has no editions, context or kinds."""

    model: str
    price: Price
    editions: list[str]
    context_tokens: int
    kinds: list[str] = []


class About(msgspec.Struct, frozen=True):
    served: list[Served]
    last_seq: int  # of JOBS
    oldest_seq: int | None  # of the lane's unfinished jobs
    unfinished: int

    def is_wrong_sort(self, kind: str) -> bool:
        """Whether its models are of another sort than the job needs, which no further worker would change."""
        return all(each.kinds and sort_of(kind) not in map(sort_of, each.kinds) for each in self.served)

    def is_past(self, seq: int) -> bool:
        """Whether every job that the lane held up to `seq` has ended, or is gone."""
        return self.oldest_seq is None or self.oldest_seq > seq
