"""An ONNX Runtime session that compiles a small model whole, or else its recurrent nodes."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import onnxruntime

from recurra.backends.scan_interface import GuardFailed
from recurra.base.limits import checked_choice
from recurra.base.system import system
from recurra.loading.onnx.graphs import OnnxModel, OnnxNode, Source
from recurra.loading.onnx.whole.model import WholeModel
from recurra.onnx.runtime import custom, external, host
from recurra.onnx.runtime.replacement import Replacement
from recurra.onnx.runtime.rewriting import DOMAIN, rewritten
from recurra.onnx.runtime.whole import RUNS_AS_STOCK, Variants, is_bare_layers
from recurra.onnx.stream import ModelStream
from recurra.stack.spec import WEIGHT_DTYPES, Spec

logger = logging.getLogger("recurra")
WHOLE = "Model"  # the `op_type` of a report on the whole model, whose name tells the feed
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
    """As `onnxruntime.InferenceSession`. `weight_dtype` rounds the matrices that Recurra takes."""

    _model_path: Any
    _model_bytes: Any
    _sess_options: Any
    _left_whole: dict[str, str]  # the verdict on a model that is never compiled whole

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
        self._has_own_options = sess_options is not None
        self._reports: list[NodeReport] = []
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        if self._refusal:  # raised any sooner, it would be taken for a provider's failure
            raise ValueError(self._refusal)

    def explain(self, *, whole: bool = False) -> list[NodeReport]:
        """What Recurra runs, and why not the rest: a report for each recurrent node.

        With `whole`, the reports are on the whole model, one for each kind of feed so far. So they
        are for a model that has no recurrent node.
        """
        if self._reports and not whole:
            return list(self._reports)
        verdicts = self._whole.verdicts.copy() if self._whole else self._left_whole
        return [NodeReport(feed, WHOLE, not why, why, None) for feed, why in verdicts.items()]

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """As in stock. A model that is compiled whole takes one native call."""
        whole = self._whole
        if whole is None or not isinstance(input_feed, dict):
            self._left_whole = self._whole_obstacle
        elif run_options is not None:
            whole.note("calls with run options", "only ONNX Runtime can honour those")
        elif not output_names:
            return self._run_whole(whole, input_feed) or super().run(None, input_feed)
        elif isinstance(output_names, list | tuple):
            places = [*map(self._places.get, output_names)]
            if None not in places and (results := self._run_whole(whole, input_feed)):
                return [results[k] for k in places]
        return super().run(output_names, input_feed, run_options)

    def stream(self, states: Mapping[str, str]) -> ModelStream:
        """A stream of frames that keeps the model's state. `states` maps outputs to inputs."""
        is_first = True

        def run(feed: dict[str, Any]) -> Any:
            nonlocal is_first  # a first frame is compiled at once, as more like it will follow
            results = is_first and self._whole and self._run_whole(self._whole, feed, True)
            is_first = False
            return results or self.run(None, feed)

        return ModelStream(run, self.get_inputs(), self.get_outputs(), states)

    def _run_whole(self, whole: Variants, feed: dict[str, Any], settled: bool = False) -> Any:
        try:
            return whole.latest(feed) or whole.run(feed, super().run, settled)
        except GuardFailed as error:  # ONNX Runtime raises its own error, or has wider integers
            whole.stand_back(str(error))
            return None

    def get_outputs(self) -> Sequence[Any]:
        """As in stock: hides the names that Recurra's nodes give to unknown sizes."""
        return [_Output.of(output) for output in super().get_outputs()]

    def _create_inference_session(self, providers: Any, *rest: Any, **named: Any) -> None:
        """ONNX Runtime's constructor calls this, and so does `set_providers`."""
        create = functools.partial(super()._create_inference_session, providers, *rest, **named)
        self._whole: Variants | None = None
        self._whole_obstacle: dict[str, str] = {}  # which is told once the model has run
        self._left_whole = {}
        try:
            model = OnnxModel(self._model_path or self._model_bytes)
            nodes = model.recurrent_nodes
        except (ValueError, OSError) as error:
            create()  # it raises an error of its own, unless the model is in its own format
            _warn(f"cannot read the model: {error}")
            return
        options = self._sess_options or onnxruntime.SessionOptions()
        obstacle = host.obstacle_to_whole(options, providers or (), self._weight_dtype)
        with model:
            self._reports = self._take(create, model, providers or ()) if nodes else []
            if not nodes:
                create()
            if is_bare_layers(model):
                obstacle = "it has little besides its recurrent nodes"
            elif not obstacle:
                obstacle = self._prepare_whole(model, host.thread_count(options))
        for report in self._reports:
            logger.info("%s", report)
        if obstacle:
            self._whole_obstacle = {"every feed": obstacle}
            logger.info("the whole model is not compiled, as %s", obstacle)
        if obstacle and not nodes:
            logger.warning(RUNS_AS_STOCK)

    def _prepare_whole(self, model: OnnxModel, threads: int) -> str | None:
        """Keeps the model for its first run, or says why it cannot be compiled whole."""
        try:
            kept = WholeModel(model)
            options = self.get_session_options() if self._has_own_options else None
            self._whole = Variants(kept, options, threads, self._weight_dtype)
        except ValueError as error:
            return str(error)
        self._places = {name: k for k, name in enumerate(kept.graph.outputs)}
        return None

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
