"""What one replica tells Prometheus."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from kvpool_operator.injection.webhook import Outcome


class Readings(NamedTuple):
    leading: bool
    failing_pools: int
    missing_sidecars: Mapping[tuple[str, str], int]  # by namespace and pool


class Metrics(Collector):
    def __init__(self, read: Callable[[], Readings]) -> None:
        self._read = read
        self._admissions = dict.fromkeys(Outcome, 0)
        self._admission_seconds = 0.0

    def note_admission(self, outcome: Outcome, seconds: float) -> None:
        self._admissions[outcome] += 1
        self._admission_seconds += seconds

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        now = self._read()
        yield GaugeMetricFamily("kvpool_operator_leader", "1 while this replica reconciles.", now.leading)
        yield GaugeMetricFamily("kvpool_operator_failing_pools", "Pools whose last pass failed.", now.failing_pools)

        admissions = CounterMetricFamily("kvpool_operator_admissions", "Labelled pods admitted.", labels=["outcome"])
        for outcome, count in self._admissions.items():
            admissions.add_metric([outcome.value], count)
        yield admissions
        yield SummaryMetricFamily(
            "kvpool_operator_admission_seconds",
            "Time taken to admit labelled pods.",
            count_value=sum(self._admissions.values()),
            sum_value=self._admission_seconds,
        )

        missing = GaugeMetricFamily(
            "kvpool_pods_without_sidecar", "Labelled pods that have no sidecar.", labels=["namespace", "pool"]
        )
        for labels, count in now.missing_sidecars.items():
            missing.add_metric(labels, count)
        yield missing
