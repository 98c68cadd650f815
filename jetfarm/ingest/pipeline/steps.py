"""What each kind of step asks of a model, and the outputs that it makes of the answer."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from jetfarm.ingest.bulk.answers import Answer, Outcome
from jetfarm.ingest.bulk.extraction import ExtractTable
from jetfarm.ingest.bulk.plan import KEY_BYTES
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.shapes import Shape, listed_texts
from jetfarm.ingest.bulk.template import Template, cell_text
from jetfarm.ingest.pipeline.conditions import Condition, present
from jetfarm.ingest.tables.rows import NewColumn, Row

if TYPE_CHECKING:
    from jetfarm.ingest.pipeline.corpus import Corpus

CONFIDENCE = NewColumn("confidence", "number")
RANKED = (
    NewColumn("documents", "texts"),
    NewColumn("ids", "texts"),
    NewColumn("scores", "floats"),
    NewColumn("top_score", "number"),
)


class Prose(Template):
    """An earlier step's list of texts stands as paragraphs. The input's own lists are JSON text by now."""

    def texts(self, row: Row) -> list[str]:
        return [_prose(row, name) for name in self.columns]


def _prose(row: Row, name: str) -> str:
    held = row.cells[name]
    is_texts = isinstance(held, list) and all(isinstance(each, str) for each in held)
    return "\n\n".join(listed_texts(row, name)) if is_texts else cell_text(row, name)


@dataclass(kw_only=True)
class Step:
    name: str
    kind: str
    fields: Sequence[NewColumn]  # its outputs, without its name
    when: Sequence[Condition]
    reads: Mapping[str, str]  # each column or output that it uses, with the key that names it
    after: frozenset[str] = frozenset()  # the steps whose outputs are among those


@dataclass(kw_only=True)
class First(Step):
    """The one step with no model."""

    of: Sequence[str]

    def outputs(self, values: Mapping[str, object]) -> list[object]:
        return next(([values[name], name] for name in self.of if present(values[name]) is not None), [None, None])


@dataclass(kw_only=True)
class ModelStep(Step):
    model: str
    job_kind: str
    shape: Shape
    needs: Sequence[str]  # what it cannot run without
    extra: Mapping[str, object] = field(default_factory=dict)  # for the job's body
    is_sampled: bool = False

    @functools.cached_property
    def _setting(self) -> bytes:
        return hashlib.sha256(msgspec.json.encode([self.shape.setting, self.extra], order="sorted")).digest()

    def key(self, question: bytes, salt: bytes) -> bytes:
        """Journals hold it, so its spelling must never change. It has nothing of other steps but their answers."""
        return hashlib.sha256(b"%b%d %b%b" % (self._setting, len(salt), salt, question)).digest()[:KEY_BYTES]

    def order(self, question: bytes) -> Order:
        order = self.shape.order(question)
        order.fields.update(self.extra)
        return order

    def judged(self, outcome: Outcome) -> Outcome:
        return self.shape.judged(outcome) if isinstance(self.shape, ExtractTable) else outcome

    def outputs(self, row: Row, question: bytes, outcome: Outcome) -> list[Any]:
        """Of an outcome that is no error."""
        return list(self.shape.values(question, outcome, "")[:-1])


class Generate(ModelStep):
    def outputs(self, row: Row, question: bytes, outcome: Outcome) -> list[Any]:
        outputs = super().outputs(row, question, outcome)
        if "logprobs" in self.extra and isinstance(outcome.answer, Answer):
            logprobs = [each.logprob for each in outcome.answer.choices[0].logprobs or ()]
            outputs.append(math.exp(sum(logprobs) / len(logprobs)) if logprobs else 0.0)
        return outputs


class Score(ModelStep):
    def outputs(self, row: Row, question: bytes, outcome: Outcome) -> list[Any]:
        logprobs, best, probabilities, best_text = super().outputs(row, question, outcome)
        return [logprobs, best, probabilities, best_text, probabilities[best]]


@dataclass(kw_only=True)
class Retrieve(ModelStep):
    """Its job embeds the query, and `outputs` gives only that vector. The search follows, for many rows at once."""

    corpus: "Corpus"
    top: int


@dataclass(kw_only=True)
class Rerank(ModelStep):
    documents: str
    top: int | None
    ids: str | None = None  # the output that has the documents' ids

    def outputs(self, row: Row, question: bytes, outcome: Outcome) -> list[Any]:
        [scores], documents = super().outputs(row, question, outcome), listed_texts(row, self.documents)
        ids = listed_texts(row, self.ids) if self.ids else [str(index) for index in range(len(documents))]
        best = sorted(range(len(documents)), key=lambda index: -scores[index])[: self.top]
        return ranked(*([each[index] for index in best] for each in (documents, ids, scores)))


def ranked(documents: list[str], ids: list[str], scores: list[Any]) -> list[object]:
    return [documents, ids, scores, scores[0]]
