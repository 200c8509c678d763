"""An ONNX Runtime session whose recurrent nodes run on Recurra."""

from __future__ import annotations

import functools
import logging
import os
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime

from recurra import threads
from recurra.cpu import hardware
from recurra.limits import MAX_THREADS, checked_choice
from recurra.onnx import custom, schema, shared_object, wire
from recurra.onnx.graphs import Model, Node, Source
from recurra.onnx.replacement import DOMAIN, PrecisionError, Replacement
from recurra.spec import WEIGHT_DTYPES, Spec

logger = logging.getLogger("recurra")
_OWN_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}  # the second runs no nodes
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class NodeReport(NamedTuple):
    name: str  # after the names of the nodes and branches that it lies in
    op_type: str
    taken: bool
    reason: str  # why not
    spec: Spec | None  # what Recurra runs in its place

    def __str__(self) -> str:
        return f"{self.op_type} {self.name!r}: " + (
            "taken" if self.taken else f"left, as {self.reason}"
        )


class _Output(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, output: Any) -> Any:
        shape = [None if str(size).startswith(DOMAIN) else size for size in output.shape or ()]
        return output if shape == (output.shape or []) else cls(output.name, output.type, shape)


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """As `onnxruntime.InferenceSession`. `weight_dtype` narrows the weights of the nodes taken."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        weight_dtype: str | None = None,
        **kwargs: Any,
    ) -> None:
        if weight_dtype is not None:
            checked_choice("weight_dtype", weight_dtype, WEIGHT_DTYPES)
        self._weight_dtype, self._refusal = weight_dtype, ""
        self._reports: list[NodeReport] = []
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        if self._refusal:
            raise ValueError(self._refusal)

    def explain(self) -> list[NodeReport]:
        """The model's recurrent nodes: which of them Recurra runs, and why not the others."""
        return list(self._reports)

    def get_outputs(self) -> Sequence[Any]:
        """Without the names that Recurra's nodes have to give to sizes that they do not know."""
        return [_Output.of(output) for output in super().get_outputs()]

    def _create_inference_session(self, providers: Any, *rest: Any, **named: Any) -> None:
        """ONNX Runtime's constructor calls this, and so does `set_providers`."""
        create = functools.partial(super()._create_inference_session, providers, *rest, **named)
        options = self._sess_options or onnxruntime.SessionOptions()
        try:
            model = Model(self._model_path or self._model_bytes)
            nodes = model.recurrent_nodes
        except (ValueError, OSError) as error:
            create()  # it raises its own error, unless the model is in a format of its own
            _warn_once(f"Recurra takes no nodes of a model that it cannot read: {error}")
            return
        reasons: dict[Node, str] = {}
        taken, obstacle = [], _obstacle(options, providers or []) if nodes else None
        for node in nodes:
            try:
                if obstacle:
                    raise ValueError(obstacle)
                taken.append(Replacement(node, _thread_count(options), self._weight_dtype))
            except (ValueError, TypeError) as error:
                reasons[node] = str(error)
        while taken and (failures := self._attempt(create, model, options, taken)):
            reasons |= failures
            taken = [one for one in taken if one.node not in failures]
        if not taken:
            create()
        self._kernels = [one.memory for one in taken]
        specs = {one.node: one.spec for one in taken}
        self._reports = [_report(node, specs.get(node), reasons.get(node)) for node in nodes]
        for report in self._reports:
            logger.info("%s", report)

    def _attempt(
        self, create: Callable[[], None], model: Model, options: Any, taken: list[Replacement]
    ) -> dict[Node, str]:
        """Makes the session, or else says which nodes stood in the way."""
        given = self._model_path, self._model_bytes, self._sess_options
        try:
            custom.register(options)
            with custom.expecting(taken) as tickets, open(os.memfd_create("model"), "wb") as file:
                changes = {r.node.message: r.nodes(t) for r, t in zip(taken, tickets, strict=True)}
                opset = wire.field(schema.Opset.DOMAIN, DOMAIN) + wire.field(
                    schema.Opset.VERSION, 1
                )
                pieces = [
                    *wire.spliced(model.message, changes),
                    wire.field(schema.Model.OPSET, opset),
                ]
                self._sess_options = options
                if model.has_external_data:
                    if model.folder:
                        options.add_session_config_entry(_DATA_FOLDER, str(model.folder))
                    self._model_path, self._model_bytes = None, b"".join(pieces)
                else:  # ONNX Runtime would copy bytes twice more
                    file.writelines(pieces)
                    file.flush()
                    self._model_path = f"/proc/self/fd/{file.fileno()}"
                create()
            return {}
        except Exception as error:
            self._sess_options = given[2]
            failed = [one for one in taken if one.failure]
            for one in failed:
                if not isinstance(one.failure, Exception):  # such as Ctrl-C
                    raise one.failure from None  # type: ignore[misc]
                if isinstance(one.failure, PrecisionError):
                    self._refusal = f"{one.node.op_type} {one.node.label!r}: {one.failure}"
            general = f"ONNX Runtime refused the model with Recurra's nodes: {error}"
            return {one.node: str(one.failure or general) for one in failed or taken}
        finally:
            self._model_path, self._model_bytes = given[:2]


def _report(node: Node, spec: Spec | None, reason: str | None) -> NodeReport:
    reason = "" if spec else reason or "ONNX Runtime found that it never runs"
    return NodeReport(node.graph.place + node.label, node.op_type, spec is not None, reason, spec)


def _obstacle(options: Any, providers: Sequence[Any]) -> str | None:
    """Why no node can be taken."""
    if sys.platform != "linux" or platform.machine() not in shared_object.MACHINES:
        reason = f"it needs Linux on x86-64 or aarch64, not {sys.platform} on {platform.machine()}"
        _warn_once(f"Recurra leaves every node to ONNX Runtime here: {reason}")
        return reason
    names = {provider[0] if isinstance(provider, tuple) else provider for provider in providers}
    if others := names & set(onnxruntime.get_available_providers()) - _OWN_PROVIDERS:
        return f"the session uses {', '.join(sorted(others))}"
    if not names and getattr(options, "has_providers", bool)():
        return "the session options name execution providers"
    if options.optimized_model_filepath:
        return "the optimised model is to be saved, and must load without Recurra"
    return hardware.obstacle()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _thread_count(options: Any) -> int:
    """By default ONNX Runtime starts a thread for each physical core."""
    return min(max(options.intra_op_num_threads, 0) or _cores(), MAX_THREADS)


@functools.cache
def _cores() -> int:
    lists = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    usable = threads.default().count
    return min(len({path.read_text() for path in lists}) or usable, usable)
