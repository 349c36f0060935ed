"""The routes."""

import asyncio
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version

import prometheus_client
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from kernelwright.core.errors import KernelwrightError, UsageError
from kernelwright.core.verdict import Verdict
from kernelwright.service import kernelgym
from kernelwright.service.dispatcher import Dispatcher, Order, QueueFull, Stopping
from kernelwright.service.guard import Guard
from kernelwright.service.jobs import Job
from kernelwright.service.metrics import Metrics
from kernelwright.service.requests import VerdictRequest
from kernelwright.service.submission import Submission
from kernelwright.toolchain import processes

RETRY = {"Retry-After": "2"}


def build_app(dispatcher: Dispatcher, metrics: Metrics, token: str | None, memory_limit_gb: float) -> FastAPI:
    app = FastAPI(
        title="kernelwright",
        version=version("kernelwright"),
        summary="Checks kernels against float64 and times them against PyTorch.",
        redoc_url=None,
        swagger_ui_parameters={"supportedSubmitMethods": []},  # the guard refuses every web page, this one too
    )
    app.add_middleware(Guard, token=token, on_refusal=lambda status: metrics.refusals.labels(status).inc())
    app.exception_handler(RequestValidationError)(_bad_request)
    app.exception_handler(KernelwrightError)(lambda request, error: JSONResponse({"detail": str(error)}, 503, RETRY))
    backend, began = dispatcher.backend, time.monotonic()

    def on_our_terms(submission: Submission) -> Submission:
        try:
            kind = backend.kind_for(submission.kind)
        except UsageError as error:
            raise HTTPException(422, str(error)) from None
        memory_gb = min(submission.policy.memory_limit_gb or memory_limit_gb, memory_limit_gb)
        return submission.with_(kind=kind, policy=submission.policy.with_(memory_limit_gb=memory_gb))

    def order_from(request: kernelgym.EvaluationRequest) -> Order:
        kind = None
        with suppress(UsageError):  # it is only a preference
            kind = backend.kind_for(request.device_preference or None)
        return Order(request.task_id, on_our_terms(request.submission(kind)), request.force_refresh)

    async def finished(orders: Callable[[], Sequence[Order]]) -> list[Job]:
        """The orders are made on another thread, since that may ask the cluster."""
        try:
            futures = await run_in_threadpool(lambda: dispatcher.submit(orders()))
            return await asyncio.gather(*map(asyncio.wrap_future, futures))
        except QueueFull:
            raise HTTPException(429, f"The queue is at its limit of {dispatcher.limit} jobs.", RETRY) from None
        except Stopping:
            raise HTTPException(503, "The server is stopping. Send the same request again.", RETRY) from None

    def found(task_id: str) -> tuple[Job, int | None]:
        if entry := dispatcher.find(task_id):
            return entry
        raise HTTPException(404, "There is no job with that id.")

    @app.post("/verdict", response_model=Verdict)
    async def verdict(request: VerdictRequest) -> Response:
        """Waits for the referee's full verdict, as `verify --json` prints it."""
        [job] = await finished(lambda: [Order(request.id or uuid.uuid4().hex, on_our_terms(request.submission()))])
        assert job.finding is not None
        return Response(job.finding.verdict.model_dump_json(), media_type="application/json")

    @app.post("/internal/facts", include_in_schema=False)
    async def facts(request: VerdictRequest) -> Response:
        """For the prompts of a remote `rl.Environment`, whose own machine may have no such device."""
        submission = request.submission().with_(survey=True)
        [job] = await finished(lambda: [Order(request.id or uuid.uuid4().hex, on_our_terms(submission))])
        assert job.finding is not None
        return Response(job.finding.model_dump_json(), media_type="application/json")

    @app.post("/evaluate", tags=["KernelGYM"])
    async def evaluate(request: kernelgym.EvaluationRequest) -> kernelgym.Evaluation:
        """Waits for the result. The job goes on if the client hangs up."""
        [job] = await finished(lambda: [order_from(request)])
        return kernelgym.evaluation(job)

    @app.post("/evaluate/batch", tags=["KernelGYM"])
    async def evaluate_batch(request: kernelgym.BatchRequest) -> kernelgym.BatchEvaluation:
        """Accepts all of the tasks or none, and waits for them."""
        if len(request.tasks) > dispatcher.limit:
            raise HTTPException(413, f"The batch is larger than the queue's limit of {dispatcher.limit} jobs.")
        jobs = await finished(lambda: list(map(order_from, request.tasks)))
        return kernelgym.batch_evaluation(request.batch_id, jobs)

    @app.get("/status/{task_id:path}", tags=["KernelGYM"])
    def status(task_id: str) -> kernelgym.TaskStatus:
        """Of the latest job with this id."""
        return kernelgym.task_status(*found(task_id))

    @app.get("/results/{task_id:path}", tags=["KernelGYM"])
    def results(task_id: str) -> kernelgym.Evaluation:
        """Of the latest job with this id. 404 until it has finished."""
        job, _ = found(task_id)
        if job.finding is None:
            raise HTTPException(404, "That job has not finished.")
        return kernelgym.evaluation(job)

    @app.get("/verdict/{task_id:path}", response_model=Verdict)
    def full_verdict(task_id: str) -> Response:
        """Of the latest job with this id, by either route. 404 until it has finished."""
        job, _ = found(task_id)
        if job.finding is None:
            raise HTTPException(404, "That job has not finished.")
        return Response(job.finding.verdict.model_dump_json(), media_type="application/json")

    @app.delete("/tasks/{task_id:path}", tags=["KernelGYM"])
    def cancel(task_id: str) -> dict[str, str]:
        """Ends a job, whether it waits or runs."""
        if not dispatcher.cancel(task_id):
            raise HTTPException(404, "There is no unfinished job with that id.")
        return {"message": f"Cancelled {task_id}."}

    @app.get("/health", tags=["KernelGYM"])
    def health() -> kernelgym.Health:
        """`degraded` while there is no device of the server's own kind."""
        (waiting, running), counts = dispatcher.load(), backend.counts()
        return kernelgym.Health(
            status="healthy" if counts[backend.kind_for(None)] else "degraded",
            timestamp=kernelgym.timestamp(time.time()),
            gpu_status={kind: {"devices": count} for kind, count in counts.items()},
            queue_status={"pending": waiting, "processing": running, "limit": dispatcher.limit},
            memory_usage={"server_bytes": processes.private_bytes(os.getpid())},
            active_tasks=running,
            total_processed=metrics.finished,
            uptime=time.monotonic() - began,
        )

    @app.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        """In Prometheus's text format."""
        for state, count in zip(("waiting", "running"), dispatcher.load(), strict=True):
            metrics.jobs.labels(state).set(count)
        for kind, count in backend.counts().items():
            metrics.devices.labels(kind).set(count)
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def _bad_request(request: Request, error: RequestValidationError) -> JSONResponse:
    """One sentence, without the input, which may be megabytes of code."""
    first = error.errors()[0]
    place = "the body" if first["type"] == "json_invalid" else ".".join(map(str, first["loc"][1:])) or "the body"
    detail = f"Bad value for {place[:200]}: {first['msg'][:300]}."
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, 422)
