"""Recurra through its NumPy interface."""

from dataclasses import replace

from recurra import train
from recurra.cli.benchmark.job import BenchmarkJob, Run
from recurra.cli.benchmark.workloads import Task
from recurra.net.net import Net
from recurra.stack.schedule import Array


def native(job: BenchmarkJob) -> Run:
    return _prepared(job, "cpu", "float32", job.workload.weight_dtype)


def exact(job: BenchmarkJob) -> Run:
    return _prepared(job, "reference", "float64")


def _prepared(job: BenchmarkJob, backend: str, dtype: str, weight_dtype: str | None = None) -> Run:
    spec, lengths = replace(job.spec, dtype=dtype, weight_dtype=weight_dtype), job.lengths
    x, dy = job.x.astype(dtype), job.dy.astype(dtype)

    def gradients() -> list[Array | None]:
        _, _, tape = train.forward(
            spec, job.weights, x, lengths=lengths, frozen=["state"], backend=backend
        )
        return [tape.backward_data(dy).x, *map(tape.backward_weights().get, spec.parameters)]

    if job.task is Task.TRAIN:
        return gradients
    net = Net(spec, job.weights, backend=backend)
    if job.task is Task.STREAM:
        step, frame = net.stream(x.shape[1]).step, x[0]
        return lambda: (step(frame),)
    return lambda: net(x, lengths=lengths)[:1]
