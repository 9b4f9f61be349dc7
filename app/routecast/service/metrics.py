"""Prometheus metrics. No label holds text that a caller sent."""

import functools
import os
import time
from collections.abc import Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from routecast.service.reloader import ModelReloader
from routecast.storage.drift import read_drift_history
from routecast.storage.model_store import Store

# Names the directory through which several workers sum their counters.
MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics:
    """A Prometheus collector of request counters, and of gauges of the model and the store."""

    def __init__(self, reloader: ModelReloader, store: Store) -> None:
        self._store = store
        self._reloader = reloader
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "routecast_requests", "Requests answered", ["path", "status"], registry=self._registry
        )
        self._latencies = Histogram(
            "routecast_request_seconds",
            "Request latency",
            ["path"],
            buckets=_LATENCY_BUCKETS_S,
            registry=self._registry,
        )
        self._traces = Counter(
            "routecast_traces", "Traces received, by outcome", ["outcome"], registry=self._registry
        )
        # `labels` validates its arguments and takes a lock on every call.
        self._get_request_counter = functools.cache(self._requests.labels)
        self._get_latency_histogram = functools.cache(self._latencies.labels)
        self._get_trace_counter = functools.cache(self._traces.labels)

    def record_request(self, path: str, status: int, elapsed_s: float) -> None:
        self._get_request_counter(path, status).inc()
        self._get_latency_histogram(path).observe(elapsed_s)

    def record_trace(self, *, is_matched: bool) -> None:
        self._get_trace_counter("matched" if is_matched else "unmatched").inc()

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yield all metrics. This is the collector protocol of prometheus_client."""
        if MULTIPROCESS_DIRECTORY_VARIABLE in os.environ:
            counters = list(MultiProcessCollector(None).collect())  # type: ignore[no-untyped-call]
        else:
            counters = list(self._registry.collect())
        yield from counters
        yield GaugeMetricFamily(
            "routecast_unmatched_trace_share",
            "The fraction of traces since the start that matched no road",
            _compute_unmatched_fraction(counters),
        )
        yield GaugeMetricFamily(
            "routecast_model_damaged",
            "1 if the store's live version can't be loaded",
            self._reloader.is_model_damaged,
        )
        yield GaugeMetricFamily(
            "routecast_closures_damaged",
            "1 if the closures file is invalid or unreachable, so the last valid closures apply",
            self._reloader.closures_error is not None,
        )
        predictor = self._reloader.predictor
        if predictor is not None:
            created = datetime.fromisoformat(predictor.model.metadata.created)
            age_s = time.time() - created.timestamp()
            yield GaugeMetricFamily("routecast_model_age_seconds", "Time since training", age_s)
            info = GaugeMetricFamily("routecast_model_info", "The served model", labels=["version"])
            info.add_metric([predictor.version], 1)
            yield info
        yield from _collect_drift(self._store)


def _collect_drift(store: Store) -> Iterator[Metric]:
    """Yield the scores of the latest nightly run that measured them."""
    entries = read_drift_history(store)
    if not entries:
        return
    latest = entries[-1]
    scores = {
        "match_percent": latest["match"],
        "destination_error_meters": latest["destination_error_m"],
        "duration_error_seconds": latest["duration_error_s"],
    }
    for name, value in scores.items():
        if value is not None:
            description = "The live model's score on the latest new trips, before it learned them"
            yield GaugeMetricFamily(f"routecast_drift_{name}", description, value)


def _compute_unmatched_fraction(counters: list[Metric]) -> float:
    trace_counts = {
        sample.labels["outcome"]: sample.value
        for counter in counters
        for sample in counter.samples
        if sample.name == "routecast_traces_total"
    }
    return trace_counts.get("unmatched", 0) / max(sum(trace_counts.values()), 1)
