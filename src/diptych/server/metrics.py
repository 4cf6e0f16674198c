"""Prometheus' view of a server."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from diptych.result import Result
from diptych.server.state import State

ROUTES = GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2, 4, 8, 16, 32, 64, 128, 512)


class Metrics(Collector):
    def __init__(self, state: State) -> None:
        self._state = state
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter("diptych_requests", "By outcome.", ["route", "status"], registry=registry)
        self._latency, self._phases = (
            Histogram(f"diptych_{name}_seconds", text, [label], registry=registry, buckets=_SECONDS)
            for name, text, label in (("request", "Of those that succeed.", "route"), ("phase", "By request.", "phase"))
        )
        self._tokens = Counter("diptych_tokens", "Computed, reused and written.", ["kind"], registry=registry)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        route = path if path in ROUTES else "other"
        self._requests.labels(route, status).inc()
        if status == 200:
            self._latency.labels(route).observe(seconds)

    def count_result(self, result: Result) -> None:
        self._tokens.labels("written").inc(len(result.token_ids))
        for name, value in result.timings.items():
            kind, _, unit = name.rpartition("_")
            if unit == "tokens":
                self._tokens.labels(kind).inc(value)
            elif unit == "seconds" and value:
                self._phases.labels(kind).observe(value)

    def collect(self) -> Iterator[Metric]:
        state = self._state
        yield GaugeMetricFamily("diptych_ready", "1 while it takes requests.", state.serves)
        yield GaugeMetricFamily("diptych_requests_in_flight", "From arrival to the last byte.", state.in_flight)
        yield GaugeMetricFamily("diptych_queue_capacity", "Requests in flight beyond it get 429.", state.capacity)
        if state.service is None:
            return
        restarts = sum(replica.restarts for replica in state.service.replicas)
        yield CounterMetricFamily("diptych_worker_restarts", "Replicas that were replaced.", restarts)
        statuses = list(state.service.host.statuses.values())
        loads = [status.load for status in statuses if status.leads]
        gauges = {
            "queue_waiting": ("Requests that wait for a seat or for memory.", [load.waiting for load in loads]),
            "queue_running": ("Requests that run.", [load.running for load in loads]),
            "kv_pages": ("The KV pool.", [load.pages for load in loads]),
            "kv_pages_cached": ("Held by the prefix cache.", [load.cached_pages for load in loads]),
            "kv_pages_used": ("Held by requests alone.", [load.used_pages - load.cached_pages for load in loads]),
            "worker_gpu_bytes": ("In use by all ranks.", [status.held_bytes[0] for status in statuses]),
            "worker_resident_bytes": ("Their host memory.", [status.held_bytes[1] for status in statuses]),
        }
        for name, (text, values) in gauges.items():
            yield GaugeMetricFamily(f"diptych_{name}", text, sum(values))
