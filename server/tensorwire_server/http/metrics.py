"""Prometheus metrics. A user sees only their own part of them, unless they are an admin."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.service.overview import Overview
from tensorwire_server.service.records import Program
from tensorwire_server.service.service import Service

router = APIRouter(tags=["server"])


class CountErrors:
    """Middleware that counts error replies by status. A refused request has no user, and may never reach a worker."""

    def __init__(self, app: ASGIApp, counts: Counter[int]) -> None:
        self._app, self._counts = app, counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                self._counts[message["status"]] += 1
            await send(message)

        try:
            await self._app(scope, receive, counting)
        except Exception:  # Starlette answers this further out
            self._counts[500] += 1
            raise


def _family(kind: Any, name: str, doc: str, labels: str, rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Each row is the labels' values, and then the sample."""
    family = kind(f"tensorwire_{name}", doc, labels=labels.split())
    for *values, sample in rows:
        family.add_metric([str(value) for value in values], sample)
    return family  # type: ignore[no-any-return]


def _program_metrics(programs: list[Program]) -> Iterator[Metric]:
    rows = [((program.owner.name, program.name), program.traffic) for program in programs]
    requests = ((*labels, traffic.requests) for labels, traffic in rows)
    errors = ((*labels, code, n) for labels, traffic in rows for code, n in traffic.errors.items())
    yield _family(CounterMetricFamily, "program_requests", "Requests to run a program.", "user program", requests)
    yield _family(CounterMetricFamily, "program_errors", "Those that failed.", "user program code", errors)
    for name, doc, field in (
        ("latency_seconds", "The time to answer those that succeeded.", "seconds"),
        ("batch_size", "The rows of each run.", "batches"),
    ):
        family = HistogramMetricFamily(f"tensorwire_program_{name}", doc, labels=["user", "program"])
        for labels, traffic in rows:
            family.add_metric(labels, getattr(traffic, field).buckets(), getattr(traffic, field).total)
        yield family


class _Metrics(Collector):
    """Reads the workers' own counts when it is scraped, so the op path pays nothing for it."""

    def __init__(self, service: Service, overview: Overview, http_errors: dict[int, int] | None) -> None:
        self._service, self._overview, self._http_errors = service, overview, http_errors

    def collect(self) -> Iterator[Metric]:
        service, overview, users = self._service, self._overview, self._overview.users
        gauge, counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)

        ledger = service.workers.ledger
        yield gauge("memory_used_bytes", "Memory in use.", "place", ((p, overview.used(p)) for p in ledger.limits))
        yield gauge("memory_limit_bytes", "The memory limit.", "place", ledger.limits.items())
        overheads = ((place, ledger.overhead(place)) for place in ledger.limits)
        yield gauge("memory_overhead_bytes", "What workers take of the limit by themselves.", "place", overheads)
        pairs = [(place, user) for user in users for place in ledger.limits]
        used = ((place, user.name, overview.used(place, user)) for place, user in pairs)
        limits = ((place, user.name, service.limit(user, place)) for place, user in pairs)
        yield gauge("user_memory_used_bytes", "A user's memory in use.", "place user", used)
        yield gauge("user_memory_limit_bytes", "A user's memory limit.", "place user", limits)

        yield gauge("sessions", "Open sessions.", "user", ((u.name, len(service.sessions_of(u))) for u in users))
        queued = ((user.name, overview.queued(user)) for user in users)
        yield gauge("queue_depth", "Instructions in the batches that are running.", "user", queued)

        counts = [(user.name, overview.counts(user)) for user in users]
        yield counter("ops", "Ops run.", "user", ((name, c.ops) for name, c in counts))
        yield counter("uploaded_bytes", "Tensor data received.", "user", ((name, c.bytes_in) for name, c in counts))
        yield counter("downloaded_bytes", "Tensor data sent.", "user", ((name, c.bytes_out) for name, c in counts))
        failures = ((name, code, n) for name, c in counts for code, n in c.errors.items())
        yield counter("errors", "Ops that failed.", "user code", failures)
        yield counter("worker_deaths", "Workers that ended unasked.", "user", ((u.name, u.deaths) for u in users))
        yield from _program_metrics([p for owner in (*users, service.everyone) for p in owner.programs.values()])
        if self._http_errors is not None:
            yield counter("http_errors", "Requests answered with an error.", "status", self._http_errors.items())


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
)
async def metrics(request: Request) -> Response:
    """Memory, sessions, queues, ops, bytes moved, errors and programs' traffic, for Prometheus."""
    service, viewer, registry = service_of(request), user_of(request), CollectorRegistry()
    overview = await Overview.take(service, viewer)
    registry.register(_Metrics(service, overview, request.app.state.http_errors if viewer.admin else None))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
