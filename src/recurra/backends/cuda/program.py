"""A schedule on a GPU."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recurra.backends.cuda.arguments import COMMON_BUFFERS, Variables, argument_bytes
from recurra.backends.cuda.cublas import Cublas
from recurra.backends.cuda.device import (
    LENGTHS,
    OFFSETS,
    SEED,
    Device,
    DeviceArray,
    Kernel,
    LaunchRefused,
)
from recurra.backends.cuda.geometry import PRECISIONS, BlockTeam, Precision, power_of_two
from recurra.backends.cuda.hardware import MAX_ARGUMENT_BYTES, MAX_RECORDS, OLDEST, Gpu
from recurra.backends.cuda.layer import LayerKernels, LayerWriter, segmented
from recurra.backends.cuda.places import tape_columns
from recurra.backends.cuda.plan import METHODS, PERSISTENT, LoopPlan, LoopProblem, plan
from recurra.backends.cuda.segments import SpecialPorts
from recurra.backends.interface import ALGORITHMS, CannotRun, Choice
from recurra.base.limits import checked_choice
from recurra.graph.operations import Op
from recurra.graph.step import Step
from recurra.stack.schedule import Extent, Pass, Schedule, final_port, initial_port

logger = logging.getLogger("recurra")
Arrays = Mapping[str, DeviceArray]
BoundRun = Callable[[Device, int, int, int, dict[str, DeviceArray], Arrays, Arrays], None]
_MOST_PLANS = 64
_ALLOWED = {
    "auto": METHODS,
    "standard": ("stepwise",),
    "persistent_static": PERSISTENT,
    "persistent_dynamic": PERSISTENT,
    **{method: (method,) for method in METHODS},
}


class _Group(NamedTuple):
    """The passes of a layer that share a step, and so their kernels."""

    passes: tuple[Pass, ...]
    step: Step
    ports: SpecialPorts


class _BoundLayer(NamedTuple):
    method: str
    queue: Callable[..., None]  # from a `LayerWriter`


class CudaProgram:
    """The cuda back end's `Program`.

    All of a call's arrays but the tape have the dtype of `precision`. `algorithm` is one of the
    back ends' common algorithms, or one of `plan.METHODS`.
    """

    def __init__(
        self, schedule: Schedule, precision: str, hardware: Gpu, algorithm: str = "auto"
    ) -> None:
        checked_choice("precision", precision, tuple(PRECISIONS))
        checked_choice("algorithm", algorithm, (*ALGORITHMS, *METHODS))
        self._schedule, self._hardware, self._algorithm = schedule, hardware, algorithm
        self._precision = PRECISIONS[precision]
        together = itertools.groupby(schedule.passes, lambda one: (one.layer, one.step.digest))
        self._groups = [_group(tuple(passes)) for _, passes in together]
        passes = sorted(schedule.passes, key=lambda one: one.index)
        widths = (tape_columns(one.step)[-1] for one in passes)
        *starts, self._tape_width = itertools.accumulate(widths, initial=0)
        self._tape_start = dict(zip(passes, starts, strict=True))
        self._prepared = functools.lru_cache(maxsize=_MOST_PLANS)(self._prepare)
        self._bound: dict[tuple[int, ...], BoundRun] = {}
        self._refused: dict[tuple[int, int], dict[str, str]] = {}  # by group and planned batch
        states = {name for one in passes for name in one.state_widths()}
        self._buffers = (  # those with a width
            *{window.buffer for one in passes for window in one.windows.values()},
            *map(initial_port, states),
            *map(final_port, states),
        )

    def tape_size(self, extent: Extent) -> int:
        """In float32 elements. Padded steps are taped too."""
        return math.prod(extent.shape(self._tape_width))

    def obstacle(self, batch: int) -> str | None:
        try:
            self._layers(batch)
        except CannotRun as error:
            return str(error)
        return None

    def plans(self, batch: int) -> tuple[LoopPlan, ...]:
        """One for each layer, or for each direction where they differ."""
        return tuple(chosen for chosen, _ in self._layers(batch))

    def kernels(self, batch: int) -> list[Kernel]:
        layers = (layer for _, layer in self._layers(batch))
        return list(dict.fromkeys(r.kernel for one in layers for r in one.routines.values()))

    def explain(self, extent: Extent, device: Device | None = None) -> Choice:
        plans = self.plans(extent.batch)
        algorithm = "persistent_dynamic" if self._is_dynamic else "persistent_static"
        if all(one.team is None for one in plans):
            algorithm = "standard"
        return Choice(algorithm, ". In other layers: ".join(dict.fromkeys(map(str, plans))))

    def run(
        self,
        extent: Extent,
        buffers: Mapping[str, DeviceArray | None],
        weights: Mapping[str, DeviceArray],
        gradients: Mapping[str, DeviceArray] | None = None,
        device: Device | None = None,
    ) -> None:
        """Queues the work. Arrays are contiguous, and weights are read when the work runs.

        Lengths or a seed that are on the device already come as buffers, not in the extent.
        """
        assert device and not extent.span
        self._layers(extent.batch)  # what cannot run is refused before an array is touched
        _check_size(extent.steps, extent.batch)
        arrays = {name: array for name, array in buffers.items() if array is not None}
        bound = self.bind(extent.batch, arrays, weights)
        seed = np.array([extent.seed], np.uint64).view(np.int64) if extent.seed else None
        for name, array in (LENGTHS, extent.lengths), (OFFSETS, extent.offsets), (SEED, seed):
            if array is not None:
                arrays[name] = device.upload(array)
        steps, batch = extent.steps, extent.batch
        records = steps * batch if extent.offsets is None else extent.total
        bound(device, steps, batch, records, arrays, weights, gradients or {})

    def bind(self, batch: int, buffers: Arrays, weights: Arrays) -> BoundRun:
        """`run` for calls of any length with this batch, and buffers of these names and widths.

        The function takes the device, the steps, the batch, the rows of a per-step array, a dict of
        the buffers, to which it adds its spares, the weights, and the gradients.
        """
        widths = [buffers[name].shape[-1] if name in buffers else 0 for name in self._buffers]
        if (bound := self._bound.get(key := (self._planned(batch), *widths))) is None:
            present = {name: n for name, n in zip(self._buffers, widths, strict=True) if n}
            write = functools.partial(
                self._written,
                batch,
                {**self._schedule.spares, **present},
                {name: weight.shape[-1] for name, weight in weights.items()},
            )
            if len(self._bound) >= _MOST_PLANS:
                self._bound.clear()
            bound = self._bound[key] = functools.partial(self._queue, write(), write)
        return bound

    def _written(
        self, batch: int, buffers: Mapping[str, int], weights: Mapping[str, int]
    ) -> list[_BoundLayer]:
        layers = []
        for group, (chosen, kernels) in zip(self._groups, self._layers(batch), strict=True):
            variables = Variables(self._precision, buffers, weights)
            starts = {one: self._tape_start[one] for one in group.passes}
            writer = LayerWriter(kernels, self._hardware, variables, starts)
            layers.append(_BoundLayer(chosen.method, writer.function()))
        return layers

    def _queue(
        self,
        layers: list[_BoundLayer],
        rewrite: Callable[[], list[_BoundLayer]],
        device: Device,
        steps: int,
        batch: int,
        records: int,
        buffers: dict[str, DeviceArray],
        weights: Arrays,
        gradients: Arrays,
    ) -> None:
        _check_size(steps, batch)
        if not batch:
            return
        for name, width in self._schedule.spares.items():
            if name not in buffers:
                buffers[name] = device.empty((records, width), self._precision.dtype)
        common = [device.address(buffers[n]) if n in buffers else 0 for n in COMMON_BUFFERS]
        multiply, stream = Cublas(*device.cublas(), self._precision).multiply, device.stream()
        call = device, multiply, stream, steps, batch, records, common, buffers, weights, gradients
        done = 0
        while done < len(layers):
            method, queue = layers[done]
            try:
                queue(*call)
                done += 1
            except LaunchRefused as error:
                if method not in PERSISTENT:
                    raise
                self._give_up(done, batch, method, str(error))
                layers[:] = rewrite()

    def _give_up(self, group: int, batch: int, method: str, why: str) -> None:
        """Takes a method from the planner's choices, for this layer at this batch."""
        layer = self._groups[group].passes[0].layer
        logger.warning("the %s method cannot run layer %d: %s", method, layer, why)
        self._refused.setdefault((group, self._planned(batch)), {})[method] = why
        self._prepared.cache_clear()

    @property
    def _is_dynamic(self) -> bool:
        return self._algorithm == "persistent_dynamic"

    def _layers(self, batch: int) -> list[tuple[LoopPlan, LayerKernels]]:
        return self._prepared(self._planned(batch))

    def _planned(self, batch: int) -> int:
        """The batch whose plan serves this one."""
        return max(batch, 1) if self._is_dynamic else power_of_two(batch)

    def _prepare(self, batch: int) -> list[tuple[LoopPlan, LayerKernels]]:
        if self._schedule.dtype != "float32":
            raise CannotRun(f"the CUDA kernels compute in float32, not {self._schedule.dtype}")
        if (capability := self._hardware.capability) < OLDEST:
            raise CannotRun(f"the CUDA kernels need sm_{OLDEST} or later, got sm_{capability}")
        layers = []
        for k, (passes, step, ports) in enumerate(self._groups):
            loop, refused = segmented(step, ports, True).loop[0], self._refused.get((k, batch), {})
            problem = LoopProblem(loop, self._precision, batch, len(passes), (*refused.items(),))
            methods = _ALLOWED[self._algorithm if step.carries else "standard"]  # or it has no loop
            chosen = _plan(problem, self._hardware, methods)
            if isinstance(chosen, str):
                name, number = self._algorithm, passes[0].layer
                raise CannotRun(f"algorithm {name!r} does not fit layer {number} ({chosen})")
            logger.info("cuda plan for layer %d: %s", passes[0].layer, chosen)
            fixed = batch if self._is_dynamic else 0
            layers.append((chosen, _layer(step, ports, self._precision, chosen.team, fixed)))
        return layers


