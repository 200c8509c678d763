"""The peers that run an ONNX model. Each imports its library itself, as any may be absent."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recurra.cli.benchmark.contenders.onnx_graph import BenchmarkModel, build
from recurra.cli.benchmark.job import BenchmarkJob, Run


def with_quantized_onnxruntime(job: BenchmarkJob) -> Run:
    """ONNX Runtime with 7-bit weights: the full 8 bits would overflow its sums on AVX2."""

    def quantized(model: bytes) -> bytes:
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "bench.onnx").write_bytes(model)
            quantize_dynamic(path, path, per_channel=True, reduce_range=True)
            return path.read_bytes()

    return with_onnxruntime(job, quantized)


def with_onnxruntime(job: BenchmarkJob, convert: Callable[[bytes], bytes] = bytes) -> Run:
    """ONNX Runtime with I/O binding. Two bindings alternate, to carry a stream's state."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    graph, settings = build(job), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(convert(graph.model), settings, ["CPUExecutionProvider"])
    y, view = np.empty_like(job.dy), onnxruntime.OrtValue.ortvalue_from_numpy
    spare = {name: array.copy() for name, array in graph.states.items()}
    turns = []
    for before, after in (graph.states, spare), (spare, graph.states):
        binding = session.io_binding()
        for name, array in (graph.data | before).items():
            binding.bind_ortvalue_input(name, view(array))
        for name, array in ({"y": y} | {f"next_{n}": a for n, a in after.items()}).items():
            binding.bind_ortvalue_output(name, view(array))
        turns.append((binding, graph.data, before))  # a binding does not keep its arrays alive

    def run() -> list[Any]:
        session.run_with_iobinding(turns[0][0])
        turns.reverse()
        return [y]

    return run


def with_openvino(job: BenchmarkJob) -> Run:
    import openvino

    graph, core = build(job), openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": job.threads,
    }
    infer = core.compile_model(core.read_model(graph.model), "CPU", settings)
    in_place = not graph.states  # a state that is fed back must not be overwritten as it is read
    return _feeding_back(
        graph, lambda feed: infer(feed, share_inputs=True, share_outputs=in_place).to_tuple()
    )


def with_tract(job: BenchmarkJob) -> Run:
    import tract

    graph = build(job)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "bench.onnx").write_bytes(graph.model)
        plan = tract.onnx().load(path).into_model().into_runnable()
    return _feeding_back(graph, lambda feed: [value.to_numpy() for value in plan.run(feed)])


def _feeding_back(graph: BenchmarkModel, infer: Callable[[list[Any]], Sequence[Any]]) -> Run:
    feed, first_state = [*graph.data.values(), *graph.states.values()], len(graph.data)

    def run() -> Sequence[Any]:
        results = infer(feed)
        feed[first_state:] = results[1:]
        return results[:1]

    return run
