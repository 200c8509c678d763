"""A model in a stock session and in ours, side by side: what `recurra inspect` reports."""

import functools
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from recurra.loading.onnx import constants, quantized
from recurra.loading.onnx.graphs import CONTROL_FLOW, RECURRENT, OnnxModel, OnnxNode
from recurra.loading.onnx.wire import Message
from recurra.onnx.runtime import host
from recurra.onnx.session import InferenceSession, NodeReport
from recurra.stack.schedule import Array

_WARM_RUNS, _PROFILED_RUNS = 2, 10
_QUIET = 4  # a log level; errors come as exceptions too


class Trial:
    def __init__(self, path: Path, threads: int, weight_dtype: str | None) -> None:
        self._path, self._threads = path, threads
        with _as_runtime_error(f"cannot load {path}"):
            self._nodes = OnnxModel(path).recurrent_nodes
            self.ours = InferenceSession(path, self._options(), weight_dtype=weight_dtype)
        self._stock: Any = None

    def nodes(self) -> list[dict[str, Any]]:
        return list(map(_described, self._nodes, self.ours.explain()))

    def length_inputs(self) -> set[str]:
        """The values that are given as `sequence_lens`, directly or through casts."""
        names = set()
        for node in self._nodes:
            name = [*node.inputs[4:5], ""][0]
            while (source := node.graph.producers.get(name)) and source.op_type == "Cast":
                name = source.inputs[0]
            names.add(name)
        return names

    def compared(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "inputs": {name: list(array.shape) for name, array in feed.items()},
            "threads": host.thread_count(self._options()),
        }
        with _as_runtime_error("the model does not run on this input"):
            ours = list(_numbers(self.ours.stream({}).run(feed)))  # a stream compiles at once
        whole = self.ours.explain(whole=True)
        facts["whole"] = {"taken": whole[0].taken, "reason": whole[0].reason} if whole else None
        try:
            stock = onnxruntime.InferenceSession(self._path, self._options())
            theirs = list(_numbers(stock.run(None, feed)))
        except Exception as error:  # such as layout=1, or float64
            return facts | {"ran": [], "stock_error": str(error)}
        self._stock, ran = stock, self._profile(feed)
        return facts | {
            "ran": ran,
            "share": sum(node["share"] for node in ran),
            "difference": max(map(_difference, ours, theirs), default=0.0),
            "magnitude": max(
                (float(np.abs(a[np.isfinite(a)]).max(initial=0)) for a in theirs), default=0.0
            ),
        }

    def runs(self, feed: Mapping[str, Array]) -> dict[str, Callable[[], Any]]:
        sessions = {"stock": self._stock, "recurra": self.ours}
        return {name: functools.partial(s.run, None, feed) for name, s in sessions.items() if s}

    def _options(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, _QUIET
        return options

    def _profile(self, feed: Mapping[str, Array]) -> list[dict[str, Any]]:
        """The recurrent nodes that ran in a stock session, with their shares of all nodes' time."""
        with tempfile.TemporaryDirectory() as folder:
            options = self._options()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = onnxruntime.InferenceSession(self._path, options)
            for _ in range(_WARM_RUNS + _PROFILED_RUNS):
                session.run(None, feed)
            events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
        starts = [event["ts"] for event in events if event["name"] == "model_run"][_WARM_RUNS:]
        calls = defaultdict(list)
        for event in events:
            if event["name"].endswith("_kernel_time") and starts and event["ts"] >= starts[0]:
                op_type, index = event["args"]["op_name"], event["args"]["node_index"]
                calls[event["name"].removesuffix("_kernel_time"), op_type, index].append(event)
        times = {
            key: statistics.median(event["dur"] for event in own) * len(own)
            for key, own in calls.items()
            if key[1] not in CONTROL_FLOW  # their times hold those of their nodes
        }
        return [
            {
                "name": key[0],
                "x": next(iter(own[0]["args"]["input_type_shape"][0].values())),
                "calls": len(own) // len(starts),
                "share": times[key] / (sum(times.values()) or 1),
            }
            for key, own in calls.items()
            if any(key[1] == op_type for _, op_type in RECURRENT)
        ]


def _described(node: OnnxNode, report: NodeReport) -> dict[str, Any]:
    attributes = {k: v for k, v in node.attributes.items() if not isinstance(v, Message)}
    ports = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
    spec, hidden_size = report.spec, attributes.pop("hidden_size", None)
    return {
        "name": report.name,
        "op_type": report.op_type,
        "input_size": spec.input_size if spec else _input_size(node),
        "hidden_size": spec.hidden_size if spec else hidden_size,
        "attributes": attributes,
        "inputs": [port for port, name in zip(ports, node.inputs, strict=False) if name],
        "taken": report.taken,
        "reason": report.reason,
    }


def _input_size(node: OnnxNode) -> int | None:
    try:
        shape = constants.value(node.graph, node.inputs[1]).shape
        return int(shape[1 if node.op_type == quantized.OP_TYPE else 2])
    except (ValueError, IndexError):
        return None


def _numbers(value: Any) -> Iterator[Array]:
    """An output may be a sequence or a map."""
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _numbers(part)
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        yield array.astype(np.float64)


def _difference(ours: Array, theirs: Array) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.abs(ours[differ] - theirs[differ])
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


@contextmanager
def _as_runtime_error(what: str) -> Iterator[None]:
    """ONNX Runtime's errors have no class in common but Exception."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"{what}: {error}") from error
