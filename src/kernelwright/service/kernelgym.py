"""KernelGYM's requests and answers, and how they stand to our submissions and verdicts."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kernelwright.core.policy import Policy
from kernelwright.service.jobs import Job
from kernelwright.service.requests import MAX_TIMEOUT_S, Name
from kernelwright.service.submission import Finding, KernelCounts, Submission

MAX_BATCH_TASKS = 100
LONGEST_NAME = 100
BRIEF_VERDICT = {"verdict", "fault", "seed", "degenerate", "warnings"}
NOT_TIMED = -1.0
COMPILING_BACKENDS = ("torch_compile", "torch-compile", "compile")
ERROR_CODES = {
    "build": "COMPILATION_ERROR",
    "runtime": "RUNTIME_ERROR",
    "timeout": "TIMEOUT_ERROR",
    "unusable_task": "VALIDATION_ERROR",
    "error": "SYSTEM_ERROR",
}
"""By fault, or else by verdict. Every other rejection is a CORRECTNESS_ERROR."""

Status = Literal["pending", "processing", "completed", "failed", "timeout"]
Code = Annotated[str, Field(min_length=10, max_length=100_000)]


class EvaluationRequest(BaseModel):
    """KernelGYM's other fields are taken and have no effect: the referee chooses its own probes and rounds."""

    task_id: Name
    reference_code: Code
    kernel_code: Code
    entry_point: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=100)] = "Model"
    workflow: Literal["kernelbench"] | None = "kernelbench"
    backend: Name = "triton"
    timeout: Annotated[float, Field(ge=10, le=MAX_TIMEOUT_S)] = 300
    reference_backend: Annotated[str, Field(max_length=100)] | None = None
    device_preference: Annotated[str, Field(max_length=100)] | None = None
    force_refresh: bool = False
    enable_profiling: bool | None = None
    measure_performance: bool | None = None
    run_performance: bool | None = None
    run_triton_detection: bool | None = None
    enable_triton_detection: bool | None = None
    detect_decoy_kernel: bool | None = None

    def submission(self, kind: str | None) -> Submission:
        task, candidate = self.reference_code, self.kernel_code
        if self.entry_point != "Model":
            task += f"\n\nModel = {self.entry_point}\n"
            candidate += f"\n\nModelNew = {self.entry_point}New\n"
        compiles = (self.reference_backend or "").strip().lower() in COMPILING_BACKENDS
        policy = Policy(
            timeout_s=self.timeout,
            timing=_first_set(self.run_performance, self.measure_performance, True),
            baselines=("eager", "compile") if compiles else ("eager",),
        )
        detection = (self.run_triton_detection, self.enable_triton_detection, self.detect_decoy_kernel)
        return Submission(
            task=task,
            candidate=candidate,
            policy=policy,
            kind=kind,
            count_kernels=bool(self.enable_profiling),
            detect_decoy=_first_set(*detection, self.backend.lower() == "triton"),
        )


def _first_set(*flags: bool | None) -> bool:
    return next(flag for flag in flags if flag is not None)


class BatchRequest(BaseModel):
    batch_id: Annotated[str, Field(max_length=1000)]
    tasks: Annotated[list[EvaluationRequest], Field(min_length=1, max_length=MAX_BATCH_TASKS)]


class Evaluation(BaseModel):
    """Times are in milliseconds, and -1 where nothing was timed. `speedup` is 0 unless the kernel is right
    and raced every baseline."""

    task_id: str
    status: Status
    compiled: bool
    correctness: bool
    decoy_kernel: bool
    reference_runtime: float
    kernel_runtime: float
    speedup: float
    metadata: dict[str, Any]
    error_message: str | None
    error_code: str | None
    submitted_at: str | None
    completed_at: str | None
    processing_time: float | None


class BatchEvaluation(BaseModel):
    batch_id: str
    total_tasks: int
    completed_tasks: int
    failed_tasks: int
    results: list[Evaluation]
    batch_status: Status
    submitted_at: str | None
    completed_at: str | None


class TaskStatus(BaseModel):
    task_id: str
    status: Status
    progress: float | None
    estimated_completion: None = None
    queue_position: int | None
    assigned_device: str | None
    error_message: str | None


class Health(BaseModel):
    status: Literal["healthy", "degraded"]
    timestamp: str | None
    gpu_status: dict[str, Any]
    queue_status: dict[str, int]
    memory_usage: dict[str, Any]
    active_tasks: int
    total_processed: int
    uptime: float


