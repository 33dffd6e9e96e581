"""The fleet's metrics: those of its replicas added up, and the gateway's own."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from firstword.cluster.messages import ReplicaStatus

_Series = tuple[str, str, tuple[tuple[str, str], ...]]  # Its family, its name and its labels.
_REMEMBERED_REPLICAS = 1024  # One that misses one scrape must not be counted anew at the next.


class Totals(Collector):
    """A counter keeps what a replica had counted, so it does not fall when that one goes."""

    def __init__(self, model: str) -> None:
        self.retries = self.lost_replies = 0
        self._model, self._replicas = model, 0
        self._families: dict[str, Metric] = {}
        self._values: dict[_Series, float] = {}
        self._counted: dict[str, dict[_Series, float]] = {}  # By replica, the latest last.

    def render(self, statuses: Sequence[ReplicaStatus]) -> bytes:
        self._replicas = len(statuses)
        for series in self._values:
            if self._families[series[0]].type == "gauge":
                self._values[series] = 0
        for status in statuses:
            self._add(status)
        for gone in list(self._counted)[:-_REMEMBERED_REPLICAS]:
            del self._counted[gone]
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        merged = {n: Metric(n, f.documentation, f.type) for n, f in self._families.items()}
        for (family, name, labels), value in self._values.items():
            merged[family].add_sample(name, dict(labels), value)
        yield from merged.values()
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "replicas", "Those that take traffic.", self._replicas),
            (CounterMetricFamily, "request_retries", "After a replica failed.", self.retries),
            (CounterMetricFamily, "replies_lost", "To a failed replica.", self.lost_replies),
        ):
            own = kind(f"firstword_{name}", meaning, labels=["model_name"])
            own.add_metric([self._model], value)
            yield own

    def _add(self, status: ReplicaStatus) -> None:
        counted = self._counted[status.replica] = self._counted.pop(status.replica, {})
        for family in text_string_to_metric_families(status.metrics):
            if family.name.endswith("_created"):
                continue
            self._families[family.name] = family
            for sample in family.samples:
                series, more = (
                    (family.name, sample.name, tuple(sample.labels.items())),
                    sample.value,
                )
                if family.type != "gauge":
                    before = counted.get(series, 0)
                    counted[series] = max(before, sample.value)  # Two scrapes can cross.
                    more = counted[series] - before
                elif family.name.endswith("_perc"):
                    more /= self._replicas
                self._values[series] = self._values.get(series, 0) + more
