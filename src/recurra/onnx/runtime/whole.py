"""Decides when a session compiles its model whole, and keeps what it has compiled."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from recurra.backends.cpu.scan.frame_program import FrameProgram
from recurra.backends.scan_interface import GuardFailed
from recurra.base.checks import Array
from recurra.base.timing import is_slower
from recurra.loading.onnx.graphs import OnnxModel
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.whole.tensor import NotCompilable
from recurra.loading.onnx.whole.translate import Translation, specialised
from recurra.onnx.runtime import overrides

logger = logging.getLogger("recurra")
RUNS_AS_STOCK = "the model has no RNN, GRU or LSTM node, so it runs as stock"
MAX_VARIANTS = 8  # that a session tries to compile
MAX_WORK = 1 << 27  # in a call, in multiply-adds
_SETTLED = 16  # calls with one signature, before the second variant; each later one doubles it
_MOST_WATCHED = 8  # signatures whose calls are counted at a time
_PAUSE = 64  # calls that go by unwatched after one that cannot gain, since watching takes time too
_WORK_PER_OPERATOR = 2_000_000  # on average, up to which compiling pays; threads would share it
_LAYER_WEIGHT = 3  # work in recurrent nodes of several steps counts more, as those are fast already
_MOST_SHARING = 6  # more threads than this do not help an operator of that size
_NODES_OF_A_LAYER = 4  # a recurrent node, and those that arrange its tensors
_WORK_PER_DISPATCH = 10_000  # about as long as ONNX Runtime takes to start an operator
_CALL_DISPATCHES = 10  # and a call of it takes as long as this many
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 0.25  # of the largest output

Feed = Mapping[str, Any]
StockRun = Callable[[None, Feed], Sequence[Any]]


def _nothing(feed: Feed) -> None:
    return None


class Variants:
    """A model's compiled variants: one for each signature, which is the shapes and fixed integers.

    `latest` runs the variant that was last used, and gives None for any other feed.
    """

    def __init__(
        self, model: WholeModel, options: Any, threads: int, weight_dtype: str | None
    ) -> None:
        """`options` are the session's, if its user gave any."""
        self.latest: Callable[[Feed], list[Array] | None] = _nothing
        self.verdicts: dict[str, str] = {}  # by a signature in words: why it is left, or ""
        self._model, self._options, self._weight_dtype = model, options, weight_dtype
        self._work_per_operator = _WORK_PER_OPERATOR // min(threads, _MOST_SHARING)
        self._programs: dict[object, list[FrameProgram]] = {}  # by the shapes alone
        self._fixed: set[str] = set()  # the inputs that any variant has compiled in
        self._refused: set[object] = set()
        self._calls: dict[object, int] = {}
        self._attempts, self._compiling = 0, threading.Lock()
        shapes = (one.shape for one in model.inputs().values())
        self._is_static = all(s is not None and all(isinstance(n, int) for n in s) for s in shapes)
        self._is_first, self._pause = True, 0

    def run(self, feed: Feed, stock: StockRun, settled: bool = False) -> Sequence[Any] | None:
        """All outputs, or None if the call is ONNX Runtime's. `settled` compiles with no wait."""
        if self._pause > 0 and not settled:
            self._pause -= 1
            return None
        if not all(isinstance(array, np.ndarray) for array in feed.values()):
            self.note("a feed that is not all NumPy arrays", "only those are checked natively")
            return None
        shapes = frozenset((name, array.shape, array.dtype) for name, array in feed.items())
        for program in self._programs.get(shapes, ()):
            if results := program.run(feed) or program.run(program.dense(feed)):
                self.latest = program.run
                return results
        signature = self._signature(shapes, feed)
        if signature in self._refused:
            self._pause_watching()
            return None
        if not (self._is_due(signature) or settled):
            return None
        if self._attempts >= MAX_VARIANTS:
            self.note("further feeds", f"{MAX_VARIANTS} variants have been tried")
            return None
        expected = stock(None, feed)  # it checks the feed
        if not self._compiling.acquire(blocking=False):
            return expected
        try:
            return self._attempt(shapes, feed, expected, stock, settled) or expected
        finally:
            self._compiling.release()

    def note(self, what: str, reason: str) -> None:
        if self.verdicts.get(what) != reason:
            self.verdicts[what] = reason
            logger.info(
                "the whole model, for %s: %s", what, f"left, as {reason}" if reason else "taken"
            )

    def stand_back(self, reason: str) -> None:
        """After a call that had to be run again by ONNX Runtime: the next would probably be too."""
        self.note("some calls", reason)
        self.latest, self._pause = _nothing, _PAUSE

    def _pause_watching(self) -> None:
        """Stops counting calls for a while, if `latest` alone finds every variant."""
        if sum(map(len, [*self._programs.values()])) <= 1:
            self._pause = _PAUSE

    def _signature(self, shapes: object, feed: Feed) -> object:
        return shapes, *(feed[name].tobytes() for name in sorted(self._fixed & feed.keys()))

    def _is_due(self, signature: object) -> bool:
        if signature not in self._calls and len(self._calls) >= _MOST_WATCHED:
            self._calls.clear()
            self._pause_watching()
            self.note("feeds that keep changing", "none of them comes often enough to be compiled")
        self._calls[signature] = count = self._calls.get(signature, 0) + 1
        return self._is_first or count >= _SETTLED << max(self._attempts - 1, 0)

    def _attempt(
        self, shapes: object, feed: Feed, expected: Sequence[Any], stock: StockRun, settled: bool
    ) -> list[Array] | None:
        may_wait = self._is_first and not self._is_static and not settled
        self._is_first, fixed = False, dict[str, Array]()
        try:
            translation = specialised(self._model, feed, MAX_WORK, self._weight_dtype)
            frame, weights = translation[:2]
            fixed = {k: feed[k] for k in sorted(feed.keys() - {x.name for x in frame.inputs})}
            self._check_gain(translation)
            if may_wait and any(stage.steps > 1 for stage in frame.stages):
                return None  # the next sequence will probably have another length
            if self._options and (name := overrides.replaced(self._model, self._options)):
                raise NotCompilable(f"the session's options replace {name}")
            program = FrameProgram(frame, weights, fixed, self._weight_dtype)
            dense = program.dense(feed)
            results = self._checked(program, dense, expected)
            if is_slower(partial(program.run, dense), partial(stock, None, feed)):
                raise NotCompilable("ONNX Runtime was timed to be faster")
        except GuardFailed as error:  # nothing can be compared on this feed
            self._calls.clear()
            self._attempts += 1
            self.stand_back(str(error))
            return None
        except Exception as error:  # ONNX Runtime has run this feed, so the call must not fail
            results, reason = None, str(error)
            if not isinstance(error, NotCompilable):
                reason = f"compiling it failed: {error!r}"
                logger.warning("cannot compile the whole model", exc_info=True)
            self._refused.add(self._signature(shapes, feed))
        else:
            self._fixed |= fixed.keys()
            self._programs.setdefault(shapes, []).append(program)
            self.latest, reason = program.run, ""
        self._attempts += 1
        self.note(_described(feed, fixed), reason)
        if reason and self._attempts == 1 and not self._model.source.recurrent_nodes:
            logger.warning(RUNS_AS_STOCK)
        return results

    def _check_gain(self, translation: Translation) -> None:
        work = translation.work + (_LAYER_WEIGHT - 1) * translation.layer_work
        if work > self._work_per_operator * translation.operators:
            raise NotCompilable("its operators are large enough to run well one by one")
        if translation.branch_work > _WORK_PER_DISPATCH * (
            translation.operators + _CALL_DISPATCHES
        ):
            raise NotCompilable("both branches of an If would be computed, and one is large")

    def _checked(self, program: FrameProgram, feed: Feed, expected: Sequence[Any]) -> list[Array]:
        """Its outputs. Where runtimes read the standard differently, ONNX Runtime is right."""
        results = program.run(feed)
        assert results is not None
        tolerance = _NARROW_TOLERANCE if self._weight_dtype else _TOLERANCE
        for name, got, want in zip(self._model.graph.outputs, results, expected, strict=True):
            if (got.shape, got.dtype) != (want.shape, want.dtype) or _error(got, want) > tolerance:
                raise NotCompilable(f"its output {name!r} would differ from ONNX Runtime's")
        return results


def is_bare_layers(model: OnnxModel) -> bool:
    """Whether it has too little around its recurrent nodes for anything to be gained."""
    nodes = sum(node.op_type != "Constant" for node in model.graph.walk())
    return nodes <= _NODES_OF_A_LAYER * len(model.recurrent_nodes)


def _error(got: Array, want: Array) -> float:
    """Over the finite elements: ONNX Runtime drops some NaNs."""
    both = np.isfinite(got) & np.isfinite(want)
    got, want = got[both].astype(float), want[both].astype(float)
    return float(np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1))


def _described(feed: Feed, fixed: Mapping[str, Array]) -> str:
    parts = (
        f"{name}={array.tolist()}" if name in fixed else f"{name} {list(array.shape)}"
        for name, array in feed.items()
    )
    return ", ".join(parts)
