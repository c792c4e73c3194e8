"""What Prometheus is told."""

import prometheus_client as prometheus

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "translate_requests", "By HTTP status; 499 is a client that hung up.", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram("translate_seconds", "From acceptance to the answer.", registry=registry)
        self.characters = prometheus.Counter("translate_characters", "Of the sources translated.", registry=registry)
        self.in_progress = prometheus.Gauge("translate_requests_in_progress", "Accepted ones.", registry=registry)

    def as_text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