def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def status_of(job: Job) -> Status:
    """As there, a kernel that ran is `completed`, right or wrong, and one that did not build is `failed`."""
    if job.finding is None:
        return "processing" if job.started else "pending"
    verdict = job.finding.verdict
    if verdict.fault == "timeout":
        return "timeout"
    return "completed" if verdict.verdict in ("accepted", "rejected") and verdict.fault != "build" else "failed"


def evaluation(job: Job) -> Evaluation:
    assert job.finding is not None and job.finished is not None
    verdict, decoy = job.finding.verdict, job.finding.decoy
    code = ERROR_CODES.get(verdict.fault or verdict.verdict, "CORRECTNESS_ERROR")
    never_loaded = verdict.verdict == "rejected" and not verdict.probes
    return Evaluation(
        task_id=job.id,
        status=status_of(job),
        compiled=status_of(job) != "failed" and not never_loaded,
        correctness=verdict.accepted,
        decoy_kernel=decoy,
        reference_runtime=NOT_TIMED
        if verdict.lost_baselines
        else min(verdict.baselines_ms.values(), default=NOT_TIMED),
        kernel_runtime=verdict.time_ms if verdict.time_ms and not decoy else NOT_TIMED,
        speedup=verdict.speedup or 0.0 if verdict.accepted and not decoy and not verdict.lost_baselines else 0.0,
        metadata=_metadata(job.finding),
        error_message=None if verdict.accepted else verdict.reason,
        error_code=None if verdict.accepted else code,
        submitted_at=timestamp(job.submitted),
        completed_at=timestamp(job.finished),
        processing_time=job.started and job.finished - job.started,
    )


def _metadata(finding: Finding) -> dict[str, Any]:
    """It is short, since Dr. Kernel pastes the whole result into a prompt of 10,240 tokens at most."""
    verdict = finding.verdict
    metadata: dict[str, Any] = {"verdict": verdict.model_dump(mode="json", include=BRIEF_VERDICT)}
    if verdict.target:
        metadata |= {"device": verdict.target.device, "hardware": verdict.target.name}
    if verdict.lost_baselines:
        metadata["lost_baselines"] = verdict.lost_baselines
    if verdict.verdict == "rejected":
        names = {"build": "compilation_error", "runtime": "runtime_error", "timeout": "runtime_error"}
        metadata[names.get(verdict.fault or "", "correctness_issue")] = verdict.reason
    if verdict.accepted and verdict.time_ms:
        own_share = 0.0 if finding.decoy else verdict.kernel_share or 0.0
        metadata["total_kernel_run_time_in_profiling_us"] = verdict.time_ms * 1e3
        metadata["custom_kernel_cuda_time_in_profiling_us"] = verdict.time_ms * 1e3 * own_share
    if finding.kernels:
        metadata |= {"num_custom_kernels": finding.kernels.own, "num_total_kernels": finding.kernels.total}
        metadata["profiling"] = _profiling(finding.kernels)
    return metadata


def _profiling(kernels: KernelCounts) -> dict[str, Any]:
    """For one call. The keys say `cuda` on any device."""
    listed = [
        {"name": each.name[:LONGEST_NAME], "cuda_time_us": round(each.time_ms * 1e3, 2), "count": round(each.calls)}
        for each in kernels.slowest
    ]
    return {"kernels": listed, "kernel_count": kernels.total, "total_cuda_time_us": round(kernels.time_ms * 1e3, 2)}


def batch_evaluation(batch_id: str, jobs: list[Job]) -> BatchEvaluation:
    results = list(map(evaluation, jobs))
    completed = sum(result.status == "completed" for result in results)
    return BatchEvaluation(
        batch_id=batch_id,
        total_tasks=len(results),
        completed_tasks=completed,
        failed_tasks=len(results) - completed,
        results=results,
        batch_status="completed",
        submitted_at=timestamp(min(job.submitted for job in jobs)),
        completed_at=timestamp(max(job.finished or 0 for job in jobs)),
    )


def task_status(job: Job, waiting_before: int | None) -> TaskStatus:
    verdict = job.finding.verdict if job.finding else None
    return TaskStatus(
        task_id=job.id,
        status=status_of(job),
        progress=100.0 if verdict else None if job.started else 0.0,
        queue_position=None if waiting_before is None else waiting_before + 1,
        assigned_device=verdict.target.device if verdict and verdict.target else None,
        error_message=verdict.reason if verdict and not verdict.accepted else None,
    )
