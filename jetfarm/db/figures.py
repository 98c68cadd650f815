"""The ledger's metrics. They count new bills only, so each result counts once among any number of ledgers."""

from collections import Counter
from collections.abc import Iterable, Iterator

from jetfarm.config import Config
from jetfarm.db.bills import Bill
from jetfarm.metrics.samples import OTHER, Histogram, Names, Sample, labelled
from jetfarm.protocol.money import NANOS

TOKEN_KINDS = ("input", "cached_input", "output")


class Figures:
    def __init__(self, config: Config) -> None:
        self._models = Names({*config.models, *config.aliases})
        self._tenants = Names(config.tenants)
        self._codes = Names()
        self._results: Counter[tuple[str, ...]] = Counter()
        self._errors: Counter[tuple[str, ...]] = Counter()
        self._billed: dict[tuple[str, str], list[int]] = {}  # the tokens of each kind, and then nanos
        self._seconds = Histogram("job_seconds", "model", "priority")

    def note(self, new: Iterable[Bill]) -> None:
        for bill in new:
            if bill.served_model:
                model = self._models.label(bill.served_model)
            else:  # a name that a producer made up must not use up a label
                model = bill.model if bill.model in self._models else OTHER
            self._results[model, bill.priority, bill.status] += 1
            if bill.error_code:
                self._errors[model, self._codes.label(bill.error_code)] += 1
                continue
            if bill.status == "ok":
                self._seconds.observe((model, bill.priority), (bill.finished_ns - bill.queued_ns) / 1e9)
            sums = self._billed.get((model, bill.tenant)) or self._billed.setdefault(
                (model, self._tenants.label(bill.tenant)), [0, 0, 0, 0]
            )
            sums[0] += bill.prompt_tokens - bill.cached_tokens
            sums[1] += bill.cached_tokens
            sums[2] += bill.completion_tokens
            sums[3] += bill.cost_nanos

    def samples(self) -> Iterator[Sample]:
        yield Sample("bills_total", self._results.total())
        yield from labelled("results_total", self._results, "model", "priority", "status")
        yield from labelled("errors_total", self._errors, "model", "code")
        yield from self._seconds.samples()
        for (model, tenant), (*tokens, nanos) in self._billed.items():
            yield Sample("billed_total", nanos / NANOS, {"model": model, "tenant": tenant})
            for kind, count in zip(TOKEN_KINDS, tokens, strict=True):
                yield Sample("billed_tokens_total", count, {"model": model, "tenant": tenant, "kind": kind})
