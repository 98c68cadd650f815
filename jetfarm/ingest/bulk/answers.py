"""What a run keeps of a result. Journals store it, so a field may be added, but never changed."""

from array import array

import msgspec

from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Choice, Error, Result

CANCELLED = Error("cancelled", "The job was cancelled.", retryable=True)


class Answer(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    choices: list[Choice] = []  # without their token ids
    scores: list[float] = []
    score_tokens: list[int] = []
    vectors: list[bytes] = []  # float32
    at: int = 0  # Unix seconds

    def vector(self, index: int) -> list[float]:
        return array("f", self.vectors[index]).tolist()


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """How a job ended. One that was cancelled may have a cost, as well as an error."""

    answer: Answer | Error
    usage: Usage = Usage()
    cost_nanos: int = 0
    served_model: str = ""
    edition: str = ""


def outcome_of(result: Result) -> Outcome:
    answer: Answer | Error | None = CANCELLED if result.status == "cancelled" else result.error
    if answer is None:
        answer = Answer(
            [msgspec.structs.replace(each, token_ids=[]) for each in result.choices],
            result.scores or [],
            result.score_tokens or [],
            [array("f", vector).tobytes() for vector in result.embeddings or ()],
            result.finished_ns // 10**9,
        )
    return Outcome(answer, result.usage, result.cost_nanos, result.served_model, result.edition)
