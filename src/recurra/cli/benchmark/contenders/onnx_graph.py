"""A job as an ONNX model with fixed shapes."""

from typing import NamedTuple

import numpy as np

from recurra.cli.benchmark.job import BenchmarkJob
from recurra.cli.benchmark.workloads import Task
from recurra.onnx import writing
from recurra.stack.schedule import Array


class BenchmarkModel(NamedTuple):
    """A serialised model from `data` and a stream's `states` to `y` and the next states."""

    model: bytes
    data: dict[str, Array]
    states: dict[str, Array]


def build(job: BenchmarkJob) -> BenchmarkModel:
    data: dict[str, Array] = {"x": job.x}
    if job.lengths is not None:
        data["lengths"] = job.lengths.astype(np.int32)
    model = writing.model(
        job.spec,
        job.weights,
        steps=job.workload.steps,
        batch=job.workload.batch,
        lengths="lengths" in data,
        state=job.task is Task.STREAM,
    )
    states = {port.name: np.zeros_like(job.dy) for port in model.graph.input[len(data) :]}
    return BenchmarkModel(model.SerializeToString(), data, states)
