"""The route that Prometheus scrapes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from app.dependencies import Service
from modelkiln.service import counters
from modelkiln.service.parts import Parts
from modelkiln.service.queues import CHECK, CPU, GPU

router = APIRouter(tags=["service"])


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: Service) -> PlainTextResponse:
    """Metrics in Prometheus's text format.

    The figures come from the database, so every API process gives those of the whole deployment.
    """
    return PlainTextResponse(generate_latest(_DeploymentCollector(service)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _DeploymentCollector(Collector):
    """A Prometheus collector that reads the whole deployment's metrics from the database."""

    parts: Parts

    def collect(self) -> Iterator[Metric]:
        yield from self._queues()
        totals = counters.totals(self.parts.database)
        ended = CounterMetricFamily("modelkiln_jobs", "Jobs that have ended.", labels=["status", "code"])
        for label, count in totals[counters.OUTCOMES].items():
            ended.add_metric(label.split(" "), count)
        yield ended
        stages = HistogramMetricFamily("modelkiln_stage_duration_seconds", "A job's time in a stage.", labels=["stage"])
        for stage, seconds in totals[counters.STAGE_SECONDS].items():
            counts = accumulate(totals[counters.STAGE_BUCKETS].get(f"{stage} {bound}", 0) for bound in counters.BUCKETS)
            stages.add_metric([stage], list(zip(map(floatToGoString, counters.BUCKETS), counts, strict=True)), seconds)
        yield stages

    def _queues(self) -> Iterator[Metric]:
        jobs, workers = counters.unfinished_jobs(self.parts.database), self.parts.workers.alive()
        depth = GaugeMetricFamily("modelkiln_queue_depth", "Jobs that are waiting.", labels=["queue"])
        running = GaugeMetricFamily("modelkiln_running_jobs", "Jobs that a worker holds.", labels=["queue"])
        alive = GaugeMetricFamily("modelkiln_workers", "Workers that are alive.", labels=["queue"])
        for queue in sorted({CPU, CHECK, GPU, *(queue for _, queue in jobs)}):
            depth.add_metric([queue], jobs.get(("queued", queue), 0))
            running.add_metric([queue], jobs.get(("running", queue), 0))
            alive.add_metric([queue], sum(queue in worker.queues for worker in workers))
        yield from (depth, running, alive)
