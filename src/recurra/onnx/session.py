"""An ONNX Runtime session whose recurrent nodes run on Recurra."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import onnxruntime

from recurra.base.limits import checked_choice
from recurra.base.system import system
from recurra.loading.onnx.graphs import OnnxModel, OnnxNode, Source
from recurra.onnx.runtime import custom, external, host
from recurra.onnx.runtime.replacement import Replacement
from recurra.onnx.runtime.rewriting import DOMAIN, rewritten
from recurra.stack.spec import WEIGHT_DTYPES, Spec

logger = logging.getLogger("recurra")
_REFUSED = "ONNX Runtime refused the model with Recurra's nodes in it"


class NodeReport(NamedTuple):
    name: str  # led by the names of the nodes and branches that it lies in
    op_type: str
    taken: bool
    reason: str  # why not
    spec: Spec | None  # what Recurra runs in its place

    def __str__(self) -> str:
        verdict = "taken" if self.taken else f"left, as {self.reason}"
        return f"{self.op_type} {self.name!r}: {verdict}"


class _Output(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, output: Any) -> Any:
        shape = [None if str(size).startswith(DOMAIN) else size for size in output.shape or ()]
        return output if shape == (output.shape or []) else cls(output.name, output.type, shape)


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """As `onnxruntime.InferenceSession`. `weight_dtype` rounds the weights of the nodes taken."""

    _model_path: Any
    _model_bytes: Any
    _sess_options: Any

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
        if self._refusal:  # raised any sooner, it would be taken for a provider's failure
            raise ValueError(self._refusal)

    def explain(self) -> list[NodeReport]:
        """The model's recurrent nodes: which of them Recurra runs, and why not the others."""
        return list(self._reports)

    def get_outputs(self) -> Sequence[Any]:
        """As in stock: hides the names that Recurra's nodes give to unknown sizes."""
        return [_Output.of(output) for output in super().get_outputs()]

    def _create_inference_session(self, providers: Any, *rest: Any, **named: Any) -> None:
        """ONNX Runtime's constructor calls this, and so does `set_providers`."""
        create = functools.partial(super()._create_inference_session, providers, *rest, **named)
        try:
            model = OnnxModel(self._model_path or self._model_bytes)
            nodes = model.recurrent_nodes
        except (ValueError, OSError) as error:
            create()  # it raises an error of its own, unless the model is in its own format
            _warn(f"cannot read the model: {error}")
            return
        with model:
            self._reports = self._take(create, model, providers or ()) if nodes else []
        if not nodes:
            create()
            logger.warning("the model has no RNN, GRU or LSTM node, so it runs as stock")
        for report in self._reports:
            logger.info("%s", report)

    def _take(
        self, create: Callable[[], None], model: OnnxModel, providers: Any
    ) -> list[NodeReport]:
        options = self._sess_options or onnxruntime.SessionOptions()
        obstacle = host.obstacle(options, providers, model.has_external_data)
        nodes, taken, threads = model.recurrent_nodes, [], host.thread_count(options)
        reasons = dict.fromkeys(nodes, obstacle or "ONNX Runtime found that it never runs")
        for node in () if obstacle else nodes:
            try:
                taken.append(Replacement(node, threads, self._weight_dtype, self._sess_options))
            except (ValueError, TypeError) as error:
                reasons[node] = str(error)
        with custom.signals_deferred():
            while taken and (failures := self._attempt(create, model, options, taken)):
                reasons |= failures
                taken = [one for one in taken if one.node not in failures]
            self._kernels = [one.memory for one in taken]
        if not taken:
            create()
        for reason in {reason for reason in reasons.values() if reason.startswith(_REFUSED)}:
            _warn(reason)
        specs = {one.node: one.spec for one in taken}
        return [_report(node, specs.get(node), reasons[node]) for node in nodes]

    def _attempt(
        self, create: Callable[[], None], model: OnnxModel, options: Any, taken: list[Replacement]
    ) -> dict[OnnxNode, str]:
        """Makes the session, or else says which nodes stood in the way."""
        given = self._model_path, self._model_bytes, self._sess_options
        try:
            with custom.expecting(options, taken), ExitStack() as stack:
                changes = {one.node.message: one.stand_in() for one in taken}
                path = None
                if model.has_external_data:  # older versions look for it only if given bytes
                    changes |= stack.enter_context(external.located(model, options, bool(given[2])))
                else:  # of bytes, ONNX Runtime would make two more copies
                    path = stack.enter_context(system.memory_file(rewritten(model, changes)))
                self._model_path = path
                self._model_bytes = None if path else b"".join(rewritten(model, changes))
                self._sess_options = options
                create()
            return {}
        except Exception as error:
            self._sess_options = given[2]
            for one in taken:
                if one.refuses_precision:
                    self._refusal = f"{one.node.op_type} {one.node.label!r}: {one.failure}"
            failures = {one.node: one.failure for one in taken if one.failure}
            return failures or {one.node: f"{_REFUSED}: {error}" for one in taken}
        finally:
            self._model_path, self._model_bytes = given[:2]


def _report(node: OnnxNode, spec: Spec | None, reason: str) -> NodeReport:
    name = node.graph.place + node.label
    return NodeReport(name, node.op_type, spec is not None, "" if spec else reason, spec)


def _warn(reason: str) -> None:
    warnings.warn(f"every node is left to ONNX Runtime: {reason}", RuntimeWarning, stacklevel=2)
