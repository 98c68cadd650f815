"""Samples in Prometheus's text format."""

from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from jetfarm.metrics.catalogue import CATALOGUE, PREFIX
from jetfarm.metrics.samples import Sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # which every Prometheus reads


def exposed(samples: Iterable[Sample]) -> bytes:
    return generate_latest(_Snapshot(samples))


class _Snapshot(Collector):
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = samples

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Metric] = {}
        for sample in self._samples:
            kind, name, labels = CATALOGUE.get(sample.name), PREFIX + sample.name, dict(sample.labels)
            if kind is None or len(sample.counts) != (kind.type == "histogram") * (len(kind.ends) + 1):
                continue  # from a role of another version
            if name not in metrics:
                metrics[name] = Metric(name.removesuffix("_total"), kind.help, kind.type)
            add = metrics[name].add_sample
            if sample.counts:
                for end, count in zip((*kind.ends, float("inf")), accumulate(sample.counts), strict=True):
                    add(f"{name}_bucket", labels | {"le": floatToGoString(end)}, count)  # type: ignore[no-untyped-call]
                add(f"{name}_count", labels, sum(sample.counts))
            add(f"{name}_sum" if sample.counts else name, labels, sample.value)
        return metrics.values()
