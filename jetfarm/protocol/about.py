"""What a dispatcher tells a producer about one of its lanes."""

import msgspec

from jetfarm.protocol.money import Price


class Served(msgspec.Struct, frozen=True):
    """One of the models that a name stands for. With no worker, it has no editions and no context."""

    model: str
    price: Price
    editions: list[str]
    context_tokens: int


class About(msgspec.Struct, frozen=True):
    served: list[Served]
    last_seq: int  # of JOBS
    oldest_seq: int | None  # of the lane's unfinished jobs
    unfinished: int

    def is_past(self, seq: int) -> bool:
        """Whether every job that the lane held up to `seq` has ended, or is gone."""
        return self.oldest_seq is None or self.oldest_seq > seq
