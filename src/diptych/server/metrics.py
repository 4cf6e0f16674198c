"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from diptych.result import Result
from diptych.runtime.work import WORK_KINDS
from diptych.server.state import ServerState

ROUTES = GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 2, 4, 8, 16, 32, 64, 128, 512)


class Metrics(Collector):
    """Counts requests as they finish, and reads the gauges from the workers' statuses at each scrape."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "diptych_requests", "Finished requests.", ["route", "status", "tenant"], registry=registry
        )
        self._latency = Histogram(
            "diptych_request_seconds", "Latency of successful requests.", ["route"], registry=registry, buckets=_BUCKETS
        )
        self._phases = Histogram(
            "diptych_phase_seconds", "A request's time in each phase.", ["phase"], registry=registry, buckets=_BUCKETS
        )
        self._waiting = Histogram(
            "diptych_queue_seconds", "A request's time spent waiting.", ["tenant"], registry=registry, buckets=_BUCKETS
        )
        self._tokens = Counter(
            "diptych_tokens", "Tokens prefilled, reused and decoded.", ["kind", "tenant"], registry=registry
        )
        self._images = Counter("diptych_images", "Generated images, without previews.", ["tenant"], registry=registry)
        for tenant in state.settings.tenants:  # so that each series starts at 0
            self._images.labels(tenant)
            self._waiting.labels(tenant)

    def count_request(self, path: str, tenant: str, status: int, seconds: float) -> None:
        route = path if path in ROUTES else "other"
        self._requests.labels(route, status, tenant).inc()
        if status == 200:
            self._latency.labels(route).observe(seconds)

    def count_result(self, result: Result, tenant: str) -> None:
        self._images.labels(tenant).inc(len(result.images))
        self._tokens.labels("written", tenant).inc(len(result.token_ids))
        for name, value in result.timings.items():
            kind, _, unit = name.rpartition("_")
            if unit == "tokens":
                self._tokens.labels(kind, tenant).inc(value)
            elif unit == "seconds" and value:
                self._phases.labels(kind).observe(value)
        # A request waits to be admitted, and then whenever the GPU runs the passes of others.
        working = sum(result.timings.get(f"{kind}_seconds", 0) for kind in WORK_KINDS)
        self._waiting.labels(tenant).observe(max(result.timings["total_seconds"] - working, 0))

    def collect(self) -> Iterator[Metric]:
        state = self._state
        yield from _gauges(
            ready=("1 while the server accepts requests.", state.accepts_requests),
            requests_in_flight=("Requests between the end of their upload and their last byte.", state.in_flight),
            queue_capacity=("The number of requests in flight at which the queue is full.", state.capacity),
            uploads=("Requests whose body is still arriving.", len(state.uploads)),
            request_memory_bytes=("Host memory set aside for the requests in flight.", state.memory.claimed),
            image_store_bytes=("The size of the images behind URLs.", state.store.size),
        )
        by_tenant = GaugeMetricFamily(
            "diptych_tenant_requests_in_flight", "Each tenant's requests in flight.", labels=["tenant"]
        )
        for tenant in state.settings.tenants:
            by_tenant.add_metric([tenant], state.queue.in_flight[tenant])
        yield by_tenant
        if state.core is None:
            return
        restarts = sum(replica.restarts for replica in state.replicas)
        yield CounterMetricFamily("diptych_worker_restarts", "Replicas that were replaced.", restarts)
        statuses = list(state.core.executor.statuses.values())
        loops = [status.stats for status in statuses if status.is_leader]
        cached_pages = sum(loop.cached_pages for loop in loops)
        yield from _gauges(
            sleep_level=("0 while the engine is awake, and else its level of sleep.", state.core.sleep_level),
            queue_waiting=("Requests that wait for a slot or for memory.", sum(loop.waiting for loop in loops)),
            queue_running=("Requests that are running.", sum(loop.running for loop in loops)),
            kv_pages=("Pages in the KV pool.", sum(loop.pages for loop in loops)),
            kv_pages_cached=("KV pages held by the prefix cache.", cached_pages),
            kv_pages_used=("KV pages held only by requests.", sum(loop.used_pages for loop in loops) - cached_pages),
            worker_gpu_bytes=("GPU memory allocated by all workers.", sum(each.gpu_bytes for each in statuses)),
            worker_resident_bytes=("Host memory of all workers.", sum(each.resident_bytes for each in statuses)),
        )


def _gauges(**texts_and_values: tuple[str, float]) -> Iterator[Metric]:
    return (GaugeMetricFamily(f"diptych_{name}", text, value) for name, (text, value) in texts_and_values.items())