def _check_size(steps: int, batch: int) -> None:
    if (steps or 1) * batch > MAX_RECORDS:
        raise CannotRun(
            f"{steps} steps of {batch} rows are over a GPU's limit, {MAX_RECORDS} in all"
        )


_plan = functools.lru_cache(maxsize=1024)(plan)


@functools.lru_cache(maxsize=256)
def _layer(
    step: Step, ports: SpecialPorts, precision: Precision, team: BlockTeam | None, batch: int
) -> LayerKernels:
    layer = LayerKernels(step, ports, precision, team, batch)
    arrays = max((len(routine.arrays) for routine in layer.routines.values()), default=0)
    if argument_bytes(arrays) > MAX_ARGUMENT_BYTES:
        raise CannotRun(f"a kernel of this cell needs {arrays} arrays, more than a launch can name")
    return layer


def _group(passes: Sequence[Pass]) -> _Group:
    step = passes[0].step
    read = {node.attr.name for node in step.nodes if node.op is Op.INPUT}
    written = {target.name for target, _ in step.outputs}
    windows = [(port, one.windows[port]) for one in passes for port in read | written]
    targets = {window.buffer for port, window in windows if port in written}
    windowed = (port for port, w in windows if w.keep or (w.add and port in written))
    overwritten = (port for port, w in windows if port in read and w.buffer in targets)
    return _Group(tuple(passes), step, SpecialPorts(frozenset(windowed), frozenset(overwritten)))
